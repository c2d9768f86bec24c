"""A node that comes late starts from a copy of another node's catalog."""

import ctypes
from collections.abc import Callable

import numpy as np

from milkweed.abi import pump
from milkweed.abi.layout import Extent, Mark
from milkweed.catalog.mapped import Catalog
from milkweed.catalog.tables import COUNTED_BY

GROWING = ("entries", "names", "members", "units", "pieces")
# These are copied at once, so that they agree with each other.
CHANGING = ("directories", "generations", "marks")
LASTING_MARKS = Mark.SETTLED | Mark.OUTDATED | Mark.DISPLACED | Mark.LATE
HEAD = ctypes.sizeof(Extent) + 4


class Snapshot:
    """The catalog as it is now, as one run of bytes. It must not grow while this is made."""

    def __init__(self, catalog: Catalog) -> None:
        tables = catalog.tables
        self._parts = [
            *(tables.in_use(name).view(np.uint8).data for name in GROWING),
            *(memoryview(tables.in_use(name).tobytes()) for name in CHANGING),
        ]
        head = bytes(tables.extent) + int(catalog.trust.generation).to_bytes(4, "little")
        self._parts.insert(0, memoryview(head))

    def read(self, offset: int, most: int) -> bytes:
        """Returns the bytes at that offset, as far as the end of their table."""
        for part in self._parts:
            if offset < len(part):
                return bytes(part[offset : offset + most])
            offset -= len(part)
        return b""


def load_snapshot(catalog: Catalog, read: Callable[[int], bytes]) -> None:
    """Fills a catalog that is empty. It stays so if `read`, which gets an offset, raises."""
    head, tables = read(0), catalog.tables
    theirs = Extent.from_buffer_copy(head)
    if theirs.entry_count <= 1:
        return
    catalog.make_room(theirs, spare_cells=tables.extent.cell_count)  # Shims read the old cells.
    offset = HEAD
    try:
        for name in (*GROWING, *CHANGING):
            table = tables.whole(name)[: getattr(theirs, COUNTED_BY[name])].view(np.uint8)
            while len(table):
                content = np.frombuffer(read(offset), np.uint8)
                table[: len(content)] = content
                table, offset = table[len(content) :], offset + len(content)
    except BaseException:
        tables.whole("generations")[1 : theirs.entry_count] = 0
        tables.whole("marks")[: theirs.entry_count] = 0
        raise
    tables.whole("marks")[: theirs.entry_count] &= LASTING_MARKS
    for field in ("checks", "files_used", "subdirectories_used"):
        tables.whole("directories")[field][: theirs.directory_count] = 0
    catalog.trust.generation = int.from_bytes(head[-4:], "little") + 1
    for field in {*COUNTED_BY.values(), "device_count", "first_scanned_at"}:
        setattr(tables.extent, field, getattr(theirs, field))
    pump.rebuild_cells(catalog.view, theirs.cell_count)
