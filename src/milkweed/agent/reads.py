"""The way of a read that missed: who holds the piece, and where its copy goes."""

from functools import partial

from milkweed.agent.fills import Fills, Served
from milkweed.agent.holders import Holders
from milkweed.agent.prefetch import Prefetch
from milkweed.agent.supply import SOURCE, Supplier
from milkweed.agent.trials import ShardTrust, WindowTrial
from milkweed.agent.whole import WholeCopies
from milkweed.catalog.mapped import Catalog
from milkweed.errors import TransferError
from milkweed.layout import NOBODY, SMALL_FILE, Origin, Place, Request, Status, Want
from milkweed.pool.peers import Peers
from milkweed.pool.placer import Placer

QUICKLY_VERIFIED = 4 << 30


class Reads:
    """Raises TransferError, whose status tells the asker what to do instead."""

    def __init__(self, catalog: Catalog, fills: Fills, peers: Peers, placer: Placer) -> None:
        self._catalog, self._fills, self._peers, self._placer = catalog, fills, peers, placer
        self._placement = placer.placement
        self._holders = Holders(catalog, peers, placer)
        self._prefetch = Prefetch(catalog, fills, placer)
        self._shard_trust = ShardTrust()
        self.window_trial = WindowTrial()
        self.whole_copies = WholeCopies(catalog, fills, self._holders, peers, placer)

    # For this node's shims

    def open(self, piece: int, after_silence: bool = False) -> Served:
        if self._is_slow_to_verify(piece):
            self.whole_copies.queue(piece)
            raise TransferError(Status.STREAM)
        if served := self._already_here(piece):
            return served
        if self._catalog.is_whole_of_chunks(piece):
            raise TransferError(Status.STREAM)

        def from_holder(holder: int) -> Served:
            if self._has_room(piece) or self._may_load(piece):
                return self._load(piece, holder)
            if served := self._fills.from_window(piece):
                return served
            raise TransferError(Status.STREAM)

        return self._holders.ask(piece, from_holder, after_silence)

    def read(self, request: Request) -> Served:
        """A range of a file that is being streamed."""
        piece, sequential = request.piece, bool(request.flags & Want.SEQUENTIAL)
        if sequential and self._catalog.is_chunk(piece):
            self._prefetch.next_chunks(piece)
        elif sequential:
            self._shard_trust.renew()
        if served := self._already_here(piece) or self._fills.from_window(piece):
            return served
        if self._catalog.is_whole_of_chunks(piece):
            raise TransferError(Status.REFUSED)

        def from_holder(holder: int) -> Served:
            if sequential or self._has_room(piece):
                try:
                    return self._load(piece, holder)
                except TransferError as error:
                    if error.status != Status.STREAM:
                        raise
            if holder in (NOBODY, self._peers.me):
                raise TransferError(Status.FULL)
            return self._fills.range_from_peer(request, holder)

        return self._holders.ask(piece, from_holder)

    def copy_whole(self, request: Request) -> Served:
        """For a streamed file that the program turns out to map, or to read through stdio. A shard's
        copy comes at once. A huge file's is only begun: the reader does not wait."""
        piece = request.piece
        if self._catalog.is_whole_of_chunks(piece):
            self.whole_copies.queue(piece)
            raise TransferError(Status.REFUSED)
        self._shard_trust.renew()
        if request.flags & Want.FOR_LATER:
            raise TransferError(Status.REFUSED)
        return self._already_here(piece) or self._holders.ask(piece, partial(self._load, piece))

    # For peers

    def serve_peer(self, request: Request) -> Served:
        piece, unit = request.piece, self._catalog.unit_of(request.piece)
        # Two nodes that each take the other for the holder would wait for each other for ever.
        if piece in self._fills.supply.awaited and unit not in self._placement.pinned:
            raise TransferError(Status.REFUSED if request.flags else Status.MOVED)
        if served := self._already_here(piece, bool(request.flags & Want.RECHECKED)):
            return served
        if request.flags & Want.IF_PRESENT:
            raise TransferError(Status.REFUSED)
        if unit in self._placement.pinned:
            return self._load_pinned(piece)
        if request.flags & Want.UNPINNED:
            return self._load_to_share(piece)
        with self._placer.deciding() as outbox:
            outbox += self._placement.release(unit)
        raise TransferError(Status.MOVED)

    # For both

    def _already_here(self, piece: int, recheck: bool = False) -> Served | None:
        if self._catalog.has_changed(piece):
            raise TransferError(Status.CHANGED)
        self._prefetch.rest_of_unit(piece)
        return self._fills.from_disk(piece, recheck)

    def _is_slow_to_verify(self, piece: int) -> bool:
        is_unverified = self._catalog.view.places[piece] & Place.UNVERIFIED
        return bool(is_unverified) and self._catalog.size_of(piece) > QUICKLY_VERIFIED

    def _has_room(self, piece: int) -> bool:
        return self._fills.tier_for(piece) is not None

    def _may_load(self, piece: int) -> bool:
        size = self._catalog.size_of(piece)
        is_never_streamed = size < SMALL_FILE or self._catalog.is_in_a_bucket(piece)
        return is_never_streamed or self._shard_trust.may_load(size)

    def _load(self, piece: int, holder: int) -> Served:
        if holder == self._peers.me:
            return self._load_pinned(piece)
        if holder == NOBODY:
            return self._load_homeless(piece)
        supplier = Supplier(holder)
        served = self._fills.to_disk(piece, supplier) if self._has_room(piece) else None
        if served := served or self._fills.to_window(piece, supplier):
            return served
        raise TransferError(Status.STREAM)

    def _load_pinned(self, piece: int) -> Served:
        self._prefetch.rest_of_unit(piece)
        if served := self._fills.to_disk(piece, SOURCE):
            return served
        raise TransferError(Status.MOVED)

    def _load_homeless(self, piece: int) -> Served:
        """Goes through the arbiter's window, where nodes that read in step share one source read."""
        pays = self._catalog.view.session.contents.window_pays or WindowTrial.samples(piece)
        if self._catalog.size_of(piece) < SMALL_FILE and not (pays and self._peers.others):
            raise TransferError(Status.FULL)
        arbiter = self._placement.arbiters(self._catalog.unit_of(piece))[0]
        if arbiter == self._peers.me:
            return self._load_to_share(piece)
        try:
            served = self._fills.to_window(piece, Supplier(arbiter, Want.UNPINNED))
        except TransferError as error:
            if error.status != Status.FULL:
                raise
            served = self._fills.to_window(piece, SOURCE)
        if not served:
            raise TransferError(Status.FULL)
        return served

    def _load_to_share(self, piece: int) -> Served:
        if not (served := self._fills.to_window(piece, SOURCE)):
            raise TransferError(Status.FULL)
        if WindowTrial.samples(piece) and self._peers.others:
            self.window_trial.observe(served.origin == Origin.NODE)
            self._catalog.view.session.contents.window_pays = self.window_trial.pays()
        return served
