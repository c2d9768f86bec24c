"""Gets a piece from where it is, a peer or the source, to where it is to be: a tier or the window."""

import logging
import os
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from milkweed import pump
from milkweed.agent.throttle import Throttle
from milkweed.catalog.mapped import Catalog
from milkweed.errors import TransferError, Warn
from milkweed.layout import Counter, Mark, Origin, Request, Status, Want
from milkweed.pool.peers import PeerLostError, Peers
from milkweed.pool.placer import Placer
from milkweed.sources import Source
from milkweed.store.copies import OUT_OF_DESCRIPTORS, Copies
from milkweed.store.recovery import Lenders
from milkweed.store.window import Window
from milkweed.threads import KeyedLock

log = logging.getLogger(__name__)


class Served(NamedTuple):
    """A descriptor, which whoever gets it must close."""

    descriptor: int
    origin: int
    checksum: int = 0
    starts_at: int = 0  # where in the piece the descriptor's first byte lies
    status: int = Status.OK


class Supplier(NamedTuple):
    node: int | None = None  # None for the source
    flags: int = 0

    @property
    def origin(self) -> Origin:
        return Origin.SOURCE if self.node is None else Origin.PEER


SOURCE = Supplier()


class Fills:
    def __init__(
        self,
        catalog: Catalog,
        source: Source,
        throttle: Throttle,
        copies: Copies,
        lenders: Lenders,
        window: Window,
        peers: Peers,
        placer: Placer,
        warn: Warn,
    ) -> None:
        self._catalog, self._source, self._throttle = catalog, source, throttle
        self._copies, self._lenders, self._window = copies, lenders, window
        self._peers, self._placer, self._warn = peers, placer, warn
        self.in_flight = KeyedLock()
        self.awaited: set[int] = set()  # pieces that we are asking a peer for
        self.donors: dict[int, list[int]] = {}  # by unit: nodes with copies from an earlier job

    def open_copy(self, piece: int, recheck: bool = False) -> Served | None:
        if self._copies.tier_of(piece) is None:
            return None
        with self.in_flight(piece):
            return self._open(piece, Origin.NODE, recheck)

    def _open(self, piece: int, origin: int, recheck: bool = False) -> Served | None:
        descriptor = self._copies.open(piece, recheck)
        if descriptor is None:
            return None
        return Served(descriptor, origin, self._catalog.view.checksums[piece])

    def to_disk(self, piece: int, supplier: Supplier) -> Served | None:
        """Returns None if the unit has no room there, or has lost it."""
        with self.in_flight(piece):
            return self._open(piece, Origin.NODE) or (
                self._borrow(piece)
                or (self._make(piece, supplier) and self._open(piece, supplier.origin))
                or None
            )

    def ahead_of_need(self, piece: int) -> None:
        """The same, for a pinned piece that nobody is waiting for."""
        if (
            piece in self.in_flight
            or self._copies.is_ready(piece)
            or self._catalog.has_changed(piece)
        ):
            return
        with suppress(TransferError, OSError), self.in_flight(piece):
            if served := self._open(piece, Origin.NODE) or self._borrow(piece):
                os.close(served.descriptor)
            else:
                self._make(piece, SOURCE)

    def _tier_for(self, piece: int) -> int | None:
        return self._placer.placement.room.tier_of(self._catalog.unit_of(piece))

    def _borrow(self, piece: int) -> Served | None:
        self._lenders.look()
        if self._lenders.tier_of(piece) is None:
            return None
        tier = self._tier_for(piece)
        if tier is None or not self._lenders.borrow(piece, tier) or not self._is_kept(piece, tier):
            return None
        return self._open(piece, Origin.NODE)

    def _make(self, piece: int, supplier: Supplier) -> bool:
        return self.make(piece, lambda to: self.write(piece, supplier, to))

    def make(self, piece: int, write: Callable[[int], int]) -> bool:
        if (tier := self._tier_for(piece)) is None:
            return False
        try:
            self._copies.make(piece, tier, write)
        except OSError as error:
            if error.errno in OUT_OF_DESCRIPTORS:
                raise
            self._give_up_room(piece, tier, error)
            return False
        return self._is_kept(piece, tier)

    def _is_kept(self, piece: int, tier: int) -> bool:
        """The unit may have been evicted while this piece was on its way."""
        if self._tier_for(piece) != tier:
            self._copies.delete(piece)
        return self._copies.tier_of(piece) is not None

    def _give_up_room(self, piece: int, tier: int, error: OSError) -> None:
        path, unit = self._copies.shelves[tier].tier.path, self._catalog.unit_of(piece)
        self._warn(f"cannot write to {path} ({error.strerror}): keeping what is there", path)
        with self._placer.deciding() as outbox:
            placement = self._placer.placement
            if unit in placement.pinned:
                outbox += placement.release(unit)
            placement.room.drop(unit)
            placement.room.close_tier(tier)

    def to_window(self, piece: int, supplier: Supplier) -> Served | None:
        """Returns None if there is no room."""
        with self.in_flight(piece):
            if copy := self._window.open(piece):
                return Served(copy.descriptor, Origin.NODE, copy.checksum)
            copy = self._window.load(piece, lambda to: self.write(piece, supplier, to))
            return copy and Served(copy.descriptor, supplier.origin, copy.checksum)

    def from_window(self, piece: int) -> Served | None:
        copy = self._window.open(piece)
        return copy and Served(copy.descriptor, Origin.NODE, copy.checksum)

    def range_from_peer(self, piece: int, supplier: Supplier, start: int, size: int) -> Served:
        descriptor = pump.checked(pump.create_transit(size))
        try:
            self._fetch(supplier, Request(piece=piece, offset=start, length=size), descriptor, 0)
        except BaseException:
            os.close(descriptor)
            raise
        return Served(descriptor, Origin.PEER, starts_at=start)

    def write(self, piece: int, supplier: Supplier, to: int, offset: int = 0) -> int:
        """Write the piece into a descriptor, and return its checksum."""
        request = Request(piece=piece, length=self._catalog.size_of(piece))
        try:
            if supplier.node is not None:
                self.awaited.add(piece)
                try:
                    return self._fetch(supplier, request, to, offset)
                finally:
                    self.awaited.discard(piece)
            for donor in self.donors.get(self._catalog.unit_of(piece), ()):
                self._peers.check(
                    donor
                )  # the holder's own asker is waiting, and its patience is short
                with suppress(TransferError, PeerLostError):
                    return self._fetch(Supplier(donor, Want.IF_PRESENT), request, to, offset)
            with self._throttle.reading(request.length):
                checksum = self._source.read(piece, to, offset)
        except TransferError as error:
            if error.status == Status.CHANGED:
                entry = self._catalog.entry_of(piece)
                log.info("%r has changed since the scan", self._catalog.path_of(entry))
                self._catalog.mark(entry, Mark.ALTERED)
            raise
        pump.add_to_counter(self._catalog.view.session, Counter.BYTES_FROM_SOURCE, request.length)
        return checksum

    def _fetch(self, supplier: Supplier, request: Request, to: int, offset: int) -> int:
        assert supplier.node is not None
        request.flags = supplier.flags
        try:
            reply = self._peers.fetch(supplier.node, self._catalog.view, request, to, offset)
        except TransferError as error:
            if error.status != Status.DAMAGED:
                raise
            log.warning("piece %d came damaged from node %d", request.piece, supplier.node)
            request.flags |= Want.RECHECKED
            reply = self._peers.fetch(supplier.node, self._catalog.view, request, to, offset)
        if supplier.flags & Want.UNPINNED:
            self._catalog.view.session.contents.window_pays = reply.window_pays
        return int(reply.checksum)
