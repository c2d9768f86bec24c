"""A catalog file and the node's tables beside it, as the agent sees them."""

import ctypes
import mmap
import os
import stat
from bisect import bisect_left
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from milkweed.abi import pump
from milkweed.abi.layout import (
    CATALOG_FORMAT,
    CHUNK_SIZE,
    MOST_NAMES,
    NO_ENTRY,
    PATH_SIZE,
    VIRTUAL_DEVICE,
    CatalogHeader,
    Counter,
    Flag,
    Inode,
    Mark,
    Session,
    View,
)
from milkweed.abi.libraries import record_mounts
from milkweed.catalog.build import HEADER, checksum_of_catalog
from milkweed.catalog.soundness import is_sound
from milkweed.catalog.units import PIECE, UNIT
from milkweed.errors import CannotCacheError
from milkweed.sources import Identity
from milkweed.sources.folder import ENTRY


class Catalog:
    def __init__(self, path: Path, session: Session) -> None:
        with open(path, "rb") as file:
            if os.fstat(file.fileno()).st_size < HEADER:
                raise CannotCacheError("the catalog is damaged")
            self.content = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        header = CatalogHeader.from_buffer_copy(self.content)
        parts = (ENTRY, header.entry_count), (UNIT, header.unit_count), (PIECE, header.piece_count)
        size = HEADER + sum(kind.itemsize * count for kind, count in parts)
        if (
            header.version != CATALOG_FORMAT
            or len(self.content) != size + 4 * header.hash_table_size + header.names_size
            or header.checksum != checksum_of_catalog(self.content)
        ):
            raise CannotCacheError("the catalog is damaged")
        self.id: int = header.checksum
        self.entries = np.frombuffer(self.content, ENTRY, header.entry_count, HEADER)
        units_at = HEADER + self.entries.nbytes
        self.units = np.frombuffer(self.content, UNIT, header.unit_count, units_at)
        pieces_at = units_at + self.units.nbytes
        self.pieces = np.frombuffer(self.content, PIECE, header.piece_count, pieces_at)
        hash_table_at = pieces_at + self.pieces.nbytes
        hash_table = np.frombuffer(self.content, np.uint32, header.hash_table_size, hash_table_at)
        self._names_at = hash_table_at + hash_table.nbytes
        names = np.frombuffer(self.content, np.uint8, offset=self._names_at)
        if not is_sound(self.entries, self.units, self.pieces, hash_table, names):
            raise CannotCacheError("the catalog is damaged")
        # Several times quicker to index than an array or a ctypes pointer.
        self._piece_words = self.pieces.view(np.uint32).data
        self.view = View(session=ctypes.pointer(session))
        pump.view_catalog(self.view, np.frombuffer(self.content, np.uint8).ctypes.data)

    @property
    def tables_size(self) -> int:
        return int(self.view.tables_size)

    def count(self, counter: Counter, amount: int) -> None:
        pump.add_to_counter(self.view.session, counter, amount)

    def show_tier_to_shims(self, tier: int, path: Path) -> None:
        self.view.session.contents.tiers[tier].value = os.fsencode(path)

    def map_tables(self, path: Path) -> None:
        """Makes the file, or finds it as a dead agent left it."""
        record_mounts(path.parent)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            os.posix_fallocate(descriptor, 0, self.view.tables_size)
            tables = np.frombuffer(mmap.mmap(descriptor, 0), np.uint8)
        finally:
            os.close(descriptor)
        pump.view_tables(self.view, tables.ctypes.data)

        def table(pointer: Any, length: int) -> NDArray[Any]:
            start = ctypes.addressof(pointer.contents) - tables.ctypes.data
            return np.frombuffer(tables, np.dtype(pointer._type_), length, start)

        self.checksums = table(self.view.checksums, len(self.pieces))
        self.shortcuts = table(self.view.shortcuts, len(self.units))
        self.pins = table(self.view.pins, len(self.units))
        self.copy_tiers = table(self.view.copy_tiers, len(self.pieces))
        self.marks = table(self.view.marks, len(self.entries))
        self.uses = table(self.view.uses, len(self.entries))

    def size_of(self, piece: int) -> int:
        return int(pump.size_of_piece(self.view, piece))

    def unit_of(self, piece: int) -> int:
        return self._piece_words[2 * piece + 1]

    def unit_with_key(self, key: int) -> int | None:
        unit: int = pump.unit_with_key(self.view, key)
        return None if unit == NO_ENTRY else unit

    def entry_of(self, piece: int) -> int:
        return self._piece_words[2 * piece]

    def flags_of(self, piece: int) -> int:
        return int(self.view.entries[self.entry_of(piece)].flags)

    def is_cacheable(self, piece: int) -> bool:
        return not self.flags_of(piece) & Flag.UNCACHED

    def identity_of(self, entry: int) -> Identity:
        it = self.view.entries[entry]
        version = self.after_name(entry) if it.device == VIRTUAL_DEVICE else b""
        ino = pump.inode_to_expect(self.view, entry)
        return Identity(self.path_of(entry), it.size, it.mode, ino, it.mtime, it.ctime, version)

    def ends_of(self, unit: int) -> tuple[Identity, Identity]:
        """Its first file and its last."""
        pieces = self.pieces_of(unit)
        return self.identity_of(self.entry_of(pieces[0])), self.identity_of(
            self.entry_of(pieces[-1])
        )

    def start_of(self, piece: int) -> int:
        """Where in its file."""
        return max(int(pump.part_of_piece(self.view, piece)) - 1, 0) * CHUNK_SIZE

    def pieces_of(self, unit: int) -> range:
        record = self.view.units[unit]
        return range(record.first, record.first + record.count)

    def is_chunk(self, piece: int) -> bool:
        return bool(pump.part_of_piece(self.view, piece))

    def is_whole_huge_file(self, piece: int) -> bool:
        return bool(self.flags_of(piece) & Flag.HUGE) and not self.is_chunk(piece)

    def chunks_from(self, piece: int) -> range:
        """This chunk and the file's later ones; given the whole piece, all of its chunks."""
        entry = self.view.entries[self.entry_of(piece)]
        whole = entry.link + -(-entry.size // CHUNK_SIZE)
        return range(entry.link if piece == whole else piece, whole)

    def whole_piece(self, entry: int) -> int:
        """The piece that is all of a file."""
        it = self.view.entries[entry]
        return self.chunks_from(it.link).stop if it.flags & Flag.HUGE else int(it.link)

    @cached_property
    def huge_files(self) -> list[int]:
        """Their whole pieces."""
        flags = self.entries["flags"] & (Flag.HUGE | Flag.ALIAS)
        return list(map(self.whole_piece, np.flatnonzero(flags == Flag.HUGE).tolist()))

    @cached_property
    def pooled(self) -> NDArray[np.bool_]:
        """By unit: false for whole copies of chunked files, which each node makes for itself,
        and for files that are never cached."""
        pooled = (
            self.entries["flags"][self.pieces["entry"][self.units["first"]]] & Flag.UNCACHED == 0
        )
        pooled[self.pieces["unit"][self.huge_files]] = False
        return np.asarray(pooled)

    def has_changed(self, piece: int) -> bool:
        return bool(self.view.marks[self.entry_of(piece)])

    def path_of(self, entry: int) -> bytes:
        buffer = ctypes.create_string_buffer(PATH_SIZE)
        return bytes(pump.path_of_entry(self.view, entry, buffer) or b"")

    def name_of(self, entry: int) -> bytes:
        it = self.view.entries[entry]
        start = self._names_at + it.name_at
        return self.content[start : start + it.name_length]

    def after_name(self, entry: int) -> bytes:
        """A link's target, or a virtual file's version."""
        it = self.view.entries[entry]
        start = self._names_at + it.name_at + it.name_length + 1
        return self.content[start : self.content.find(b"\0", start)]

    def find(self, path: bytes) -> tuple[int, int]:
        """The entries of a path without links, and of its directory. Either can be NO_ENTRY."""
        entry, parent = 0, NO_ENTRY
        for name in filter(None, path.split(b"/")):
            parent = entry
            entry = NO_ENTRY if parent == NO_ENTRY else self.child(parent, name)
        return entry, parent

    def children(self, parents: range) -> range:
        column = self.entries["parent"]
        return range(bisect_left(column, parents.start, 1), bisect_left(column, parents.stop, 1))

    def is_directory(self, entry: int) -> bool:
        return stat.S_ISDIR(self.view.entries[entry].mode)

    def is_bridge(self, entry: int) -> bool:
        return bool(self.view.entries[entry].flags & Flag.BRIDGE)

    def has_children(self, entry: int) -> bool:
        """Other than those that the job has removed."""
        if not self.is_directory(entry):
            return False
        children = self.children(range(entry, entry + 1))
        rows = slice(children.start, children.stop)
        is_name = self.entries["flags"][rows] & Flag.DOT == 0
        return bool((is_name & (self.marks[rows] & Mark.GONE == 0)).any())

    def names_of_inode(self, inode: Inode, or_changed: bool = False) -> list[int]:
        """Of a file's hard links, only the one that owns its pieces."""
        names = (ctypes.c_uint32 * MOST_NAMES)()
        return list(names[: pump.entries_of_inode(self.view, inode, or_changed, names)])

    def child(self, directory: int, name: bytes) -> int:
        return int(pump.child_named(self.view, directory, name))

    def mark(self, entry: int, mark: int) -> None:
        pump.add_marks(self.view, entry, mark)
        if self.view.entries[entry].flags & Flag.ALIAS:
            pump.add_marks(self.view, self.view.entries[entry].link, Mark.ALTERED)
        if mark & Mark.GONE and self.is_directory(entry):
            level = range(entry, entry + 1)
            while level := self.children(level):
                self.marks[level.start : level.stop] |= Mark.GONE.value
