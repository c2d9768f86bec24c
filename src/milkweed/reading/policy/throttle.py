"""How many reads of the source to have under way. Demand reads never wait; prefetch fills the rest."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from milkweed.abi.layout import Work

MOST_AT_ONCE = 32
# The quickest time rises by this factor with each read, so that old ones are forgotten.
FADING = 1.05


class Throttle:
    def __init__(self, most: int) -> None:
        self.limit = min(MOST_AT_ONCE, most)
        self._active = 0
        self.files = self.bytes = 0
        self.seconds = 0.0  # of all reads so far, each counted for itself
        self.quickest = 1.0  # seconds for one file, of late
        self._lock = threading.Lock()
        self._turn = threading.Condition(self._lock)

    @contextmanager
    def reading(self, work: Work) -> Iterator[None]:
        """Counts a read while it lasts. `work` may be filled in meanwhile."""
        with self._lock:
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
                self._active -= 1
                if self._active < self.limit:
                    self._turn.notify(self.limit - self._active)

    def await_turn(self) -> None:
        if self._active >= self.limit:
            with self._turn:
                self._turn.wait_for(lambda: self._active < self.limit)
