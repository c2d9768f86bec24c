"""Chooses where a node keeps its copies: its tiers, and the size of its window."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from milkweed.abi.layout import MAX_TIERS
from milkweed.abi.settings import Dataset, Tier
from milkweed.base.sizes import format_size
from milkweed.config.datasets import lies_within
from milkweed.config.given import Flags, Given
from milkweed.config.host import (
    default_memory,
    is_writable,
    local_disks,
    memory_limit,
    nearest_existing,
    room_in,
)
from milkweed.config.options import Amount, WantedTier
from milkweed.errors import UsageError

DEFAULT_TIER_SIZE = Amount(share=0.8)  # the rest is for checkpoints, and for other jobs


def tier_directories(flags: Flags) -> list[Path]:
    wanted: Sequence[WantedTier] | None = Given(flags).get("cache")
    if wanted is None:
        return [disk.directory for disk in local_disks()]
    return [tier.path for tier in wanted]


class Storage:
    def __init__(
        self, given: Given, origins: dict[str, str], notes: list[str], warn: Callable[[str], None]
    ) -> None:
        """Adds to `origins` and `notes`. `warn` is for what --strict refuses."""
        self.given, self.origins, self.notes, self._warn = given, origins, notes, warn

    def tiers(self, datasets: Sequence[Dataset]) -> tuple[Tier, ...]:
        wanted: Sequence[WantedTier] | None = self.given.get("cache")
        self.origins["tiers"] = origin = self.given.origin("cache")
        if wanted is None:
            wanted = self._default_tiers(datasets)
        if len(wanted) > MAX_TIERS:
            raise UsageError(f"{origin}: a node can have {MAX_TIERS} tiers, not {len(wanted)}")
        for index, tier in enumerate(wanted):
            if holder := _dataset_holding(tier.path, datasets):
                raise UsageError(f"{origin}: {tier.path} lies within the dataset {holder}")
            if any(tier.path == earlier.path for earlier in wanted[:index]):
                raise UsageError(f"{origin}: {tier.path} is given twice")
            # In a real run the agent says so.
            if self.given.get("dry_run") and not is_writable(place := nearest_existing(tier.path)):
                self.notes.append(f"{origin}: {place} is not a writable directory")
        return tuple(_sized(path, size or DEFAULT_TIER_SIZE) for path, size in wanted)

    def _default_tiers(self, datasets: Sequence[Dataset]) -> list[WantedTier]:
        disks = [disk for disk in local_disks() if not _dataset_holding(disk.directory, datasets)]
        del disks[MAX_TIERS:]
        if disks:
            found = ", ".join(f"{disk.kind} on {disk.speed} storage" for disk in disks)
            self.origins["tiers"] = f"{DEFAULT_TIER_SIZE.share:.0%} of the room on {found}"
        else:
            self.origins["tiers"] = "no local disk is writable"
            self._warn(
                "this node keeps no copies, since it has no writable local disk: give --cache"
            )
        return [WantedTier(disk.directory, None) for disk in disks]

    def memory(self) -> int:
        wanted: Amount | None = self.given.get("memory")
        if wanted is not None:
            return wanted.of(memory_limit)
        self.origins["memory"] = f"a share of the job's {format_size(memory_limit())}"
        return default_memory()


def _sized(path: Path, size: Amount) -> Tier:
    return Tier(path, size.of(partial(room_in, path)), size.share)


def _dataset_holding(path: Path, datasets: Sequence[Dataset]) -> Path | None:
    return next((data.path for data in datasets if lies_within(path, data.path)), None)
