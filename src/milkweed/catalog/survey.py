"""A survey: what one scan has found, as flat arrays that mirror the file system from "/" down."""

import ctypes
from typing import Any

import numpy as np
from numpy.typing import NDArray

from milkweed.abi import pump
from milkweed.abi.layout import CATALOG_FORMAT, Entry, Extent, Piece, SurveyHeader, Unit, View
from milkweed.catalog.entries import EntryTable
from milkweed.catalog.soundness import is_sound
from milkweed.catalog.units import PIECE, UNIT
from milkweed.errors import CannotCacheError
from milkweed.sources.folder import ENTRY

HEADER = ctypes.sizeof(SurveyHeader)
CELL = np.dtype(np.uint32)


class Survey(EntryTable):
    def __init__(self, content: memoryview, is_ours: bool = False) -> None:
        """Raises CannotCacheError if it has come damaged from a disk or a peer."""
        if not is_ours and not _is_whole(content):
            raise CannotCacheError("a listing of the dataset is damaged")
        self.content, header = content, SurveyHeader.from_buffer_copy(content)
        self.id: int = header.checksum
        self.scanned_at: int = header.scanned_at
        self.entries, units, pieces, _, names = _tables_in(content)
        if not is_ours and not is_sound(self.entries, units, pieces, names):
            raise CannotCacheError("a listing of the dataset is damaged")
        super().__init__(view_of(content))


def checksum_of_survey(content: memoryview) -> int:
    rest = np.frombuffer(content, np.uint8, offset=SurveyHeader.checksum.size)
    return int(pump.checksum_of(rest.ctypes.data, len(rest)))


def view_of(content: memoryview) -> View:
    """Returns a view, which is good for as long as the content is."""
    entries, units, pieces, _, names = _tables_in(content)
    extent = Extent(entry_count=len(entries), unit_count=len(units), piece_count=len(pieces))
    return View(
        catalog=ctypes.pointer(extent),
        entries=entries.ctypes.data_as(ctypes.POINTER(Entry)),
        units=units.ctypes.data_as(ctypes.POINTER(Unit)),
        pieces=pieces.ctypes.data_as(ctypes.POINTER(Piece)),
        names=names.ctypes.data_as(ctypes.POINTER(ctypes.c_char)),
    )


def _shapes(header: SurveyHeader) -> list[tuple[np.dtype[Any], int]]:
    return [
        (ENTRY, header.entry_count),
        (UNIT, header.unit_count),
        (PIECE, header.piece_count),
        (CELL, header.cell_count),
        (np.dtype(np.uint8), header.names_size),
    ]


def _tables_in(content: memoryview) -> list[NDArray[Any]]:
    tables, at = [], HEADER
    for kind, count in _shapes(SurveyHeader.from_buffer_copy(content)):
        tables.append(np.frombuffer(content, kind, count, at))
        at += tables[-1].nbytes
    return tables


def _is_whole(content: memoryview) -> bool:
    if len(content) < HEADER:
        return False
    header = SurveyHeader.from_buffer_copy(content)
    size = HEADER + sum(kind.itemsize * count for kind, count in _shapes(header))
    is_known = 1 <= header.version <= CATALOG_FORMAT
    return is_known and len(content) == size and header.checksum == checksum_of_survey(content)
