"""Fills in everything that the user left out, and remembers where each choice came from."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from milkweed.abi.layout import MAX_TIERS
from milkweed.abi.settings import Dataset, Settings, Tier
from milkweed.base.sizes import format_size
from milkweed.config.datasets import lies_within, parse_datasets
from milkweed.config.given import Flags, Given
from milkweed.config.host import (
    default_memory,
    default_pool,
    is_writable,
    local_disks,
    memory_limit,
    nearest_existing,
    room_in,
)
from milkweed.config.launchers import Launch, detect_allocation, detect_array, detect_launch
from milkweed.config.options import OPTIONS, Amount, WantedTier
from milkweed.errors import CannotCacheError, UsageError

LOOPBACK = "127.0.0.1"
DEFAULT_TIER_SIZE = Amount(share=0.8)  # the rest is for checkpoints, and for other jobs
PLAIN_OPTIONS = [
    *("join_timeout", "linger", "include", "exclude"),
    *("stats", "log", "trace", "quiet", "strict"),
]


class Resolution(NamedTuple):
    settings: Settings
    origins: dict[str, str]  # by field of Settings
    notes: list[str]
    dry_run: bool


def resolve(flags: Flags, datasets: Sequence[str], command: Sequence[str] = ()) -> Resolution:
    """Raises UsageError at the first mistake. Creates nothing, and waits for nothing."""
    return _Resolver(Given(flags), detect_launch(command)).resolve(datasets)


def tier_directories(flags: Flags) -> list[Path]:
    wanted: Sequence[WantedTier] | None = Given(flags).get("cache")
    if wanted is None:
        return [disk.directory for disk in local_disks()]
    return [tier.path for tier in wanted]


class _Resolver:
    def __init__(self, given: Given, launch: Launch) -> None:
        self.given, self.launch = given, launch
        self.origins = {name: given.origin(name) for name in OPTIONS}
        self.notes = list(given.notes) if launch.rank == 0 else []

    def resolve(self, words: Sequence[str]) -> Resolution:
        plain = {name: self.given.get(name) for name in PLAIN_OPTIONS if self.given.text(name)}
        datasets = self._datasets(words)
        nodes, job = self._nodes_and_job()
        may_grow, share = self.launch.estimated, self._share()
        is_wanted = nodes > 1 or bool(self.given.text("share") or self.given.text("pool"))
        meets = is_wanted or may_grow or share is not None
        pool, listen = self._pool(meets), self._listen(meets)
        if meets and not (pool and listen):
            lack = "network interface: give --listen" if pool else "shared directory: give --pool"
            # A job that has not asked for others must not fail for lack of them.
            say = self._warn if nodes > 1 or self.given.text("share") else self.notes.append
            say(f"this node caches alone, since it found no {lack}")
            nodes, may_grow, pool = 1, False, None
            self.origins["nodes"] = "this node cannot meet the others"
        settings = Settings(
            datasets=datasets,
            tiers=self._tiers(datasets),
            memory=self._memory(),
            nodes=nodes,
            may_grow=may_grow,
            pool=pool,
            share=share,
            job=job,
            listen=listen or LOOPBACK,
            **plain,
        )
        return Resolution(settings, self.origins, self.notes, self.given.get("dry_run", False))

    def _datasets(self, words: Sequence[str]) -> tuple[Dataset, ...]:
        if words:
            self.origins["datasets"] = "the command line"
            return parse_datasets(words)
        text = self.given.text("dataset")
        if text is None:
            raise UsageError("name a dataset: the directory that the job reads")
        self.origins["datasets"] = text.origin
        try:
            return parse_datasets(text.words)
        except UsageError as error:
            raise UsageError(f"{text.origin}: {error}") from None

    def _tiers(self, datasets: Sequence[Dataset]) -> tuple[Tier, ...]:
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

    def _memory(self) -> int:
        wanted: Amount | None = self.given.get("memory")
        if wanted is not None:
            return wanted.of(memory_limit)
        self.origins["memory"] = f"a share of the job's {format_size(memory_limit())}"
        return default_memory()

    def _nodes_and_job(self) -> tuple[int, str | None]:
        launch, nodes = self.launch, self.given.get("nodes")
        self.origins["job"] = launch.launcher
        if nodes is None:
            self.origins["nodes"] = launch.launcher
            if launch.advice and launch.rank == 0:
                self.notes.append(launch.advice)
            return launch.nodes, launch.job
        if nodes <= launch.nodes or launch.estimated:
            return nodes, launch.job
        # Several launches make up this pool, such as an srun for each node of a Ray cluster.
        allocation = detect_allocation()
        self.origins["job"] = allocation.launcher if allocation else "the pool directory names it"
        return nodes, allocation.job if allocation else None

    def _share(self) -> str | None:
        share: str | None = self.given.get("share")
        if share is None and (array := detect_array()):
            share, self.origins["share"] = array.job, f"{array.launcher}'s array"
        return share

    def _pool(self, meets: bool) -> Path | None:
        pool: Path | None = self.given.get("pool")
        if pool is None and not meets:
            self.origins["pool"] = "one node needs none"
        elif pool is None and (found := default_pool()):
            pool, self.origins["pool"] = found
        return pool

    def _listen(self, meets: bool) -> str | None:
        text, origin = self.given.get("listen"), self.given.origin("listen")
        if text is None and self.launch.address:
            text = self.launch.address
            origin = self.origins["listen"] = self.launch.launcher
        if text == LOOPBACK:
            return LOOPBACK
        if text is None and not meets:
            self.origins["listen"] = "one node has no peers"
            return LOOPBACK

        from milkweed.config.host import network

        if text is not None:
            try:
                return network.own_address(text.strip())
            except UsageError as error:
                raise UsageError(f"{origin}: {error}") from None
        if interface := network.fastest_interface():
            speed = f" ({interface.megabits / 1000:g} Gbit/s)" if interface.megabits else ""
            self.origins["listen"] = f"{interface.name}, the fastest interface{speed}"
            return interface.address
        return None

    def _warn(self, message: str) -> None:
        if self.given.get("strict") and not self.given.get("dry_run"):
            raise CannotCacheError(message)
        self.notes.append(message)


def _sized(path: Path, size: Amount) -> Tier:
    return Tier(path, size.of(partial(room_in, path)), size.share)


def _dataset_holding(path: Path, datasets: Sequence[Dataset]) -> Path | None:
    return next((data.path for data in datasets if lies_within(path, data.path)), None)
