"""Lists and reads the files of a SquashFS image, of version 4.

The libraries that do this are under the AGPL or no longer kept, and neither says where a file lies.
"""

import stat
import struct
from collections.abc import Iterator
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

from milkweed.abi.layout import CHUNK_SIZE, PATH_SIZE
from milkweed.sources.archive import compression
from milkweed.sources.archive.files import ArchiveError
from milkweed.sources.archive.index import Row, refuse_if_too_much
from milkweed.sources.archive.reader import Reader, ReadRange
from milkweed.sources.interface import File

SUPERBLOCK = struct.Struct("<4xI4xIIHH4xH2xQQ16xQQQ8x")
INODE = struct.Struct("<HH4xI4x")  # its kind, mode and time
# These follow INODE. Each kind has a short form and an extended one.
DIRECTORIES = {1: struct.Struct("<I4xHH"), 8: struct.Struct("<4xII6xH")}
FILES = {2: struct.Struct("<IIII"), 9: struct.Struct("<QQ12xII4x")}
LINKS, LINK = (3, 10), struct.Struct("<4xI")
RUN = struct.Struct(
    "<II4x"
)  # of a directory's entries: their count less one, and their inodes' block
ENTRY = struct.Struct("<H4xH")  # its inode's offset, and the length of its name less one
FRAGMENT = struct.Struct("<QI4x")  # a block that holds the ends of several files
METADATA_BLOCK, USUAL_ENTRY = 8192, 32
NO_FRAGMENT = 0xFFFF_FFFF
PLAIN_METADATA, PLAIN_DATA = 1 << 15, 1 << 24  # flags in a block's stored size
LZO = 3
MEMBER_COST = 256  # each counts as that many bytes, or a tiny image could hold millions
NONSENSE = "is damaged: its tables make no sense"


class Layout(NamedTuple):
    """What it takes to read a file, beside the start of its blocks."""

    compressor: int
    block_log: int
    # The stored sizes of its blocks are in the inode table, from this block and offset on.
    sizes_block: int
    sizes_offset: int
    fragment_start: int = 0
    fragment_size: int = 0  # 0 if it has no fragment
    fragment_offset: int = 0

    def __bytes__(self) -> bytes:
        return b"%x,%x,%x,%x,%x,%x,%x" % self

    @classmethod
    def parse(cls, detail: bytes) -> "Layout":
        return cls(*[int(number, 16) for number in detail.split(b",")])

    def count_of_blocks(self, size: int) -> int:
        return size >> self.block_log if self.fragment_size else -(-size >> self.block_log)


def _unpack(compressor: int, stored: bytes, is_plain: int, most: int) -> bytes:
    with compression.refusing_damage():
        return stored if is_plain else compression.unpack_block(compressor, stored, most)


def _read_metadata(reader: Reader, compressor: int) -> bytes:
    """Returns the next block of a table."""
    header = int.from_bytes(reader.read(2), "little")
    if not (size := header & ~PLAIN_METADATA) or len(stored := reader.read(size)) < size:
        raise ArchiveError(NONSENSE)
    return _unpack(compressor, stored, header & PLAIN_METADATA, METADATA_BLOCK)


def list_squashfs(file: File, read_range: ReadRange) -> list[Row]:
    try:
        return _Lister(file, read_range).rows()
    except (struct.error, KeyError, IndexError):
        raise ArchiveError(NONSENSE) from None


