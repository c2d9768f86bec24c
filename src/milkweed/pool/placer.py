"""The one owner of this node's placement: who holds each unit, and what has room here.

Invariants:
- `Placement` and the book's `Reservations` change only inside `_deciding`, which then sends their
  messages and deletes what they evicted. The questions take no lock, so an answer may be out of date.
- No piece's lock is taken, and no peer is called, while `_news` is held.
"""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

import numpy as np

from milkweed.base.threads import Workers, start_thread
from milkweed.catalog import Catalog
from milkweed.pool.membership import Membership
from milkweed.pool.messages import Placing
from milkweed.pool.peers import PeerLostError, Peers
from milkweed.pool.placement import (
    HasSpare,
    Message,
    Offer,
    Outbox,
    Participants,
    Placement,
    Released,
    Units,
    nodes_named_in,
)
from milkweed.store import Book, Copies

ASK_AGAIN_SECONDS = 0.5  # the answer may have died with an agent
# A new arbiter has heard all holders after this long, times the logarithm of the pool's size.
SETTLING_SECONDS = 1.0
ANNOUNCING_SECONDS = 1.0  # A change of room is announced at most this often.
BATCH = 1000


class Placer:
    def __init__(
        self,
        catalog: Catalog,
        book: Book,
        copies: Copies,
        membership: Membership,
        peers: Peers,
    ) -> None:
        self._catalog, self._membership, self._peers = catalog, membership, peers
        self._copies = copies
        self._keys, self._costs = (
            catalog.tables.whole("units")[field].data for field in ("key", "cost")
        )
        self._reservations = book.reservations
        units = Units(self._keys, self._costs, catalog.unit_with_key, 0, membership.me.data)
        pins = catalog.tables.whole("pins").data
        self._placement = Placement(peers.me, units, self._reservations, pins)
        self._news = threading.Condition()
        self._outboxes: defaultdict[int, deque[Message]] = defaultdict(deque)
        self._senders = Workers(64)
        self._resized = threading.Event()
        self.has_peers = False
        book.subscribe(self._follow_limit)

    def start(self) -> None:
        """Starts placing. This node must have told the pool so."""
        self._membership.on_change = self._follow_members
        self._follow_members()
        start_thread(self._settle)
        self._resized.set()  # the agent that this one replaces may have had less room
        start_thread(self._announce_room)

    def _settle(self) -> None:
        time.sleep(SETTLING_SECONDS * (2 + len(self._placement.participants.node_ids).bit_length()))
        self._placement.is_new = False

    # Questions

    def is_holder(self, unit: int) -> bool:
        return unit in self._placement.pinned

    def pinned_units(self) -> list[int]:
        with self._news:
            return sorted(self._placement.pinned)

    def has_room(self, unit: int) -> bool:
        return self._reservations.tier_of(unit) is not None

    def shortage(self) -> int:
        """Returns the room lacked by the units that this node has tried to place."""
        with self._news:
            units = map(self._catalog.unit_with_key, self._placement.unplaced())
            return sum(self._costs[unit] for unit in units if unit is not None)

    def window_arbiter(self, unit: int) -> int:
        with self._news:
            return self._placement.window_arbiter(unit)

    def our_part_of(self, units: Iterable[int]) -> list[int]:
        """Divides units among the job's nodes. Those that differ on who is there leave none out."""
        units = list(units)
        nodes = self.divide([self._keys[unit] for unit in units])
        return [unit for unit, node in zip(units, nodes, strict=True) if node == self._peers.me]

    def divide(self, keys: Iterable[int]) -> list[int]:
        """Returns one of the job's nodes for each key."""
        participants = Participants(self._membership.of_our_job())
        return [participants.first(key, slice(None)) or self._peers.me for key in keys]

    def nodes_with_spares(self, unit: int) -> Sequence[int]:
        """Returns the nodes to try before the source, for a unit that is pinned here."""
        nodes = self._placement.spares_elsewhere.get(unit)
        return list(filter(self._membership.is_reachable, nodes)) if nodes else ()

    def locate(self, units: Sequence[int], seconds: float) -> list[int | None]:
        """Returns each unit's holder or NOBODY; None where no answer came in time. The first node to
        ask has the unit placed, and most often gets it."""
        placement, deadline = self._placement, time.monotonic() + seconds
        unknown = [unit for unit in units if placement.holder(unit) is None]

        def all_known() -> bool:
            while unknown and placement.holder(unknown[-1]) is not None:
                unknown.pop()
            return not unknown

        while (
            unknown
            and placement.participants.node_ids
            and (left := deadline - time.monotonic()) > 0
        ):
            with self._deciding() as outbox:
                outbox += [message for unit in unknown for message in placement.ask(unit)]
            with self._news:
                self._news.wait_for(all_known, min(left, ASK_AGAIN_SECONDS))
        return [placement.holder(unit) for unit in units]

    # Room on this node

    def reserve_spare(self, unit: int, tier: int | None = None) -> bool:
        with self._news:  # evicts nothing, and tells nobody
            return self._reservations.reserve_spare(unit, tier)

    def may_duplicate(self, whole: int) -> bool:
        """Returns whether all nodes could keep this huge file whole, at no great cost to the pool."""
        with self._news:
            return self._placement.may_duplicate(self._costs[self._catalog.unit_of(whole)])

    def could_keep_whole(self, whole: int) -> bool:
        with self._news:
            return self._reservations.tier_for_whole(*self._units_of(whole)) is not None

    def keep_whole(self, whole: int, instead_of: Iterable[int] = ()) -> bool:
        """Sets room aside for a whole copy. Its chunks stay in the pool, and lie inside it."""
        with self._deciding() as outbox:
            if others := list(map(self._catalog.unit_of, instead_of)):
                for unit in self._reservations.in_the_way_of(*self._units_of(whole), others):
                    outbox += self._placement.drop(unit)
            return self._reservations.reserve_whole(*self._units_of(whole))

    def _units_of(self, whole: int) -> tuple[int, range]:
        unit = self._catalog.unit_of(whole)
        return unit, range(unit - len(self._catalog.chunks_from(whole)), unit)

    def follow_catalog(self, retired: Iterable[int]) -> None:
        """Takes note that the catalog has grown, and drops the units that have been displaced."""
        with self._deciding() as outbox:
            for unit in retired:
                outbox += self._placement.drop(unit)
            self._placement.set_total_cost(self._catalog.pooled_cost)

    def restore_pins(self, units: range) -> None:
        """Pins again what the last agent had pinned."""
        pins = self._catalog.pins[units.start : units.stop]
        with self._deciding():
            for unit in (units.start + np.flatnonzero(pins)).tolist():
                self._placement.restore(unit)

    def drop(self, unit: int, failed_tier: int | None = None) -> None:
        """Gives up the unit's room, and sets nothing more aside on a tier that has failed."""
        with self._deciding() as outbox:
            outbox += self._placement.drop(unit)
            if failed_tier is not None:
                self._reservations.close_tier(failed_tier)

    def _follow_limit(self, tier: int, limit: int) -> None:
        """Resizes a tier. Returns once the copies that no longer fit are deleted."""
        with self._deciding() as outbox:
            outbox += self._placement.resize(tier, limit)
        self._resized.set()

    def _announce_room(self) -> None:
        """Announces changes of room. Each makes all nodes place afresh, so one stands for many."""
        while self._resized.wait():
            self._resized.clear()
            if (capacity := sum(self._reservations.limits)) != self._membership.me.capacity:
                self._membership.change(capacity=capacity)
                time.sleep(ANNOUNCING_SECONDS)

    # What the nodes tell each other

    def disown(self, unit: int) -> None:
        """Tells the arbiter that this node is not the holder, since a peer has taken it for that."""
        with self._deciding() as outbox:
            if not self.is_holder(unit):
                outbox += self._placement.release(unit)

    def forget_holder(self, unit: int, node: int) -> None:
        with self._deciding() as outbox:
            outbox += self._placement.receive(node, Released(self._keys[unit]))
        self._catalog.withdraw_shortcuts(unit)

    def hear(self, heard: Placing) -> None:
        self._membership.merge(heard.members)
        if suspects := list(filter(self._membership.is_reachable, heard.lost)):
            self._peers.at_once(self._peers.check, suspects)
        # Another thread may have merged those members first, and not yet have got this far.
        if any(
            (each.node_id in self._placement.participants) != each.is_placing
            for each in heard.members
        ):
            self._follow_members()
        with self._deciding() as outbox:
            for message in heard.messages:
                outbox += self._receive(heard.sender, message)

    def _receive(self, sender: int, message: Message) -> Outbox:
        outbox = self._placement.receive(sender, message)
        if isinstance(message, Offer | HasSpare):  # a spare is tried before the source
            unit = self._catalog.unit_with_key(message.key)
            if unit is not None and self._placement.spares_elsewhere.get(unit):
                self._catalog.withdraw_shortcuts(unit)
        return outbox

    def flush(self, seconds: float) -> None:
        with self._news:
            self._news.wait_for(lambda: not self._outboxes, seconds)

    def _follow_members(self) -> None:
        with self._deciding() as outbox:
            participants = Participants(
                each for each in self._membership.reachable() if each.is_placing
            )
            if participants.digest == self._placement.participants.digest:
                return
            outbox += self._placement.set_participants(participants)
            self.has_peers = int((participants.data == self._membership.me.data).sum()) > 1
        self._catalog.withdraw_shortcuts()

    @contextmanager
    def _deciding(self) -> Iterator[Outbox]:
        outbox: Outbox = []
        with self._news:
            yield outbox
            self._post(outbox)
            evicted = self._reservations.take_evicted()
            self._news.notify_all()
        if evicted:
            self._copies.evict(evicted)

    def _post(self, outbox: Outbox) -> None:
        me, unsent = self._peers.me, deque(outbox)
        while unsent:
            node, message = unsent.popleft()
            if node == me:
                unsent += self._receive(me, message)
                continue
            if node not in self._outboxes:
                self._senders.submit(self._send, node)
            self._outboxes[node].append(message)

    def _send(self, node: int) -> None:
        """Sends a node's outbox, which exists for exactly as long as this runs."""
        me, membership = self._peers.me, self._membership
        while True:
            with self._news:
                waiting = self._outboxes[node]
                if not waiting:
                    del self._outboxes[node]
                    self._news.notify_all()
                    return
                batch = [waiting.popleft() for _ in range(min(len(waiting), BATCH))]
            named = {me, *(node_id for message in batch for node_id in nodes_named_in(message))}
            members = list(filter(None, map(membership.get, named)))
            with suppress(PeerLostError, OSError):
                self._peers.call(node, Placing(me, members, sorted(membership.lost), batch))
