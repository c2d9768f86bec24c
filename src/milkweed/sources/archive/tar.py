"""Lists a tar's members as GNU tar would unpack them, and reads those that are sparse.

Python's tarfile takes a damaged header for the archive's end, and misplaces a sparse member that
has a size record. Neither can be put right through its public names.
"""

import stat
import struct
from bisect import bisect_right
from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import NamedTuple

from milkweed.sources.archive.files import ArchiveError
from milkweed.sources.archive.index import SPARSE, Row, refuse_if_too_much
from milkweed.sources.archive.reader import Reader, ReadRange
from milkweed.sources.interface import File
from milkweed.sources.virtual import LATEST, plain_name

BLOCK = 512
HEADER = struct.Struct("100s8s16x12s12s8sc100s6s82x155s12x")
LONG_NAMES = {
    b"L": b"path",
    b"K": b"linkpath",
}  # GNU's headers, and the pax records that they equal
WITHOUT_CONTENT = b"123456"  # links, devices, directories and pipes
LONGEST_HEADER, MOST_GLOBAL_RECORDS = 16 << 20, 1000
PADDING_LOOKED_AT = 64 << 10
MOST_PADDING = 4 << 20  # tar pads to a whole record: 10 KiB, unless told otherwise
TRUNCATED = "is truncated: it ends in the middle of a member"
UNCLOSED = (
    "is truncated: it ends without tar's closing blocks. If you know that it is complete, "
    "append 1,024 zero bytes to the tar"
)
IMPOSSIBLE_SIZE = "is damaged: a header has an impossible size"

Records = dict[bytes, bytes]


class _Header(NamedTuple):
    name: bytes
    link: bytes
    kind: bytes
    mode: int
    modified: int
    size: int  # once it is unpacked
    start: int  # of its first header
    content: int
    end: int
    extents: list[tuple[int, int]] | None  # of a sparse file: the start and size of each stored one


def list_tar(file: File, reader: Reader, on_file: Callable[[int], None]) -> list[Row]:
    """Returns the members. `on_file` hears where each file starts, before its content is read."""
    rows: list[Row] = []
    files: dict[bytes, Row] = {}
    for_all: Records = {}
    unpacked = 0
    while header := _read_header(reader, for_all):
        reader.seek(header.end)
        row, kind = Row(header.name, header.mode & 0o777, header.modified), header.kind
        if kind == b"M":
            raise ArchiveError("is a later part of a multi-volume archive")
        if kind in b"5D" or (kind in b"07\0" and header.name.endswith(b"/")):
            row.mode |= stat.S_IFDIR
        elif kind == b"2":
            row.mode, row.detail = stat.S_IFLNK | 0o777, header.link
        elif kind == b"1" and (first := files.get(plain_name(header.link))):
            same = first.size, first.start, first.length, first.detail
            row = Row(row.name, first.mode, first.modified, *same)
        elif kind not in WITHOUT_CONTENT and kind != b"V":  # tar makes a file of any unknown kind
            row.mode, row.size = row.mode | stat.S_IFREG, header.size
            row.start, row.length = header.content, header.size
            if header.extents is not None:
                row.start, row.length, row.detail = header.start, header.end - header.start, SPARSE
            unpacked += header.size
            on_file(row.start)
        if stat.S_IFMT(row.mode) in (stat.S_IFREG, stat.S_IFLNK):
            files[plain_name(row.name)] = row
        if kind != b"V":  # a label
            rows.append(row)
        refuse_if_too_much(file, len(rows), max(unpacked, header.end))
    return rows


def _read_header(reader: Reader, for_all: Records) -> _Header | None:
    """Returns the next member, or None at the closing block. It adds global records to `for_all`."""
    start, records = reader.tell(), dict(for_all)
    try:
        while True:
            if not (block := reader.read(BLOCK)):
                reader.seek(max(reader.tell() - 1, 0))
                raise ArchiveError(UNCLOSED if reader.read(1) else TRUNCATED)
            if len(block) < BLOCK:
                raise ArchiveError(TRUNCATED)
            if not any(block):
                return None
            name, mode, size, modified, checksum, kind, link, magic, prefix = HEADER.unpack(block)
            _test_checksum(block, checksum)
            if kind not in b"LKxXg":
                break
            if not 0 <= (length := _number(size)) <= LONGEST_HEADER:
                raise ArchiveError(IMPOSSIBLE_SIZE)
            text = _read_exactly(reader, length + -length % BLOCK)[:length]
            new = {LONG_NAMES[kind]: text} if kind in LONG_NAMES else _pax_records(text)
            records |= new
            if kind == b"g":
                for_all |= new
            if reader.tell() - start > 4 * LONGEST_HEADER or len(for_all) > MOST_GLOBAL_RECORDS:
                raise ArchiveError(IMPOSSIBLE_SIZE)
        if magic == b"ustar\0" and prefix[0]:  # GNU's own format has other fields there
            name = _text(prefix) + b"/" + name
        name = _text(records.get(b"GNU.sparse.name") or records.get(b"path") or name)
        link = _text(records.get(b"linkpath") or link)
        stored = int(records[b"size"]) if records.get(b"size") else _number(size)
        if stored < 0:
            raise ArchiveError(IMPOSSIBLE_SIZE)
        size, extents = stored, None
        if kind == b"S":
            size, extents = _number(block[483:495]), _old_sparse_map(reader, block)
        end = reader.tell() + (0 if kind in WITHOUT_CONTENT else stored + -stored % BLOCK)
        if real_size := records.get(b"GNU.sparse.realsize") or records.get(b"GNU.sparse.size"):
            size, extents = int(real_size), _pax_sparse_map(reader, records)
        if extents is not None:
            _test_extents(extents, size, end - reader.tell())
        time = _pax_time(records[b"mtime"]) if records.get(b"mtime") else _number(modified)
        time = max(-LATEST, min(LATEST, time))
        return _Header(
            name, link, kind, _number(mode), time, size, start, reader.tell(), end, extents
        )
    except ValueError:
        what = "is damaged" if start else "is damaged, or holds no tar"
        raise ArchiveError(f"{what}: the header at byte {start:,} makes no sense") from None


