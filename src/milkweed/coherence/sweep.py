"""Looks again at what the job uses unchecked, for edits from outside of which no flag has told.

The whole job makes LOOKS_A_SECOND calls. They go first to the names that are asked for most often,
as one that is polled is; then to the directories in use; and then to the files.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from milkweed.abi import pump
from milkweed.abi.layout import VIRTUAL_DEVICE, Scope
from milkweed.catalog import Catalog, is_in_packages
from milkweed.pool.messages import Doubt
from milkweed.sources import Identity

LOOKS_A_SECOND = 60  # a client may add lookups of its own, up to about a hundred calls in all
# A look at a package counts as so many, since installers raise a doubt of their own.
PACKAGE_LOOK = 8
POLLED_SCORE = 4  # A name with this many recent hits is taken to be polled.
ENTRIES_AT_ONCE = 1 << 16  # This many entries are searched at a time for the next in use.


class Sweep:
    def __init__(self, catalog: Catalog, identify: Callable[[bytes], Identity | None]) -> None:
        self._catalog, self._identify = catalog, identify
        # By entry: 0 if it is not in use; else its recent hits, which halve at each step.
        self._scores = catalog.tables.take_scratch()
        self._directories: dict[int, None] = {}  # in use, in the order of their turns
        self._next_entry, self._allowance = 0, 0.0

    def step(self, seconds: float, nodes: int) -> list[Doubt]:
        """Spends this node's share for so many seconds. Returns what is to be doubted."""
        scores = self._count_hits()
        self._allowance = min(self._allowance + LOOKS_A_SECOND * seconds / nodes, LOOKS_A_SECOND)
        if (looks := int(self._allowance)) <= 0:
            return []
        self._allowance -= looks
        polled = np.flatnonzero(scores >= POLLED_SCORE)
        if len(polled) > (most := -(-looks // 3)):
            polled = polled[np.argpartition(scores[polled], -most)[-most:]]
        chosen = polled.tolist()
        scores[polled] = 1
        chosen += self._next_directories(-(-(looks - len(chosen)) // 2))
        chosen += self._next_entries(scores, looks - len(chosen))
        return [doubt for entry in dict.fromkeys(chosen) for doubt in self._look_at(entry)]

    def _count_hits(self) -> NDArray[np.uint8]:
        hits = self._catalog.hits
        scores = self._scores[: len(hits)]
        np.right_shift(scores, scores > 1, out=scores)
        used = np.flatnonzero(hits != 0)
        hits[used[self._catalog.are_promised(used)]] = 0
        used = used[hits[used] != 0]
        parents = self._catalog.entries["parent"][used[scores[used] == 0]]
        self._directories = dict.fromkeys(np.unique(parents).tolist()) | self._directories
        scores[used] = np.minimum(scores[used].astype(np.uint16) + hits[used], 255)
        hits[used] = 0
        return scores

    def _next_directories(self, count: int) -> list[int]:
        chosen = [each for each, _ in zip(self._directories, range(count), strict=False)]
        for directory in chosen:
            self._directories[directory] = self._directories.pop(directory)
        return list(filter(self._catalog.is_listed, chosen))

    def _next_entries(self, scores: NDArray[np.uint8], count: int) -> list[int]:
        chosen: list[int] = []
        for _ in range(len(scores) // ENTRIES_AT_ONCE + 2):
            start = self._next_entry if self._next_entry < len(scores) else 0
            in_use = np.flatnonzero(scores[start : start + ENTRIES_AT_ONCE])
            found = start + in_use[: count - len(chosen)]
            chosen += found.tolist()
            if len(chosen) >= count:
                self._next_entry = chosen[-1] + 1 if chosen else start
                break
            self._next_entry = start + ENTRIES_AT_ONCE
        return chosen

    def _look_at(self, entry: int) -> list[Doubt]:
        catalog = self._catalog
        it = catalog.view.entries[entry]
        if it.device == VIRTUAL_DEVICE or not pump.is_entry_undoubted(catalog.view, entry):
            return []
        known = catalog.identity_of(entry)
        if is_in_packages(known.path):
            self._allowance -= PACKAGE_LOOK - 1
        now = self._identify(known.path)
        is_same_inode = bool(now and known.ino in (0, now.ino))
        if now and is_same_inode and now._replace(ino=known.ino) == known:
            return []
        if catalog.is_directory(entry):
            is_still_open = is_same_inode and now and now.mode == known.mode
            return [(it.hash, Scope.NAMES if is_still_open else Scope.ENTRY)]
        # The directory's other files have most likely been edited too.
        doubts = [(it.hash, Scope.ENTRY)]
        if catalog.is_listed(it.parent):
            doubts.append((catalog.view.entries[it.parent].hash, Scope.NAMES))
        return doubts
