"""Lists a zip's members as unzip would unpack them, and reads them.

Python's zipfile cannot list a split zip, and does not test its count of members.
"""

import stat
import struct
import time
import zlib
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate, pairwise
from typing import NamedTuple

from milkweed.abi.layout import CHUNK_SIZE, PATH_SIZE
from milkweed.sources.archive import compression
from milkweed.sources.archive.files import ArchiveError
from milkweed.sources.archive.index import Row, refuse_if_too_much
from milkweed.sources.archive.reader import Reader, ReadRange
from milkweed.sources.interface import File

# Each begins with its magic. The zip format calls a part of a split archive a disk.
LOCAL_HEADER = struct.Struct("<4s22xHH")  # the lengths of the name and the extra fields
ENTRY = struct.Struct("<4sxB2xHHHHIIIHHHH2xII")
ENDING = struct.Struct("<4sHH2xHII2x")  # the last disk; the list's disk, count, size and start
LOCATOR_64 = struct.Struct("<4sIQI")  # the disk and the start of ENDING_64, and the count of disks
ENDING_64 = struct.Struct("<4s16xI8xQQQ")
LONGEST_COMMENT = 0xFFFF
ENCRYPTED, UTF_8 = 1, 0x800
STORED = 0
DOS, UNIX, MACOS = 0, 3, 19
ZIP_64, UNIX_TIME, UNICODE_PATH = 1, 0x5455, 0x7075
OVERLAP = "is damaged: its members overlap"


class Packing(NamedTuple):
    """How a member is stored."""

    method: int
    packed_size: int
    crc: int

    def __bytes__(self) -> bytes:
        return b"%x,%x,%x" % self

    @classmethod
    def parse(cls, detail: bytes) -> "Packing":
        return cls(*(int(number, 16) for number in detail.split(b",")))


def list_zip(file: File, read_range: ReadRange, part_sizes: Sequence[int]) -> list[Row]:
    reader, disks = Reader(read_range, file.size), [0, *accumulate(part_sizes[:-1])]
    rows: list[Row] = []
    try:
        count, start, end = _find_list(reader, file.size, disks)
        refuse_if_too_much(file, count, unpacked := 0)
        reader.seek(start)
        while reader.tell() < end:
            rows.append(_read_entry(reader, disks))
            refuse_if_too_much(file, len(rows), unpacked := unpacked + rows[-1].size)
    except (struct.error, IndexError):
        raise ArchiveError("is damaged: the list of its members makes no sense") from None
    if (count - len(rows)) % 2**16:  # some programs let the count overflow
        raise ArchiveError(f"is damaged: it lists {len(rows):,} members, and not {count:,}")
    for row, after in pairwise(
        [*sorted(rows, key=lambda row: row.start), Row(b"", 0, 0, 0, start)]
    ):
        if row.start + row.length > after.start:
            raise ArchiveError(OVERLAP)
        row.length = after.start - row.start  # only its own header says where its content starts
    return [_as_link(row, read_range) if stat.S_ISLNK(row.mode) else row for row in rows]


def _find_list(reader: Reader, size: int, disks: list[int]) -> tuple[int, int, int]:
    """Returns the count of the members, and the start and the end of their list."""
    end = reader.seek(max(size - LONGEST_COMMENT - ENDING.size - LOCATOR_64.size, 0))
    tail = reader.read()
    if (at := tail.rfind(b"PK\5\6", 0, max(len(tail) - ENDING.size + 4, 0))) < 0:
        raise ArchiveError("is truncated: the list of its members is missing")
    _, last_disk, disk, count, length, start = ENDING.unpack_from(tail, at)
    locator, end = tail[max(at - LOCATOR_64.size, 0) : at], end + at
    if is_64 := locator.startswith(b"PK\6\7"):
        _, ending_disk, ending, disk_count = LOCATOR_64.unpack(locator)
        last_disk = max(disk_count - 1, 0)
    if last_disk not in (0, len(disks) - 1):
        raise ArchiveError(
            f"is a zip in {last_disk + 1} parts, of which {len(disks)} came: "
            "give a glob of them all, such as 'NAME.z*'"
        )
    if is_64:
        end = reader.seek(disks[ending_disk] + ending)
        _, disk, count, length, start = ENDING_64.unpack(reader.read(ENDING_64.size))
    if disks[disk] + start + length != end:  # then the list may be that of a zip inside this one
        raise ArchiveError("is truncated or damaged: its list of members does not cover it")
    return count, end - length, end


