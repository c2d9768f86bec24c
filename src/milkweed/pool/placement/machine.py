"""Who holds each unit's pinned copy: one node's part, with no I/O, clock or thread.

Every method takes an event and returns the messages to send, perhaps to this node itself. Messages
may arrive in any order, and more than once.

A node pins a unit only when the unit's arbiter offers it, and an arbiter has one offer open at a
time. So while the nodes agree on who is alive, a unit has at most one pinned copy. While they do
not, a second can appear; it yields once they agree again. The next arbiter in line hears of every
pin too, so losing a node does not lose what it knew.
"""

from collections import defaultdict
from collections.abc import Iterable, MutableSequence, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from milkweed.abi.layout import NOBODY
from milkweed.pool.placement.reservations import Reservations

# The first reader gets a unit, but only up to this much of its share of the dataset. Otherwise the
# fastest node would end up serving everything.
FAIR_SHARE = 1.5
NEVER_REFUSED = 255


class Ask(Struct, tag=1, array_like=True, frozen=True):
    unit: int
    willing: bool


class Tell(Struct, tag=2, array_like=True, frozen=True):
    unit: int
    holder: int


class Refusals(Struct, array_like=True, frozen=True):
    """By node, the smallest size class that it is known to turn down.

    Passed along with offers, so that an arbiter need not try every full node for itself.
    """

    lost: tuple[int, ...]  # shares grow when nodes are lost, so older refusals no longer hold
    classes: bytes


class Offer(Struct, tag=3, array_like=True, frozen=True):
    unit: int
    refusals: Refusals | None


class Refuse(Struct, tag=4, array_like=True, frozen=True):
    unit: int
    refusals: Refusals


class Holds(Struct, tag=5, array_like=True, frozen=True):
    unit: int


class Released(Struct, tag=6, array_like=True, frozen=True):
    """The sender will never again hold this unit, so it does not matter when this arrives."""

    unit: int


class Yield(Struct, tag=7, array_like=True, frozen=True):
    unit: int
    holder: int


class Remind(Struct, tag=8, array_like=True, frozen=True):
    """The sender has been out of touch, and asks to hear again what is pinned."""


Message = Ask | Tell | Offer | Refuse | Holds | Released | Yield | Remind
Outbox = list[tuple[int, Message]]


@lru_cache(maxsize=4096)
def ranking(unit: int, nodes: int) -> NDArray[np.intp]:
    """The nodes in rendezvous order: taking one away leaves the order of the rest."""
    weights = np.arange(nodes, dtype=np.uint64) + np.uint64(unit + 1 << 16)
    for factor in (0x9E3779B97F4A7C15, 0xD6E8FEB86659FD93, 0x9E3779B97F4A7C15):
        weights *= np.uint64(factor)
        weights ^= weights >> np.uint64(32)
    return np.argsort(weights)


def size_class(cost: int) -> int:
    """Four classes to each doubling."""
    shift = max(cost.bit_length() - 3, 0)
    return min(4 * shift + (cost >> shift), NEVER_REFUSED - 1)


@dataclass
class _Search:
    """An arbiter's search for a node to pin a unit."""

    candidate: int = NOBODY
    askers: set[int] = field(default_factory=set)
    tried: set[int] = field(default_factory=set)


