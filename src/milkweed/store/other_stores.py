"""Follows the ledgers of the node's other jobs, whose copies can become ours by a hard link.

The copies of an earlier format come the same way, and get their new names by that link.
"""

import random
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from milkweed.abi import pump
from milkweed.abi.layout import NO_ENTRY, STORE_FORMAT, Store
from milkweed.abi.session import now_ms
from milkweed.catalog import Catalog
from milkweed.store.directory import Holding, StoreDirectory
from milkweed.store.disk_share import OtherJobs
from milkweed.store.format_1 import may_be_swapped
from milkweed.store.ledger import LedgerReader, Records, find_in, last_of_each, versions_of
from milkweed.store.tier import OpenTier

# Ledgers are read again this often; with no other job here, more rarely.
LOOK_AGAIN_MS, LOOK_FOR_STORES_MS = 20, 250
MOST_OTHER_STORES = 255  # A piece's byte in `Store.other_stores` can number this many.
# Another job that is making a copy is waited for at most this long.
TURN_SECONDS, TURN_SECONDS_A_BYTE = 2.0, 1 / 50e6


class _OtherStore:
    """Another job's directory, and the copies that its ledger has named so far."""

    def __init__(self, tier: int, directory: StoreDirectory) -> None:
        self.tier, self.directory, self._ledger = tier, directory, LedgerReader(directory)
        self._blocks: list[tuple[Records, NDArray[np.uint64]]] = []  # each with its versions
        self.common_cost = 0  # of its copies that are in our catalog too

    def read_on(self) -> Records:
        """Returns the new records."""
        if len(news := self._ledger.news()):
            block = news
            # Blocks of like size are joined, so that there are only about log N of them.
            while self._blocks and len(self._blocks[-1][0]) <= 2 * len(block):
                block = last_of_each([self._blocks.pop()[0], block])
            self._blocks.append((block, block["name"]["version"].copy()))
        return news

    def has(self, catalog: Catalog, pieces: range) -> NDArray[np.intp]:
        wanted = versions_of(catalog, pieces, self.directory.format)
        found = [find_in(versions, wanted)[0] for _, versions in self._blocks]
        return np.concatenate([np.empty(0, np.intp), *found]).astype(np.intp) + np.intp(
            pieces.start
        )

    def checksum_of(self, catalog: Catalog, piece: int) -> int:
        [wanted] = versions_of(catalog, range(piece, piece + 1), self.directory.format)
        for records, versions in reversed(self._blocks):
            place = versions.searchsorted(wanted)
            if place < len(versions) and versions[place] == wanted:
                return int(records["checksum"][place])
        return 0