def _read_entry(reader: Reader, disks: list[int]) -> Row:
    """Returns a row whose length is only the least that it can be."""
    entry = ENTRY.unpack(reader.read(ENTRY.size))
    magic, system, flags, method, clock, day, crc, packed_size, size = entry[:9]
    name_size, extra_size, comment_size, disk, attributes, start = entry[9:]
    if magic != b"PK\1\2":
        raise struct.error
    rest = reader.read(name_size + extra_size + comment_size)
    extra = _extra_fields(rest[name_size : name_size + extra_size])
    if wide := extra.get(ZIP_64):  # it has those numbers that did not fit
        numbers = [int.from_bytes(wide[at : at + 8], "little") for at in range(0, len(wide), 8)]
        size, packed_size, start = (
            numbers.pop(0) if each == 0xFFFF_FFFF else each for each in (size, packed_size, start)
        )
        disk = numbers[0] if disk == 0xFFFF else disk
    name = _name_of(rest[:name_size], system, flags, extra.get(UNICODE_PATH, b""))
    said = repr(name.decode(errors="replace"))
    if flags & ENCRYPTED:
        raise ArchiveError(f"is encrypted, at {said}: unpack it with its password")
    if method != STORED and method not in compression.ZIP_METHODS:
        raise ArchiveError(f"has {said} packed with method {method}, which milkweed cannot read")
    mode = attributes >> 16 if system in (UNIX, MACOS) else 0
    if name.endswith(b"/"):
        mode = stat.S_IFDIR
    elif not stat.S_ISLNK(mode) or size >= PATH_SIZE:
        mode = stat.S_IFREG | (mode & 0o777 or 0o644)
    modified = _time_of(day, clock, extra.get(UNIX_TIME, b""))
    detail = bytes(Packing(method, packed_size, crc))
    return Row(
        name, mode, modified, size, disks[disk] + start, LOCAL_HEADER.size + packed_size, detail
    )


def _extra_fields(text: bytes) -> dict[int, bytes]:
    fields, at = {}, 0
    while at + 4 <= len(text):
        kind, size = struct.unpack_from("<HH", text, at)
        fields[kind] = text[at + 4 : (at := at + 4 + size)]
    return fields


def _name_of(stored: bytes, system: int, flags: int, unicode_path: bytes) -> bytes:
    name = stored
    # The field counts only if no program has renamed the member since, which its checksum shows.
    if unicode_path[:5] == struct.pack("<BI", 1, zlib.crc32(stored)):
        name = unicode_path[5:] or stored
    elif system not in (UNIX, MACOS) and not flags & UTF_8:  # Unix stores a name's own bytes
        name = stored.decode("cp437").encode()
        with suppress(UnicodeDecodeError):  # many programs write UTF-8 without saying so
            name = stored.decode().encode()
    name = name.partition(b"\0")[0]
    # Beside a slash, that byte is rather a part of a character, as in Shift JIS.
    return name.replace(b"\\", b"/") if system == DOS and b"/" not in name else name


def _time_of(day: int, clock: int, unix_time: bytes) -> int:
    if len(unix_time) >= 5 and unix_time[0] & 1:
        return int.from_bytes(unix_time[1:5], "little", signed=day >> 9 < 2038 - 1980)
    date = 1980 + (day >> 9), day >> 5 & 15, day & 31
    return int(time.mktime((*date, clock >> 11, clock >> 5 & 63, 2 * (clock & 31), 0, 0, -1)))


def _as_link(row: Row, read_range: ReadRange) -> Row:
    def member(start: int, size: int) -> bytes:
        if start + size > row.length:
            raise ArchiveError(OVERLAP)
        return read_range(row.start + start, size)

    target = ZipMember(member, Packing.parse(row.detail), row.size).read_range(0, row.size)
    return Row(row.name, stat.S_IFLNK | 0o777, row.modified, detail=target)


class ZipMember:
    """A member's content, whose last byte is given only if all of it has the right checksum.

    One thread may read it at a time.
    """

    def __init__(self, member: ReadRange, packing: Packing, size: int) -> None:
        """`member` reads from the start of its header."""
        magic, name, extra = LOCAL_HEADER.unpack(member(0, LOCAL_HEADER.size))
        if magic != b"PK\3\4":
            raise ArchiveError("is damaged: a member has no header")

        def read_packed(start: int, size: int) -> bytes:
            return member(LOCAL_HEADER.size + name + extra + start, size)

        self._packing, self._size = packing, size
        self._read_unchecked: ReadRange = read_packed
        if packing.method != STORED:
            method = compression.ZIP_METHODS[packing.method]
            self._read_unchecked = compression.Frames(
                method, read_packed, packing.packed_size
            ).read_range
        self._summed = self._crc = 0

    def read_range(self, start: int, size: int) -> bytes:
        is_last = start + size == self._size
        # What is skipped in a compressed member must be unpacked anyway.
        while self._summed < start and (is_last or self._packing.method != STORED):
            self._read(self._summed, min(start - self._summed, CHUNK_SIZE))
        content = self._read(start, size)
        if is_last and self._crc != self._packing.crc:
            raise ArchiveError("is damaged: a member fails its checksum")
        return content

    def _read(self, start: int, size: int) -> bytes:
        with compression.refusing_damage():
            content = self._read_unchecked(start, size)
        if len(content) < size:
            raise ArchiveError("is damaged: a member is shorter than it says")
        if start <= self._summed < start + size:
            self._crc = zlib.crc32(content[self._summed - start :], self._crc)
            self._summed = start + size
        return content
