"""Lists a zip's members, and unpacks them."""

import stat
import struct
import time
import zipfile
import zlib
from collections.abc import Iterator
from typing import NamedTuple

from milkweed.abi.layout import CHUNK_SIZE, PATH_SIZE
from milkweed.sources.archive.files import ArchiveError
from milkweed.sources.archive.index import Row, refuse_if_too_much
from milkweed.sources.archive.reader import Reader, ReadRange
from milkweed.sources.interface import File

LOCAL_HEADER = struct.Struct("<4s22xHH")  # the magic, and the lengths of what follows
ENCRYPTED, UTF_8 = 1, 0x800
DOS, UNIX = 0, 3
UNIX_TIME = 0x5455
GZIP_HEADER = b"\x1f\x8b\x08" + bytes(7)


class Packing(NamedTuple):
    method: int
    packed_size: int
    crc: int

    def __bytes__(self) -> bytes:
        return b"%x,%x,%x" % self

    @classmethod
    def parse(cls, detail: bytes) -> "Packing":
        return cls(*(int(number, 16) for number in detail.split(b",")))

    @property
    def is_deflated(self) -> bool:
        return self.method == zipfile.ZIP_DEFLATED


def list_zip(file: File, read_range: ReadRange) -> list[Row]:
    reader = Reader(read_range, file.size, largest_block=1 << 20)
    try:
        refuse_if_too_much(file, count := _declared_count(reader), 0)
        with zipfile.ZipFile(reader) as archive:
            members, directory_start = archive.infolist(), archive.start_dir
    except (zipfile.BadZipFile, NotImplementedError, ValueError, struct.error) as error:
        raise ArchiveError(f"is damaged: {error}") from None
    refuse_if_too_much(file, len(members), sum(member.file_size for member in members))
    if (count - len(members)) % 2**16:  # some programs let the count overflow
        raise ArchiveError(f"is damaged: it lists {len(members):,} members, and not {count:,}")
    starts = sorted(member.header_offset for member in members)
    if starts and starts[0] != 0:  # then the list is that of a zip inside this one
        raise ArchiveError("is truncated or damaged: its list of members does not cover it")
    ends = dict(zip(starts, [*starts[1:], directory_start], strict=False))
    if len(ends) < len(members):
        raise ArchiveError("is damaged: its members overlap")
    return [_as_row(member, ends[member.header_offset], read_range) for member in members]


def _declared_count(reader: Reader) -> int:
    """zipfile reads it, but neither checks it nor tells."""
    if not (ending := zipfile._EndRecData(reader)):  # type: ignore[attr-defined]
        raise ArchiveError("is truncated: the list of its members is missing")
    return int(ending[zipfile._ECD_ENTRIES_TOTAL])  # type: ignore[attr-defined]


def _as_row(member: zipfile.ZipInfo, end: int, read_range: ReadRange) -> Row:
    start, said = member.header_offset, repr(member.filename)
    if member.flag_bits & ENCRYPTED:
        raise ArchiveError(f"is encrypted, at {said}: unpack it with its password")
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        names = zipfile.compressor_names  # type: ignore[attr-defined]
        method = names.get(member.compress_type, f"method {member.compress_type}")
        raise ArchiveError(f"has {said} packed with {method}, and only deflate can be read")
    if start + LOCAL_HEADER.size + member.compress_size > end:
        raise ArchiveError("is damaged: its members overlap")
    name, mode = _name_of(member), member.external_attr >> 16 if member.create_system == UNIX else 0
    if name.endswith(b"/"):
        return Row(name, stat.S_IFDIR | mode & 0o777, _time_of(member))
    packing = Packing(member.compress_type, member.compress_size, member.CRC)
    if stat.S_ISLNK(mode) and member.file_size < PATH_SIZE:
        blocks = unpack(lambda at, size: read_range(start + at, size), packing, member.file_size)
        return Row(name, stat.S_IFLNK | 0o777, _time_of(member), detail=b"".join(blocks))
    mode = stat.S_IFREG | (mode & 0o777 or 0o644)
    return Row(name, mode, _time_of(member), member.file_size, start, end - start, bytes(packing))


def _name_of(member: zipfile.ZipInfo) -> bytes:
    """Unix programs store a name's own bytes, and some for Windows its backslashes."""
    is_raw = member.create_system == UNIX and not member.flag_bits & UTF_8
    name = member.orig_filename.encode("cp437") if is_raw else member.filename.encode()
    return name.replace(b"\\", b"/") if member.create_system == DOS else name


def _time_of(member: zipfile.ZipInfo) -> int:
    extra = member.extra
    while len(extra) >= 9:
        kind, size, flags, seconds = struct.unpack_from("<HHBi", extra)
        if kind == UNIX_TIME and flags & 1:
            return int(seconds)
        extra = extra[4 + size :]
    return int(time.mktime((*member.date_time, 0, 0, -1)))


def content_start(member: ReadRange) -> int:
    """`member` reads from the start of its header."""
    magic, name, extra = LOCAL_HEADER.unpack(member(0, LOCAL_HEADER.size))
    if magic != b"PK\3\4":
        raise ArchiveError("is damaged: a member has no header")
    return int(LOCAL_HEADER.size + name + extra)


def unpack(member: ReadRange, packing: Packing, size: int) -> Iterator[bytes]:
    """All of a member. Raises ArchiveError after the last block if it is not what was stored."""
    start, crc = content_start(member), 0
    inflater = zlib.decompressobj(-zlib.MAX_WBITS)
    for done in range(0, packing.packed_size, CHUNK_SIZE):
        packed = member(start + done, min(CHUNK_SIZE, packing.packed_size - done))
        for block in _inflated(inflater, packed) if packing.is_deflated else [packed]:
            if (size := size - len(block)) < 0:
                raise ArchiveError("is damaged: a member is longer than it says")
            crc = zlib.crc32(block, crc)
            yield block
    if size or crc != packing.crc:
        raise ArchiveError("is damaged: a member fails its checksum")


def _inflated(inflater: "zlib._Decompress", packed: bytes) -> Iterator[bytes]:
    try:
        while block := inflater.decompress(packed, CHUNK_SIZE):
            yield block
            packed = inflater.unconsumed_tail
    except zlib.error as error:
        raise ArchiveError(f"is damaged: {error}") from None


def as_gzip(member: ReadRange, packing: Packing, size: int) -> tuple[ReadRange, int]:
    """A deflated member between gzip's header and trailer, so that it can be read in parts."""
    start, trailer = content_start(member), struct.pack("<II", packing.crc, size % 2**32)
    head, tail = len(GZIP_HEADER), len(GZIP_HEADER) + packing.packed_size

    def read_range(at: int, wanted: int) -> bytes:
        first, end = max(at, head), min(at + wanted, tail)
        middle = member(start + first - head, end - first) if end > first else b""
        after = trailer[max(at - tail, 0) : max(at + wanted - tail, 0)]
        return GZIP_HEADER[at : at + wanted] + middle + after

    return read_range, tail + len(trailer)
