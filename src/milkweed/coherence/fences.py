"""How a node that cannot be told of a change is stopped from serving the old content.

It goes through the pool's directory, which a node may still see when the network between agents is
down. That directory may be full, and a client may cache what it knows of it. So:

- Each node makes a *permit* there before it joins, and is fenced by its removal, which needs no room.
  A node looks at its permit by touching it, which no client can answer from a cache. A permit is an
  empty directory, since NFS lets a client keep a file to itself.
- Nodes that never met know no permits of each other's, and leave a file instead. Those who depend on
  such files create one at each look: that refreshes the listing, and fails if a writer's would.

    permit.node.TOKEN   watched by that node
    permit.pool.POOL    by every node of that pool
    permit.late.POOL    by every node that came too late for it
    fence.POOL.N        stops node N of that pool
    fence.POOL.others   any node of the job that is not in that pool
    fence.all.TOKEN     every node
    fence.all.TOKEN.early   the same, until that node has sent out the changes it made while starting

Under Ray each node has a directory of its own, so there are only the files, which are relayed.
"""

import errno
import os
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from milkweed.abi import pump
from milkweed.abi.layout import FENCE_MS, Fencing, Session
from milkweed.abi.session import now_ms
from milkweed.base.threads import start_thread
from milkweed.coherence.writes import leave_sign
from milkweed.errors import OUT_OF_ROOM
from milkweed.pool.messages import Roster

RETRY_SECONDS = 0.02
EARLY = ".early"
OUT_OF_TOUCH = "the job changed its dataset while some nodes were out of touch"


class FencedError(Exception):
    """This node may have missed a change."""


def no_room_in(pool: Path | None) -> str:
    return f"{pool} is full, so nodes that have not met cannot tell each other of changes"


class Standing(msgspec.Struct):
    """A node's part in its job."""

    roster: Roster
    me: int
    key: bytes
    earlier_fences: frozenset[str]  # which other jobs left
    outsider: bool = False  # the job has other nodes, which know nothing of this one
    missed_pool: str | None = None  # the one that it came too late for
    must_not_cache: str | None = None  # why not


