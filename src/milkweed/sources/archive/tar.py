"""Lists a tar's members, and reads those that are sparse."""

import stat
import tarfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO, cast

from milkweed.sources.archive.files import ArchiveError
from milkweed.sources.archive.index import Row, refuse_if_too_much
from milkweed.sources.archive.reader import Reader
from milkweed.sources.interface import File
from milkweed.sources.virtual import LATEST, plain_name

SPARSE = b"sparse"  # such a member's place includes its headers, which have the map
MAGIC_FIELD = slice(257, 265)
LONGEST_HEADER = 16 << 20
PADDING_LOOKED_AT = 64 << 10
MOST_PADDING = 4 << 20  # tar pads to a whole record: 10 KiB, unless told otherwise
TRUNCATED = "is truncated: it ends in the middle of a member, or without tar's closing blocks"
IMPOSSIBLE_SIZE = "is damaged: a header has an impossible size"


class _Header(tarfile.TarInfo):
    __slots__ = ()

    @classmethod
    def frombuf(cls, block: bytes | bytearray, encoding: str, errors: str) -> "_Header":
        return cls._checked(super().frombuf, block, encoding, errors)

    @classmethod
    def _frombuf(cls, block: bytes, encoding: str, errors: str, **options: bool) -> "_Header":
        """Which later releases of Python call instead."""
        parse = partial(super()._frombuf, **options)  # type: ignore[misc, unused-ignore]
        return cls._checked(parse, block, encoding, errors)

    @staticmethod
    def _checked(
        parse: Callable[..., "_Header"], block: bytes | bytearray, encoding: str, errors: str
    ) -> "_Header":
        """tarfile would take a broken header for the archive's end."""
        try:
            header = parse(block, encoding, errors)
        except (tarfile.TruncatedHeaderError, tarfile.EmptyHeaderError):  # type: ignore[attr-defined]
            raise ArchiveError(TRUNCATED) from None
        except tarfile.InvalidHeaderError as error:  # type: ignore[attr-defined]
            raise ArchiveError(f"is damaged, or holds no tar: a header has a {error}") from None
        if header.size < 0 or (header.type in b"LKxXg" and header.size > LONGEST_HEADER):
            raise ArchiveError(IMPOSSIBLE_SIZE)
        if block[MAGIC_FIELD] == tarfile.GNU_MAGIC:
            # tarfile takes the times of `tar --listed-incremental` for the start of the name.
            header.name = block[: tarfile.LENGTH_NAME].partition(b"\0")[0].decode(encoding, errors)
        return header


def _open(reader: Reader) -> tarfile.TarFile:
    return tarfile.TarFile(fileobj=cast(IO[bytes], reader), tarinfo=_Header, encoding="utf-8")


def _headers(reader: Reader) -> Iterator[tuple[tarfile.TarInfo, int]]:
    """Each with the end of its content."""
    try:
        tar = _open(reader)
        while header := tar.next():
            tar.members.clear()  # type: ignore[attr-defined]
            # A pax header overrides the size, and tarfile would follow a negative one in circles.
            if header.size < 0 or tar.offset < header.offset_data:
                raise ArchiveError(IMPOSSIBLE_SIZE)
            yield header, tar.offset
    except (tarfile.TarError, ValueError, RecursionError) as error:
        is_cut = "unexpected end" in str(error) or "empty" in str(error)
        raise ArchiveError(TRUNCATED if is_cut else f"is damaged: {error}") from None
    reader.seek(tar.offset)
    if reader.read(tarfile.BLOCKSIZE) != tarfile.NUL * tarfile.BLOCKSIZE:
        raise ArchiveError(f"is damaged at byte {tar.offset:,}")


def list_tar(file: File, reader: Reader, on_file: Callable[[int], None]) -> list[Row]:
    """`on_file` hears where each file starts, before it is read."""
    rows: list[Row] = []
    files: dict[bytes, Row] = {}
    unpacked = 0
    for header, end in _headers(reader):
        row = Row(_as_bytes(header.name), header.mode & 0o777, _time_of(header))
        if header.isdir() or (header.isreg() and header.name.endswith("/") and not header.size):
            row.mode |= stat.S_IFDIR
        elif header.issym():
            row.mode, row.detail = stat.S_IFLNK | 0o777, _as_bytes(header.linkname)
        elif header.islnk():
            if first := files.get(plain_name(_as_bytes(header.linkname))):
                same = first.size, first.start, first.length, first.detail
                row = Row(row.name, first.mode, first.modified, *same)
        elif header.isreg():
            row.mode, row.size = row.mode | stat.S_IFREG, header.size
            row.start, row.length = header.offset_data, header.size
            if header.issparse():
                row.start, row.length, row.detail = header.offset, end - header.offset, SPARSE
            unpacked += header.size
            on_file(row.start)
        elif header.type == b"M":
            raise ArchiveError("is a later part of a multi-volume archive")
        elif header.type == b"D":  # a directory, in an incremental archive
            row.mode |= stat.S_IFDIR
        elif header.type == b"V":  # a label
            continue
        if stat.S_IFMT(row.mode) in (stat.S_IFREG, stat.S_IFLNK):
            files[plain_name(row.name)] = row
        rows.append(row)
        refuse_if_too_much(file, len(rows), max(unpacked, end))
    return rows


def _time_of(header: tarfile.TarInfo) -> int:
    """A header can hold any number, or even "nan"."""
    return int(max(-LATEST, min(LATEST, header.mtime)))


def has_more_after_its_end(reader: Reader) -> bool:
    """Raises ArchiveError if the end is only the start of a hole, as an unfinished download has."""
    end = reader.tell() - tarfile.BLOCKSIZE
    if any(reader.read(PADDING_LOOKED_AT)):
        return True
    rest = reader.read(MOST_PADDING)
    if len(rest) == MOST_PADDING or any(rest):
        raise ArchiveError(f"is incomplete or damaged: it has a hole of zeros at byte {end:,}")
    return False


def read_sparse(member: Reader, start: int, size: int) -> bytes:
    tar = _open(member)
    content = cast(IO[bytes], tar.extractfile(cast(tarfile.TarInfo, tar.next())))
    content.seek(start)
    return content.read(size)


def _as_bytes(name: str) -> bytes:
    return name.encode("utf-8", "surrogateescape")
