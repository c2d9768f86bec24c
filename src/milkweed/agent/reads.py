"""The way of a read that missed: who holds the piece, and where its copy goes."""

import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from milkweed.agent.fills import SOURCE, Fills, Served, Supplier
from milkweed.agent.prefetch import Prefetcher
from milkweed.agent.throttle import Throttle
from milkweed.catalog.mapped import Catalog
from milkweed.errors import TransferError
from milkweed.layout import NOBODY, SMALL_FILE, WINDOW_SAMPLE, Origin, Request, Status, Want
from milkweed.pool.peers import PeerLostError, Peers
from milkweed.pool.placer import Placer
from milkweed.pool.wire import SILENCE

PATIENCE_SECONDS = 4.5  # with lost nodes, in all; time spent waiting for the source does not count
CHUNKS_AHEAD = 4
FIRST_TRUST, MOST_TRUST = 64 << 20, 16 << 30  # bytes of shards loaded whole between two checks
WINDOW_TRIAL = 64  # the latest sampled reads, of which
WINDOW_PAYS = 0.2  # this share must have found their copy there

Result = TypeVar("Result")


class Reads:
    """Raises TransferError, whose status tells the asker what to do instead."""

    def __init__(
        self, catalog: Catalog, fills: Fills, peers: Peers, placer: Placer, throttle: Throttle
    ) -> None:
        self._catalog, self._fills, self._peers, self._placer = catalog, fills, peers, placer
        self._placement = placer.placement
        self._prefetcher = Prefetcher(throttle, self._prefetch)
        self._prefetched = bytearray(len(catalog.units))
        self._loaded_on_trust, self._trust = 0, FIRST_TRUST
        self._window_hits: deque[bool] = deque(maxlen=WINDOW_TRIAL)

    # For this node's shims

    def open(self, piece: int, after_silence: bool = False) -> Served:
        if served := self._already_here(piece):
            return served
        if self._catalog.is_whole_of_chunks(piece):
            raise TransferError(Status.STREAM)

        def from_holder(holder: int) -> Served:
            if not self._has_room(piece) and not self._may_load(piece):
                if served := self._fills.from_window(piece):
                    return served
                raise TransferError(Status.STREAM)
            return self._whole(piece, holder)

        return self.with_holder(piece, from_holder, after_silence)

    def open_whole(self, piece: int) -> Served:
        """For a streamed shard that the program turns out to map, or to read through stdio."""
        self._trust_whole_reads()
        return self._already_here(piece) or self.with_holder(piece, partial(self._whole, piece))

    def _may_load(self, piece: int) -> bool:
        """A job that opens a shard for each sample must not pay for the whole shard each time. We
        see no reads on a copy, so now and then shards are streamed, until one is read through."""
        size = self._catalog.size_of(piece)
        if size < SMALL_FILE or self._catalog.is_in_a_bucket(piece):
            return True
        if self._loaded_on_trust >= self._trust:
            return False
        self._loaded_on_trust += size
        return True

    def _trust_whole_reads(self) -> None:
        if self._loaded_on_trust >= self._trust:
            self._loaded_on_trust, self._trust = 0, min(4 * self._trust, MOST_TRUST)

    def read(self, request: Request) -> Served:
        piece, sequential = request.piece, bool(request.flags & Want.SEQUENTIAL)
        if sequential and self._catalog.is_chunk(piece):
            self._read_ahead(piece)
        elif sequential:
            self._trust_whole_reads()
        if served := self._already_here(piece) or self._fills.from_window(piece):
            return served
        if self._catalog.is_whole_of_chunks(piece):
            raise TransferError(Status.REFUSED)

        def from_holder(holder: int) -> Served:
            if sequential or self._has_room(piece):
                try:
                    return self._whole(piece, holder)
                except TransferError as error:
                    if error.status != Status.STREAM:
                        raise
            if holder in (NOBODY, self._peers.me):
                raise TransferError(Status.FULL)
            supplier = Supplier(holder)
            return self._fills.range_from_peer(piece, supplier, request.offset, request.length)

        return self.with_holder(piece, from_holder)

    def _already_here(self, piece: int, recheck: bool = False) -> Served | None:
        if self._catalog.has_changed(piece):
            raise TransferError(Status.CHANGED)
        self._prefetch_around(piece)
        return self._fills.open_copy(piece, recheck)

    def with_holder(
        self, piece: int, action: Callable[[int], Result], after_silence: bool = False
    ) -> Result:
        """Repeats the action with a new holder if that one is lost, or no longer has the unit.

        `after_silence` says that this read has already waited in vain for one holder.
        """
        unit = self._catalog.unit_of(piece)
        deadline = time.monotonic() + PATIENCE_SECONDS - (SILENCE if after_silence else 0)
        has_lost_one = after_silence
        for _ in range(4):
            [holder] = self._placer.locate([unit], deadline - time.monotonic())
            if holder is None:
                break
            if has_lost_one and holder != NOBODY:
                self._peers.check(holder)  # quicker than a second full silence
            self._set_route(unit, holder)
            try:
                return action(holder)
            except PeerLostError:
                has_lost_one = True
                if time.monotonic() > deadline - 1:
                    break
            except TransferError as error:
                if error.status != Status.MOVED:
                    raise
                if holder != self._peers.me:
                    self._placer.moved(unit, holder)
                self._catalog.routes[unit] = 0
        raise TransferError(Status.REFUSED)

    def _set_route(self, unit: int, holder: int) -> None:
        """Keep a spare copy if there is room; otherwise later reads need not come to Python."""
        if self._placement.room.tier_of(unit) is None and not self._catalog.view.routes[unit]:
            with self._placer.deciding():
                if holder == NOBODY:
                    self._catalog.routes[unit] = NOBODY
                elif not self._placement.room.keep_spare(unit) and holder != self._peers.me:
                    self._catalog.routes[unit] = holder + 1

    def _has_room(self, piece: int) -> bool:
        return self._placement.room.tier_of(self._catalog.unit_of(piece)) is not None

    def _whole(self, piece: int, holder: int) -> Served:
        if holder == self._peers.me:
            return self._pinned(piece)
        if holder == NOBODY:
            return self._unpinned(piece)
        supplier = Supplier(holder)
        served = self._fills.to_disk(piece, supplier) if self._has_room(piece) else None
        if served := served or self._fills.to_window(piece, supplier):
            return served
        raise TransferError(Status.STREAM)

    def _pinned(self, piece: int) -> Served:
        self._prefetch_around(piece)
        if served := self._fills.to_disk(piece, SOURCE):
            return served
        raise TransferError(Status.MOVED)

    def _unpinned(self, piece: int) -> Served:
        """Goes through the arbiter's window, where nodes that read in step share one source read."""
        pays = self._catalog.view.session.contents.window_pays or piece % WINDOW_SAMPLE == 0
        if self._catalog.size_of(piece) < SMALL_FILE and not (pays and self._peers.others):
            raise TransferError(Status.FULL)
        owner = self._placement.arbiters(self._catalog.unit_of(piece))[0]
        if owner == self._peers.me:
            return self._shared(piece)
        try:
            served = self._fills.to_window(piece, Supplier(owner, Want.UNPINNED))
        except TransferError as error:
            if error.status != Status.FULL:
                raise
            served = self._fills.to_window(piece, SOURCE)
        if not served:
            raise TransferError(Status.FULL)
        return served

    def _shared(self, piece: int) -> Served:
        if not (served := self._fills.to_window(piece, SOURCE)):
            raise TransferError(Status.FULL)
        if piece % WINDOW_SAMPLE == 0 and self._peers.others:
            self._window_hits.append(served.origin == Origin.NODE)
            self._catalog.view.session.contents.window_pays = self.window_pays()
        return served

    def window_pays(self) -> bool:
        hits = list(self._window_hits)
        return len(hits) < WINDOW_TRIAL // 8 or sum(hits) >= WINDOW_PAYS * len(hits)

    # For peers

    def supply(self, request: Request) -> Served:
        piece, unit = request.piece, self._catalog.unit_of(request.piece)
        # Two nodes that each take the other for the holder would wait for each other for ever.
        if piece in self._fills.awaited and unit not in self._placement.pinned:
            raise TransferError(Status.REFUSED if request.flags else Status.MOVED)
        if served := self._already_here(piece, bool(request.flags & Want.RECHECKED)):
            return served
        if request.flags & Want.IF_PRESENT:
            raise TransferError(Status.REFUSED)
        if unit in self._placement.pinned:
            return self._pinned(piece)
        if request.flags & Want.UNPINNED:
            return self._shared(piece)
        with self._placer.deciding() as outbox:
            outbox += self._placement.release(unit)
        raise TransferError(Status.MOVED)

    # Ahead of need

    def _prefetch_around(self, piece: int) -> None:
        unit = self._catalog.unit_of(piece)
        if not self._prefetched[unit] and unit in self._placement.pinned:
            self._prefetched[unit] = True
            pieces = self._catalog.pieces_of(unit)
            self._prefetcher.add(range(piece + 1, pieces.stop))
            self._prefetcher.add(range(pieces.start, piece))

    def _read_ahead(self, chunk: int) -> None:
        for piece in self._catalog.chunks_from(chunk)[1 : 1 + CHUNKS_AHEAD]:
            if not self._prefetched[unit := self._catalog.unit_of(piece)]:
                self._prefetched[unit] = True
                self._prefetcher.add(range(piece, piece + 1))

    def _prefetch(self, piece: int) -> None:
        unit = self._catalog.unit_of(piece)
        if unit not in self._placement.pinned:
            self._placer.locate([unit], PATIENCE_SECONDS)
        if unit in self._placement.pinned:
            self._fills.ahead_of_need(piece)
