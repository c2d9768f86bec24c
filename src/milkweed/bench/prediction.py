"""Times every place that a read can come from, and works out an epoch's reading from that."""

import os
import stat
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from typing import IO

import numpy as np

from milkweed.abi import pump
from milkweed.abi.settings import Settings
from milkweed.abi.transfer_errors import SourceError, TransferError
from milkweed.bench.ring import DISK, MEMORY, Ring
from milkweed.bench.timers import (
    Timer,
    TooSlowError,
    directory_reads,
    fill,
    median_seconds,
    scratch_file,
    source_timer,
    tier_timer,
    virtual_reads,
)
from milkweed.errors import MilkweedError
from milkweed.pool import Milestone, PeerLostError
from milkweed.sources import Filter, Surroundings, prepared
from milkweed.sources.combined import Sources
from milkweed.sources.folder import known_as
from milkweed.sources.tree import Tree

SIZES = [256 << 10, 1 << 20, 4 << 20, 16 << 20, 100 << 20]
SOURCE, PEER_DISK, PEER_MEMORY = "source", "a peer's disk", "a peer's memory"


@dataclass
class Survey:
    """The measurements. A time is one reader's on one node, while every other node reads too."""

    files: int
    bytes: int
    capacities: list[int]
    tiers: dict[str, int]
    largest: int = 0  # This is the largest file's size.
    seconds: dict[str, dict[int, float]] = field(
        default_factory=dict
    )  # The keys are place and size.

    @property
    def typical(self) -> int:
        return max(min(self.bytes // max(self.files, 1), SIZES[-1]), 1)

    def epoch_seconds(self, cached: bool) -> float:
        """Returns the reading time of a later epoch, if each node reads a new share, file by file."""
        left, seconds = 1.0, 0.0
        rooms = {**self.tiers, PEER_DISK: sum(self.capacities[1:])} if cached else {}
        for origin, room in [*rooms.items(), (SOURCE, self.bytes)]:
            if origin in self.seconds:
                share = min(left, room / max(self.bytes, 1))
                left, seconds = left - share, seconds + share * self.seconds[origin][self.typical]
        return seconds * self.bytes / self.typical / len(self.capacities)


def survey(settings: Settings) -> Survey | None:
    """Returns the figures on the first node, and None on the others. All read, as in a job."""
    try:
        with ExitStack() as stack:
            datasets = stack.enter_context(prepared(settings.datasets))
            return _survey(replace(settings, datasets=datasets), stack)
    except OSError as error:
        raise MilkweedError(f"cannot measure: {error}") from None
    except SourceError as error:
        raise MilkweedError(f"cannot read the source: {error.cause}") from None
    except (TransferError, PeerLostError):
        raise MilkweedError("lost the peer that this node was reading from") from None


def _survey(settings: Settings, stack: ExitStack) -> Survey | None:
    disks = [stack.enter_context(scratch_file(tier.path, SIZES[-1])) for tier in settings.tiers]
    timers = {
        f"tier {tier.path}": tier_timer(disk)
        for tier, disk in zip(settings.tiers, disks, strict=True)
    }
    tiers = {origin: tier.size for origin, tier in zip(timers, settings.tiers, strict=True)}
    me, capacities, ring = 0, [sum(tiers.values())], None
    if settings.nodes > 1:
        memory: IO[bytes] = stack.enter_context(
            os.fdopen(pump.checked(pump.create_nameless()), "w+b")
        )
        fill(memory, SIZES[-1])
        ring = Ring(settings, {MEMORY: memory, **({DISK: disks[0]} if disks else {})}, SIZES)
        stack.callback(ring.tidy)
        capacities = [member.capacity for member in ring.meet()]
        me = ring.me
    if ring and len(capacities) > 1:
        if capacities[(me + 1) % len(capacities)]:
            timers[PEER_DISK] = ring.timer(DISK)
        timers[PEER_MEMORY] = ring.timer(MEMORY)
    found = Survey(0, 0, capacities, tiers)
    if settings.datasets:
        timers = {SOURCE: _source_timer(settings, found, me), **timers}
    if ring:
        ring.wait_for_all(Milestone.STAGED)
    for origin, timer in timers.items():
        times = found.seconds[origin] = {}
        for size in sorted({found.typical, *SIZES} if found.files else SIZES):
            with suppress(TooSlowError):
                times[size] = median_seconds(timer, size)
    # Sizes beyond the largest file were read only so that all nodes stay in step.
    for size in [size for size in found.seconds.get(SOURCE, ()) if size > found.largest]:
        del found.seconds[SOURCE][size]
    if ring:
        ring.wait_for_all(Milestone.LEAVING)
    return found if me == 0 else None


def _source_timer(settings: Settings, found: Survey, me: int) -> Timer:
    """Returns a timer for the source, and puts the datasets' files and bytes into `found`."""
    chosen, tree = Filter(settings.include, settings.exclude), Tree()
    sources = Sources(settings.datasets, Surroundings(settings.kept_catalogs))
    if me == 0 or settings.has_virtual_datasets:
        if settings.has_virtual_datasets:
            sources.list_virtual(tree, chosen)
        roots = [os.fsencode(each.path) for each in settings.datasets if not each.is_virtual]
        sources.scanner(tree, chosen).scan(roots)
        sources.prune(tree)
    sizes = _size_up(tree, settings) if me == 0 else (1, SIZES[0], SIZES[-1])
    found.files, found.bytes, found.largest = sizes
    reads = virtual_reads(tree, sources) or directory_reads(settings.datasets, chosen)
    return source_timer(reads, settings.datasets[0].path, me, len(found.capacities), found.typical)


def _size_up(tree: Tree, settings: Settings) -> tuple[int, int, int]:
    """Returns the number of files, their total size, and the size of the largest."""
    folders = tree.folders().values()
    sizes = [folder.entries["size"][known_as(folder.entries, stat.S_IFREG)] for folder in folders]
    if not any(each.any() for each in sizes):
        raise MilkweedError(f"found no file to read in {settings.datasets[0].path}")
    every = np.concatenate(sizes)
    return len(every), int(every.sum()), int(every.max())
