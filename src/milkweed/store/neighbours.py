"""Follows the ledgers of the node's other jobs, whose copies can become ours by a hard link.

The copies of an earlier format come the same way, and get their new names by that link.
"""

import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from milkweed.abi import pump
from milkweed.abi.layout import Store
from milkweed.abi.session import now_ms
from milkweed.catalog import Catalog
from milkweed.store.directory import StoreDirectory
from milkweed.store.format_1 import may_be_swapped
from milkweed.store.ledger import LedgerReader
from milkweed.store.tier import OpenTier

LOOK_AGAIN_MS, LOOK_FOR_NEIGHBOURS_MS = 20, 250
MOST_NEIGHBOURS = 255


class _Neighbour(NamedTuple):
    tier: int
    directory: StoreDirectory
    ledger: LedgerReader


class Neighbours:
    def __init__(self, tiers: Sequence[OpenTier], catalog: Catalog, store: Store) -> None:
        self._tiers, self._catalog, self._store = tiers, catalog, store
        self._known: list[_Neighbour] = []
        self._by_piece = np.zeros(len(catalog.pieces), np.uint8)  # in `_known`, counted from 1
        self._checksums = np.zeros(len(catalog.pieces), np.uint64)
        self._lock = threading.Lock()
        store.neighbours = pump.as_bytes(self._by_piece)

    def look(self) -> None:
        if now_ms() < self._store.neighbours_known_until:
            return
        with self._lock:
            if now_ms() < self._store.neighbours_known_until:
                return
            self._look_for_new_ones()
            for number, neighbour in enumerate(self._known, 1):
                pieces, records = neighbour.ledger.news()
                if neighbour.directory.format == 1 and len(pieces):
                    is_sure = ~may_be_swapped(
                        self._catalog, pieces, neighbour.directory.last_used()
                    )
                    pieces, records = pieces[is_sure], records[is_sure]
                self._checksums[pieces], self._by_piece[pieces] = records["checksum"], number
            pause = LOOK_AGAIN_MS if self._known else LOOK_FOR_NEIGHBOURS_MS
            self._store.neighbours_known_until = now_ms() + pause

    def _look_for_new_ones(self) -> None:
        for index, tier in enumerate(self._tiers):
            names = [each.directory.path.name for each in self._known if each.tier == index]
            for directory in tier.neighbours(names):
                if len(self._known) < MOST_NEIGHBOURS:
                    ledger = LedgerReader(directory, self._catalog.view)
                    self._known.append(_Neighbour(index, directory, ledger))
                else:
                    directory.close()

    def tiers_by_piece(self) -> NDArray[np.uint8]:
        """Counted from 1; 0 where no neighbour has the piece."""
        return np.array([0, *(each.tier + 1 for each in self._known)], np.uint8)[self._by_piece]

    def pieces_of_ended_jobs(self) -> list[int]:
        idle = []
        for number, neighbour in enumerate(self._known, 1):
            with suppress(OSError), neighbour.directory.if_idle() as is_idle:
                idle += [number] * is_idle
        pieces: list[int] = np.flatnonzero(np.isin(self._by_piece, idle)).tolist()
        return pieces

    def take(self, piece: int, tier: int) -> tuple[StoreDirectory, int] | None:
        """Where on that tier the piece's copy is, and its checksum. Each is offered only once."""
        number = self._by_piece[piece]
        if not number or self._known[number - 1].tier != tier:
            return None
        self._by_piece[piece] = 0
        return self._known[number - 1].directory, int(self._checksums[piece])
