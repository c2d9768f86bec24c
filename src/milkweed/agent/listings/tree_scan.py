"""A scan of whole trees, whose directories go out as they are finished."""

import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import closing

from milkweed.base.threads import Workers
from milkweed.sources.combined import Scanner
from milkweed.sources.tree import Tree

# Parts that nobody waits for go out ever more rarely.
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.1, 2.0
# A part takes several times its size while it is merged, so a quick scan sends more of them.
NAMES_IN_A_PART = 50_000


class TreeScan:
    def __init__(
        self,
        tree: Tree,
        scanner: Scanner,
        roots: Sequence[bytes],
        has_listing: Callable[[bytes], bool],
    ) -> None:
        self.tree, self.scanner, self._roots = tree, scanner, roots
        self._real_roots, self._has_listing = list(map(os.path.realpath, roots)), has_listing
        self._hurried: set[bytes] = set()
        self._lock, self._is_awaited = threading.Lock(), threading.Event()

    def hurry(self, path: bytes) -> bool:
        """Puts a directory first. Returns whether this scan will bring it."""
        if not any(self.scanner.will_reach(root, path) for root in self._real_roots):
            return False
        with self._lock:
            self._hurried.add(path)
        self.scanner.hurry(path)
        self._is_awaited.set()
        return True

    def still_awaited(self) -> set[bytes]:
        with self._lock:
            self._hurried = {path for path in self._hurried if not self._has_listing(path)}
            return set(self._hurried)

    def run(self, publish: Callable[[Tree], None]) -> None:
        with closing(Workers(1)) as scanning:
            scan = scanning.submit(self.scanner.scan, self._roots)
            scan.add_done_callback(lambda _: self._is_awaited.set())
            pause, is_done = FIRST_PAUSE_SECONDS, False
            while not is_done:
                self._await_news(scan, pause)
                is_done = scan.done() and self.tree.names_finished <= NAMES_IN_A_PART
                pause = min(2 * pause, LONGEST_PAUSE_SECONDS)
                if part := self.tree.take_finished(enough=NAMES_IN_A_PART):
                    publish(part)
            scan.result()

    def _await_news(self, scan: Future[None], pause: float) -> None:
        """Returns after the pause, or once there is a full part or a directory that is waited for."""
        deadline = time.monotonic() + pause
        while not scan.done() and (left := deadline - time.monotonic()) > 0:
            self._is_awaited.clear()
            if (awaited := self.still_awaited()) and self.tree.has_just_finished(awaited):
                return
            if self.tree.names_finished >= NAMES_IN_A_PART:
                return
            self._is_awaited.wait(min(left, 0.005 if awaited else FIRST_PAUSE_SECONDS))
