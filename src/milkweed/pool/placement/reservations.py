"""Which units one node has set room aside for. Pure: the store follows what is decided here."""

import itertools
from collections.abc import Iterable, Iterator, Sequence


class Reservations:
    def __init__(self, limits: Sequence[int], costs: Sequence[int]) -> None:
        self.limits = list(limits)
        self._ceilings = list(limits)  # which no resizing passes
        self._evicted: list[int] = []
        self._costs = costs
        self.table = bytearray(len(costs))  # by unit: 0, or its tier counted from 1
        self._pinned = [0] * len(limits)
        self._spare = [0] * len(limits)
        self._spares: list[dict[int, None]] = [{} for _ in limits]  # oldest first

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
        """The units whose copies must now be deleted."""
        evicted, self._evicted = self._evicted, []
        return evicted

    def used(self, tier: int) -> int:
        return self._pinned[tier] + self._spare[tier]

    def largest_gap(self, without: Iterable[int] = ()) -> int:
        """The most that one more pinned unit could cost, perhaps after dropping some others."""
        gaps = [limit - taken for limit, taken in zip(self.limits, self._pinned, strict=True)]
        for unit in without:
            gaps[self.table[unit] - 1] += self._costs[unit]
        return max(gaps, default=0)

    def reserve_spare(self, unit: int, tier: int | None = None) -> bool:
        """Uses free room only: under a shuffle, one spare copy is as good as another."""
        if self.table[unit]:
            return True
        for candidate in range(len(self.limits)) if tier is None else [tier]:
            if self.used(candidate) + self._costs[unit] <= self.limits[candidate]:
                self._spare[candidate] += self._costs[unit]
                self._spares[candidate][unit] = None
                self.table[unit] = candidate + 1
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
        """It stays, as a spare."""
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
        if (tier := self.tier_of(unit)) is None:
            return
        totals = self._pinned if self.is_pinned(unit) else self._spare
        totals[tier] -= self._costs[unit]
        self._spares[tier].pop(unit, None)
        self.table[unit] = 0
        self._evicted.append(unit)

    def close_tier(self, tier: int) -> None:
        """The disk is full, whatever its limit said: set nothing more aside there."""
        while self._spares[tier]:
            self.drop(next(iter(self._spares[tier])))
        self.limits[tier] = self._ceilings[tier] = self._pinned[tier]

    def resize(self, tier: int, limit: int) -> list[int]:
        """Spares give way first. Returns the pinned units that must go too, for the caller to drop."""
        self.limits[tier] = limit = min(limit, self._ceilings[tier])
        while self._spares[tier] and self.used(tier) > limit:
            self.drop(next(iter(self._spares[tier])))
        excess, going, unit = self.used(tier) - limit, [], len(self.table)
        while excess > 0:
            going.append(unit := self.table.rindex(tier + 1, 0, unit))
            excess -= self._costs[unit]
        return going
