"""How much of their room in memory the copies may take just now. Pure: pressure.py follows it."""

STEPS = 16  # in which room is given back and taken again
LEAST_MARGIN = 256 << 20
# In a second. A program that is given huge pages grows several times faster than we can delete.
SLOWEST_DELETING, FASTEST_GROWTH = 1 << 30, 64 << 30
SHORTEST_PAUSE, IDLE_PAUSE, LONGEST_PAUSE = 0.005, 0.1, 1.0
CALM_SECONDS = 5.0  # for which room must have been free before we take it
FORGETTING_SECONDS = 300.0


class Allowance:
    def __init__(self, size: int, limit: int) -> None:
        """`size` is all of our room, and `limit` the job's."""
        self._size = size
        # What we leave free, for the job to grow into while we delete.
        self.margin = max(min(size // 2, limit // 8), min(LEAST_MARGIN, limit // 4))
        self.steps = STEPS
        self.is_short = False  # of memory, however slowly the job grows
        self._calm_since, self._fewest = 0.0, STEPS
        self._least_unused, self._measured_at, self._growth = 0.0, 0.0, 0.0

    def share_of(self, size: int) -> int:
        return size * self.steps // STEPS

    def update(self, now: float, held: int, left: int) -> float:
        """Returns how long the next look can wait. Goes down one step at a look, so that deleting
        begins at once and ends when the job stops growing."""
        self._measure_growth(now, unused := held + left)
        head_start = held * max(self._growth / SLOWEST_DELETING - 1, 0)
        affordable = max(int(STEPS * (unused - self.margin - head_start) // self._size), 0)
        self.is_short = unused - self.margin < self._size
        if affordable < self.steps:
            self.steps -= 1
            self._calm_since, self._fewest = now, STEPS
            return 0
        self._fewest = min(self._fewest, affordable)
        if now - self._calm_since >= CALM_SECONDS:
            self.steps, self._calm_since, self._fewest = self._fewest, now, STEPS
        shortest = SHORTEST_PAUSE if held else IDLE_PAUSE
        return min(max(shortest, (left - self.margin) / FASTEST_GROWTH), LONGEST_PAUSE)

    def _measure_growth(self, now: float, unused: int) -> None:
        """Only past the job's recent peak, or batches that come and go would wear the cache away."""
        if (seconds := now - self._measured_at) >= SHORTEST_PAUSE:
            self._growth = max(self._least_unused - unused, 0) / seconds
            forgotten = self._size * seconds / FORGETTING_SECONDS
            is_first = not self._measured_at
            self._least_unused = unused if is_first else min(unused, self._least_unused + forgotten)
            self._measured_at = now
