"""The catalog: every name that this node knows. It grows by surveys, while shims read it."""

import os
import stat
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from milkweed.abi import pump
from milkweed.abi.layout import (
    CHUNK_SIZE,
    LEAST_REACH,
    NO_ENTRY,
    Counter,
    Extent,
    Flag,
    Mark,
    Session,
    Trait,
)
from milkweed.catalog.entries import EntryTable
from milkweed.catalog.survey import Survey
from milkweed.catalog.tables import Tables
from milkweed.sources import Identity

FIRST_CELLS = 1024


class Growth(NamedTuple):
    """The rows that have been added."""

    entries: range
    pieces: range
    units: range


class _InUse:
    """One of the catalog's tables, as far as it is in use."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, catalog: "Catalog", owner: type) -> NDArray[Any]:
        return catalog.tables.in_use(self._name)


class Catalog(EntryTable):
    """One thread at a time may make it grow; any may read it meanwhile."""

    entries, directories, generations, marks = _InUse(), _InUse(), _InUse(), _InUse()
    uses, hits = _InUse(), _InUse()
    pieces, copy_tiers, checksums = _InUse(), _InUse(), _InUse()
    units, shortcuts, pins = _InUse(), _InUse(), _InUse()

    def __init__(self, path: Path, session: Session) -> None:
        self.tables, self.session = Tables(path, session), session
        self.setup, self.status, self.stats = session.setup, session.status, session.stats
        self.places, self.findings, self.trust = session.places, session.findings, session.trust
        super().__init__(self.tables.view)
        self._extent = self.tables.extent
        if not self._extent.reach:
            self._add_root()
        # A memoryview is several times quicker to index than an array or a ctypes pointer.
        self._piece_words = self.tables.whole("pieces").view(np.uint32).data
        self._pooled, self._is_retired = self.tables.take_scratch(), self.tables.take_scratch()
        self._units_by_key: dict[int, int] = {}
        self._indexed = Extent()
        self.huge_files: list[int] = []  # their whole pieces
        self.pooled_cost = 0

    def _add_root(self) -> None:
        first = Extent(entry_count=1, directory_count=1, names_size=1, cell_count=FIRST_CELLS)
        self.tables.make_room(first)
        root = self.view.entries[0]
        root.mode, root.flags = stat.S_IFDIR, Flag.KNOWN
        self.view.directories[0].traits = Trait.IMMUTABLE if self.setup.is_immutable else 0
        self._extent.entry_count = self._extent.directory_count = self._extent.names_size = 1
        self._extent.cell_count = FIRST_CELLS
        # This comes last, since shims take it to mean that there is a catalog.
        self._extent.reach = LEAST_REACH

    def sizes_of(self, pieces: range) -> NDArray[np.uint64]:
        """Returns the size of each piece, taking all of a huge file's to be full chunks."""
        owners = self.pieces["entry"][pieces.start : pieces.stop]
        is_huge = self.entries["flags"][owners] & Flag.HUGE
        return np.where(is_huge, np.uint64(CHUNK_SIZE), self.entries["size"][owners])

    def withdraw_shortcuts(self, unit: int | None = None) -> None:
        """Has the next read of that unit, or of any, planned afresh."""
        self.shortcuts[slice(None) if unit is None else unit] = 0

    # Growing

    def add(self, survey: Survey, scanned_at: int) -> NDArray[np.uint32]:
        """Returns the catalog's number for each of the survey's entries. Raises CannotCacheError."""
        ids, needed = np.empty(len(survey.entries), np.uint32), Extent()
        pump.match_survey(self.view, survey.view, ids.ctypes.data, needed)
        directories = np.count_nonzero(survey.entries["type"] == stat.S_IFDIR >> 12)
        self.make_room(needed, spare_cells=int(directories))
        if needed.cell_count != self._extent.cell_count:
            pump.rebuild_cells(self.view, needed.cell_count)
        pump.merge_survey(self.view, survey.view, ids.ctypes.data, scanned_at)
        return ids

    def make_room(self, needed: Extent, spare_cells: int = 0) -> None:
        """Sets `needed.cell_count`, for a hash table that stays at most two thirds full."""
        cells = 2 * needed.entry_count + needed.renumbered_count + spare_cells
        needed.cell_count = max(self._extent.cell_count, 1 << (cells * 3 // 2).bit_length())
        self.tables.make_room(needed)

    def rebuild_hash_table(self) -> None:
        """Builds the hash table anew, since an agent may have died while it was adding to it."""
        needed = Extent.from_buffer_copy(self._extent)
        needed.cell_count *= 2  # shims may be searching the present one
        self.tables.make_room(needed)
        pump.rebuild_cells(self.view, needed.cell_count)

    def index_growth(self) -> Growth:
        """Returns what has been added since the last call, and lets it be found by key."""
        growth = Growth(
            *(
                range(getattr(self._indexed, field), getattr(self._extent, field))
                for field in ("entry_count", "piece_count", "unit_count")
            )
        )
        self._indexed = Extent.from_buffer_copy(self._extent)
        rows = slice(growth.units.start, growth.units.stop)
        units = self.units[rows]
        owners = self.pieces["entry"][units["first"]]
        flags = self.entries["flags"][owners]
        is_last = np.append(owners[1:] != owners[:-1], True)[: len(owners)]
        is_whole = is_last & (flags & Flag.HUGE != 0)
        self._pooled[rows] = is_pooled = ~is_whole & (flags & Flag.UNCACHED == 0)
        self.pooled_cost += int(units["cost"][is_pooled].sum())
        self.huge_files = self.huge_files + units["first"][is_whole].tolist()
        self._units_by_key.update(zip(units["key"].tolist(), growth.units, strict=True))
        return growth

    def retire_displaced(self) -> tuple[list[int], list[int]]:
        """Returns the pieces that later versions have displaced since the last call, and the units
        that have no others left."""
        marks = self.marks
        entries = np.flatnonzero(marks & Mark.DISPLACED)
        entries = entries[self._is_retired[entries] == 0]
        self._is_retired[entries] = True
        pieces = [
            piece
            for entry in filter(self.owns_pieces, entries.tolist())
            for piece in range(self.view.entries[entry].link, self.whole_piece(entry) + 1)
        ]
        units = [
            unit
            for unit in dict.fromkeys(map(self.unit_of, pieces))
            if all(marks[self.entry_of(piece)] & Mark.DISPLACED for piece in self.pieces_of(unit))
        ]
        self.pooled_cost -= int(self.units["cost"][units][self.pooled[units]].sum())
        self._pooled[units], gone = False, set(pieces)
        self.huge_files = [piece for piece in self.huge_files if piece not in gone]
        return pieces, units

    # Entries

    def count(self, counter: Counter, amount: int) -> None:
        pump.add_to_counter(self.view.session, counter, amount)

    def show_tier_to_shims(self, tier: int, path: Path) -> None:
        self.places.tiers[tier].value = os.fsencode(path)

    def find(self, path: bytes) -> int | None:
        """Returns the entry of a path that has no links."""
        entry: int = pump.entry_with_hash(self.view, pump.hash_of_path(path))
        return None if entry == NO_ENTRY else entry

    def identity_of(self, entry: int) -> Identity:
        return super().identity_of(entry)._replace(ino=pump.inode_to_expect(self.view, entry))

    def owner_of(self, entry: int) -> int:
        """Returns the one of a file's hard links that has its pieces."""
        it = self.view.entries[entry]
        return int(it.link) if it.flags & Flag.HARD_LINK else entry

    def owns_pieces(self, entry: int) -> bool:
        it = self.view.entries[entry]
        return stat.S_ISREG(it.mode) and it.flags & (Flag.KNOWN | Flag.HARD_LINK) == Flag.KNOWN

    def are_promised(self, ids: NDArray[Any]) -> NDArray[np.bool_]:
        """Returns which entries lie in immutable datasets, or are their top directories."""
        entries = self.entries
        is_directory = entries["mode"][ids] >> 12 == stat.S_IFDIR >> 12
        rows = entries["link"][np.where(is_directory, ids, entries["parent"][ids])]
        promised: NDArray[np.bool_] = self.directories["traits"][rows] & Trait.IMMUTABLE != 0
        return promised

    def members_of(self, directory: int) -> list[int]:
        start = self.view.directories[self.view.entries[directory].link].members >> 32
        return list(self.tables.whole("members")[start:][: self.names_in(directory)].tolist())

    def names_in(self, directory: int) -> int:
        return int(self.view.directories[self.view.entries[directory].link].members & 0xFFFF_FFFF)

    def is_listed(self, entry: int) -> bool:
        it = self.view.entries[entry]
        return stat.S_ISDIR(it.mode) and bool(self.view.directories[it.link].traits & Trait.LISTED)

    def may_copy(self, entry: int) -> bool:
        return bool(pump.may_copy_entry(self.view, entry))

    def mark_as_outdated(self, entry: int) -> None:
        pump.mark_as_outdated(self.view, entry)

    # Pieces and units

    @property
    def pooled(self) -> NDArray[np.bool_]:
        """Says of each unit whether the pool places it. It does not place whole copies, which each
        node makes for itself, nor files that are left out or displaced."""
        return self._pooled[: self._indexed.unit_count].view(np.bool_)

    def unit_with_key(self, key: int) -> int | None:
        unit = self._units_by_key.get(key)
        return unit if unit is not None and self._pooled[unit] else None

    def has_changed(self, piece: int) -> bool:
        return not self.may_copy(self.entry_of(piece))

    def size_of(self, piece: int) -> int:
        return int(pump.size_of_piece(self.view, piece))

    def unit_of(self, piece: int) -> int:
        return self._piece_words[2 * piece + 1]

    def entry_of(self, piece: int) -> int:
        return self._piece_words[2 * piece]

    def flags_of(self, piece: int) -> int:
        return int(self.view.entries[self.entry_of(piece)].flags)

    def is_cacheable(self, piece: int) -> bool:
        return not self.flags_of(piece) & Flag.UNCACHED

    def ends_of(self, unit: int) -> tuple[Identity, Identity]:
        """Returns the unit's first file and its last."""
        pieces = self.pieces_of(unit)
        return self.identity_of(self.entry_of(pieces[0])), self.identity_of(
            self.entry_of(pieces[-1])
        )

    def start_of(self, piece: int) -> int:
        """Returns where the piece starts in its file."""
        return max(int(pump.part_of_piece(self.view, piece)) - 1, 0) * CHUNK_SIZE

    def pieces_of(self, unit: int) -> range:
        record = self.view.units[unit]
        return range(record.first, record.first + record.count)

    def is_chunk(self, piece: int) -> bool:
        return bool(pump.part_of_piece(self.view, piece))

    def is_whole_huge_file(self, piece: int) -> bool:
        return bool(self.flags_of(piece) & Flag.HUGE) and not self.is_chunk(piece)

    def chunks_from(self, piece: int) -> range:
        """Returns this chunk and the file's later ones; given the whole piece, all of its chunks."""
        entry = self.view.entries[self.entry_of(piece)]
        whole = entry.link + -(-entry.size // CHUNK_SIZE)
        return range(entry.link if piece == whole else piece, whole)

    def whole_piece(self, entry: int) -> int:
        """Returns the piece that is all of a file."""
        it = self.view.entries[entry]
        return self.chunks_from(it.link).stop if it.flags & Flag.HUGE else int(it.link)
