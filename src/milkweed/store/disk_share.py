"""How much of its disk a tier may take now: in real blocks and inodes, and beside everybody else."""

import os
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from milkweed.abi.layout import DISK_BLOCK, SMALL_FILE
from milkweed.abi.settings import Site, Tier
from milkweed.catalog import cost_of

DISK_RESERVE = 256 << 10  # This much is left for the ledger and the directories.
MARGIN_SHARE = 0.2  # This share stays free, of the room that the disk would have without us.
LASTING_SHARE = 0.5  # This share of that room may outlast a job whose user gave no size.


class OtherJobs(NamedTuple):
    """The user's other running jobs on one tier, which share its budget."""

    jobs: int = 0
    held: int = 0  # in copies that this job has no link to
    largest_size: int = 0  # the largest size that one of them was given


class DiskShare:
    """Works out a tier's limit as a cost, in which a block is DISK_BLOCK and inodes are free."""

    def __init__(self, wanted: Tier, site: Site, home: int, block: int) -> None:
        self._wanted, self._site, self._home = wanted, site, home
        self._block = max(block, DISK_BLOCK)
        self._costs = self._blocks = self._pieces = 0  # of all that the job might copy
        self._slack: int | None = None

    def count(self, sizes: NDArray[np.uint64]) -> None:
        """Takes the sizes of pieces that are new to the catalog."""
        self._costs += int(cost_of(signed := sizes.astype(np.int64)).sum())
        self._blocks += int((-(-signed // self._block)).sum()) * self._block
        self._pieces += len(sizes)

    @property
    def copy_size(self) -> int:
        """Returns the average cost of a copy."""
        return self._costs // self._pieces if self._pieces else SMALL_FILE

    def limit(
        self, size: int, ours: int, held: Callable[[], int], ceiling: int | None, others: OtherJobs
    ) -> int:
        """Returns the limit. `ours` is this job's cost; `held`, which is slow, adds ended jobs'."""
        disk = os.statvfs(self._home)
        if not disk.f_blocks:  # it is in memory, and has no size of its own
            return size
        swelling = max(self._blocks / max(self._costs, 1), 1)
        most = size if ceiling is None else min(size, ceiling)
        free = disk.f_bavail * disk.f_frsize - DISK_RESERVE
        room = free + int(ours * swelling)
        if self._share_of(room, disk, size) < most:
            room = free + int(max(held(), ours) * swelling)
        if others.jobs:
            budget = self._share_of(room + others.held, disk, size)
            budget = min(budget, max(size, others.largest_size))
            # A job may always take an equal part, for which the others then give way.
            most = min(most, max(budget - others.held, budget // (others.jobs + 1)))
        limit = int(min(most, self._share_of(room, disk, size)) / swelling)
        if disk.f_files and self._pieces:
            cost_each = self._costs / self._pieces
            inodes = (disk.f_favail + ours / cost_each) * (1 - MARGIN_SHARE)
            limit = min(limit, int(inodes * cost_each)) if inodes < self._pieces else limit
        return max(limit, 0)

    def _share_of(self, room: int, disk: os.statvfs_result, size: int) -> int:
        """Returns our part of the room. A user who has asked for nearly all of a disk gets that."""
        if self._slack is None or self._slack < 0:
            self._slack = room - size
        margin = int(MARGIN_SHARE * room)
        if self._wanted.share:
            margin = int((1 - self._wanted.share) * room)
        elif self._slack < margin:
            margin = max(self._slack, 0)
        if self._wanted.is_unsized:
            margin = max(margin, int(self._site.free_share * disk.f_blocks * disk.f_frsize))
        return room - margin

    def lasting_limit(self, held: Callable[[], int], ceiling: int | None) -> int | None:
        """Returns how much may outlast the job, or None if all may."""
        limits = [self._site.kept_bytes]
        if self._wanted.is_unsized and not self._wanted.is_temporary:
            disk = os.statvfs(self._home)
            free = disk.f_bavail * disk.f_frsize
            limits.append(int(LASTING_SHARE * (free + held())) if disk.f_blocks else None)
            if ceiling is not None:  # Some must be left for the next user.
                limits.append(int(LASTING_SHARE * ceiling))
        return min((limit for limit in limits if limit is not None), default=None)
