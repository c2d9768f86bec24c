"""Keeps what the job reads from looking unused, since scratch file systems delete by access time.

A node sends each file that it has used to that file's *refresher*, which a hash picks among the
job's nodes. That one reads a byte of it at the source, if it shows no access for a week.
Nothing here knows the catalog: used_files.py says what has been used.
"""

import logging
import os
import random
import stat
import threading
import time
import zlib
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Protocol

from milkweed.abi.layout import SMALL_FILE, STALE_ACCESS_S
from milkweed.base.threads import Workers, start_thread
from milkweed.pool import Membership, Peers
from milkweed.pool.messages import WasRead

DAY = 86400
# Uses are passed on this often, and for at most this long at the job's end.
ROUND_SECONDS, FINISHING_SECONDS = 5.0, 10.0
AT_ONCE, BATCH, BATCHES_IN_HAND = 8, 32, 128
MOST_MISSES = 3  # After so many reads in a row that move no access time, a mount is left alone.
log = logging.getLogger(__name__)

Batch = tuple[int, Hashable, list[bytes]]  # a refresher, a mount, and paths on it


class Uses(Protocol):
    def has_news(self) -> bool: ...

    def news(self, accessed_before: float) -> Iterator[tuple[Hashable, bytes]]:
        """Yields each newly used file's mount and path, unless it was accessed since then."""

    def pass_over(self, mount: Hashable) -> None:
        """Leaves that mount's files out from now on."""

    def start_over(self) -> None:
        """Makes all that has been used count as news again."""


class AccessTimes:
    def __init__(self, uses: Uses, membership: Membership, peers: Peers) -> None:
        self._uses, self._membership, self._peers = uses, membership, peers
        self._workers = Workers(AT_ONCE)
        self._seen: set[int] = set()  # hashes of the paths that this node has looked at today
        self._misses: Counter[int] = Counter()  # by device; it has a 0 once a time has moved
        self._lock, self._trying = threading.Lock(), threading.Lock()
        self._hurry = threading.Event()
        self._is_busy = False
        self._deadline: float | None = None
        start_thread(self._keep_up)

    def is_finished(self) -> bool:
        """Returns whether it is done or out of time. Poll it once the commands have ended."""
        self._deadline = self._deadline or time.monotonic() + FINISHING_SECONDS
        if (self._uses.has_news() or self._is_busy) and time.monotonic() < self._deadline:
            self._hurry.set()
            return False
        self._deadline = None  # another command may come
        return True

    def _keep_up(self) -> None:
        next_day = time.monotonic() + DAY
        while True:
            self._hurry.wait(ROUND_SECONDS)
            self._hurry.clear()
            if time.monotonic() > next_day:  # a job may run for weeks
                next_day, self._seen = time.monotonic() + DAY, set()
                self._uses.start_over()
            self._is_busy = True
            news = self._uses.news(time.time() - STALE_ACCESS_S)
            with suppress(RuntimeError):  # the user's limit on processes
                while some := list(islice(news, BATCH * BATCHES_IN_HAND)):
                    self._workers.map(self._hand_over, self._batches(some))
            self._is_busy = False

    def _batches(self, files: list[tuple[Hashable, bytes]]) -> list[Batch]:
        refreshers = sorted(each.node_id for each in self._membership.of_our_job()) or [
            self._peers.me
        ]
        groups = defaultdict(list)
        for mount, path in files:
            groups[refreshers[zlib.crc32(path) % len(refreshers)], mount].append(path)
        batches = [
            (refresher, mount, paths[start : start + BATCH])
            for (refresher, mount), paths in groups.items()
            for start in range(0, len(paths), BATCH)
        ]
        random.shuffle(batches)  # Otherwise all nodes would call on the same one at once.
        return batches

    def _hand_over(self, batch: Batch) -> None:
        refresher, mount, paths = batch
        message = WasRead(paths)
        moves = None if refresher == self._peers.me else self._peers.ask_once(refresher, message)
        if not (self.answer(message) if moves is None else moves):
            self._uses.pass_over(mount)

    def answer(self, message: WasRead) -> int:
        """Refreshes these files. Returns 0 if their mount's access times do not move."""
        for path in message.paths:
            with self._lock:
                is_new = hash(path) not in self._seen
                self._seen.add(hash(path))
            with suppress(OSError, ValueError):
                if is_new and not self._refresh(path):
                    return 0
        return 1

    def _refresh(self, path: bytes) -> bool:
        status = os.stat(path)
        if self._misses[status.st_dev] < MOST_MISSES and _is_due(status):
            if self._misses.get(status.st_dev) == 0:
                self._read(path, status)
            else:
                with self._trying:  # one at a time, until the mount has shown that it helps
                    if self._misses[status.st_dev] < MOST_MISSES:
                        self._read(path, status)
        return self._misses[status.st_dev] < MOST_MISSES

    def _read(self, path: bytes, before: os.stat_result) -> None:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        try:
            # A page that the client has kept would never reach the server, which keeps the time.
            os.posix_fadvise(descriptor, 0, os.sysconf("SC_PAGESIZE"), os.POSIX_FADV_DONTNEED)
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
            os.read(descriptor, 1)
        finally:
            os.close(descriptor)
        if os.stat(path).st_atime_ns != before.st_atime_ns:
            self._misses[before.st_dev] = 0
        elif before.st_size:  # a read of an empty file need not count as an access
            self._misses[before.st_dev] += 1
            if self._misses[before.st_dev] == MOST_MISSES:
                log.info("access times do not move on the mount of %r", path)


def _is_due(status: os.stat_result) -> bool:
    """Returns whether the file's access time needs refreshing. Lustre shows one block for a file on
    tape, which a read would restore, so that is left alone."""
    is_on_tape = status.st_blocks == 1 and status.st_size >= SMALL_FILE
    is_stale = status.st_atime < time.time() - STALE_ACCESS_S
    return stat.S_ISREG(status.st_mode) and is_stale and not is_on_tape
