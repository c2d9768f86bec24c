"""Cuts a run into start-up, epochs and an ending, which share out all of its time and its bytes.

Readers need not be in step. So each has its own epochs, a call belongs to the epoch that its reader
was in, and an epoch of the run begins at the mean of the times at which the readers began it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import polars as pl
from polars import col

from milkweed.report.job import BYTES, END, TIER, Job
from milkweed.report.model import TIERS
from milkweed.tracing.format.layout import OPENS

START_UP, FIRST_EPOCH, LATER_EPOCHS, ENDING = PHASES = [
    "start-up",
    "first epoch",
    "later epochs",
    "after the last read",
]
SHORTEST_RUN = 8
FEW = 0.1  # An epoch with under this share of the largest one's reads counts with the one before.


@dataclass
class Phase:
    """A stretch of the run. Its start is in seconds since the command began."""

    name: str
    start: float
    seconds: float
    bytes_by_tier: dict[str, int]
    call_seconds_by_tier: dict[str, float]  # These add up all threads, with opens and stats.
    # The next two are the time that the average reader had some thread in a call, or in a call that
    # the source served. They are known for epochs only, and only if the trace has durations.
    blocked_seconds: float | None = None
    source_seconds: float | None = None

    @property
    def end(self) -> float:
        return self.start + self.seconds

    @property
    def bytes(self) -> int:
        return sum(self.bytes_by_tier.values())

    @property
    def call_seconds(self) -> float:
        return sum(self.call_seconds_by_tier.values())

    def share_of_time(self, seconds: float | None) -> float | None:
        return None if seconds is None else min(seconds / (self.seconds or 1), 1)


def find_epochs(job: Job, turns: pl.DataFrame) -> list[Phase]:
    """Returns the run's epochs, given the turns of pattern.py with the epoch of each."""
    if turns.is_empty():
        return []
    starts = _starts_by_reader(job, turns)
    means = starts.group_by("epoch").agg((col("start") - job.first_read).mean()).sort("epoch")
    edges = np.append(means["start"].cum_max().to_numpy(), job.last_read - job.first_read)
    epochs = [
        _empty(f"epoch {number}", job.first_read - job.began + start, end - start)
        for number, (start, end) in enumerate(pairwise(edges.tolist()), 1)
    ]
    places = starts.select(job.in_a_row(col("start"))).to_series().sort()
    stretch = pl.lit(places).search_sorted(job.in_a_row(col("start")), side="right")
    epoch = pl.lit(starts["epoch"]).gather(stretch.clip(1) - 1)
    calls = job.with_reader(
        job.calls.filter(col("start").is_between(job.first_read, job.last_read))
    )
    _add_calls(epochs, calls, epoch)
    if job.trace.timed:
        bounds = np.append(places.to_numpy(), len(job.readers) * job.row_length)

        def inside(rows: pl.LazyFrame) -> list[float]:
            covered = job.cover(rows, END)[0].between(bounds)
            each = np.bincount(starts["epoch"].to_numpy(), covered) / len(job.readers) / 1e9
            return [float(seconds) for seconds in each]

        calls = job.calls_while_reading()
        waits = inside(calls), inside(calls.filter(TIERS.index("source") == TIER))
        for phase, blocked, at_source in zip(epochs, *waits, strict=True):
            phase.blocked_seconds, phase.source_seconds = blocked, at_source
    return epochs


def find_phases(job: Job, epochs: Sequence[Phase]) -> list[Phase]:
    """Returns the four phases in which any two runs can be compared, whatever their epochs."""
    first, last = job.first_read - job.began, job.last_read - job.began
    start_up, ending = _empty(START_UP, 0, first), _empty(ENDING, last, job.ended - job.last_read)
    outside = ~col("start").is_between(job.first_read, job.last_read)
    is_ending = (col("start") > job.last_read).cast(pl.UInt8)
    _add_calls([start_up, ending], job.calls.filter(outside), is_ending)
    if not epochs:
        epochs = [_empty(FIRST_EPOCH, first, last - first)]
        _add_calls(epochs, job.calls.filter(~outside), is_ending)
    later = epochs[1:] or [_empty(LATER_EPOCHS, last, 0)]
    return [start_up, joined(FIRST_EPOCH, epochs[:1]), joined(LATER_EPOCHS, later), ending]


def joined(name: str, phases: Sequence[Phase]) -> Phase:
    """Returns the sum of phases that follow one another."""

    def total(values: list[float | None]) -> float | None:
        return None if None in values else sum(value or 0 for value in values)

    return Phase(
        name,
        phases[0].start,
        sum(phase.seconds for phase in phases),
        {tier: sum(phase.bytes_by_tier[tier] for phase in phases) for tier in TIERS},
        {tier: sum(phase.call_seconds_by_tier[tier] for phase in phases) for tier in TIERS},
        total([phase.blocked_seconds for phase in phases]),
        total([phase.source_seconds for phase in phases]),
    )


def _empty(name: str, start_ns: float, length_ns: float) -> Phase:
    served, waited = dict.fromkeys(TIERS, 0), dict.fromkeys(TIERS, 0.0)
    return Phase(name, start_ns / 1e9, length_ns / 1e9, served, waited)


def _add_calls(phases: Sequence[Phase], calls: pl.LazyFrame, number: pl.Expr) -> None:
    loads = calls.group_by(phase=number, tier=TIER).agg(
        bytes=BYTES.sum(), seconds=col("duration").sum() / 1e9
    )
    for phase, tier, size, seconds in loads.collect().iter_rows():
        phases[phase].bytes_by_tier[TIERS[tier]] = size
        phases[phase].call_seconds_by_tier[TIERS[tier]] = seconds


def _starts_by_reader(job: Job, turns: pl.DataFrame) -> pl.DataFrame:
    """Returns when each reader began each of its epochs, sorted by reader and time."""
    epochs = turns.group_by("epoch").len().filter(col("len") >= FEW * col("len").max()).height
    # A turn's epoch is the number of turns that its item had before. That is too low for a file that
    # is first read late, so a reader that has made a run of turns in an epoch never goes back.
    run = max(SHORTEST_RUN, round(FEW * turns.height / (epochs * len(job.readers))))
    reached = col("epoch").rolling_min(run).fill_null(0).cum_max().over("reader")
    turns = turns.with_columns(epoch=pl.max_horizontal("epoch", reached))
    # It is too high for a file that was looked at in advance, so only the number of a reader's turns
    # in each epoch is used.
    turns = turns.with_columns(
        epoch=col("epoch").clip(upper_bound=epochs - 1).sort().over("reader"),
        previous_end=col("end").shift().over("reader"),
    )
    firsts = turns.unique(["reader", "epoch"], keep="first").filter(col("epoch") > 0)
    # With the cache it is the open that waits for a file, so an epoch begins with its first open.
    opens = job.calls.filter(
        col("call").is_in(OPENS), col("opening").is_in(list(firsts["opening"]))
    )
    opened = opens.group_by("opening").agg(opened=col("start").min()).collect()
    is_new = col("opened").is_between(col("previous_end"), col("start"))
    later = firsts.join(opened, on="opening", how="left").select(
        "reader", "epoch", start=pl.when(is_new).then("opened").otherwise("start")
    )
    first = pl.DataFrame({"reader": range(len(job.readers)), "epoch": 0, "start": job.first_read})
    return pl.concat([first, later], how="vertical_relaxed").sort("reader", "start", "epoch")
