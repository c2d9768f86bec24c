"""An index lists what is in one archive, and is kept for later jobs on any node."""

import json
import struct
import zlib
from contextlib import suppress
from pathlib import Path

import msgspec

from milkweed.abi.session import digest
from milkweed.base.files import existing_private, make_private, publish
from milkweed.sources.archive.files import ArchiveError, Format, tag_of
from milkweed.sources.interface import KEPT_ENDING, File
from milkweed.sources.kept_files import keep_within_budget, note_use

MOST_MEMBERS = 50_000_000  # of one archive, whose index is made in memory
INDEX_FORMAT = 2
SPARSE = b"sparse"  # the detail of a tar's member whose place includes its headers, with the map
HEADER = struct.Struct("<16sQ")  # the archive's tag, and the size of the index; seek points follow
MOST_RATIO, FREE_OF_RATIO = 200, 1 << 30


class Row(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    """One member."""

    name: bytes  # as the archive has it
    mode: int
    modified: int  # whole seconds since the epoch
    size: int = 0
    # These say where a file is, in the zip, the image or the unpacked tar.
    start: int = 0
    length: int = 0
    detail: bytes = b""  # a link's target, or how a file is stored; empty if just as it is


class Index(msgspec.Struct, array_like=True):
    kind: bytes  # a Format
    rows: list[Row]
    warnings: list[str]  # each follows the archive's name

    def encode(self) -> bytes:
        return zlib.compress(msgspec.msgpack.encode(self), 1)

    @classmethod
    def decode(cls, encoded: bytes) -> "Index":
        return msgspec.msgpack.decode(zlib.decompress(encoded), type=cls)


def refuse_if_too_much(file: File, members: int, unpacked: int) -> None:
    if members > MOST_MEMBERS:
        raise ArchiveError(f"has more than {MOST_MEMBERS:,} members")
    if unpacked > max(MOST_RATIO * file.size, FREE_OF_RATIO):
        raise ArchiveError(
            f"unpacks to more than {MOST_RATIO} times its size: if that is right, unpack it yourself"
        )


def section_size(file: File) -> int:
    """Returns the size of an archive's sections.

    The members that start in one section are spooled on one node, and no unit reaches into two.
    """
    return min(max(file.size // 64, 16 << 20), 256 << 20)


class KeptIndexes:
    """An index for each archive's name. They are labelled as kept catalogs are, for `clean`."""

    def __init__(self, home: Path | None, url: str) -> None:
        self._home, self._url = home, url
        self._unkept_points: dict[bytes, bytes] = {}  # by tag

    def load(self, file: File) -> Index | None:
        for version in (INDEX_FORMAT, 1):
            with suppress(zlib.error, msgspec.DecodeError):
                index = Index.decode(self._read(file, tag_of(file), version, wants_points=False))
                # Version 1 has the same form, but may have a zip's names or a sparse size wrong.
                if version > 1 or not (
                    index.kind == Format.ZIP or any(row.detail == SPARSE for row in index.rows)
                ):
                    return index
        return None

    def seek_points(self, file: File, tag: bytes) -> bytes:
        for version in (INDEX_FORMAT, 1):
            with suppress(zlib.error):
                kept = self._unkept_points.get(tag) or self._read(
                    file, tag, version, wants_points=True
                )
                return zlib.decompress(kept)
        return b""

    def _read(self, file: File, tag: bytes, version: int, wants_points: bool) -> bytes:
        for directory in existing_private(self._home, KEPT_ENDING) if self._home else ():
            path = directory / _name_of(file, version)
            with suppress(OSError, struct.error), open(path, "rb") as kept:
                its_tag, size = HEADER.unpack(kept.read(HEADER.size))
                if its_tag == tag and size <= kept.seek(0, 2):
                    note_use(path)
                    kept.seek(HEADER.size + size * wants_points)
                    return kept.read(-1 if wants_points else size)
        return b""

    def save(self, file: File, encoded: bytes, seek_points: bytes) -> str | None:
        """Returns None, or the reason why the index could not be kept."""
        self._unkept_points[tag_of(file)] = points = zlib.compress(seek_points, 1)
        if not self._home:
            return "there is no pool directory"
        try:
            path = make_private(self._home, KEPT_ENDING) / _name_of(file, INDEX_FORMAT)
            publish(path.with_suffix(".json"), json.dumps([self._url]).encode())
            publish(path, HEADER.pack(tag_of(file), len(encoded)) + encoded + points)
            keep_within_budget(path.parent)
        except OSError as error:
            return f"{self._home}: {error.strerror}"
        del self._unkept_points[tag_of(file)]
        return None


def _name_of(file: File, version: int) -> str:
    return f"catalog-index{version}-{digest(file.name)}"
