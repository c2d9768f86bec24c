"""How a node that cannot be told of a change is stopped from serving the old content.

It goes through the job's meeting directory, which a node may still see when the network between agents
is down. That directory may be full, and a client may cache what it knows of it. So there are two ways:

- Each node makes a *permit* before it caches, and is stopped by its removal, which needs no room. A
  node looks at its permit by touching it, which no client can answer from a cache. A permit is an empty
  directory, since NFS lets a client keep a file to itself.
- A *fence* is a file, and so also stops nodes that are still to come. A node touches the directory
  before it lists it, which refreshes the listing.

    permits/TOKEN           watched by that node
    permits/all             by every node; a shim with no agent removes it
    fence.TOKEN.RANDOM      by that node; stops every node that it has not told of this fence
    fence.TOKEN.all         stops every node
    fence.TOKEN.all.early   the same, until that node has sent out the changes it made while starting

A writer keeps touching its fence, so that a node which finds one at its start can tell a job that it
cannot reach from one that was killed.

Under Ray each node has a directory of its own, so there are only the fences, which are relayed.
"""

import errno
import os
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, suppress
from pathlib import Path

from milkweed.abi.layout import FENCE_MS, Session
from milkweed.abi.session import now_ms
from milkweed.abi.settings import Settings
from milkweed.base.threads import Workers, start_thread
from milkweed.coherence.ties import Ties
from milkweed.coherence.writes import leave_sign
from milkweed.errors import OUT_OF_ROOM
from milkweed.pool import Member, Membership

SLOW_SECONDS = TOUCH_SECONDS = 1.0
EARLY = ".early"
OUT_OF_TOUCH = "the job changed its dataset while some nodes were out of touch"
OTHER_JOB = "the dataset was changed by a node that came after --nodes others, as another job"


class FencedError(Exception):
    """This node may have missed a change."""


