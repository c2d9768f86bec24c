"""Puts a piece where it is to be, on a tier or in the window, and opens it there."""

import os
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from milkweed import pump
from milkweed.agent.supply import SOURCE, Supplier, Supply
from milkweed.errors import TransferError, Warn
from milkweed.layout import Origin, Request, Status, Work
from milkweed.pool.placer import Placer
from milkweed.store.copies import OUT_OF_DESCRIPTORS, Copies, Writer
from milkweed.store.recovery import Lenders
from milkweed.store.window import Window


class Served(NamedTuple):
    """A descriptor, which whoever gets it must close."""

    descriptor: int
    origin: int
    checksum: int = 0
    starts_at: int = 0  # where in the piece the descriptor's first byte lies
    status: int = Status.OK


class Fills:
    def __init__(
        self,
        supply: Supply,
        copies: Copies,
        lenders: Lenders,
        window: Window,
        placer: Placer,
        warn: Warn,
    ) -> None:
        self.supply, self._catalog = supply, copies.catalog
        self._copies, self._lenders, self._window = copies, lenders, window
        self._placer, self._warn = placer, warn

    def tier_for(self, piece: int) -> int | None:
        """Where its unit has room."""
        return self._placer.placement.room.tier_of(self._catalog.unit_of(piece))

    def from_disk(self, piece: int, recheck: bool = False) -> Served | None:
        if self._copies.tier_of(piece) is None:
            return None
        with self._copies.locked(piece):
            return self._open(piece, Origin.NODE, recheck)

    def to_disk(self, piece: int, supplier: Supplier) -> Served | None:
        """Returns None if the unit has no room there, or has lost it."""
        with self._copies.locked(piece):
            if served := self._open(piece, Origin.NODE) or self._borrow(piece):
                return served
            made = self.make(piece, partial(self.supply.write, piece, supplier))
            return self._open(piece, supplier.origin) if made else None

    def ahead_of_need(self, pieces: range) -> None:
        """Fill pinned pieces of one unit, which nobody is waiting for."""
        piece = pieces.start
        while piece < pieces.stop:
            if self.supply.is_plain(piece):
                with self.supply.throttle.reading(work := Work()):
                    piece = pump.fill_pinned(self._copies.store, piece, pieces.stop, work)
            if piece < pieces.stop and self._is_missing(piece):
                with suppress(TransferError, OSError):
                    if served := self.to_disk(piece, SOURCE):
                        os.close(served.descriptor)
            piece += 1

    def _is_missing(self, piece: int) -> bool:
        is_here = self._copies.is_ready(piece) or self._copies.is_locked(piece)
        return not is_here and not self._catalog.has_changed(piece)

    def _open(self, piece: int, origin: int, recheck: bool = False) -> Served | None:
        descriptor = self._copies.open(piece, recheck)
        if descriptor is None:
            return None
        return Served(descriptor, origin, self._catalog.view.checksums[piece])

    def _borrow(self, piece: int) -> Served | None:
        self._lenders.look()
        tier = self.tier_for(piece)
        if tier is None or not self._lenders.borrow(piece, tier) or not self._is_kept(piece, tier):
            return None
        return self._open(piece, Origin.NODE)

    def make(self, piece: int, write: Writer) -> bool:
        if (tier := self.tier_for(piece)) is None:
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
        if self.tier_for(piece) != tier:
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

    def from_window(self, piece: int) -> Served | None:
        copy = self._window.open(piece)
        return copy and Served(copy.descriptor, Origin.NODE, copy.checksum)

    def to_window(self, piece: int, supplier: Supplier) -> Served | None:
        """Returns None if there is no room."""
        with self._copies.locked(piece):
            if served := self.from_window(piece):
                return served
            copy = self._window.load(piece, partial(self.supply.write, piece, supplier))
            return copy and Served(copy.descriptor, supplier.origin, copy.checksum)

    def range_from_peer(self, request: Request, node: int) -> Served:
        """Into a nameless file that is not kept."""
        wanted = Request(piece=request.piece, offset=request.offset, length=request.length)
        descriptor = pump.checked(pump.create_transit())
        try:
            self.supply.fetch(Supplier(node), wanted, descriptor)
        except BaseException:
            os.close(descriptor)
            raise
        return Served(descriptor, Origin.PEER, starts_at=request.offset)
