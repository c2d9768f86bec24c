"""Finds what earlier jobs left, and borrows what other jobs on the node have.

Whatever is found here is unverified: its checksum is tested when it is first used.
"""

import os
import threading
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from milkweed import pump
from milkweed.layout import Place
from milkweed.session import now_ms
from milkweed.store.copies import Copies
from milkweed.store.ledger import LedgerReader, open_ledger, rewrite_ledger
from milkweed.store.slot import FANS, Slot

LOOK_AGAIN_MS, LOOK_FOR_NEIGHBOURS_MS = 20, 250
MAX_LENDERS = 255


def recover(copies: Copies) -> None:
    copies.catalog.places[:] = 0
    for tier, shelf in enumerate(copies.shelves):
        pieces, records = LedgerReader(shelf.slot, copies.catalog.view).news()
        new = copies.catalog.places[pieces] == 0
        pieces, records = pieces[new], records[new]
        present = _delete_strays(shelf.slot, records["name"]["version"])
        pieces, records = pieces[present], records[present]
        copies.catalog.checksums[pieces] = records["checksum"]
        copies.catalog.places[pieces] = tier + 1 | Place.UNVERIFIED
        shelf.shelving.used = sum(map(copies.cost_of, pieces.tolist()))
        rewrite_ledger(shelf.slot, records)
        with suppress(OSError):
            shelf.shelving.ledger = open_ledger(shelf.slot)


def _delete_strays(slot: Slot, versions: NDArray[np.uint64]) -> NDArray[np.bool_]:
    """Delete half-written and outdated copies. Returns which of the versions have a file."""
    present = np.zeros(len(versions), bool)
    for fan in FANS:
        if names := slot.names_in(fan):
            found = np.array([int(name[16:32], 16) for name in names], np.uint64)
            wanted = np.isin(found, versions) & np.array([len(name) == 32 for name in names])
            for index in np.flatnonzero(~wanted).tolist():
                slot.unlink(f"{fan}/{names[index]}")
            present |= np.isin(versions, found[wanted])
    return present


class Lenders:
    """The node's other slots. Their copies become ours by a hard link, which costs no room."""

    def __init__(self, copies: Copies) -> None:
        self._copies = copies
        self.by_piece = np.zeros(len(copies.catalog.pieces), np.uint8)  # counted from 1
        self._checksums = np.zeros(len(copies.catalog.pieces), np.uint64)
        self._readers: list[tuple[int, LedgerReader]] = []
        self._lock = threading.Lock()
        copies.store.lenders = pump.as_bytes(self.by_piece)

    def look(self) -> None:
        store = self._copies.store
        if now_ms() < store.lenders_known_until:
            return
        with self._lock:
            if now_ms() < store.lenders_known_until:
                return
            for tier, shelf in enumerate(self._copies.shelves):
                known = [reader.slot.path.name for t, reader in self._readers if t == tier]
                for slot in shelf.neighbours(known):
                    if len(self._readers) < MAX_LENDERS:
                        self._readers.append((tier, LedgerReader(slot, self._copies.catalog.view)))
                    else:
                        slot.close()
            for index, (_, reader) in enumerate(self._readers, 1):
                pieces, records = reader.news()
                self._checksums[pieces], self.by_piece[pieces] = records["checksum"], index
            pause = LOOK_AGAIN_MS if self._readers else LOOK_FOR_NEIGHBOURS_MS
            store.lenders_known_until = now_ms() + pause

    def tier_of(self, piece: int) -> int | None:
        return self._readers[self.by_piece[piece] - 1][0] if self.by_piece[piece] else None

    def from_idle_slots(self) -> NDArray[np.intp]:
        """Pieces to borrow at once, before their slot gives way."""
        idle = []
        for index, (_, reader) in enumerate(self._readers, 1):
            with suppress(OSError), reader.slot.if_idle() as is_idle:
                idle += [index] * is_idle
        return np.flatnonzero(np.isin(self.by_piece, idle))

    def borrow(self, piece: int, tier: int) -> bool:
        if self.tier_of(piece) != tier:
            return False
        lender = self._readers[self.by_piece[piece] - 1][1].slot
        self.by_piece[piece] = 0
        shelf, name = self._copies.shelves[tier], self._copies.name_of(piece)
        cost = self._copies.cost_of(piece)
        if not shelf.reserve(cost):
            return False
        try:
            os.link(
                name,
                name,
                src_dir_fd=lender.descriptor,
                dst_dir_fd=shelf.slot.descriptor,
                follow_symlinks=False,
            )
        except OSError:
            shelf.release(cost)
            return False
        place = tier + 1 | Place.UNVERIFIED
        pump.record_copy(self._copies.store, piece, int(self._checksums[piece]), place)
        return True