class Fences:
    def __init__(
        self, state: Session, settings: Settings, membership: Membership, ties: Ties
    ) -> None:
        self._state, self._settings = state, settings
        self._membership, self._ties = membership, ties
        self._everyone = Path(os.fsdecode(state.fence))
        self._shared_permit = Path(os.fsdecode(state.permit))
        self._directory, self._permits = self._everyone.parent, self._shared_permit.parent
        self._permit = self._permits / str(state.token)
        self._is_relayed = settings.pool_is_relayed
        self._why_no_permit: str | None = None
        self._may_lose_permits = True
        self._abandoned: set[str] = set()  # fences that nobody touches any more
        self.awaits_all_nodes = self.has_stopped_us = False

    def has_all_nodes(self) -> bool:
        """As many as were expected have this catalog. More may yet come."""
        if self._is_relayed:
            return False  # Ray may add a node at any time, and no permit would show it
        catalog = self._membership.me.catalog
        members = [m for m in self._membership.all() if m.catalog == catalog and not m.is_dead]
        return len(members) >= int(self._state.expected_nodes)

    # As a reader

    def before_scanning(self) -> None:
        self.make_permit()
        with suppress(OSError):
            self._ties.begin(frozenset() if self._is_relayed else self._list_fences())

    def make_permit(self) -> None:
        try:
            for permit in () if self._is_relayed else (self._permit, self._shared_permit):
                _make_directory(permit)
        except OSError as error:
            trouble = "is full" if error.errno in OUT_OF_ROOM else f"fails ({error.strerror})"
            self._why_no_permit = (
                f"{self._settings.pool} {trouble}, so this node cannot be sure to hear of changes"
            )

    def clear_as_of(self) -> int:
        """A time at which this node was not fenced, or 0 if it must wait.

        Raises FencedError, or OSError if unsure.
        """
        looked_at: int = self._state.relayed_at if self._is_relayed else now_ms()
        if not self._is_relayed and not (_touch(self._permit) and _touch(self._shared_permit)):
            raise FencedError(self._why_no_permit or OUT_OF_TOUCH)
        names, known = self._list_fences(), self._ties.fences
        if any(self._state.token in known[name] for name in names & known.keys()):
            raise FencedError(OUT_OF_TOUCH)
        unknown = names - known.keys()
        earlier = set(filter(self._may_be_an_ended_jobs, unknown))
        if not all(name.endswith(EARLY) for name in unknown - earlier):
            raise FencedError(self._cause_of(unknown - earlier))
        # It may also be from a node of this job that cannot meet us.
        is_short = bool(earlier and self._settings.job and not self.has_all_nodes())
        self.awaits_all_nodes = is_short or any(map(self._is_kept_fresh, earlier))
        return 0 if unknown - earlier or self.awaits_all_nodes else looked_at

    def _writer_of(self, name: str) -> Member | None:
        token = name.split(".")[1]
        return self._membership.get(int(token)) if token.isdecimal() else None

    def _cause_of(self, names: Iterable[str]) -> str:
        jobs = {writer.job for writer in map(self._writer_of, names) if writer}
        return OTHER_JOB if jobs - {self._membership.me.job} else OUT_OF_TOUCH

    def _may_be_an_ended_jobs(self, name: str) -> bool:
        writer = self._writer_of(name)
        return name in self._ties.earlier_fences and not (writer and writer.is_working)

    def _is_kept_fresh(self, name: str) -> bool:
        if name in self._abandoned or self._writer_of(name):
            return False
        with suppress(FileNotFoundError):
            (path := self._directory / name).chmod(0o600)  # which no client answers from its cache
            if self._permit.stat().st_mtime - path.stat().st_mtime < FENCE_MS / 1000:
                return True
        self._abandoned.add(name)
        return False

    def _list_fences(self) -> frozenset[str]:
        _touch(self._directory)
        return frozenset(name for name in _names_in(self._directory) if name.startswith("fence."))

    # As a writer

    def raise_fence(
        self, name: str, against: Sequence[int], told: set[int], tell_again: Callable[[], set[int]]
    ) -> bool:
        """Returns when no node can be using its cache but those that were told; and whether the fence
        stands, or lacked room. Raises OSError if neither can be ensured."""
        for node in against:
            _remove_permit(self._permits / str(node))
        is_in_doubt = bool(against) or not self.has_all_nodes()
        with closing(Workers(1)) as worker:
            raising = worker.submit(self._leave_fence, name, told, tell_again)
            try:
                # A slow directory must not hold up a job whose nodes are all in touch.
                stands, strangers = raising.result(None if is_in_doubt else SLOW_SECONDS)
            except TimeoutError:
                if raising.done():
                    raise
                return True
        if self._is_relayed and not stands:
            self._state.fences_all = True
        if against or strangers or (self._is_relayed and (is_in_doubt or not stands)):
            time.sleep(FENCE_MS / 1000)
        with suppress(OSError):  # not before, or another writer would think them stopped already
            for node in strangers:
                _remove_permit(self._permits / str(node))
        return stands

    def _leave_fence(
        self, name: str, told: set[int], tell_again: Callable[[], set[int]]
    ) -> tuple[bool, set[int]]:
        """Also returns the nodes that have a permit but have not been told."""
        stands = self._try_to_leave(name)
        if self._is_relayed:
            return stands, set()
        holders = {int(each) for each in self._list_permits()}
        if strangers := holders - told:
            strangers -= tell_again()  # they may have been admitted just now
        if not stands:
            for node in strangers:
                _remove_permit(self._permits / str(node))
        if self._may_lose_permits and not self._why_no_permit and self._state.token not in holders:
            # Somebody has removed permits, and their owners' leases may still run.
            self._may_lose_permits = False
            strangers.add(self._state.token)
        return stands, strangers

    def _list_permits(self) -> list[str]:
        _touch(self._permits)
        return list(filter(str.isdecimal, _names_in(self._permits)))

    def keep_ours_fresh(self) -> None:
        def keep_touching() -> None:
            while True:
                time.sleep(TOUCH_SECONDS)
                prefix = f"fence.{self._state.token}."
                ours = [name for name in self._ties.fences if name.startswith(prefix)]
                with suppress(OSError):
                    any(_touch(self._directory / name) for name in reversed(ours))

        if not self._is_relayed:
            start_thread(keep_touching)

    def lift_early_fence(self) -> None:
        if self._state.held_back_at:
            with suppress(OSError):
                os.unlink(f"{self._everyone}{EARLY}")

    def _try_to_leave(self, name: str) -> bool:
        with suppress(OSError):
            leave_sign(self._directory / name)
            return True
        return False

    # At the end

    def tidy(self, is_last: bool) -> None:
        """The last node with a permit removes the fences."""
        with suppress(OSError):
            gone = [m.token for m in self._membership.all() if not m.is_live] if is_last else []
            for node in {self._state.token, *gone}:
                _remove_permit(self._permits / str(node))
            if not self._list_permits():
                for name in self._list_fences():
                    (self._directory / name).unlink(missing_ok=True)
                for directory in (self._shared_permit, self._permits):
                    _remove_permit(directory)


def _names_in(directory: Path) -> list[str]:
    try:
        return os.listdir(directory)
    except FileNotFoundError:
        return []


def _make_directory(path: Path) -> None:
    for tries_left in reversed(range(3)):
        try:
            for directory in (path.parent.parent, path.parent, path):
                directory.mkdir(mode=0o700, exist_ok=True)
            return
        except FileNotFoundError:  # the last job is tidying up
            if not tries_left:
                raise


def _remove_permit(path: Path) -> None:
    with suppress(FileNotFoundError):
        path.rmdir()


def _touch(path: Path) -> bool:
    try:
        os.utime(path)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ESTALE):
            return False
        raise
    return True
