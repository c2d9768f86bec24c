"""How a node that cannot be told of a change is stopped from serving the old content.

A fence is an empty file in the pool's directory, which a node can see even when the network between
agents is down. An agent renews its shims' lease only after looking there, so one lease after a fence
is made, its target has either seen it or lost its lease.

    fence.POOL.N        node N of that pool
    fence.POOL.others   any node of the job that is not in that pool
    fence.all.TOKEN     every node
    late.POOL           no fence: tells that pool that there are such others
"""

import os
import threading
import time
from contextlib import suppress
from pathlib import Path

from milkweed.abi.layout import FENCE_MS
from milkweed.coherence.writes import leave_sign
from milkweed.pool.messages import Roster


class Fences:
    def __init__(
        self,
        directory: Path,
        roster: Roster,
        me: int,
        earlier: frozenset[str],
        everyone: bytes | None,
    ) -> None:
        """`earlier` are the fences that other jobs left. A node that is in no pool with the others
        can stop them only by the fence against `everyone`, which it is given."""
        self._everyone = everyone and Path(os.fsdecode(everyone)).name
        self._directory, self._roster, self._me, self._earlier = directory, roster, me, earlier
        self._effective_at: dict[str, float] = {}
        self._lock = threading.Lock()

    def stop_us(self) -> bool:
        """Raises OSError if it cannot be known."""
        for name in fences_in(self._directory) - self._earlier - {self._everyone}:
            _, pool, target = name.split(".", 2)
            if pool == "all" or (pool, target) == (self._roster.pool, str(self._me)):
                return True
            if target == "others" and pool != self._roster.pool and not self._roster.complete:
                return True
        return False

    def raise_against(self, nodes: list[int]) -> None:
        """Returns when neither those nodes nor any outside the pool can be using their cache."""
        with self._lock:
            names = [f"fence.{self._roster.pool}.{node}" for node in nodes]
            others = self._everyone or f"fence.{self._roster.pool}.others"
            if others not in self._effective_at:
                self._make(others)
                if (
                    self._roster.complete
                    and not (self._directory / f"late.{self._roster.pool}").exists()
                ):
                    self._effective_at[others] = 0
            for name in names:
                if name not in self._effective_at:
                    self._make(name)
            effective_at = max(self._effective_at[name] for name in (others, *names))
        time.sleep(max(effective_at - time.monotonic(), 0))

    def _make(self, name: str) -> None:
        leave_sign(self._directory / name)
        self._effective_at[name] = time.monotonic() + FENCE_MS / 1000

    def remove(self) -> None:
        """For when all nodes have finished."""
        with suppress(OSError):
            for name in os.listdir(self._directory):
                if name.split(".")[1:2] in (["all"], [self._roster.pool]):
                    (self._directory / name).unlink(missing_ok=True)
            self._directory.rmdir()


def fences_in(directory: Path) -> frozenset[str]:
    try:
        names = os.listdir(directory)
    except FileNotFoundError:
        return frozenset()
    return frozenset(name for name in names if name.startswith("fence.") and name.count(".") >= 2)