class OtherStores:
    def __init__(self, tiers: Sequence[OpenTier], catalog: Catalog, store: Store) -> None:
        self._tiers, self._catalog, self._store = tiers, catalog, store
        self._known: list[_OtherStore] = []
        self._by_piece = catalog.tables.take_scratch()  # in `_known`, counted from 1
        self._lock = threading.Lock()
        store.other_stores = pump.as_bytes(self._by_piece)

    def look_for(self, pieces: range) -> None:
        """Finds other jobs' copies of pieces that are new to the catalog."""
        with self._lock:
            for number, other in enumerate(self._known, 1):
                self._note(other.has(self._catalog, pieces), number)
        self.look()

    def _note(self, pieces: NDArray[Any], number: int) -> None:
        other = self._known[number - 1]
        directory, found = other.directory, np.ascontiguousarray(pieces, np.uint32)
        other.common_cost += self._cost_of(found)
        if directory.format == 1 and len(pieces):
            pieces = pieces[~may_be_swapped(self._catalog, pieces, directory.last_used())]
        self._by_piece[pieces] = number

    def _cost_of(self, pieces: NDArray[np.uint32]) -> int:
        """Returns their cost, without whole copies of huge files, whose chunks are named too."""
        pieces = pieces[~np.isin(pieces, self._catalog.huge_files)] if len(pieces) else pieces
        return int(pump.cost_of_copies(self._catalog.view, pieces.ctypes.data, len(pieces)))

    def exchange_holdings(self, index: int) -> OtherJobs:
        """Says what this job holds on a tier, and returns what the user's other jobs do."""
        tier, job = self._tiers[index], self._catalog.status.job
        tier.directory.say_holding(Holding(job, tier.size, max(tier.state.used, 0)))
        self.look()
        with self._lock:
            said = [(each, each.directory.holding()) for each in self._known if each.tier == index]
            known = list(self._known)
        # Each of a job's own nodes has a size for itself, though containers may share a disk.
        running = [(each, its) for each, its in said if its and its.job != job]
        if not running:
            return OtherJobs()
        held = sum(max(its.used - each.common_cost, 0) for each, its in running)
        largest = max(its.size for _, its in running)
        if held + self._catalog.pooled_cost > min(largest, tier.size):
            # We cannot link to all that we have in common, so the rest takes room too.
            numbers = [known.index(each) + 1 for each, _ in running]
            tiers = self._catalog.copy_tiers
            lacking = np.isin(self._by_piece[: len(tiers)], numbers) & (tiers == 0)
            held += self._cost_of(np.flatnonzero(lacking).astype(np.uint32))
        return OtherJobs(len(running), min(held, sum(its.used for _, its in running)), largest)

    @contextmanager
    def turn_to_make(self, piece: int, index: int) -> Iterator[None]:
        """Waits while another job is making that copy, and then keeps the others waiting."""
        place = int(versions_of(self._catalog, range(piece, piece + 1), STORE_FORMAT)[0]) >> 2
        ours, size = self._tiers[index].directory, self._catalog.size_of(piece)
        deadline = time.monotonic() + TURN_SECONDS + size * TURN_SECONDS_A_BYTE
        while time.monotonic() < deadline:
            ours.mark_as_making(place, True)
            self.look(afresh=True)
            with self._lock:
                if not any(each.directory.is_making(place) for each in self._known):
                    break
            ours.mark_as_making(place, False)
            time.sleep(random.uniform(0.01, 0.05))  # two that came at once must not meet again
        try:
            self.look(afresh=True)
            yield
        finally:
            ours.mark_as_making(place, False)

    def has(self, piece: int, tier: int) -> bool:
        number = self._by_piece[piece]
        return bool(number) and self._known[number - 1].tier == tier

    def look(self, afresh: bool = False) -> None:
        if afresh:
            self._store.other_stores_known_until = 0
        if now_ms() < self._store.other_stores_known_until:
            return
        with self._lock:
            if now_ms() < self._store.other_stores_known_until:
                return
            self._look_for_new_ones()
            for number, other in enumerate(self._known, 1):
                records, view = other.read_on(), self._catalog.view
                pieces, format_ = np.empty(len(records), np.uint32), other.directory.format
                pump.match_records(
                    view, format_, records.ctypes.data, len(pieces), pieces.ctypes.data
                )
                self._note(pieces[pieces != NO_ENTRY], number)
            pause = LOOK_AGAIN_MS if self._known else LOOK_FOR_STORES_MS
            self._store.other_stores_known_until = now_ms() + pause

    def _look_for_new_ones(self) -> None:
        """Opens new directories. Each may take the place of a deleted one, whose name it may have."""
        places = [n for n, each in enumerate(self._known) if each.directory.is_deleted()]
        for index, tier in enumerate(self._tiers):
            kept = (each for n, each in enumerate(self._known) if n not in places)
            names = [each.directory.path.name for each in kept if each.tier == index]
            for directory in tier.other_stores(names):
                if places:
                    numbers = self._by_piece[: len(self._catalog.pieces)]
                    numbers[numbers == (place := places.pop()) + 1] = 0
                    self._known[place].directory.close()
                    self._known[place] = _OtherStore(index, directory)
                elif len(self._known) < MOST_OTHER_STORES:
                    self._known.append(_OtherStore(index, directory))
                else:
                    directory.close()

    def tiers_of(self, pieces: range) -> NDArray[np.uint8]:
        """Returns the tier where another job has each piece, counted from 1; or 0."""
        return np.array([0, *(each.tier + 1 for each in self._known)], np.uint8)[
            self._by_piece[pieces.start : pieces.stop]
        ]

    def of_ended_jobs(self, pieces: range) -> list[int]:
        idle, numbers = [], self._by_piece[pieces.start : pieces.stop]
        if not numbers.any():
            return []
        for number, other in enumerate(self._known, 1):
            with self._lock, suppress(OSError), other.directory.if_idle() as is_idle:
                if is_idle:
                    idle.append(number)
        return list((pieces.start + np.flatnonzero(np.isin(numbers, idle))).tolist())

    def take(self, piece: int, tier: int) -> tuple[StoreDirectory, int] | None:
        """Returns the directory on that tier that has the piece, and its checksum; but only once."""
        if not self.has(piece, tier):
            return None
        number, self._by_piece[piece] = self._by_piece[piece], 0
        with self._lock:
            other = self._known[number - 1]
            return other.directory, other.checksum_of(self._catalog, piece)
