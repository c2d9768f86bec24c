"""A run's time in four stretches, which add up to all of it; and who served the reads of each."""

from dataclasses import dataclass
from itertools import pairwise

import polars as pl
from polars import col

from milkweed.report.job import BYTES, TIER, Job
from milkweed.report.model import TIERS
from milkweed.report.pattern import Pattern

START_UP, FIRST_EPOCH, LATER_EPOCHS, ENDING = PHASES = [
    "start-up",
    "first epoch",
    "later epochs",
    "after the last read",
]


@dataclass
class Phase:
    name: str
    seconds: float
    bytes_by_tier: dict[str, int]
    call_seconds_by_tier: dict[str, float]  # of all threads together, opens and stats included

    @property
    def bytes(self) -> int:
        return sum(self.bytes_by_tier.values())

    @property
    def call_seconds(self) -> float:
        return sum(self.call_seconds_by_tier.values())


def find_phases(job: Job, pattern: Pattern) -> list[Phase]:
    """The first epoch ends when its slowest reader has finished it."""
    first_epoch_ended = job.last_read
    if len(pattern.epochs) > 1:
        first_epoch_ended = job.began + round(pattern.epochs[0].end * 1e9)
    ends = [
        job.first_read,
        min(max(first_epoch_ended, job.first_read), job.last_read),
        job.last_read,
    ]
    phases = [
        Phase(name, (end - start) / 1e9, dict.fromkeys(TIERS, 0), dict.fromkeys(TIERS, 0.0))
        for name, (start, end) in zip(PHASES, pairwise([job.began, *ends, job.ended]), strict=True)
    ]
    start = col("start")
    number = pl.sum_horizontal(start >= ends[0], start > ends[1], start > ends[2])
    loads = job.calls.group_by(phase=number, tier=TIER).agg(
        bytes=BYTES.sum(), seconds=col("duration").sum() / 1e9
    )
    for phase, tier, size, seconds in loads.collect().iter_rows():
        phases[phase].bytes_by_tier[TIERS[tier]] = size
        phases[phase].call_seconds_by_tier[TIERS[tier]] = seconds
    return phases