class Placement:
    def __init__(
        self,
        me: int,
        capacities: Sequence[int],
        costs: Sequence[int],
        total_cost: int,
        reservations: Reservations,
        holders: MutableSequence[int],
    ) -> None:
        """`holders` has, by unit, 0 or the holder counted from 1."""
        self.me, self.reservations = me, reservations
        self.lost: frozenset[int] = frozenset()
        self.pinned: set[int] = set()
        self._capacities, self._costs, self._total_cost = capacities, costs, total_cost
        self._holders = holders
        self._pinned_cost = 0
        self._without_room: set[int] = set()
        self._searches: dict[int, _Search] = {}
        self._released: defaultdict[int, set[int]] = defaultdict(set)
        self._start_afresh()

    def holder(self, unit: int) -> int | None:
        """A node, or NOBODY if the pool is full, or None if this node must ask."""
        if unit in self.pinned:
            return self.me
        if unit in self._without_room:
            return NOBODY
        node = self._holders[unit] - 1
        return None if node in (-1, self.me) or node in self.lost else node

    def arbiters(self, unit: int) -> list[int]:
        """The arbiter, and the next in line if there is one."""
        order = ranking(unit, len(self._capacities))[: len(self.lost) + 2].tolist()
        return [node for node in order if node not in self.lost][:2]

    def ask(self, unit: int) -> Outbox:
        """May be repeated until `holder` has an answer."""
        if self.holder(unit) is not None:
            return []
        return [(self.arbiters(unit)[0], Ask(unit, self._can_pin(unit)))]

    def restore(self, unit: int) -> None:
        """Pin again what this node had pinned before its agent was restarted."""
        if not self._pin(unit):
            self._holders[unit] = 0

    def release(self, unit: int) -> Outbox:
        """Give a unit up, or put right a belief that it is pinned here."""
        if unit in self.pinned:
            self.pinned.remove(unit)
            self._pinned_cost -= self._costs[unit]
            self.reservations.drop(unit)
        self._forget(unit, self.me)
        return [(node, Released(unit)) for node in self.arbiters(unit)]

    def set_lost(self, lost: Iterable[int]) -> Outbox:
        earlier, lost = self.lost, frozenset(lost) - {self.me}
        if lost == earlier:
            return []
        told = {unit: self.arbiters(unit) for unit in self.pinned}
        self.lost = lost
        self._start_afresh()
        out: Outbox = [(node, Remind()) for node in sorted(earlier - lost)]
        for unit, arbiters in told.items():
            if (now := self.arbiters(unit)) != arbiters:
                out += [(node, Holds(unit)) for node in now]
        for unit, search in list(self._searches.items()):
            if search.candidate in lost:
                out += self._offer(unit)
        return out

    def receive(self, sender: int, message: Message) -> Outbox:
        match message:
            case Ask(unit, willing):
                return self._arbitrate(sender, unit, willing)
            case Tell(unit, holder):
                self._learn(unit, holder)
            case Offer(unit, refusals):
                return self._consider(sender, unit, refusals)
            case Refuse(unit, refusals):
                self._merge(refusals)
                if self._holders[unit] == sender + 1:
                    self._forget(unit, sender)
                return self._try_another(unit, sender)
            case Holds(unit):
                return self._record(sender, unit)
            case Released(unit):
                self._forget(unit, sender)
                return self._try_another(unit, sender)
            case Yield(unit, holder) if unit in self.pinned:
                out = self.release(unit)
                self._learn(unit, holder)
                return out
            case Remind():
                return [(sender, Holds(u)) for u in self.pinned if sender in self.arbiters(u)]
        return []

    # As the arbiter

    def _arbitrate(self, asker: int, unit: int, willing: bool) -> Outbox:
        holder = self.holder(unit)
        if holder == asker != self.me:
            # Either this question is an old one, or the asker was restarted and has forgotten.
            return [(asker, Offer(unit, None))]
        if holder is not None:
            return [(asker, Tell(unit, holder))]
        search = self._searches.setdefault(unit, _Search())
        repeated = asker in search.askers
        search.askers.add(asker)
        if search.candidate == NOBODY:
            return self._offer(unit, asker if willing and asker not in self.lost else None)
        return [(search.candidate, Offer(unit, None))] if repeated else []

    def _offer(self, unit: int, first_choice: int | None = None) -> Outbox:
        search = self._searches[unit]
        if first_choice is not None:
            search.candidate = first_choice
            return [(first_choice, Offer(unit, None))]
        order = ranking(unit, len(self._capacities))
        for node in order[self._refused[order] > size_class(self._costs[unit])]:
            if node not in search.tried:
                search.candidate = int(node)
                return [(search.candidate, Offer(unit, self._refusals()))]
        self._without_room.add(unit)
        return self._end_search(unit, NOBODY)

    def _try_another(self, unit: int, refuser: int) -> Outbox:
        search = self._searches.get(unit)
        if not search or search.candidate != refuser:
            return []
        search.tried.add(refuser)
        return self._offer(unit)

    def _record(self, sender: int, unit: int) -> Outbox:
        if sender in self._released.get(unit, ()):
            return []
        holder = self.holder(unit)
        if holder not in (None, NOBODY, sender):
            assert holder is not None
            is_arbiter = self.arbiters(unit)[0] == self.me
            return [(sender, Yield(unit, holder))] if is_arbiter else []
        self._learn(unit, sender)
        return self._end_search(unit, sender)

    def _end_search(self, unit: int, holder: int) -> Outbox:
        askers = self._searches.pop(unit, _Search()).askers - {holder}
        return [(asker, Tell(unit, holder)) for asker in sorted(askers)]

    # As a holder

    def _consider(self, arbiter: int, unit: int, refusals: Refusals | None) -> Outbox:
        if refusals:
            self._merge(refusals)
        if unit in self.pinned or (self._can_pin(unit) and self._pin(unit)):
            return [(node, Holds(unit)) for node in dict.fromkeys([arbiter, *self.arbiters(unit)])]
        if self.me not in self._released.get(unit, ()):
            smallest = min(self._costs[unit], 2 * self._largest_pinnable())
            self._refused[self.me] = min(self._refused[self.me], size_class(smallest))
        # A refusal is final, or a repeated offer could be accepted after the arbiter has moved on.
        self._released[unit].add(self.me)
        return [(arbiter, Refuse(unit, self._refusals()))]

    def _largest_pinnable(self) -> int:
        return self.reservations.largest_gap() if self._pinned_cost < self._share else 0

    def _can_pin(self, unit: int) -> bool:
        if self.me in self._released.get(unit, ()):
            return False
        return (
            self.reservations.tier_of(unit) is not None
            or self._costs[unit] <= self._largest_pinnable()
        )

    def _pin(self, unit: int) -> bool:
        if not self.reservations.pin(unit):
            return False
        self.pinned.add(unit)
        self._pinned_cost += self._costs[unit]
        self._holders[unit] = self.me + 1
        return True

    # What any node knows

    def _learn(self, unit: int, holder: int) -> None:
        if self.holder(unit) not in (None, NOBODY) or holder in self._released.get(unit, ()):
            return
        if holder == NOBODY:
            self._without_room.add(unit)
        elif holder != self.me:
            self._without_room.discard(unit)
            self._holders[unit] = holder + 1

    def _forget(self, unit: int, node: int) -> None:
        self._released[unit].add(node)
        if self._holders[unit] == node + 1:
            self._holders[unit] = 0

    def _start_afresh(self) -> None:
        capacities = np.array(self._capacities, np.float64)
        capacities[list(self.lost)] = 0
        self._share = FAIR_SHARE * self._total_cost * capacities[self.me] / max(capacities.sum(), 1)
        self._refused = np.where(capacities > 0, NEVER_REFUSED, 0).astype(np.uint8)
        self._without_room.clear()

    def _refusals(self) -> Refusals:
        return Refusals(tuple(sorted(self.lost)), self._refused.tobytes())

    def _merge(self, refusals: Refusals) -> None:
        if frozenset(refusals.lost) == self.lost and len(refusals.classes) == len(self._refused):
            np.minimum(self._refused, np.frombuffer(refusals.classes, np.uint8), out=self._refused)
