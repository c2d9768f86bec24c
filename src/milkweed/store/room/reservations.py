"""Which units one node has set room aside for. Pure: the store follows what is decided here.

The room of a huge file's whole copy includes its chunks, which lie inside it. They count as pinned,
cost nothing more, and go when it does. One more tier follows those that have limits: the public one,
where a unit has room only if its copies are there already.
"""

import itertools
import operator
from collections.abc import Iterator, Sequence


class Reservations:
    def __init__(
        self, limits: Sequence[int], costs: Sequence[int], table: memoryview | None = None
    ) -> None:
        self.limits = list(limits)
        self._evicted: list[int] = []
        self._costs = costs
        # By unit: 0, or its tier counted from 1. All are 0 from `_end` on.
        self.table, self._end = table or memoryview(bytearray(len(costs))), 0
        self._pinned = [0] * (len(limits) + 1)
        self._spare = [0] * (len(limits) + 1)
        self._spares: list[dict[int, None]] = [{} for _ in self._spare]  # oldest first
        self._wholes: dict[int, range] = {}  # by any of them: a file's chunks, and then its whole
        self.whole_cost = 0

    def tier_of(self, unit: int) -> int | None:
        return self.table[unit] - 1 if self.table[unit] else None

    def is_pinned(self, unit: int) -> bool:
        return bool(self.table[unit]) and unit not in self._spares[self.table[unit] - 1]

    def spares(self) -> Iterator[int]:
        return itertools.chain.from_iterable(self._spares)

    def has_free_room(self, unit: int) -> bool:
        rooms = (limit - self.used(tier) for tier, limit in enumerate(self.limits))
        return self._costs[unit] <= max(rooms, default=0)

    def take_evicted(self) -> list[int]:
        """Returns the units whose copies must now be deleted."""
        evicted, self._evicted = self._evicted, []
        return evicted

    def used(self, tier: int) -> int:
        return self._pinned[tier] + self._spare[tier]

    def largest_gap(self) -> int:
        """Returns the most that one more pinned unit could cost."""
        return max(map(operator.sub, self.limits, self._pinned), default=0)

    def bound_to(self, unit: int) -> Sequence[int]:
        """Returns the units that are dropped with this one, itself included."""
        return self._wholes.get(unit, [unit])

    def tier_for_whole(self, whole: int, chunks: range) -> int | None:
        """Returns a tier with free room, or else one where spares can give way."""
        if self.table[whole]:
            return self.tier_of(whole)
        rooms = itertools.chain.from_iterable(map(enumerate, self._rooms_for(chunks)))
        return next((tier for tier, room in rooms if room >= self._costs[whole]), None)

    def in_the_way_of(self, whole: int, chunks: range, others: Sequence[int]) -> list[int]:
        """Returns as few of these wholes as must go for it to have room; none if that would not do."""
        for tier, room in enumerate(self._rooms_for(chunks)[1]):
            going: list[int] = []
            for other in others:
                if room < self._costs[whole] and self.tier_of(other) == tier:
                    going.append(other)
                    room += self._costs[other]
            if room >= self._costs[whole]:
                return going
        return []

    def _rooms_for(self, chunks: range) -> tuple[list[int], list[int]]:
        """Returns what is free and what is not pinned on each tier, once these chunks cost nothing."""
        free = [limit - self.used(tier) for tier, limit in enumerate(self.limits)]
        gaps = list(map(operator.sub, self.limits, self._pinned))
        for chunk in (each for each in chunks if 0 < self.table[each] <= len(self.limits)):
            free[self.table[chunk] - 1] += self._costs[chunk]
            if self.is_pinned(chunk):
                gaps[self.table[chunk] - 1] += self._costs[chunk]
        return free, gaps

    def reserve_whole(self, whole: int, chunks: range) -> bool:
        """Returns whether it could reserve room for a whole copy, whose unit follows its chunks'."""
        if whole in self._wholes:
            return True
        if (tier := self.tier_for_whole(whole, chunks)) is None:
            return False
        units = range(chunks.start, whole + 1)
        for unit in units:
            self._stop_counting(unit)
            self.table[unit], self._wholes[unit] = tier + 1, units
        self._end = max(self._end, units.stop)
        self._add_pinned_cost(tier, self._costs[whole])
        self.whole_cost += self._costs[whole]
        return True

    def _add_pinned_cost(self, tier: int, cost: int) -> None:
        self._pinned[tier] += cost
        self._evict_excess_spares(tier)

    def _fits(self, tier: int, cost: int) -> bool:
        return tier == len(self.limits) or self.used(tier) + cost <= self.limits[tier]

    def _evict_excess_spares(self, tier: int) -> None:
        while self._spares[tier] and not self._fits(tier, 0):
            self.drop(next(iter(self._spares[tier])))

    def reserve_spare(self, unit: int, tier: int | None = None) -> bool:
        """Reserves free room only: under a shuffle, one spare copy is as good as another."""
        if self.table[unit]:
            return True
        for candidate in range(len(self.limits)) if tier is None else [tier]:
            if self._fits(candidate, self._costs[unit]):
                self._spare[candidate] += self._costs[unit]
                self._spares[candidate][unit] = None
                self.table[unit], self._end = candidate + 1, max(self._end, unit + 1)
                return True
        return False

    def pin(self, unit: int) -> bool:
        if self.is_pinned(unit):
            return True
        if not self.reserve_spare(unit) and not self._evict_for(unit):
            return False
        tier = self.table[unit] - 1
        del self._spares[tier][unit]
        self._spare[tier] -= self._costs[unit]
        self._pinned[tier] += self._costs[unit]
        return True

    def unpin(self, unit: int) -> None:
        """Makes the unit a spare."""
        if unit in self._wholes:
            return
        tier = self.table[unit] - 1
        self._pinned[tier] -= self._costs[unit]
        self._spare[tier] += self._costs[unit]
        self._spares[tier][unit] = None

    def _evict_for(self, unit: int) -> bool:
        for tier, limit in enumerate(self.limits):
            if self._pinned[tier] + self._costs[unit] <= limit:
                while not self.reserve_spare(unit, tier):
                    self.drop(next(iter(self._spares[tier])))
                return True
        return False

    def drop(self, unit: int) -> None:
        if not self.table[unit]:
            return
        units = self.bound_to(unit)
        self._stop_counting(units[-1])
        if unit in self._wholes:
            self.whole_cost -= self._costs[units[-1]]
        for each in units:
            self.table[each] = 0
            self._wholes.pop(each, None)
        self._evicted += units

    def _stop_counting(self, unit: int) -> None:
        if (tier := self.tier_of(unit)) is not None:
            totals = self._pinned if self.is_pinned(unit) else self._spare
            totals[tier] -= self._costs[unit]
            self._spares[tier].pop(unit, None)

    def close_tier(self, tier: int) -> None:
        """Sets nothing more aside on a full disk, whatever its limit said, until it is resized."""
        while self._spares[tier]:
            self.drop(next(iter(self._spares[tier])))
        self.limits[tier] = self._pinned[tier]

    def resize(self, tier: int, limit: int) -> list[int]:
        """Evicts spares first. Returns the pinned units that must go too, for the caller to drop."""
        self.limits[tier] = limit
        self._evict_excess_spares(tier)
        going: list[int] = []
        excess, unit, table = self.used(tier) - limit, self._end, bytes(self.table[: self._end])
        while excess > 0 and (unit := table.rfind(tier + 1, 0, unit)) >= 0:
            excess -= self._costs[unit]
            going += (units := self.bound_to(unit))
            unit = units[0]
        return going
