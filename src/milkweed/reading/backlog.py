"""A queue of pieces that nobody is waiting for, which gets the turns that demand reads leave."""

import logging
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from milkweed.base.threads import start_thread
from milkweed.reading.policy.throttle import Throttle

IDLE_SECONDS = 10.0  # A thread with no work ends after this long.
INTERLEAVED = 8  # This many units take turns at the head of the queue.
LONGEST_TURN = 8  # A thread takes at most this many pieces at a time.
BRIEF_SECONDS = 0.005  # a turn that is over by then keeps nobody waiting
log = logging.getLogger(__name__)


class Backlog:
    """Works off ranges of pieces, as many at once as the throttle allows."""

    def __init__(self, throttle: Throttle, fill: Callable[[range], None]) -> None:
        self._throttle, self._fill = throttle, fill
        self._ranges: deque[range] = deque()
        self._pieces = 0  # in all the ranges
        self._threads = self._working = 0
        self._wanted = threading.Condition(threading.Lock())

    def add(self, pieces: range) -> None:
        with self._wanted:
            if pieces:
                self._ranges.append(pieces)
                self._pieces += len(pieces)
                self._call_one_more()

    def _call_one_more(self) -> None:
        """Wakes one thread, which wakes the next: the reader who added the work must not wait."""
        if not self._has_a_turn():
            return
        if self._threads > self._working:
            self._wanted.notify()
            return
        with suppress(RuntimeError):  # the user's limit on processes
            start_thread(self._work)
            self._threads += 1

    def _has_a_turn(self) -> bool:
        return bool(self._ranges) and self._working < self._throttle.limit

    def _take_turn(self) -> range:
        pieces = self._ranges.popleft()
        # Long turns spare Python, but only a long backlog keeps all threads busy then.
        share, brief = self._pieces // self._throttle.limit, BRIEF_SECONDS / self._throttle.quickest
        turn = pieces[: min(max(share, int(brief), 1), LONGEST_TURN)]
        if rest := pieces[len(turn) :]:
            # Units take turns: some file systems open one file at a time in a directory.
            self._ranges.insert(INTERLEAVED, rest)
        self._pieces -= len(turn)
        return turn

    def _work(self) -> None:
        with self._wanted:
            while self._wanted.wait_for(self._has_a_turn, IDLE_SECONDS):
                turn = self._take_turn()
                self._working += 1
                self._call_one_more()
                self._wanted.release()
                try:
                    self._throttle.await_turn()
                    self._fill(turn)
                except Exception:
                    log.exception("failed to prefetch")
                finally:
                    self._wanted.acquire()
                self._working -= 1
            self._threads -= 1