def _read_exactly(reader: Reader, size: int) -> bytes:
    if len(content := reader.read(size)) < size:
        raise ArchiveError(TRUNCATED)
    return content


def _text(field: bytes) -> bytes:
    return field.partition(b"\0")[0]


def _number(field: bytes) -> int:
    if field[0] & 0x80:  # GNU's binary form, for what octal cannot hold
        return int.from_bytes(field if field[0] == 0xFF else field[1:], signed=field[0] == 0xFF)
    return int(_text(field).strip() or b"0", 8)


def _test_checksum(block: bytes, field: bytes) -> None:
    missing = sum(block) - sum(field) + 8 * ord(" ") - _number(field)
    # Some old programs add the bytes up as signed numbers.
    if missing and missing != 256 * sum(byte > 127 for byte in block):
        raise ValueError


def _pax_time(text: bytes) -> int:
    """Returns whole seconds, rounded down; or 0 for what is no number, such as "nan"."""
    whole, _, fraction = text.partition(b".")
    if not whole.lstrip(b"-").isdigit():
        return 0
    return int(whole) - bool(whole.startswith(b"-") and fraction.strip(b"0"))


def _pax_records(text: bytes) -> Records:
    records, old_map, at = {}, [], 0
    while at < len(text) and text[at]:
        space = text.index(b" ", at)
        if not space < (at := at + int(text[at:space])) <= len(text) or text[at - 1] != ord("\n"):
            raise ValueError
        key, _, records[key] = text[space + 1 : at - 1].partition(b"=")
        if key in (b"GNU.sparse.offset", b"GNU.sparse.numbytes"):  # version 0.0 repeats these
            old_map.append(records[key])
    return records | {b"GNU.sparse.map": b",".join(old_map)} if old_map else records


def _pairs(numbers: list[int]) -> list[tuple[int, int]]:
    return list(zip(numbers[::2], numbers[1::2], strict=True))


def _old_sparse_map(reader: Reader, header: bytes) -> list[tuple[int, int]]:
    fields, goes_on = bytearray(header[386:482]), header[482]
    while goes_on:
        if len(fields) > LONGEST_HEADER:
            raise ArchiveError(IMPOSSIBLE_SIZE)
        block = _read_exactly(reader, BLOCK)
        fields += block[:504]
        goes_on = block[504]
    return _pairs([_number(field) for (field,) in struct.iter_unpack("12s", fields)])


def _pax_sparse_map(reader: Reader, records: Records) -> list[tuple[int, int]]:
    if records.get(b"GNU.sparse.major") != b"1":
        return _pairs(
            [int(each) for each in records.get(b"GNU.sparse.map", b"").split(b",") if each]
        )
    # In version 1.0 the content begins with the map: a count, and then a line for each number.
    text = bytearray(_read_exactly(reader, BLOCK))
    count, lines = 2 * int(text.partition(b"\n")[0]), text.count(b"\n")
    while lines <= count:
        if len(text) > LONGEST_HEADER:
            raise ArchiveError(IMPOSSIBLE_SIZE)
        text += (block := _read_exactly(reader, BLOCK))
        lines += block.count(b"\n")
    return _pairs([int(line) for line in text.split(b"\n")[1 : 1 + count]])


def _test_extents(extents: list[tuple[int, int]], size: int, stored: int) -> None:
    """Drops the empty extents. The others must be in order, in the file, and stored."""
    extents[:] = [extent for extent in extents if extent[1]]
    edges = [0, *(edge for start, length in extents for edge in (start, start + length)), size]
    if any(a > b for a, b in pairwise(edges)) or sum(length for _, length in extents) > stored:
        raise ValueError


def has_more_after_its_end(reader: Reader) -> bool:
    """Returns whether data follows the closing block that has just been read.

    Raises ArchiveError if that block is only the start of a hole, as an unfinished download has.
    """
    end = reader.tell() - BLOCK
    if any(reader.read(PADDING_LOOKED_AT)):
        return True
    rest = reader.read(MOST_PADDING)
    if len(rest) == MOST_PADDING or any(rest):
        raise ArchiveError(f"is incomplete or damaged: it has a hole of zeros at byte {end:,}")
    return False


class SparseMember:
    """A sparse member's content, holes included. One thread may read it at a time."""

    def __init__(self, member: ReadRange, length: int) -> None:
        self._reader = Reader(member, length)
        if not (header := _read_header(self._reader, {})) or header.extents is None:
            raise ArchiveError("is damaged: a sparse member has no map")
        self._extents = header.extents
        self._stored_at = [*accumulate((size for _, size in self._extents), initial=header.content)]

    def read_range(self, start: int, size: int) -> bytes:
        content = bytearray(size)
        first = bisect_right(self._extents, start, key=sum)
        for index in range(first, bisect_right(self._extents, (start + size, 0))):
            at, length = self._extents[index]
            low, high = max(at, start), min(at + length, start + size)
            self._reader.seek(self._stored_at[index] + low - at)
            content[low - start : high - start] = _read_exactly(self._reader, high - low)
        return bytes(content)
