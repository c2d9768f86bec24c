"""A place in memory for a tier that must not outlive its agent."""

import fcntl
import os
import shutil
import subprocess
import sys
from pathlib import Path

from milkweed.abi import pump
from milkweed.abi.session import sweep_dead_sessions
from milkweed.abi.settings import Tier
from milkweed.base.files import DRAFT_PREFIX, make_private

# Data loaders pass batches through /dev/shm, and die if it is full. They keep this, or half.
LEFT_TO_LOADERS = 1 << 30
SLACK = 16 << 20  # This much more is for the ledger.
TEMPORARY_FILE = f"{DRAFT_PREFIX}temporary"
# One copy that the job has open keeps a whole tmpfs alive, so somebody must outlive a killed agent
# to empty it. Its input ends when the agent does.
JANITOR = "import os, shutil, sys; os.read(0, 1); shutil.rmtree(sys.argv[1], ignore_errors=True)"


def is_temporary(place: Path) -> bool:
    return os.path.exists(place / TEMPORARY_FILE)


class TemporaryPlace:
    """A tmpfs of our own, which the kernel frees however the job ends. Where user namespaces are
    forbidden, a directory beside the sessions, which is swept as they are once nobody has its lock."""

    def __init__(self, tier: Tier) -> None:
        # Twice the size, since an evicted copy keeps its pages while a program has it open.
        self._descriptor = pump.open_private_tmpfs(2 * tier.size + SLACK)
        self._is_private = self._descriptor >= 0
        if self._is_private:
            # Our number as /proc knows it, which in a container need not be getpid's.
            self.path = Path("/proc", os.readlink("/proc/self"), "fd", str(self._descriptor))
            self.room, doomed = tier.size, f"/proc/self/fd/{self._descriptor}/"
        else:
            sweep_dead_sessions()
            self.room = min(tier.size, _room_to_spare(tier))
            self._make_directory(tier.path)
            doomed = str(self.path)
        (self.path / TEMPORARY_FILE).touch()
        self._janitor = subprocess.Popen(
            [sys.executable, "-ISc", JANITOR, doomed],
            stdin=subprocess.PIPE,
            pass_fds=[self._descriptor] if self._is_private else [],
        )

    def _make_directory(self, shared: Path) -> None:
        base, name = make_private(shared), os.urandom(8).hex()
        (draft := base / f"{DRAFT_PREFIX}{name}").mkdir(mode=0o700)
        self._descriptor = os.open(draft, os.O_RDONLY | os.O_DIRECTORY)
        fcntl.flock(self._descriptor, fcntl.LOCK_SH)  # before a sweep can see it
        self.path = draft.rename(base / f"job-{name}")

    def give_up(self) -> None:
        if not self._is_private:  # a scheduler may not let the janitor finish
            shutil.rmtree(self.path, ignore_errors=True)
        assert self._janitor.stdin
        self._janitor.stdin.close()


def _room_to_spare(tier: Tier) -> int:
    space = os.statvfs(tier.path)
    if not space.f_blocks:  # it has no size of its own
        return tier.size
    free = space.f_bavail * space.f_frsize
    return max(free - max(free // 2, LEFT_TO_LOADERS if tier.path.name == "shm" else 0), 0)
