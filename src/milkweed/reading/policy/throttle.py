"""How many reads of the source to have under way. Demand reads never wait; prefetch fills the rest."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from milkweed.abi.layout import Work

FEWEST, AT_FIRST, MOST = 2, 16, 128
STEP = 1.4
WORTHWHILE = 1.08  # the gain in throughput that a step up must bring
SHORTEST_TRIAL_SECONDS = 0.1
FADING = 1.05  # of the quickest time, with each read
REQUEST_COST = 64 << 10  # what opening a file is worth, in bytes


class Climber:
    """Seeks the fewest concurrent reads that still get all that the source will give."""

    def __init__(self) -> None:
        self.limit = AT_FIRST
        self._rising = True
        self._last_rate = 0.0

    def observe(self, rate: float) -> None:
        if self._rising:
            self._rising = rate > self._last_rate * WORTHWHILE and self.limit < MOST
        else:
            self._rising = rate * WORTHWHILE < self._last_rate or self.limit == FEWEST
        self._last_rate = rate
        limit = round(self.limit * STEP if self._rising else self.limit / STEP)
        self.limit = max(FEWEST, min(limit, MOST))


class Throttle:
    def __init__(self, most: int) -> None:
        self._climber, self._most = Climber(), most
        self.limit = min(self._climber.limit, most)
        self._active = 0
        self.files = self.bytes = 0
        self.seconds = 0.0  # of all reads so far, each counted for itself
        self.quickest = 1.0  # seconds for one file, of late
        self._lock = threading.Lock()
        self._turn = threading.Condition(self._lock)
        self._start_trial()

    @contextmanager
    def reading(self, work: Work) -> Iterator[None]:
        """The work is counted at the end, so it may be filled in meanwhile."""
        with self._lock:
            if not self._active:
                self._start_trial()
            self._active += 1
        began = time.monotonic()
        try:
            yield
        finally:
            with self._lock:
                if work.files:
                    self.files, self.bytes = self.files + work.files, self.bytes + work.bytes
                    self.seconds += (seconds := time.monotonic() - began)
                    self.quickest = min(seconds / work.files, self.quickest * FADING)
                    self._count(work)
                self._active -= 1
                if self._active < self.limit:
                    self._turn.notify(self.limit - self._active)

    def await_turn(self) -> None:
        if self._active >= self.limit:
            with self._turn:
                self._turn.wait_for(lambda: self._active < self.limit)

    def _start_trial(self) -> None:
        self._started, self._reads, self._work, self._busiest = time.monotonic(), 0, 0, 0

    def _count(self, work: Work) -> None:
        self._reads += 1
        self._work += work.bytes + work.files * REQUEST_COST
        self._busiest = max(self._busiest, self._active)
        seconds = time.monotonic() - self._started
        if self._reads >= 4 * self.limit and seconds >= SHORTEST_TRIAL_SECONDS:
            # A trial that the job's own pace held back says nothing of the source.
            if self._busiest >= self.limit // 2:
                self._climber.observe(self._work / seconds)
                self.limit = min(self._climber.limit, self._most)
            self._start_trial()
