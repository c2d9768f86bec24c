"""This job's part of one tier, and the limit on it."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from milkweed import pump
from milkweed.errors import CannotCacheError
from milkweed.layout import COPY_NAME_SIZE, PATH_SIZE, Shelving
from milkweed.private import open_private
from milkweed.settings import Tier
from milkweed.store.slot import LABEL, Slot, slots_in

DISK_RESERVE = 256 << 10  # for the ledger and the directories
DOOMED_SECONDS = 2.0
LARGEST_SLACK = 32 << 20
TRIALS, TRIAL_CONTENT = 8, bytes(256 << 10)


@dataclass
class _Idle:
    """What an earlier job left. It counts against the limit, and gives way."""

    slot: Slot
    size: int
    copies: Iterator[tuple[str, int]]


class Shelf:
    def __init__(self, tier: Tier, key: str, datasets: Sequence[str]) -> None:
        self.tier, self._key, self._datasets = tier, key, datasets
        self.shelving = Shelving(ledger=-1)
        self.claim_slot()
        if len(os.fsencode(self.slot.path)) + COPY_NAME_SIZE > PATH_SIZE:
            raise CannotCacheError("its path is too long")
        self._check_timestamps()
        self.limit = self.shelving.vacant = self._room_on_disk()
        self._idle: deque[_Idle] = deque()
        self._lock = threading.RLock()

    def claim_slot(self) -> None:
        self._home_path, self._home = open_private(self.tier.path)
        self.slot = Slot.claim(self._home, self._home_path, self._key, self._datasets)
        self.shelving.directory = self.slot.descriptor

    def _check_timestamps(self) -> None:
        """A copy's mtime is its identity, so every digit of it must be kept."""
        os.utime(LABEL, ns=(1, 1), dir_fd=self.slot.descriptor)
        kept = os.stat(LABEL, dir_fd=self.slot.descriptor).st_mtime_ns
        os.utime(LABEL, dir_fd=self.slot.descriptor)
        if kept != 1:
            raise CannotCacheError("its file system does not keep times to the nanosecond")

    def _room_on_disk(self) -> int:
        disk = os.statvfs(self._home)
        free = disk.f_bavail * disk.f_frsize - DISK_RESERVE
        if free >= self.tier.size and not self.tier.share:
            return self.tier.size
        ours = self.slot.size()
        for slot in self.neighbours():
            with suppress(OSError), slot.if_idle() as idle:
                ours += slot.size() if idle else 0
            slot.close()
        return max(min(self.tier.size + int(self.tier.share * ours), free + ours), 0)

    def is_quicker_than_memory(self) -> bool:
        """For a nameless file that is written, read and closed at once."""

        def quickest(create: Callable[[], int]) -> float:
            seconds = []
            for _ in range(TRIALS):
                started = time.thread_time()
                with open(create(), "r+b", buffering=0) as file:
                    file.write(TRIAL_CONTENT)
                    os.pread(file.fileno(), len(TRIAL_CONTENT), 0)
                seconds.append(time.thread_time() - started)
            return min(seconds)

        try:
            on_disk = quickest(lambda: self.slot.open(".", os.O_TMPFILE | os.O_RDWR))
            return on_disk < 0.85 * quickest(lambda: os.memfd_create("milkweed"))
        except OSError:
            return False

    def neighbours(self, known: Sequence[str] = ()) -> list[Slot]:
        try:
            return list(slots_in(self._home, self._home_path, but=[self.slot.path.name, *known]))
        except OSError:
            return []

    def count_idle_slots(self) -> None:
        for slot in sorted(self.neighbours(), key=Slot.last_used):
            with suppress(OSError), slot.if_idle() as idle:
                if idle:
                    self._idle.append(_Idle(slot, slot.size(), slot.copies()))
                    continue
            slot.close()
        self.make_way(0)

    def reserve(self, cost: int) -> bool:
        deadline = time.monotonic() + DOOMED_SECONDS
        while not pump.take_room(self.shelving, cost, self.limit):
            # Room is promised before an evicted unit's last fills have ended and given theirs back.
            if time.monotonic() > deadline:
                return False
            time.sleep(0.005)
        if self.shelving.used > self.shelving.vacant:
            with self._lock:
                if (excess := self.shelving.used - self.shelving.vacant) > 0:
                    # With some slack, the next small fills need not come here.
                    self.make_way(excess + min(self.limit >> 10, LARGEST_SLACK))
        return True

    def release(self, cost: int) -> None:
        pump.return_room(self.shelving, cost)

    def make_way(self, excess: int) -> bool:
        """Delete that much of the idle slots, oldest first. Returns whether there were any."""
        with self._lock:
            had_any = bool(self._idle)
            while excess > 0 and self._idle:
                excess -= self._shrink_oldest(excess)
            self.shelving.vacant = self.limit - sum(idle.size for idle in self._idle)
            return had_any

    def _shrink_oldest(self, excess: int) -> int:
        oldest, freed = self._idle[0], 0
        with suppress(OSError), oldest.slot.if_idle() as idle:
            if idle:
                for name, size in oldest.copies:
                    oldest.slot.unlink(name)
                    freed += size
                    if excess <= freed < oldest.size:
                        oldest.size -= freed
                        return freed
                oldest.slot.remove()
        self._idle.popleft().slot.close()
        return oldest.size
