"""Finds a piece's holder, and writes in `routes` what the pump and the shims need not ask again."""

import time
from collections.abc import Callable
from typing import TypeVar

from milkweed.catalog.mapped import Catalog
from milkweed.errors import TransferError
from milkweed.layout import NOBODY, Status
from milkweed.pool.peers import PeerLostError, Peers
from milkweed.pool.placer import Placer
from milkweed.pool.wire import SILENCE

PATIENCE_SECONDS = 4.5  # with lost nodes, in all; time spent waiting for the source does not count
MOST_TRIES = 4

Result = TypeVar("Result")


class Holders:
    def __init__(self, catalog: Catalog, peers: Peers, placer: Placer) -> None:
        self._catalog, self._peers, self._placer = catalog, peers, placer
        peers.on_change = self._start_afresh
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._placer.update_lost()
        self._catalog.routes[:] = 0

    def ask(
        self, piece: int, action: Callable[[int], Result], after_silence: bool = False
    ) -> Result:
        """Calls the action with the holder, and again if that one is lost or no longer has the unit.

        `after_silence` says that the pump has already waited in vain for one.
        """
        unit = self._catalog.unit_of(piece)
        deadline = time.monotonic() + PATIENCE_SECONDS - (SILENCE if after_silence else 0)
        has_lost_one = after_silence
        for _ in range(MOST_TRIES):
            [holder] = self._placer.locate([unit], deadline - time.monotonic())
            if holder is None:
                break
            if has_lost_one and holder != NOBODY:
                self._peers.check(holder)  # quicker than a second full silence
            self._route(unit, holder)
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

    def _route(self, unit: int, holder: int) -> None:
        """A peer's unit also gets room for a spare copy, if there is any."""
        route = NOBODY if holder == NOBODY else holder + 1
        if holder == self._peers.me or self._catalog.view.routes[unit] == route:
            return
        room = self._placer.placement.room
        with self._placer.deciding():
            if holder != NOBODY:
                room.keep_spare(unit)
            elif room.tier_of(unit) is not None:
                route = 0  # its earlier copies here are still worth asking for
            self._catalog.routes[unit] = route
