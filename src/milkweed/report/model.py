"""Holds a trace in memory, whichever tool recorded it."""

import os
import re
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import polars as pl

from milkweed.tracing.format.manifest import Manifest, as_text

# These are the fields of layout.h's record. Times count from 1970, and the first three replace `name`.
EVENT_SCHEMA = pl.Schema(
    {
        "part": pl.UInt32,  # This is an index into Trace.parts.
        "file": pl.UInt32,  # This is an index into Trace.paths.
        "opening": pl.UInt32,  # The calls that follow from one open have the same number.
        "call": pl.UInt8,
        "origin": pl.UInt8,
        "rank": pl.UInt16,
        "process": pl.UInt32,
        "thread": pl.UInt32,
        "start": pl.Int64,
        "duration": pl.Int64,
        "offset": pl.Int64,
        "size": pl.Int64,
        "result": pl.Int64,
        "descriptor": pl.Int32,
        "flags": pl.UInt32,
    }
)
# A call's `tier` says who served it. The JSON report and the exports use that name.
TIERS = ["source", "peer", "local"]
TIER_OF_ORIGIN = {"direct": "source", "agent": "source", "peer": "peer", "local": "local"}


@dataclass
class Trace:
    """The calls and samples of one run. It has a part for each `milkweed` process."""

    name: str
    events: pl.DataFrame  # They are in no order.
    paths: pl.Series
    parts: list[Manifest]
    samples: dict[int, pl.DataFrame] = field(default_factory=dict)  # The key is the part.
    warnings: list[str] = field(default_factory=list)
    timed: bool = True  # This is False for sdlprof's logs, whose calls have no durations.

    @cached_property
    def cache_bytes(self) -> int | None:
        """Returns the size of the average node's cache, or None if the job ran without one."""
        parts = zip(self.node_of_part, self.parts, strict=True)
        sizes = {node: part.cache_bytes for node, part in parts if part.cache_bytes is not None}
        return sum(sizes.values()) // len(sizes) if sizes else None

    @property
    def memory_bytes(self) -> int:
        """Returns the run's --memory. Without the cache, that is what `run` would have chosen."""
        return max(part.window_bytes for part in self.parts)

    @cached_property
    def nodes(self) -> list[str]:
        """Returns the nodes' names. Several nodes on one host are told apart by their caches."""
        nodes = self._node_numbers
        hosts = Counter(host for host, _ in nodes)
        short = [(host, tier.rpartition("/")[2]) for host, tier in nodes]
        named = short if len(set(short)) == len(nodes) else nodes
        return [f"{host}:{tier}" if hosts[host] > 1 and tier else host for host, tier in named]

    @cached_property
    def node_of_part(self) -> pl.Series:
        numbers = [self._node_numbers[part.node, part.first_tier] for part in self.parts]
        return pl.Series("node", numbers, pl.UInt32)

    @cached_property
    def _node_numbers(self) -> dict[tuple[str, str], int]:
        keys = sorted({(part.node, part.first_tier) for part in self.parts}, key=_by_number)
        return {key: number for number, key in enumerate(keys)}


def _by_number(names: tuple[str, str]) -> list[str]:
    """Returns a key by which node2 sorts before node10."""
    return [*(re.sub(r"\d+", lambda digits: digits[0].zfill(20), name) for name in names), *names]


def name_of(place: Path) -> str:
    return as_text(os.fsencode(place.resolve().name))
