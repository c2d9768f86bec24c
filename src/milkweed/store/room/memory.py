"""Gives memory back when the job needs it, and takes it again when the need has passed.

Copies in memory count against the job's limit, and the kernel cannot drop them as it does page cache.
Nor does it warn an ordinary user in time, so this polls: the less is left, the more often.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from milkweed.abi.layout import Session
from milkweed.base.memory_limits import (
    available_memory,
    limiting_cgroups,
    memory_limit,
    own_memory,
)
from milkweed.base.sizes import format_size
from milkweed.base.threads import start_thread
from milkweed.errors import Warn
from milkweed.store.room.allowance import OWN_SIZE, STEPS, Allowance, Usage, most_held
from milkweed.store.tier import OpenTier
from milkweed.store.window import Window

NEARLY_FULL = 0.8  # The user hears of a shortage only if this share of the room is in use.
RUN_SIZE = 24 << 20  # The `run` that has started this agent takes this much.


class Memory:
    def __init__(
        self,
        tiers: Sequence[OpenTier],
        window: Window,
        session: Session,
        set_limit: Callable[[int, int], None],
        warn: Warn,
    ) -> None:
        self._tiers = {index: tier for index, tier in enumerate(tiers) if tier.in_memory}
        self._window, self._session, self._set_limit, self._warn = window, session, set_limit, warn
        self._size = window.size + sum(tier.size for tier in self._tiers.values())
        self._cgroups, self._limit = limiting_cgroups(), memory_limit()
        self._allowance = Allowance(self._size, self._limit)
        session.places.has_tier_in_memory = bool(self._tiers)
        session.memory.most_held_in_memory = most_held(self._limit, OWN_SIZE)

    def start(self) -> None:
        if not self._size:
            return
        # If a job outgrows the promise, the kernel should kill this process, which `run` restarts.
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
        allowance, steps, tiers = self._allowance, self._allowance.steps, self._tiers.values()
        own_size = own_memory() + RUN_SIZE
        self._session.memory.most_held_in_memory = most_held(self._limit, own_size)
        usage = Usage(
            left=min([available_memory(), *(cgroup.left() for cgroup in self._cgroups)]),
            copies=self._window.used + sum(tier.held for tier in tiers),
            kept=own_size + max(self._session.memory.held_in_memory, 0),
            copy_size=min((tier.disk_share.copy_size for tier in tiers), default=1 << 20),
        )
        pause = allowance.update(time.monotonic(), usage)
        # The window tries again each time, since programs may have closed its copies meanwhile.
        if allowance.steps != steps or allowance.steps < STEPS:
            self._window.resize(allowance.share_of(self._window.size))
        for index, tier in self._tiers.items() if allowance.steps != steps else ():
            self._set_limit(index, allowance.share_of(tier.size))
        if allowance.steps < STEPS and self._lacks_room(usage.copies):
            self._warn(
                f"memory is short ({format_size(max(usage.left, 0))} left), so this node keeps "
                "fewer copies in it for now: give the job more memory",
                "memory",
            )
        return pause

    def _lacks_room(self, held: int) -> bool:
        """Returns whether the job would use more. Less room is no news to one that would not."""
        return held > NEARLY_FULL * self._allowance.share_of(self._size) or any(
            tier.held > NEARLY_FULL * tier.limit for tier in self._tiers.values()
        )