class _Lister:
    """The tables of inodes, directories and fragments, which are unpacked as far as they are needed."""

    def __init__(self, file: File, read_range: ReadRange) -> None:
        fields = SUPERBLOCK.unpack(read_range(0, min(SUPERBLOCK.size, file.size)))
        inodes, block_size, fragments, self._compressor, self._block_log, version = fields[:6]
        self._root, self._used, self._inodes, self._directories, fragment_table = fields[6:]
        if version != 4:
            raise ArchiveError(f"is a SquashFS image of version {version}, and only 4 can be read")
        if self._compressor == LZO:
            raise ArchiveError("is compressed with lzo: make it with `mksquashfs -comp zstd`")
        if self._used > file.size:
            raise ArchiveError(f"is truncated: it has {file.size:,} of its {self._used:,} bytes")
        refuse_if_too_much(file, max(inodes, fragments), 0)
        if not 12 <= self._block_log <= 20 or block_size != 1 << self._block_log:
            raise ArchiveError(NONSENSE)
        self._file, self._reader = file, Reader(read_range, self._used)
        blocks = -(-fragments * FRAGMENT.size // METADATA_BLOCK)
        self._reader.seek(fragment_table)
        self._fragment_blocks = struct.unpack(f"<{blocks}Q", self._reader.read(8 * blocks))
        self._reader.seek(self._inodes)
        self._tables = bytearray()
        self._starts: dict[int, int] = {}  # where each block of the image begins in `_tables`
        self._listed = 0  # the bytes of all directories so far

    def _unpack_more(self) -> None:
        self._starts[self._reader.tell()] = len(self._tables)
        self._tables += _read_metadata(self._reader, self._compressor)
        refuse_if_too_much(self._file, 0, len(self._tables))

    def _find(self, block: int, offset: int) -> int:
        while self._reader.tell() <= block < self._used:
            self._unpack_more()
        return self._starts[block] + offset

    def _take(self, at: int, size: int) -> bytes:
        while len(self._tables) < at + size:
            self._unpack_more()
        return bytes(self._tables[at : at + size])

    def rows(self) -> list[Row]:
        rows, unpacked = [], 0
        files: dict[tuple[int, int], Row] = {}  # by inode, for their hard links
        waiting = [(b"", self._inodes + (self._root >> 16), self._root & 0xFFFF)]
        while waiting:
            name, block, offset = waiting.pop()
            at = self._find(block, offset) + INODE.size
            kind, mode, modified = INODE.unpack(self._take(at - INODE.size, INODE.size))
            row = Row(name, mode & 0o777, modified)
            if first := files.get((block, offset)):
                row = Row(
                    name, first.mode, modified, first.size, first.start, first.length, first.detail
                )
            elif kind in FILES:
                self._describe_file(row, kind, at, block, offset + INODE.size)
                files[block, offset], unpacked = row, unpacked + row.size
            elif kind in DIRECTORIES:
                row.mode |= stat.S_IFDIR
                if len(name) < PATH_SIZE:  # a longer one is left out, with all below it
                    waiting += self._entries(name, kind, at)
            elif kind in LINKS:
                [size] = LINK.unpack(self._take(at, LINK.size))
                row.mode |= stat.S_IFLNK
                row.detail = self._take(at + LINK.size, min(size, PATH_SIZE))
            elif not 0 < kind < 15 or not name:
                raise ArchiveError(NONSENSE)
            rows.append(row)
            refuse_if_too_much(
                self._file, (count := len(rows) + len(waiting)), unpacked + count * MEMBER_COST
            )
        return rows

    def _entries(self, path: bytes, kind: int, at: int) -> Iterator[tuple[bytes, int, int]]:
        """Yields the path of each entry of a directory, and its inode's block and offset."""
        block, size, offset = DIRECTORIES[kind].unpack(self._take(at, DIRECTORIES[kind].size))
        if kind != 1:
            block, size = size, block
        if (size := size - 3) <= 0:  # three stand for "." and ".."
            return
        refuse_if_too_much(self._file, 0, size // USUAL_ENTRY * MEMBER_COST)
        listing, at = self._take(self._find(self._directories + block, offset), size), 0
        # Directories that share their entries could go round in a circle, or multiply without end.
        self._listed += size
        if self._listed > len(self._tables) - self._starts[self._directories]:
            raise ArchiveError(NONSENSE)
        while at < size:
            count, block = RUN.unpack_from(listing, at)
            at += RUN.size
            for _ in range(count + 1):
                offset, length = ENTRY.unpack_from(listing, at)
                name = listing[at + ENTRY.size : (at := at + ENTRY.size + length + 1)]
                if b"/" in name or at > size:
                    raise ArchiveError(NONSENSE)
                yield path + b"/" + name if path else name, self._inodes + block, offset

    def _describe_file(self, row: Row, kind: int, at: int, block: int, offset: int) -> None:
        form = FILES[kind]
        row.start, *rest = form.unpack(self._take(at, form.size))
        index, fragment_offset, row.size = rest if kind == 2 else (*rest[1:], rest[0])
        refuse_if_too_much(self._file, 0, row.size)
        fragment = (0, 0, 0)
        if index != NO_FRAGMENT:
            table_block, within = divmod(index * FRAGMENT.size, METADATA_BLOCK)
            entry = self._take(
                self._find(self._fragment_blocks[table_block], within), FRAGMENT.size
            )
            fragment = (*FRAGMENT.unpack(entry), fragment_offset)
        layout = Layout(self._compressor, self._block_log, block, offset + form.size, *fragment)
        if count := layout.count_of_blocks(row.size):
            sizes = struct.unpack(f"<{count}I", self._take(at + form.size, 4 * count))
            row.length = sum(size & ~PLAIN_DATA for size in sizes)
            row.start = row.start if row.length else 0  # it is all a hole, and lies nowhere
        else:
            row.start, row.length = layout.fragment_start, layout.fragment_size & ~PLAIN_DATA
        if row.start + row.length > self._used:
            raise ArchiveError(NONSENSE)
        row.mode, row.detail = row.mode | stat.S_IFREG, bytes(layout)


class Image:
    """Reads the files of one image, and remembers the blocks that neighbours have in common."""

    def __init__(self, read_range: ReadRange, size: int) -> None:
        self._read_range, self._size = read_range, size
        self._metadata = lru_cache(256)(self._read_metadata)
        self._sizes = lru_cache(16)(self._read_sizes)
        self._fragment = lru_cache(16)(self._read_fragment)

    def _read(self, start: int, size: int) -> bytes:
        if start + size > self._size or size > 2 * CHUNK_SIZE:
            raise ArchiveError(NONSENSE)
        return self._read_range(start, size)

    def _read_metadata(self, compressor: int, start: int) -> tuple[bytes, int]:
        """Returns a block of a table, and the start of the next."""
        (reader := Reader(self._read, self._size, largest_block=METADATA_BLOCK + 2)).seek(start)
        return _read_metadata(reader, compressor), reader.tell()

    def _read_sizes(self, layout: Layout, count: int) -> tuple[tuple[int, ...], list[int]]:
        """Returns the stored size of each of a file's blocks, and its distance from the first."""
        table, start = bytearray(), layout.sizes_block
        while len(table) < layout.sizes_offset + 4 * count:
            block, start = self._metadata(layout.compressor, start)
            table += block
        sizes = struct.unpack_from(f"<{count}I", table, layout.sizes_offset)
        return sizes, [0, *accumulate(size & ~PLAIN_DATA for size in sizes)]

    def _read_fragment(self, compressor: int, block_log: int, start: int, size: int) -> bytes:
        stored = self._read(start, size & ~PLAIN_DATA)
        return _unpack(compressor, stored, size & PLAIN_DATA, 1 << block_log)

    def read_file(
        self, blocks_start: int, layout: Layout, whole: int, start: int, size: int
    ) -> bytes:
        """Returns a range, of at most a chunk, of a file that has `whole` bytes."""
        log, count, parts = layout.block_log, layout.count_of_blocks(whole), []
        first, end = start >> log, -(-(start + size) >> log)
        if blocks := range(first, min(end, count)):
            sizes, at = self._sizes(layout, count)
            stored = self._read(blocks_start + at[first], at[blocks.stop] - at[first])
            for index in blocks:
                block = stored[at[index] - at[first] : at[index + 1] - at[first]]
                wanted, is_plain = min(1 << log, whole - (index << log)), sizes[index] & PLAIN_DATA
                parts.append(
                    _unpack(layout.compressor, block, is_plain, wanted) if block else bytes(wanted)
                )
        if end > count:
            fragment = self._fragment(
                layout.compressor, log, layout.fragment_start, layout.fragment_size
            )
            parts.append(
                fragment[layout.fragment_offset : layout.fragment_offset + whole % (1 << log)]
            )
        if sum(map(len, parts)) != min(end << log, whole) - (first << log):
            raise ArchiveError("is damaged: a block has the wrong size")
        return b"".join(parts)[start - (first << log) :][:size]
