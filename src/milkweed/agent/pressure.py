"""Gives memory back when the job needs it, and takes it again when the need has passed.

Copies in memory count against the job's limit, and the kernel cannot drop them as it does page cache.
Nor does it warn an ordinary user in time, so this polls: the less is left, the more often.
"""

import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from milkweed.agent.allowance import STEPS, Allowance
from milkweed.base.memory_limits import available_memory, limiting_cgroups, memory_limit
from milkweed.base.sizes import format_size
from milkweed.base.threads import start_thread
from milkweed.errors import Warn
from milkweed.pool import Placer
from milkweed.store import OpenTier, Window

NEARLY_FULL = 0.8
log = logging.getLogger(__name__)


class Pressure:
    def __init__(
        self,
        tiers: Sequence[OpenTier],
        window: Window,
        placer: Placer,
        warn: Warn,
    ) -> None:
        self._tiers = {index: tier for index, tier in enumerate(tiers) if tier.in_memory}
        self._window, self._placer, self._warn = window, placer, warn
        self._size = window.size + sum(tier.size for tier in self._tiers.values())
        self._cgroups = limiting_cgroups()
        self._allowance = Allowance(self._size, memory_limit())

    def start(self) -> None:
        if not self._size:
            return
        # If the job outruns us, the kernel should kill this process, which `run` starts again.
        with suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")
        while not self._look():  # before any copy is made
            pass
        start_thread(self._watch)

    def _watch(self) -> None:
        while True:
            if pause := self._look():
                time.sleep(pause)

    def _look(self) -> float:
        allowance, steps = self._allowance, self._allowance.steps
        held = self._window.used + sum(tier.held for tier in self._tiers.values())
        left = min([available_memory(), *(cgroup.left() for cgroup in self._cgroups)])
        pause = allowance.update(time.monotonic(), held, left)
        if allowance.steps != steps:
            self._resize()
        if allowance.steps < STEPS:
            self._window.trim()  # of copies that were open before
            if allowance.is_short:
                self._tell(held, left)
        return pause

    def _resize(self) -> None:
        share_of = self._allowance.share_of
        self._window.resize(share_of(self._window.size))
        for index, tier in self._tiers.items():
            self._placer.resize_tier(index, share_of(tier.size))
            tier.resize(share_of(tier.size))
        log.info("copies may take %s of memory", format_size(share_of(self._size)))

    def _tell(self, held: int, left: int) -> None:
        if self._lacks_room(held):
            self._warn(
                f"memory is short ({format_size(max(left, 0))} left), so this node keeps fewer "
                "copies in it for now: give the job more memory",
                "memory",
            )
        stuck = max(self._window.used - self._window.limit, 0)
        stuck += sum(tier.evicted_but_open for tier in self._tiers.values())
        if stuck > self._allowance.margin // 2:
            self._warn(
                "cannot give back the copies in memory that the job keeps open or mapped, "
                f"{format_size(stuck)} so far: if it runs out, give a smaller --cache and --memory",
                "open copies",
            )

    def _lacks_room(self, held: int) -> bool:
        """Less room is no news to a job that would not use it."""
        return held > NEARLY_FULL * self._allowance.share_of(self._size) or any(
            tier.held >= NEARLY_FULL * tier.limit for tier in self._tiers.values()
        )
