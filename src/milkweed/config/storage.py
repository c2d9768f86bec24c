"""Chooses where a node keeps its copies: its tiers, and the size of its window."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from milkweed.abi.layout import MAX_TIERS
from milkweed.abi.session import HOMES
from milkweed.abi.settings import Dataset, Tier
from milkweed.base.memory_limits import memory_limit
from milkweed.base.mounts import read_mounts
from milkweed.base.sizes import format_size
from milkweed.config.datasets import lies_within
from milkweed.config.given import Flags, Given
from milkweed.config.host import (
    default_memory,
    is_in_memory,
    is_writable,
    local_disks,
    nearest_existing,
    room_in,
    size_of_disk,
    tiers_of_any_user,
)
from milkweed.config.options import Amount, WantedTier
from milkweed.errors import UsageError

DEFAULT_TIER_SIZE = Amount(share=0.8)  # the rest is for checkpoints, and for other jobs
# A diskless node's tier takes the first share of the job's memory; all copies, at most the second.
DISKLESS_SHARE, MOST_IN_MEMORY = 0.25, 0.5


def tier_directories(flags: Flags, of_all_users: bool = False) -> list[Path]:
    wanted: Sequence[WantedTier] | None = Given(flags).get("cache")
    if wanted is not None:
        return [tier.path for tier in wanted]
    others = tiers_of_any_user(read_mounts()) if of_all_users else ()
    return list(dict.fromkeys([*(disk.directory for disk in local_disks()), *others]))


class Storage:
    def __init__(self, given: Given, origins: dict[str, str], notes: list[str]) -> None:
        """Each choice is explained in `origins` and `notes`."""
        self.given, self.origins, self.notes = given, origins, notes

    def tiers(self, datasets: Sequence[Dataset]) -> tuple[Tier, ...]:
        wanted: Sequence[WantedTier] | None = self.given.get("cache")
        self.origins["tiers"] = origin = self.given.origin("cache")
        if wanted is None:
            wanted = self._disks(datasets)
            if not wanted:
                return self._within_memory([self._temporary_tier()])
        if len(wanted) > MAX_TIERS:
            raise UsageError(
                f"{origin}: a node can have {MAX_TIERS} cache directories, not {len(wanted)}"
            )
        for index, tier in enumerate(wanted):
            if holder := _dataset_holding(tier.path, datasets):
                raise UsageError(f"{origin}: {tier.path} lies within the dataset {holder}")
            if any(tier.path == earlier.path for earlier in wanted[:index]):
                raise UsageError(f"{origin}: {tier.path} is given twice")
            # In a real run the agent says so.
            if self.given.get("dry_run") and not is_writable(place := nearest_existing(tier.path)):
                self.notes.append(f"{origin}: {place} is not a writable directory")
        mounts = read_mounts()
        return self._within_memory(
            [
                replace(
                    _sized(path, size or DEFAULT_TIER_SIZE, is_in_memory(path, mounts)),
                    is_unsized=not size,
                )
                for path, size in wanted
            ]
        )

    def _disks(self, datasets: Sequence[Dataset]) -> list[WantedTier]:
        disks = [disk for disk in local_disks() if not _dataset_holding(disk.directory, datasets)]
        del disks[MAX_TIERS:]
        found = ", ".join(f"{disk.kind} on {disk.speed} storage" for disk in disks)
        self.origins["tiers"] = f"{DEFAULT_TIER_SIZE.share:.0%} of the room on {found}"
        return [WantedTier(disk.directory, None) for disk in disks]

    def _temporary_tier(self) -> Tier:
        limit, mounts = memory_limit(), read_mounts()
        self.origins["tiers"] = (
            f"no local disk is writable, so {DISKLESS_SHARE:.0%} of the job's "
            f"{format_size(limit)} of memory, until it ends"
        )
        # By size and not by free room, which changes: ranks find their agent by this path.
        homes = [home for home in HOMES if is_writable(home) and is_in_memory(home, mounts)]
        path = max(homes, key=lambda home: size_of_disk(home) or limit, default=HOMES[0])
        return Tier(path, int(DISKLESS_SHARE * limit), in_memory=True, is_temporary=True)

    def _within_memory(self, tiers: Sequence[Tier]) -> tuple[Tier, ...]:
        # A share of the free room grows with the copies that earlier jobs left there.
        fullest = {
            tier: int(tier.share * size_of_disk(tier.path)) if tier.share else tier.size
            for tier in tiers
            if tier.in_memory
        }
        if not (total := sum(fullest.values())):
            return tuple(tiers)
        limit, window = memory_limit(), self.memory()
        allowed, ceiling = int(MOST_IN_MEMORY * limit), self.given.site.memory
        rule = f"{MOST_IN_MEMORY:.0%} of the job's {format_size(limit)} of memory"
        within = f"{MOST_IN_MEMORY:.0%} of the job's memory"
        if ceiling is not None and ceiling < allowed:
            allowed = ceiling
            rule = within = f"the {format_size(ceiling)} that {self.given.site.file} allows"
        if total <= (most := max(allowed - window, 0)):
            return tuple(tiers)
        self.origins["tiers"] += f", within {within}"
        self.notes.append(
            f"copies in {' and '.join(tier.name for tier in fullest)} get only {format_size(most)}: "
            f"with the {format_size(window)} of --memory, they may take {rule}"
        )
        return tuple(
            replace(tier, size=fullest[tier] * most // total, share=0.0) if tier.in_memory else tier
            for tier in tiers
        )

    def memory(self) -> int:
        wanted: Amount | None = self.given.get("memory")
        if wanted is None:
            self.origins["memory"] = f"a share of the job's {format_size(memory_limit())}"
        size, site = (
            default_memory() if wanted is None else wanted.of(memory_limit),
            self.given.site,
        )
        if site.memory is None or size <= site.memory:
            return size
        self.origins["memory"] = f"the limit in {site.file}"
        note = f"--memory gets only the {format_size(site.memory)} that {site.file} allows"
        if wanted is not None and note not in self.notes:
            self.notes.append(note)
        return site.memory


def _sized(path: Path, size: Amount, in_memory: bool) -> Tier:
    if in_memory and not size_of_disk(path):
        return Tier(path, size.of(memory_limit), in_memory=True)
    return Tier(path, size.of(partial(room_in, path)), size.share, in_memory)


def _dataset_holding(path: Path, datasets: Sequence[Dataset]) -> Path | None:
    return next((data.path for data in datasets if lies_within(path, data.path)), None)
