"""Gives memory back when the job needs it, and takes it again when the need has passed.

Copies in memory count against the job's limit, and the kernel cannot drop them as it does page cache.
Nor does it warn an ordinary user in time, so this polls: the less is left, the more often.
"""

import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from milkweed.base.memory_limits import available_memory, limiting_cgroups, memory_limit
from milkweed.base.sizes import format_size
from milkweed.base.threads import start_thread
from milkweed.errors import Warn
from milkweed.pool import Placer
from milkweed.store import OpenTier, Window

STEPS = 16  # in which room is given back and taken again
LEAST_MARGIN = 256 << 20
FASTEST_GROWTH = 16 << 30  # in a second, by several threads
SHORTEST_PAUSE, IDLE_PAUSE, LONGEST_PAUSE = 0.01, 0.1, 1.0
CALM_SECONDS = 5.0  # for which room must have been free before we take it
NEARLY_FULL = 0.8
log = logging.getLogger(__name__)


class Pressure:
    def __init__(
        self, tiers: Sequence[OpenTier], window: Window, placer: Placer, warn: Warn
    ) -> None:
        self._tiers = {index: tier for index, tier in enumerate(tiers) if tier.in_memory}
        self._window, self._placer, self._warn = window, placer, warn
        self._size = window.size + sum(tier.size for tier in self._tiers.values())
        self._cgroups, limit = limiting_cgroups(), memory_limit()
        # What we leave free, for the job to grow into while we delete.
        self._margin = max(min(self._size // 2, limit // 8), min(LEAST_MARGIN, limit // 4))
        self._steps = STEPS  # of our room, that copies may now take
        self._calm_since, self._fewest_since = time.monotonic(), STEPS

    def start(self) -> None:
        if not self._size:
            return
        # If the job outruns us, the kernel should kill this process, which `run` starts again.
        with suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")
        self._adjust()  # before any copy is made
        start_thread(self._watch)

    def _watch(self) -> None:
        while True:
            time.sleep(self._adjust())

    def _adjust(self) -> float:
        """Returns how long the next look can wait."""
        held = self._window.used + sum(tier.held for tier in self._tiers.values())
        left = min([available_memory(), *(cgroup.left() for cgroup in self._cgroups)])
        affordable = max(STEPS * (held + left - self._margin) // self._size, 0)
        self._fewest_since = min(self._fewest_since, affordable)
        if affordable < self._steps or time.monotonic() - self._calm_since >= CALM_SECONDS:
            self._move_to(self._fewest_since)
            self._calm_since, self._fewest_since = time.monotonic(), STEPS
        if self._steps < STEPS:
            self._window.trim()  # of copies that were open before
            self._tell(held, left)
        shortest = SHORTEST_PAUSE if held else IDLE_PAUSE
        return min(max(shortest, (left - self._margin) / FASTEST_GROWTH), LONGEST_PAUSE)

    def _move_to(self, steps: int) -> None:
        if steps == self._steps:
            return
        while steps != self._steps:
            # Down one at a time, so that deleting begins before all has been decided.
            self._steps = max(steps, self._steps - 1)
            self._window.resize(self._share_of(self._window.size))
            for index, tier in self._tiers.items():
                self._placer.resize_tier(index, self._share_of(tier.size))
                tier.resize(self._share_of(tier.size))
        log.info("copies may take %s of memory", format_size(self._share_of(self._size)))

    def _share_of(self, size: int) -> int:
        return size * self._steps // STEPS

    def _tell(self, held: int, left: int) -> None:
        if self._lacks_room(held):
            self._warn(
                f"memory is short ({format_size(max(left, 0))} left), so this node keeps fewer "
                "copies in it for now: give the job more memory",
                "memory",
            )
        stuck = max(self._window.used - self._window.limit, 0)
        stuck += sum(tier.evicted_but_open for tier in self._tiers.values())
        if stuck > self._margin // 2:
            self._warn(
                "cannot give back the copies in memory that the job keeps open or mapped, "
                f"{format_size(stuck)} so far: if it runs out, give a smaller --cache and --memory",
                "open copies",
            )

    def _lacks_room(self, held: int) -> bool:
        """Less room is no news to a job that would not use it."""
        return held > NEARLY_FULL * self._share_of(self._size) or any(
            tier.held >= NEARLY_FULL * tier.limit for tier in self._tiers.values()
        )
