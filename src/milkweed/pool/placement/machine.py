"""Who holds each unit's pinned copy: one node's part, with no I/O, clock or thread.

Every method takes an event and returns the messages to send, perhaps to this node itself. One node's
messages to another must arrive in order; any may be repeated.

Invariants:
- A node pins a unit only when an arbiter offers it, and an arbiter has one offer open at a time. A
  second pinned copy can appear while nodes differ on who takes part; it is a spare once they agree.
- A holder reports to the arbiter and the next in line, and again whenever those change.
- Until those reports have had time to come, a new node refers what it does not know to the unit's
  arbiter from before it came. So a join moves no data, and has nothing read twice.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from milkweed.abi.layout import KEY_SHIFT
from milkweed.pool.placement.messages import (
    NEVER_REFUSED,
    NOBODY,
    Ask,
    HasSpare,
    Holds,
    Message,
    Offer,
    Outbox,
    Refusals,
    Refuse,
    Released,
    Remind,
    Tell,
    Yield,
    size_class,
)
from milkweed.pool.placement.participants import Participants
from milkweed.store.room.reservations import Reservations

# The first reader gets a unit, but only up to this much of its share of the dataset. Otherwise the
# fastest node would end up serving everything.
FAIR_SHARE = 1.5
GROWTH_THAT_MATTERS = 1.05  # Shares are worked out again once the catalog has grown by this factor.
WHOLES_SHARE = 0.25  # Whole copies may take this share of a node's room, even if the pool is short.
MOST_SPARES = 6  # This many spares are remembered of one unit.


class Units(NamedTuple):
    """The units of this node's catalog."""

    keys: Sequence[int]
    costs: Sequence[int]
    with_key: Callable[[int], int | None]
    total_cost: int  # of those that the pool shares
    data: int  # a digest of the datasets


@dataclass
class _Search:
    """An arbiter's search for a node to pin a unit."""

    asks: dict[int, Ask] = field(default_factory=dict)
    candidate: int = NOBODY
    tried: set[int] = field(default_factory=set)


