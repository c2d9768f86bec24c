"""The catalog's file: tables at fixed places in it, which take room only as they grow.

The agent maps all of it once, so no array ever moves. Shims map only the rows within `Extent.reach`.
Shims write some tables at any time, and `np.flatnonzero` fails on an array that changes under it. So
give it a comparison, such as `table != 0`, which is a copy.
"""

import ctypes
import mmap
import os
import resource
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from milkweed.abi import pump
from milkweed.abi.layout import (
    CELLS_A_ROW,
    LEAST_REACH,
    NAME_BYTES_A_ROW,
    SCRATCH_TABLES,
    Extent,
    Session,
    View,
)
from milkweed.errors import CannotCacheError

MOST_ROWS = 1 << 28
SHARE_OF_ADDRESS_SPACE = 4  # Under `ulimit -v`, the mapping takes a quarter of the address space.
ROWS_AT_ONCE = 4096  # Tables are allocated this many rows ahead.
# Each table, and the field of `Extent` that says how much of it is in use
COUNTED_BY = {
    **dict.fromkeys(("entries", "generations", "marks", "uses", "hits", "earlier"), "entry_count"),
    **dict.fromkeys(("pieces", "copy_tiers", "checksums", "waypoints"), "piece_count"),
    **dict.fromkeys(("units", "shortcuts", "pins"), "unit_count"),
    "directories": "directory_count",
    "members": "member_count",
    "names": "names_size",
}


class Tables:
    def __init__(self, path: Path, session: Session) -> None:
        """Makes the file, or finds it as a dead agent left it."""
        self.extent: Extent = session.catalog
        self.capacity: int = self.extent.capacity or _capacity_allowed()
        self.view = View(ctypes.pointer(session), ctypes.pointer(self.extent))
        size = pump.view_tables(self.view, None, self.capacity)
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        os.ftruncate(self._descriptor, size)
        self._file = np.frombuffer(mmap.mmap(self._descriptor, size), np.uint8)
        pump.view_tables(self.view, self._file.ctypes.data, self.capacity)
        self.extent.capacity = self.capacity
        self._whole = {name: self._array(name, self.capacity) for name in COUNTED_BY}
        self._whole["names"] = self._array("names", self.capacity * NAME_BYTES_A_ROW)
        self._whole["cells"] = self._array("cells", self.capacity * CELLS_A_ROW)
        scratch = self._array("scratch", self.capacity * SCRATCH_TABLES)
        self._scratch, self._scratch_taken = np.split(scratch, SCRATCH_TABLES), 0
        self._allocated: dict[int, int] = {}  # bytes, by where the table starts
        self.make_room(self.extent)
        for table in self._scratch:
            table[: _rows_in(self.extent)] = 0
        self.in_use("waypoints")[:] = 0  # they name descriptors of the last agent

    def _array(self, name: str, length: int) -> NDArray[Any]:
        pointer = getattr(self.view, name)
        kind = np.dtype(np.uint8 if name == "names" else pointer._type_)
        start = ctypes.addressof(pointer.contents) - self._file.ctypes.data
        return np.frombuffer(self._file, kind, length, start)

    def whole(self, name: str) -> NDArray[Any]:
        """Returns a table with the rows that are still to come, which must not be touched."""
        return self._whole[name]

    def in_use(self, name: str) -> NDArray[Any]:
        return self._whole[name][: getattr(self.extent, COUNTED_BY[name])]

    def take_scratch(self) -> NDArray[np.uint8]:
        """Returns a whole table of zeros, with a byte for each entry, piece or unit."""
        self._scratch_taken += 1
        return self._scratch[self._scratch_taken - 1]

    def make_room(self, needed: Extent) -> None:
        """Allocates the rows, since touching a hole in a mapped file on a full disk is SIGBUS."""
        rows = max(
            _rows_in(needed),
            needed.member_count,
            -(-needed.names_size // NAME_BYTES_A_ROW),
            2 * needed.cell_count // CELLS_A_ROW,
        )
        if rows > self.capacity or needed.names_size == 0xFFFF_FFFF:
            raise CannotCacheError(
                f"the list of files is full, at {self.extent.entry_count:,} names"
            )
        try:
            for name, field in COUNTED_BY.items():
                self._allocate(self._whole[name], getattr(needed, field))
            self._allocate(self._whole["cells"], 2 * needed.cell_count)
            for table in self._scratch:
                self._allocate(table, _rows_in(needed))
        except OSError as error:
            raise CannotCacheError(
                f"the list of files has no room to grow ({error.strerror})"
            ) from None
        if self.extent.reach:
            self.extent.reach = max(self.extent.reach, 1 << (rows - 1).bit_length())

    def _allocate(self, table: NDArray[Any], rows: int) -> None:
        start = table.ctypes.data - self._file.ctypes.data
        had = self._allocated.get(start, 0)
        if rows * table.itemsize > had:
            size = min(rows + ROWS_AT_ONCE, len(table)) * table.itemsize
            os.posix_fallocate(self._descriptor, start + had, size - had)
            self._allocated[start] = size


def _rows_in(extent: Extent) -> int:
    return int(max(extent.entry_count, extent.piece_count))


def _capacity_allowed() -> int:
    row = pump.view_tables(View(), None, 1)
    address_space, file_size = (
        resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_FSIZE)
    )
    limits = [address_space // SHARE_OF_ADDRESS_SPACE, file_size]
    rows = min([MOST_ROWS, *(limit // row for limit in limits if limit >= 0)])
    if rows < LEAST_REACH:
        raise CannotCacheError("the limit on file sizes or on memory leaves no room to list files")
    return 1 << int(rows).bit_length() - 1
