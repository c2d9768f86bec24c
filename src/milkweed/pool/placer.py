"""The one owner of this node's placement: who holds each unit, and what has room here.

Invariants:
- `Placement` and its `Reservations` change only inside `_deciding`, which then sends their messages
  and deletes what they evicted. The questions take no lock, so an answer may already be out of date.
- No piece's lock is taken, and no peer is called, while `_news` is held.
"""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import cast

import numpy as np

from milkweed.abi.layout import NOBODY, Status
from milkweed.abi.transfer_errors import TransferError
from milkweed.base.threads import Workers
from milkweed.catalog import Catalog
from milkweed.errors import Warn
from milkweed.pool.messages import HasCopies, Placing
from milkweed.pool.peers import PeerLostError, Peers
from milkweed.pool.placement import (
    Message,
    Outbox,
    Placement,
    Released,
    Remind,
    Reservations,
    Tell,
    Yield,
)
from milkweed.store import Copies, OpenTier

ASK_AGAIN_SECONDS = 0.5  # the answer may have died with an agent
BATCH = 1000


class Placer:
    def __init__(
        self, catalog: Catalog, tiers: Sequence[OpenTier], peers: Peers, warn: Warn
    ) -> None:
        self._catalog, self._peers = catalog, peers
        self._costs = costs = np.ascontiguousarray(catalog.units["cost"]).data
        self._reservations = Reservations([tier.limit for tier in tiers], costs)
        self._placement = Placement(
            peers.me,
            [member.capacity for member in peers.roster.members],
            costs,
            int(catalog.units["cost"][catalog.pooled].sum()),
            self._reservations,
            cast(list[int], catalog.holders.data),
        )
        self._news = threading.Condition()
        self._outboxes: defaultdict[int, deque[Message]] = defaultdict(deque)
        self._senders = Workers(64)
        self._nodes_with_spares: dict[int, list[int]] = {}
        self.copies = Copies(tiers, catalog, self._reservations.table, warn)
        peers.on_change = self._follow_losses
        self._follow_losses()

    # Questions

    def is_holder(self, unit: int) -> bool:
        return unit in self._placement.pinned

    def pinned_units(self) -> list[int]:
        with self._news:
            return sorted(self._placement.pinned)

    def has_room(self, unit: int) -> bool:
        return self._reservations.tier_of(unit) is not None

    def arbiter(self, unit: int) -> int:
        return self._placement.arbiters(unit)[0]

    def nodes_with_spares(self, unit: int) -> Sequence[int]:
        """Nodes that have copies, from an earlier job, of a unit that is pinned here."""
        return self._nodes_with_spares.get(unit, ())

    def locate(self, units: Sequence[int], seconds: float) -> list[int | None]:
        """Each unit's holder or NOBODY; None where no answer came in time. The first node to ask
        has the unit placed, and most often gets it."""
        placement, deadline = self._placement, time.monotonic() + seconds
        unknown = [unit for unit in units if placement.holder(unit) is None]

        def all_known() -> bool:
            while unknown and placement.holder(unknown[-1]) is not None:
                unknown.pop()
            return not unknown

        while unknown and (left := deadline - time.monotonic()) > 0:
            with self._deciding() as outbox:
                outbox += [message for unit in unknown for message in placement.ask(unit)]
            with self._news:
                self._news.wait_for(all_known, min(left, ASK_AGAIN_SECONDS))
        return [placement.holder(unit) for unit in units]

    # Room on this node

    def reserve_spare(self, unit: int, tier: int | None = None) -> bool:
        with self._news:  # evicts nothing, and tells nobody
            return self._reservations.reserve_spare(unit, tier)

    def pin_for_this_node(self, unit: int, instead_of: Iterable[int] = ()) -> bool:
        """For a unit that the pool does not share. The others are released if that makes room."""
        with self._deciding() as outbox:
            if self._reservations.pin(unit):
                return True
            yielding = self._placement.pinned.intersection(instead_of)
            if self._reservations.largest_gap(without=yielding) < self._costs[unit]:
                return False
            for other in yielding:
                outbox += self._placement.release(other)
            return self._reservations.pin(unit)

    def restore_pins(self) -> None:
        """Of the agent that this one replaces."""
        with self._deciding():
            for unit in np.flatnonzero(self._catalog.holders == self._peers.me + 1).tolist():
                self._placement.restore(unit)

    def drop(self, unit: int, failed_tier: int | None = None) -> None:
        """Give up the unit's room, and set nothing more aside on a tier that has failed."""
        with self._deciding() as outbox:
            if self.is_holder(unit):
                outbox += self._placement.release(unit)
            self._reservations.drop(unit)
            if failed_tier is not None:
                self._reservations.close_tier(failed_tier)

    # What the nodes tell each other

    def disown(self, unit: int) -> None:
        """A peer takes this node for the holder, and the arbiter may too."""
        with self._deciding() as outbox:
            outbox += self._placement.release(unit)

    def forget_holder(self, unit: int, node: int) -> None:
        with self._deciding() as outbox:
            outbox += self._placement.receive(node, Released(unit))
        self._catalog.shortcuts[unit] = 0

    def ask_for_reminders(self) -> None:
        """After a restart: pins made meanwhile could not be reported to this arbiter."""
        with self._deciding() as outbox:
            outbox += [(node, Remind()) for node in self._peers.others]

    def hear(self, heard: Placing | HasCopies) -> None:
        if isinstance(heard, HasCopies):
            for unit in filter(self.is_holder, set(heard.units)):
                self._nodes_with_spares.setdefault(unit, []).append(heard.sender)
            return
        if not self._makes_sense(heard):
            raise TransferError(Status.REFUSED)
        if suspects := set(heard.lost) - self._peers.lost:
            self._peers.at_once(self._peers.check, suspects)
        with self._deciding() as outbox:
            for message in heard.messages:
                outbox += self._placement.receive(heard.sender, message)

    def flush(self, seconds: float) -> None:
        with self._news:
            self._news.wait_for(lambda: not self._outboxes, seconds)

    def _makes_sense(self, heard: Placing) -> bool:
        holders = {each.holder for each in heard.messages if isinstance(each, Tell | Yield)}
        nodes = {heard.sender, *heard.lost, *(holders - {NOBODY})}
        units = [each.unit for each in heard.messages if not isinstance(each, Remind)]
        return all(0 <= node < self._peers.count for node in nodes) and all(
            0 <= unit < len(self._costs) for unit in units
        )

    def _follow_losses(self) -> None:
        with self._deciding() as outbox:
            outbox += self._placement.set_lost(self._peers.lost)
        self._catalog.shortcuts[:] = 0

    @contextmanager
    def _deciding(self) -> Iterator[Outbox]:
        outbox: Outbox = []
        with self._news:
            yield outbox
            self._post(outbox)
            evicted = self._reservations.take_evicted()
            self._news.notify_all()
        for unit in evicted:
            self.copies.evict(unit)

    def _post(self, outbox: Outbox) -> None:
        me, unsent = self._peers.me, deque(outbox)
        while unsent:
            node, message = unsent.popleft()
            if node == me:
                unsent += self._placement.receive(me, message)
                continue
            if node not in self._outboxes:
                self._senders.submit(self._send, node)
            self._outboxes[node].append(message)

    def _send(self, node: int) -> None:
        """An outbox exists for exactly as long as its sender runs."""
        while True:
            with self._news:
                waiting = self._outboxes[node]
                if not waiting:
                    del self._outboxes[node]
                    self._news.notify_all()
                    return
                batch = [waiting.popleft() for _ in range(min(len(waiting), BATCH))]
            with suppress(PeerLostError, OSError):
                lost = sorted(self._peers.lost)
                self._peers.call(node, Placing(self._catalog.id, self._peers.me, lost, batch))
