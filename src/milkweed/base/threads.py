"""The agent's threads. All are daemons: it ends by leaving them, wherever they are blocked."""

import queue
import sys
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def start_thread(work: Callable[..., object], *arguments: object) -> None:
    threading.Thread(target=work, args=arguments, daemon=True).start()


class Workers:
    """A pool of threads that has priorities, and that nothing waits for at exit."""

    def __init__(self, most: int) -> None:
        self._tasks: queue.PriorityQueue[tuple[int, int, Any]] = queue.PriorityQueue()
        self._lock = threading.Lock()
        self._most = most
        self._threads = self._unfinished = self._submitted = 0

    def submit(
        self, work: Callable[..., Result], *arguments: object, priority: int = 0
    ) -> Future[Result]:
        """Queues the work. Lower priorities go first."""
        future: Future[Result] = Future()
        with self._lock:
            self._submitted += 1
            self._unfinished += 1
            self._tasks.put((priority, self._submitted, (future, work, arguments)))
            if self._threads < min(self._unfinished, self._most):
                try:
                    start_thread(self._work)
                    self._threads += 1
                except RuntimeError:  # the user's limit on processes
                    if not self._threads:
                        raise
        return future

    def map(
        self, work: Callable[[Item], Result], items: Iterable[Item], priority: int = 0
    ) -> list[Result]:
        """Returns the results, after all have ended: they may share a descriptor."""
        futures = [self.submit(work, item, priority=priority) for item in items]
        for future in futures:
            future.exception()
        return [future.result() for future in futures]

    def close(self) -> None:
        with self._lock:
            for index in range(self._threads):
                self._tasks.put((sys.maxsize, index, None))

    def _work(self) -> None:
        while task := self._tasks.get()[2]:
            future, work, arguments = task
            try:
                future.set_result(work(*arguments))
            except Exception as error:
                future.set_exception(error)
            del task, future, work, arguments
            with self._lock:
                self._unfinished -= 1


class KeyedLock:
    """One lock for each key in use. Each step is one operation on a dict, and so atomic."""

    def __init__(self) -> None:
        self._held: dict[Hashable, threading.Lock] = {}

    @contextmanager
    def __call__(self, key: Hashable) -> Iterator[None]:
        with (mine := threading.Lock()):
            while (theirs := self._held.setdefault(key, mine)) is not mine:
                with theirs:
                    pass
            try:
                yield
            finally:
                del self._held[key]
