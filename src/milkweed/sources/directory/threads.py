"""The threads of a scan. Some do their work on this node, and some have a helper do it."""

import itertools
import math
import queue
import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

from milkweed.base.threads import Workers, start_thread
from milkweed.sources.tree import Helper

OWN_THREADS, THREADS_A_HELPER, MOST_HELPERS = 64, 24, 15
QUICK_SCAN_SECONDS = 0.2  # a scan that is over by then needs no help
LONE_THREAD_SECONDS = 0.002  # a scan of one file is over before more threads could start
LASTING_THREADS = 16  # the next scan can use this many of them again
_lasting = Workers(4 * LASTING_THREADS)


class HelpFailedError(Exception):
    """A helper could not do a task, which has changed nothing yet."""


class ScanThreads:
    def __init__(self, helpers: Callable[[], Collection[Helper]]) -> None:
        self._helpers, self._enlisted = helpers, set[Helper]()
        self._tasks: queue.PriorityQueue[tuple[float, int, Any]] = queue.PriorityQueue()
        self._order, self._own_threads = itertools.count(), 0
        self._unfinished, self._changed = 0, threading.Condition()
        self._failure: Exception | None = None
        self._is_closed = False
        self._started = time.monotonic()

    @property
    def _most_own_threads(self) -> int:
        """Returns no more than a helper has, or this node would still be busy when they were done."""
        return min(THREADS_A_HELPER, OWN_THREADS) if self._enlisted else OWN_THREADS

    @property
    def count(self) -> int:
        return self._most_own_threads + THREADS_A_HELPER * len(self._enlisted)

    def submit(self, priority: int, work: Callable[..., None], *arguments: object) -> None:
        """Queues work, which gets a helper or None before its arguments. Lower numbers go first."""
        with self._changed:
            if self._is_closed:
                return
            self._unfinished += 1
            self._tasks.put((priority, next(self._order), (work, arguments)))
            self._start_own_threads()

    def _start_own_threads(self) -> None:
        is_young = time.monotonic() < self._started + LONE_THREAD_SECONDS
        while self._own_threads < min(self._unfinished, 1 if is_young else self._most_own_threads):
            try:
                start = _lasting.submit if self._own_threads < LASTING_THREADS else start_thread
                start(self._work, None)
                self._own_threads += 1
            except RuntimeError:  # the user has reached the limit on processes
                if not self._own_threads:
                    raise
                return

    def wait(self) -> None:
        """Waits until all is done. Raises the first failure."""
        with self._changed:
            pause = LONE_THREAD_SECONDS
            while not self._changed.wait_for(lambda: self._failure or not self._unfinished, pause):
                pause = min(2 * pause, QUICK_SCAN_SECONDS / 4)
                self._start_own_threads()
                if time.monotonic() > self._started + QUICK_SCAN_SECONDS:
                    self._enlist()
        if self._failure:
            raise self._failure

    def _enlist(self) -> None:
        for helper in self._helpers() if len(self._enlisted) < MOST_HELPERS else ():
            if helper not in self._enlisted and len(self._enlisted) < MOST_HELPERS:
                self._enlisted.add(helper)
                with suppress(RuntimeError):
                    for _ in range(THREADS_A_HELPER):
                        start_thread(self._work, helper)

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
        for _ in range(self._own_threads + THREADS_A_HELPER * len(self._enlisted)):
            self._tasks.put((-math.inf, next(self._order), None))

    def _work(self, helper: Helper | None) -> None:
        while task := self._tasks.get()[2]:
            work, arguments = task
            try:
                try:
                    if not self._failure:
                        work(helper, *arguments)
                except HelpFailedError:
                    with self._changed:  # this thread works for this node from now on
                        helper, self._own_threads = None, self._own_threads + 1
                    work(None, *arguments)
            except Exception as error:
                self._failure = self._failure or error
            del task, arguments
            with self._changed:
                self._unfinished -= 1
                if self._failure or not self._unfinished:
                    self._changed.notify()
                if not helper and self._own_threads > self._most_own_threads:
                    self._own_threads -= 1
                    return
