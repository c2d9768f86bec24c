"""Measures every place that a read can come from, and predicts an epoch from that."""

import os
import stat
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from milkweed.bench.places import fill, median_seconds, scratch_file, source_timer, tier_timer
from milkweed.bench.ring import DISK, MEMORY, Ring
from milkweed.catalog.filters import Filter
from milkweed.catalog.scan import Scanner
from milkweed.catalog.tree import Tree
from milkweed.errors import MilkweedError, TransferError, UsageError
from milkweed.pool.messages import Milestone
from milkweed.settings import Settings
from milkweed.sources.folder import known_as

SIZES = [256 << 10, 1 << 20, 4 << 20, 16 << 20, 100 << 20]
SOURCE, PEER_DISK, PEER_MEMORY = "source", "a peer's disk", "a peer's memory"


@dataclass
class Survey:
    """Seconds are one reader's on one node, while every other node reads too."""

    files: int
    bytes: int
    capacities: list[int]
    tiers: dict[str, int]
    seconds: dict[str, dict[int, float]] = field(default_factory=dict)  # by place and size

    @property
    def typical(self) -> int:
        return max(min(self.bytes // max(self.files, 1), SIZES[-1]), 1)

    def epoch_seconds(self, cached: bool) -> float:
        """Each node reads a new share each epoch, a file at a time. Not the first epoch."""
        left, seconds = 1.0, 0.0
        rooms = {**self.tiers, PEER_DISK: sum(self.capacities[1:])} if cached else {}
        for place, room in [*rooms.items(), (SOURCE, self.bytes)]:
            if place in self.seconds:
                share = min(left, room / max(self.bytes, 1))
                left, seconds = left - share, seconds + share * self.seconds[place][self.typical]
        return seconds * self.bytes / self.typical / len(self.capacities)


def survey(settings: Settings) -> Survey | None:
    """All nodes read, so that they compete as in a job; the first one returns its figures."""
    if url := next((dataset.url for dataset in settings.datasets if dataset.url), None):
        raise UsageError(f"`milkweed bench` measures directories, and {url} is a bucket")
    try:
        with ExitStack() as stack:
            return _survey(settings, stack)
    except OSError as error:
        raise MilkweedError(f"cannot measure: {error}") from None
    except TransferError:
        raise MilkweedError("lost the peer that this node was reading from") from None


def _survey(settings: Settings, stack: ExitStack) -> Survey | None:
    disks = [stack.enter_context(scratch_file(tier.path, SIZES[-1])) for tier in settings.tiers]
    timers = {
        f"tier {tier.path}": tier_timer(disk)
        for tier, disk in zip(settings.tiers, disks, strict=True)
    }
    tiers = {place: tier.size for place, tier in zip(timers, settings.tiers, strict=True)}
    me, capacities, ring = 0, [sum(tiers.values())], None
    if settings.nodes > 1:
        memory: IO[bytes] = stack.enter_context(os.fdopen(os.memfd_create("milkweed"), "w+b"))
        fill(memory, SIZES[-1])
        ring = Ring(settings, {MEMORY: memory, **({DISK: disks[0]} if disks else {})})
        stack.callback(ring.tidy)
        ring.meet()
        me, capacities = ring.peers.me, [member.capacity for member in ring.peers.roster.members]
    if ring and ring.peers.others:
        if capacities[(me + 1) % len(capacities)]:
            timers[PEER_DISK] = ring.timer(DISK)
        timers[PEER_MEMORY] = ring.timer(MEMORY)
    roots = [dataset.path for dataset in settings.datasets]
    chosen = Filter(settings.include, settings.exclude)
    source = source_timer(roots, chosen, me, len(capacities))
    found = Survey(*(_size_up(roots, chosen) if me == 0 else (1, SIZES[0])), capacities, tiers)
    if ring:
        ring.wait_for_all(Milestone.READY)
    for place, timer in {SOURCE: source, **timers}.items():
        found.seconds[place] = {
            size: median_seconds(timer, size) for size in sorted({found.typical, *SIZES})
        }
    if ring:
        ring.wait_for_all(Milestone.FINISHED)
    return found if me == 0 else None


def _size_up(roots: list[Path], chosen: Filter) -> tuple[int, int]:
    tree = Tree()
    Scanner(tree, chosen, []).scan(roots)
    folders = [*tree.listed.values(), *(part for parts in tree.loose.values() for part in parts)]
    sizes = [folder.entries["size"][known_as(folder.entries, stat.S_IFREG)] for folder in folders]
    if not any(each.any() for each in sizes):
        raise MilkweedError(f"found no file to read in {roots[0]}")
    return sum(map(len, sizes)), sum(int(each.sum()) for each in sizes)
