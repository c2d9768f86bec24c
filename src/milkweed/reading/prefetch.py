"""Fills pieces that are likely to be read soon."""

import random
from collections.abc import Callable
from contextlib import closing

from milkweed.abi.layout import SMALL_FILE, Flag
from milkweed.base.threads import Workers
from milkweed.catalog import Catalog, is_seldom_read
from milkweed.pool import NOBODY, Peers, Placer, Served
from milkweed.reading.backlog import Backlog
from milkweed.reading.packed import PackedUnits
from milkweed.reading.plan import Need
from milkweed.reading.source_reader import SourceReader
from milkweed.store import Copies, Window

LOCATING_SECONDS = 4.5
FETCHES_AT_ONCE = 16


class Prefetch:
    """Fetches ahead of the readers. Each unit is queued once, which `queued` records."""

    def __init__(
        self,
        catalog: Catalog,
        source: SourceReader,
        placer: Placer,
        copies: Copies,
        peers: Peers,
        window: Window,
        read: Callable[[Need, int], Served],
        queued: memoryview,
    ) -> None:
        self._catalog, self._source, self._placer, self._copies = catalog, source, placer, copies
        self._me, self._window, self._read, self._queued = peers.me, window, read, queued
        self.packed = PackedUnits(catalog, source.sources, placer, copies, peers, self._fill_each)
        self._backlog = Backlog(source.throttle, self._fill_unless_in_memory)

    def rest_of_unit(self, piece: int) -> None:
        unit = self._catalog.unit_of(piece)
        if (
            not self._queued[unit]
            and self._placer.is_holder(unit)
            and not self._is_left_in_memory(piece)
        ):
            self._queued[unit] = True
            pieces = self._catalog.pieces_of(unit)
            if self._source.is_packed(piece) and not self._catalog.flags_of(piece) & Flag.HUGE:
                # They come in one read, so the reader waits: a backlog would hold them in memory.
                return self._fetch(pieces)
            if len(pieces) > 1 and is_seldom_read(self._catalog, self._catalog.entry_of(piece)):
                return None
            self._backlog.add(range(piece + 1, pieces.stop))
            self._backlog.add(range(pieces.start, piece))

    def _is_left_in_memory(self, piece: int) -> bool:
        return self._source.residence.is_in_memory and self._source.is_plain(piece)

    def _fill_unless_in_memory(self, pieces: range) -> None:
        if self._is_left_in_memory(pieces.start):
            self._queued[self._catalog.unit_of(pieces.start)] = False
        else:
            self._fetch(pieces)

    def add_chunk(self, chunk: int) -> None:
        """Queues a chunk that a reader in order is about to come to."""
        self._backlog.add(range(chunk, chunk + 1))

    def _fetch(self, pieces: range) -> None:
        """Fills what is pinned here, and brings a peer's chunk to a tier or the window."""
        piece, unit = pieces.start, self._catalog.unit_of(pieces.start)
        [holder] = self._placer.locate([unit], LOCATING_SECONDS)
        if holder == self._me:
            self.fill(pieces)
        elif holder not in (None, NOBODY) and self._catalog.is_chunk(piece):
            has_room = self._placer.reserve_spare(unit)
            is_for_the_window = not has_room and self._window.can_take_a_chunk_ahead()
            self._read(Need.SCAN if is_for_the_window else Need.KEEP, piece).discard()

    def fill(self, pieces: range) -> None:
        """Fills pieces of one unit that is pinned here, and returns when they are there."""
        if self._source.is_packed(pieces.start):
            self.packed.fill(self._catalog.unit_of(pieces.start))
        else:
            self._fill_each(pieces)

    def _fill_each(self, pieces: range) -> None:
        piece = pieces.start
        while (piece := self._source.fill_plain_files(range(piece, pieces.stop))) < pieces.stop:
            if not self._copies.is_ready(piece) and not self._copies.is_locked(piece):
                self._read(Need.AHEAD, piece).discard()
            piece += 1

    def fetch_files(self, entries: list[int], start_whole_copy: Callable[[int], object]) -> None:
        """Brings files that the job is about to open one by one. Each node has its own order."""

        def fetch(piece: int) -> None:
            if self._catalog.is_whole_huge_file(piece):
                start_whole_copy(piece)
            else:
                self._read(Need.KEEP, piece).discard()

        wholes = map(self._catalog.whole_piece, entries)
        pieces = [piece for piece in wholes if not self._copies.has(piece)]
        random.shuffle(pieces)
        pieces.sort(key=lambda piece: self._catalog.size_of(piece) < SMALL_FILE)
        with closing(Workers(FETCHES_AT_ONCE)) as workers:
            workers.map(fetch, pieces)