class Fences:
    def __init__(self, state: Session, standing: Standing, is_relayed: bool) -> None:
        self._state, self._standing, self._is_relayed = state, standing, is_relayed
        self._roster, self._everyone = standing.roster, Path(os.fsdecode(state.fence))
        self._directory = self._everyone.parent
        self._effective_at: dict[int | None, float] = {}  # by node; None for those outside the pool
        self._missing_fence: str | None = None  # which there was no room for
        self._lock = threading.Lock()
        if standing.outsider:
            self._watched = [f"permit.late.{standing.missed_pool}"] if standing.missed_pool else []
        else:
            self._watched = [self._permit_of(standing.me), f"permit.pool.{self._roster.pool}"]
        if pool := standing.missed_pool if standing.outsider else self._roster.pool:
            state.permit = os.fsencode(self._directory / f"permit.pool.{pool}")
        state.outsider = standing.outsider

    def _permit_of(self, node: int) -> str:
        return f"permit.node.{self._roster.members[node].token}"

    # As a reader

    def clear_as_of(self) -> int:
        """A time at which this node was not fenced. Raises FencedError, or OSError if unsure."""
        looked_at: int = self._state.relayed_at if self._is_relayed else now_ms()
        if not self._roster.complete:
            self._make_a_file()
        has_permits = self._is_relayed or all(_touch(self._directory / n) for n in self._watched)
        ignored = self._standing.earlier_fences
        if self._standing.outsider:
            ignored |= {self._everyone.name}
        names = fences_in(self._directory) - ignored
        early = {name for name in names if name.endswith(EARLY)}
        if not has_permits or any(map(self._stops_us, names - early)):
            raise FencedError(OUT_OF_TOUCH)
        return 0 if early else looked_at

    def _make_a_file(self) -> None:
        probe = self._directory / f"probe.{self._roster.members[self._standing.me].token}"
        try:
            leave_sign(probe)
        except OSError as error:
            if error.errno in OUT_OF_ROOM:
                raise FencedError(no_room_in(self._directory.parent)) from None
            raise
        probe.unlink()

    def _stops_us(self, name: str) -> bool:
        _, pool, target = name.split(".", 2)
        if pool == "all" or (pool, target) == (self._roster.pool, str(self._standing.me)):
            return True
        return target == "others" and pool != self._roster.pool and not self._roster.complete

    def show_life(self) -> None:
        """Or another job would take the directory for a dead one's."""
        with suppress(OSError):
            os.utime(self._directory)

    # As a writer

    def raise_against(self, nodes: Sequence[int], may_have_latecomers: bool) -> None:
        """Returns when neither those nodes nor any outside the pool can be using their cache.

        Raises OSError if that cannot be ensured.
        """
        with self._lock:
            if self._missing_fence and self._try_to_leave(self._missing_fence):
                # Now that there is room, a node may have begun to cache.
                self._missing_fence, self._effective_at[None] = None, _after_a_lease()
            if None not in self._effective_at:
                if self._roster.complete and not nodes and not may_have_latecomers:
                    # The leader will tell whoever comes late; this is for when it is gone.
                    start_thread(self._try_to_leave, f"fence.{self._roster.pool}.others")
                    self._effective_at[None] = 0
                else:
                    self._fence(None)
            for node in nodes:
                if node not in self._effective_at:
                    self._fence(node)
            effective_at = max(self._effective_at[target] for target in (None, *nodes))
        time.sleep(max(effective_at - time.monotonic(), 0))

    def _fence(self, node: int | None) -> None:
        pump.enter_fencing(self._state, Fencing.SOME)
        pool = self._roster.pool
        if node is not None:
            _remove_permit(self._directory / self._permit_of(node))
            is_signed = self._try_to_leave(f"fence.{pool}.{node}")
        elif self._standing.outsider:
            if self._state.permit:
                _remove_permit(Path(os.fsdecode(self._state.permit)))
            is_signed = self._insist_on_leaving(self._everyone.name)
        else:
            _remove_permit(self._directory / f"permit.late.{pool}")
            leave = self._try_to_leave if self._roster.complete else self._insist_on_leaving
            is_signed = leave(f"fence.{pool}.others")
        if self._is_relayed and not is_signed:
            pump.enter_fencing(self._state, Fencing.EVERYONE)
        self._effective_at[node] = _after_a_lease()

    def lift_early_fence(self) -> None:
        if self._state.held_back_at:
            with suppress(OSError):
                os.unlink(f"{self._everyone}{EARLY}")

    def _try_to_leave(self, name: str) -> bool:
        with suppress(OSError):
            leave_sign(self._directory / name)
            return True
        return False

    def _insist_on_leaving(self, name: str) -> bool:
        """A directory that stays full for this long has stopped those who look for the file."""
        deadline = now_ms() + FENCE_MS
        while not (is_left := self._try_to_leave(name)) and now_ms() < deadline:
            time.sleep(RETRY_SECONDS)
        self._missing_fence = None if is_left else name
        return is_left

    # At the end

    def tidy(self, all_finished: bool) -> None:
        """The last node to leave removes the directory."""
        with suppress(OSError):
            for node in range(len(self._roster.members)) if all_finished else [self._standing.me]:
                _remove_permit(self._directory / self._permit_of(node))
            names = os.listdir(self._directory)
            if not any(name.startswith("permit.node.") for name in names):
                for name in names:
                    if name.startswith("permit."):
                        _remove_permit(self._directory / name)
                    elif name.startswith("fence."):
                        (self._directory / name).unlink(missing_ok=True)
                self._directory.rmdir()


def _after_a_lease() -> float:
    return time.monotonic() + FENCE_MS / 1000


def make_node_permit(directory: Path, token: str) -> None:
    _make_permit(directory / f"permit.node.{token}")


def make_pool_permits(directory: Path, pool: str) -> None:
    """Nodes that find one missing go without the cache, which is safe."""
    with suppress(OSError):
        for watchers in ("pool", "late"):
            _make_permit(directory / f"permit.{watchers}.{pool}")


def fences_in(directory: Path) -> frozenset[str]:
    try:
        names = os.listdir(directory)
    except FileNotFoundError:
        return frozenset()
    return frozenset(name for name in names if name.startswith("fence.") and name.count(".") >= 2)


def _make_permit(path: Path) -> None:
    for tries_left in reversed(range(3)):
        try:
            path.parent.mkdir(mode=0o700, exist_ok=True)
            return path.mkdir(mode=0o700, exist_ok=True)
        except FileNotFoundError:  # the last job is tidying up
            if not tries_left:
                raise


def _remove_permit(path: Path) -> None:
    with suppress(FileNotFoundError):
        path.rmdir()


def _touch(permit: Path) -> bool:
    try:
        os.utime(permit)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ESTALE):
            return False
        raise
    return True
