"""Gathers all that the report knows of one trace, as plain data that no longer needs the trace."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import polars as pl
from polars import col

from milkweed.errors import UsageError
from milkweed.report.blocking import Blocking, measure_blocking
from milkweed.report.job import Job
from milkweed.report.pattern import Pattern, find_pattern
from milkweed.report.phases import Phase, find_phases, joined
from milkweed.report.reading import read_trace
from milkweed.report.resources import Load, measure_resources
from milkweed.report.savings import Savings, predict_savings
from milkweed.report.source_load import measure_source_load
from milkweed.report.timelines import JobClock, Split, split_time
from milkweed.report.traffic import Traffic, measure_traffic
from milkweed.report.wording import size
from milkweed.tracing.format.layout import NO_RANK

MOST_POINTS = 12_000  # A browser still draws and zooms this many without a delay.
FEWEST_ITEMS = 20
STACKING = {
    "by name": ["path", "offset"],
    "by their first reader": ["reader", "path", "offset"],
    "by when they were first read": ["start"],
}


@dataclass(frozen=True)
class ReportOptions:
    timelines: Sequence[Path] = ()
    cache_sizes: Sequence[int] = ()
    memory: int | None = None
    under: Path | None = None


@dataclass
class Point:
    """A dot in the plot of who read what when."""

    reader: int
    time: float
    place: int  # This is the item's place on the plot's axis.
    tier: int
    path: str


@dataclass
class Analysis:
    """The findings about one run. The JSON report has these fields."""

    name: str
    datasets: list[str]
    nodes: int  # Only those that read are counted.
    ranks: int | None  # This is None if the launcher named no ranks.
    noun: str  # This says what a reader is, such as "node".
    readers: list[str]
    seconds: float
    reading_seconds: float
    cached: bool
    cache_bytes: int | None  # This is the average node's.
    memory_bytes: int | None
    bytes_from_source: int
    bytes_from_source_is_complete: bool
    phases: list[Phase]
    pattern: Pattern
    traffic: Traffic
    blocking: Blocking | None  # This is None if the trace has no durations.
    split: Split | None
    resources: dict[str, Load]
    savings: Savings | None
    warnings: list[str]
    points: list[Point]

    @property
    def source_share(self) -> float:
        """Returns what left the source over what was read. Prefetching can take it above 1."""
        return self.bytes_from_source / (self.traffic.bytes or 1)

    @property
    def spared(self) -> float:
        return max(1 - self.source_share, 0)

    @property
    def cache_in_words(self) -> str:
        if self.cache_bytes is None or self.memory_bytes is None:
            return "no cache"
        return f"{size(self.cache_bytes)} of cache and {size(self.memory_bytes)} of memory a node"

    @property
    def all_epochs(self) -> Phase:
        return joined("all epochs", self.pattern.epochs or self.phases[1:2])


def analyse(directory: Path, options: ReportOptions) -> Analysis:
    trace = read_trace(directory)
    trace.events = trace.events.drop("descriptor", "flags")
    job = Job(trace, options.under)
    split = _split(job, options.timelines, directory / "timelines")
    pattern, turns = find_pattern(job)
    load = measure_source_load(job)
    return Analysis(
        name=trace.name,
        datasets=sorted({root.given for part in trace.parts for root in part.datasets}),
        nodes=max(job.visits["node"].n_unique(), 1),
        ranks=_ranks(job, split),
        noun=job.noun,
        readers=job.readers,
        seconds=(job.ended - job.began) / 1e9,
        reading_seconds=(job.last_read - job.first_read) / 1e9,
        cached=trace.cache_bytes is not None,
        cache_bytes=trace.cache_bytes,
        memory_bytes=None if trace.cache_bytes is None else trace.memory_bytes,
        bytes_from_source=load.bytes,
        bytes_from_source_is_complete=load.is_complete,
        phases=find_phases(job, pattern.epochs),
        pattern=pattern,
        traffic=measure_traffic(job),
        blocking=measure_blocking(job) if trace.timed else None,
        split=split,
        resources=measure_resources(job),
        savings=predict_savings(job, options.cache_sizes, options.memory),
        warnings=trace.warnings,
        points=_points(job, pattern, turns),
    )


def _ranks(job: Job, split: Split | None) -> int | None:
    """Returns the number of ranks, with those that leave the reading to another."""
    ranks = set(job.trace.events["rank"].unique()) - {NO_RANK}
    ranks |= {rank.rank for rank in split.ranks} if split else set()
    # One that touched no dataset has left no call, but it has left a part if milkweed wrapped it.
    return max(len(ranks), len(job.trace.parts)) if ranks else None


def _split(job: Job, named: Sequence[Path], usual: Path) -> Split | None:
    """Returns what the timelines show. If those in the usual place are unreadable, it only warns."""
    clock = JobClock(job.began, job.first_read, job.ended, job.reader_of)
    if named or not usual.is_dir():
        return split_time(named, job.trace.warnings, clock)
    try:
        return split_time([usual], job.trace.warnings, clock)
    except UsageError as error:  # A job that died while writing them must still get its report.
        job.trace.warnings.append(f"the timelines are left out: {error}")
        return None


def _points(job: Job, pattern: Pattern, turns: pl.DataFrame) -> list[Point]:
    """Returns the plot's dots. Whole items are left out, so what readers share stays in view."""
    items = max(turns["item"].n_unique() * MOST_POINTS // (turns.height or 1), FEWEST_ITEMS)
    kept = turns.filter(col("item").rank("dense") <= items)
    kept = kept.gather_every(kept.height // (2 * MOST_POINTS) + 1)
    kept = kept.with_columns(path=pl.lit(job.trace.paths).gather(col("file")))
    firsts = kept.unique("item", keep="first").sort(STACKING[stacking(pattern)])
    places = firsts.select("item").with_row_index("place")
    points = kept.join(places, on="item", maintain_order="left")
    rows = points.select("reader", job.seconds(col("start")), "place", "tier", "path")
    return [Point(*row) for row in rows.iter_rows()]


def stacking(pattern: Pattern) -> str:
    """Returns the order of the plot's items in which the pattern shows best."""
    if pattern.name == "in step":
        return "by when they were first read"
    return "by their first reader" if "shards" in pattern.name else "by name"
