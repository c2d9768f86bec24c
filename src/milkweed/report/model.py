"""A trace in memory, whichever tool recorded it."""

import os
import re
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import polars as pl

from milkweed.tracing.format.manifest import Manifest, as_text

# The fields of layout.h's record, with times since 1970, and these in place of its `name`.
EVENT_SCHEMA = pl.Schema(
    {
        "part": pl.UInt32,  # index into Trace.parts
        "file": pl.UInt32,  # index into Trace.paths
        "opening": pl.UInt32,  # shared by the calls that follow from one open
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
TIERS = ["source", "peer", "local"]
TIER_OF_ORIGIN = {"direct": "source", "agent": "source", "peer": "peer", "local": "local"}


@dataclass
class Trace:
    name: str
    events: pl.DataFrame  # in no order
    paths: pl.Series
    parts: list[Manifest]
    samples: dict[int, pl.DataFrame] = field(default_factory=dict)  # by part
    warnings: list[str] = field(default_factory=list)
    timed: bool = True  # whether calls have durations

    @cached_property
    def nodes(self) -> list[str]:
        """Names, with the first tier added where one host stands in for several nodes."""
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
    """So that node2 comes before node10."""
    return [*(re.sub(r"\d+", lambda digits: digits[0].zfill(20), name) for name in names), *names]


def name_of(place: Path) -> str:
    return as_text(os.fsencode(place.resolve().name))