class Placement:
    def __init__(self, me: int, units: Units, reservations: Reservations, pins: memoryview) -> None:
        """`pins` is kept up to date, by unit, for whoever comes after this agent."""
        self.me, self.reservations, self.participants = me, reservations, Participants()
        self.is_new = True  # its owner says when the reports have had time to come
        self._units, self._pins, self._pinned_cost = units, pins, 0
        self._departed: set[int] = set()
        # By unit
        self.pinned: dict[int, dict[int, int]] = {}  # each with the arbiters that have been told
        self.spares_elsewhere: dict[int, list[int]] = {}  # of those that are pinned here
        # By key
        self._unplaced: set[int] = set()  # These have never found room.
        self._holders: dict[int, int] = {}
        self._without_room: set[int] = set()
        self._searches: dict[int, _Search] = {}
        self._referred: set[int] = set()
        self._likely_spares: dict[int, list[int]] = {}
        self._holders_by_name: dict[int, int] = {}  # of whatever version
        self._start_afresh()

    def holder(self, unit: int) -> int | None:
        """Returns the holder; or NOBODY if the pool is full, or None if this node must ask."""
        return self._holder(self._units.keys[unit])

    def unplaced(self) -> list[int]:
        """Returns the keys that this node could not place, and has heard of no holder for since."""
        return [key for key in self._unplaced if key not in self._holders]

    def window_arbiter(self, unit: int) -> int:
        """Returns the first in line with our data, through whose window a unit with no holder goes."""
        key, participants = self._units.keys[unit], self.participants
        known = (
            node
            for node in participants.arbiters(key)
            if self._has_our_data[participants.places[node]]
        )
        return next(known, None) or participants.first(key, self._has_our_data) or self.me

    def ask(self, unit: int) -> Outbox:
        """Asks who holds the unit. It may be repeated until `holder` has an answer."""
        key, cost = self._units.keys[unit], self._units.costs[unit]
        if self._holder(key) is not None or not (arbiters := self.participants.arbiters(key)):
            return []
        question = Ask(
            key,
            self.me,
            self._units.data,
            size_class(cost),
            is_willing=self._can_pin(unit),
            has_spare=self.reservations.tier_of(unit) is not None,
            will_keep_spare=self.reservations.has_free_room(unit),
            last_holder=self._holders.get(key, NOBODY),
        )
        return [(next(iter(arbiters)), question)]

    def restore(self, unit: int) -> None:
        """Pins again what this node had pinned before its agent was restarted."""
        self._pins[unit] = self._pin(unit)

    def release(self, unit: int) -> Outbox:
        """Makes the unit a spare, or corrects a belief that it is pinned here."""
        key = self._units.keys[unit]
        self._unpin(unit)
        return [(node, Released(key)) for node in self.participants.arbiters(key)]

    def resize(self, tier: int, limit: int) -> Outbox:
        """Drops what no longer fits. The others learn of the new room from this node's description."""
        return [each for unit in self.reservations.resize(tier, limit) for each in self.drop(unit)]

    def drop(self, unit: int) -> Outbox:
        """Gives up the unit's room."""
        pinned = [each for each in self.reservations.bound_to(unit) if each in self.pinned]
        out = [letter for each in pinned for letter in self.release(each)]
        self.reservations.drop(unit)
        return out

    def may_duplicate(self, cost: int) -> bool:
        """Returns whether all nodes could keep one more whole copy without starving the pool."""
        rooms = self.participants.capacities[self._has_our_data]
        wholes = self.reservations.whole_cost + cost
        all_fits = self._units.total_cost + wholes * (len(rooms) - 1) <= int(rooms.sum())
        return len(rooms) < 2 or all_fits or wholes <= WHOLES_SHARE * sum(self.reservations.limits)

    def set_total_cost(self, total_cost: int) -> None:
        """Takes the catalog's new size, by which each node's share grows."""
        self._units = self._units._replace(total_cost=total_cost)
        if total_cost > GROWTH_THAT_MATTERS * self._shared_out:
            self._start_afresh()

    def set_participants(self, participants: Participants) -> Outbox:
        earlier, self.participants = self.participants, participants
        if participants.has_the_nodes_of(
            earlier
        ):  # only their room differs, so no arbiter has changed
            participants.arbiters = earlier.arbiters
            self._start_afresh()
            return []
        self._referred.clear()
        departed = earlier.places.keys() - participants.places.keys()
        returned = self._departed & participants.places.keys()
        self._departed = (self._departed | departed) - returned
        self._start_afresh()
        out: Outbox = [(node, Remind()) for node in sorted(returned)]
        for unit in list(self.pinned):
            if self.me in departed:
                self._unpin(unit)
            else:
                out += self._report(unit)
        for key, search in list(self._searches.items()):
            if search.candidate in departed:
                out += self._offer(key)
        for unit in (
            list(self.reservations.spares()) if departed and self.me in participants else ()
        ):
            if self._holders.get(self._units.keys[unit]) in departed:
                out += self.ask(unit)  # to take its holder's place
        return out

    def receive(self, sender: int, message: Message) -> Outbox:
        match message:
            case Ask():
                return self._arbitrate(message)
            case Tell(key, holder):
                return self._learn(key, holder)
            case Offer():
                return self._consider(sender, message)
            case Holds(key):
                return self._record(sender, key)
            case Refuse(key) | Released(key):
                if self._holders.get(key) == sender != self.me:
                    del self._holders[key]
                if isinstance(message, Refuse):
                    self._merge(message.refusals)
                    return self._try_another(key, sender)
            case Yield(key, holder) if (unit := self._pinned_unit(key)) is not None:
                return self.release(unit) + self._learn(key, holder)
            case HasSpare(key) if (unit := self._pinned_unit(key)) is not None:
                _remember(self.spares_elsewhere, unit, sender)
            case Remind():
                units = (unit for unit, told in self.pinned.items() if sender in told)
                return [(sender, Holds(self._units.keys[unit])) for unit in units]
        return []

    # As the arbiter

    def _arbitrate(self, ask: Ask) -> Outbox:
        key, holder = ask.key, self._holder(ask.key)
        if holder == ask.asker != self.me:
            # Either this question is an old one, or the asker was restarted and has forgotten.
            return [(ask.asker, Offer(key))]
        if holder or (holder == NOBODY and not ask.is_willing):
            return self._tell(ask, holder)
        search = self._searches.get(key)
        if search:
            is_repeated, search.asks[ask.asker] = ask.asker in search.asks, ask
            return [(search.candidate, Offer(key, self._spares_of(key)))] if is_repeated else []
        if (self.is_new or key in self._referred) and (
            earlier_arbiter := self.participants.earlier_arbiter(key, self.me)
        ):
            self._referred.add(key)  # This node must not decide while the other may.
            return [(earlier_arbiter, ask)]
        self._without_room.discard(key)
        self._searches[key] = _Search({ask.asker: ask})
        return self._offer(key)

    def _offer(self, key: int) -> Outbox:
        """Offers a unit to a node with a spare; or to a reader; or to any with the data and room."""
        search, participants, refusals = self._searches[key], self.participants, None
        asks = list(search.asks.values())
        preferred = [ask.asker for ask in asks if ask.has_spare] + self._likely_spares.get(key, [])
        preferred += [ask.asker for ask in asks if ask.is_willing]
        candidate = next(
            (n for n in preferred if n in participants and n not in search.tried), None
        )
        if not candidate:
            may_accept = (self._refused > asks[0].size_class) & (participants.data == asks[0].data)
            may_accept[
                [participants.places[node] for node in search.tried if node in participants]
            ] = False
            candidate, refusals = participants.first(key, may_accept), self._refusals()
        if not candidate:
            self._without_room.add(key)
            if key not in self._holders and not any(ask.last_holder for ask in asks):
                self._unplaced.add(key)
            return self._end_search(key, NOBODY)
        search.candidate = candidate
        return [(candidate, Offer(key, self._spares_of(key), refusals))]

    def _spares_of(self, key: int) -> tuple[int, ...]:
        """Returns the nodes that may have a copy. The last holder may only be leaving, and the holder
        of another version has the unchanged files."""
        asks = self._searches[key].asks.values()
        nodes = [ask.asker for ask in asks if ask.has_spare] + [ask.last_holder for ask in asks]
        nodes += [self._holders.get(key, NOBODY), *self._likely_spares.get(key, ())]
        nodes.append(self._holders_by_name.get(key >> KEY_SHIFT, NOBODY))
        return tuple(node for node in dict.fromkeys(nodes) if node)[:MOST_SPARES]

    def _try_another(self, key: int, refuser: int) -> Outbox:
        search = self._searches.get(key)
        if not search or search.candidate != refuser:
            return []
        search.tried.add(refuser)
        return self._offer(key)

    def _record(self, sender: int, key: int) -> Outbox:
        holder = self._holder(key)
        if holder and holder != sender:
            return [(sender, Yield(key, holder))] if self._is_arbiter(key) else []
        self._holders_by_name[key >> KEY_SHIFT] = sender
        self._referred.discard(key)
        self._unplaced.discard(key)
        return self._learn(key, sender) + self._end_search(key, sender)

    def _end_search(self, key: int, holder: int) -> Outbox:
        asks = self._searches.pop(key, _Search()).asks.values()
        return [letter for ask in asks if ask.asker != holder for letter in self._tell(ask, holder)]

    def _tell(self, ask: Ask, holder: int) -> Outbox:
        if holder not in (NOBODY, ask.asker) and (ask.has_spare or ask.will_keep_spare):
            _remember(self._likely_spares, ask.key, ask.asker)
        return [(ask.asker, Tell(ask.key, holder))]

    # As a holder

    def _consider(self, arbiter: int, offer: Offer) -> Outbox:
        self._merge(offer.refusals)
        key, unit = offer.key, self._units.with_key(offer.key)
        if (holder := self._holder(key)) and holder != self.me and self._is_arbiter(key):
            return [(arbiter, Refuse(key, self._refusals()))]  # the offer is an earlier arbiter's
        if unit is not None and (unit in self.pinned or (self._can_pin(unit) and self._pin(unit))):
            for node in reversed(offer.spares):
                if node != self.me:
                    _remember(self.spares_elsewhere, unit, node)
            self.pinned[unit] = told = self.participants.arbiters(key)
            return [(node, Holds(key)) for node in dict.fromkeys([arbiter, *told])]
        if unit is not None and (place := self.participants.places.get(self.me)) is not None:
            smallest = min(self._units.costs[unit], 2 * self._largest_pinnable())
            self._refused[place] = min(self._refused[place], size_class(smallest))
        return [(arbiter, Refuse(key, self._refusals()))]

    def _report(self, unit: int) -> Outbox:
        key = self._units.keys[unit]
        told, now = self.pinned[unit], self.participants.arbiters(key)
        self.pinned[unit] = now
        # The next in line takes no sides between two holders, so it must hear again when it is first.
        is_same = list(told.items()) == list(now.items())
        return [] if is_same else [(node, Holds(key)) for node in now]

    def _pinned_unit(self, key: int) -> int | None:
        unit = self._units.with_key(key)
        return unit if unit in self.pinned else None

    def _largest_pinnable(self) -> int:
        return self.reservations.largest_gap() if self._pinned_cost < self._share else 0

    def _can_pin(self, unit: int) -> bool:
        has_room = self.reservations.tier_of(unit) is not None
        return self.me in self.participants and (
            has_room or self._units.costs[unit] <= self._largest_pinnable()
        )

    def _pin(self, unit: int) -> bool:
        if not self.reservations.pin(unit):
            return False
        key = self._units.keys[unit]
        self.pinned[unit], self._pins[unit], self._holders[key] = {}, True, self.me
        self._without_room.discard(key)
        self._pinned_cost += self._units.costs[unit]
        return True

    def _unpin(self, unit: int) -> None:
        if self.pinned.pop(unit, None) is not None:
            self._pins[unit] = False
            self._pinned_cost -= self._units.costs[unit]
            self.reservations.unpin(unit)
            self.spares_elsewhere.pop(unit, None)
            del self._holders[self._units.keys[unit]]

    # What any node knows

    def _holder(self, key: int) -> int | None:
        node = self._holders.get(key)
        if node == self.me or node in self.participants.places:
            return node
        return NOBODY if key in self._without_room else None

    def _is_arbiter(self, key: int) -> bool:
        return next(iter(self.participants.arbiters(key)), None) == self.me

    def _learn(self, key: int, holder: int) -> Outbox:
        if self._holder(key) or holder == self.me:
            return []
        if holder == NOBODY:
            self._without_room.add(key)
            return []
        self._without_room.discard(key)
        self._holders[key] = holder
        unit = self._units.with_key(key)
        has_spare = unit is not None and self.reservations.tier_of(unit) is not None
        return [(holder, HasSpare(key))] if has_spare else []

    def _start_afresh(self) -> None:
        """Works out this node's share again, and forgets refusals, which may no longer hold."""
        participants, place = self.participants, self.participants.places.get(self.me)
        self._has_our_data = participants.data == self._units.data
        ours = 0 if place is None else float(participants.capacities[place])
        room = participants.capacities[self._has_our_data].sum(dtype=np.float64)
        self._share = FAIR_SHARE * self._units.total_cost * ours / max(float(room), 1)
        self._shared_out = self._units.total_cost
        self._refused = np.where(participants.capacities > 0, NEVER_REFUSED, 0).astype(np.uint8)
        self._without_room.clear()

    def _refusals(self) -> Refusals:
        return Refusals(self.participants.digest, self._refused.tobytes())

    def _merge(self, refusals: Refusals | None) -> None:
        ours = self.participants.digest, len(self._refused)
        if refusals and (refusals.participants, len(refusals.classes)) == ours:
            np.minimum(self._refused, np.frombuffer(refusals.classes, np.uint8), out=self._refused)


def _remember(table: dict[int, list[int]], where: int, node: int) -> None:
    """Puts the node first in a list. The list is replaced, since others read it with no lock."""
    table[where] = [node, *(each for each in table.get(where, ()) if each != node)][:MOST_SPARES]
