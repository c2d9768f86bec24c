"""Which units one node has set room aside for. Pure: the store follows what is decided here."""

from collections.abc import Iterable, Sequence

from milkweed.layout import LASTING


class Room:
    def __init__(self, limits: Sequence[int], costs: Sequence[int]) -> None:
        self.limits = list(limits)
        self.evicted: list[int] = []  # units whose copies must now be deleted
        self._costs = costs
        self.table = bytearray(len(costs))  # the pump reads it too, as `Store.rooms`
        self._lasting = [0] * len(limits)
        self._spare = [0] * len(limits)
        self._spares: list[dict[int, None]] = [{} for _ in limits]  # oldest first

    def tier_of(self, unit: int) -> int | None:
        return (self.table[unit] & ~LASTING) - 1 if self.table[unit] else None

    def used(self, tier: int) -> int:
        return self._lasting[tier] + self._spare[tier]

    def largest_gap(self, without: Iterable[int] = ()) -> int:
        """The most that one more lasting unit could cost, perhaps after dropping some others."""
        gaps = [limit - taken for limit, taken in zip(self.limits, self._lasting, strict=True)]
        for unit in without:
            gaps[(self.table[unit] & ~LASTING) - 1] += self._costs[unit]
        return max(gaps, default=0)

    def keep_spare(self, unit: int, tier: int | None = None) -> bool:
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

    def keep_lasting(self, unit: int) -> bool:
        if self.table[unit] & LASTING:
            return True
        if not self.keep_spare(unit) and not self._evict_for(unit):
            return False
        tier = self.table[unit] - 1
        del self._spares[tier][unit]
        self._spare[tier] -= self._costs[unit]
        self._lasting[tier] += self._costs[unit]
        self.table[unit] |= LASTING
        return True

    def _evict_for(self, unit: int) -> bool:
        for tier, limit in enumerate(self.limits):
            if self._lasting[tier] + self._costs[unit] <= limit:
                while not self.keep_spare(unit, tier):
                    self.drop(next(iter(self._spares[tier])))
                return True
        return False

    def drop(self, unit: int) -> None:
        if (tier := self.tier_of(unit)) is None:
            return
        totals = self._lasting if self.table[unit] & LASTING else self._spare
        totals[tier] -= self._costs[unit]
        self._spares[tier].pop(unit, None)
        self.table[unit] = 0
        self.evicted.append(unit)

    def close_tier(self, tier: int) -> None:
        """The disk is full, whatever its limit said: set nothing more aside there."""
        while self._spares[tier]:
            self.drop(next(iter(self._spares[tier])))
        self.limits[tier] = self._lasting[tier]
