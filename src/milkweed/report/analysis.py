"""All that the report knows of one trace, as plain data that no longer needs the trace."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import polars as pl
from polars import col

from milkweed.errors import UsageError
from milkweed.report.blocking import Blocking, measure_blocking
from milkweed.report.job import Job
from milkweed.report.pattern import Pattern, find_pattern
from milkweed.report.phases import Phase, find_phases
from milkweed.report.reading import read_trace
from milkweed.report.resources import Load, measure_resources
from milkweed.report.run_time import model_run_time
from milkweed.report.savings import Savings, predict_savings
from milkweed.report.source_load import measure_source_load
from milkweed.report.timelines import Split, split_time
from milkweed.report.traffic import Traffic, measure_traffic
from milkweed.tracing.format.layout import NO_RANK

MOST_POINTS = 12_000  # what a browser still draws and zooms at once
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
    reader: int
    time: float
    place: int  # of the item on the plot's axis
    tier: int
    path: str


@dataclass
class Analysis:
    name: str
    datasets: list[str]
    nodes: int  # those that read
    ranks: int | None  # None where the launcher told of none
    noun: str  # what a reader is
    readers: list[str]
    seconds: float
    reading_seconds: float
    cached: bool
    bytes_from_source: int
    bytes_from_source_is_complete: bool
    phases: list[Phase]
    pattern: Pattern
    traffic: Traffic
    blocking: Blocking | None  # None where the trace has no durations
    split: Split | None
    resources: dict[str, Load]
    savings: Savings | None
    warnings: list[str]
    points: list[Point]

    @property
    def source_share(self) -> float:
        """Above 1 if more was prefetched than read."""
        return self.bytes_from_source / (self.traffic.bytes or 1)


def analyse(directory: Path, options: ReportOptions) -> Analysis:
    trace = read_trace(directory)
    trace.events = trace.events.drop("descriptor", "flags")
    split = _split(options.timelines, directory / "timelines", trace.warnings)
    job = Job(trace, options.under)
    pattern, turns = find_pattern(job)
    traffic, phases, load = (
        measure_traffic(job),
        find_phases(job, pattern),
        measure_source_load(job),
    )
    blocking = measure_blocking(job) if trace.timed else None
    cached, run_time = any(part.cache_bytes is not None for part in trace.parts), None
    if blocking and not traffic.is_mostly_mapped:
        waiting = split.waiting if split else None
        run_time = model_run_time(phases, traffic.opens, blocking.share, waiting, cached)
    return Analysis(
        name=trace.name,
        datasets=sorted({root.given for part in trace.parts for root in part.datasets}),
        nodes=max(job.visits["node"].n_unique(), 1),
        ranks=_ranks(job, split),
        noun=job.noun,
        readers=job.readers,
        seconds=(job.ended - job.began) / 1e9,
        reading_seconds=(job.last_read - job.first_read) / 1e9,
        cached=cached,
        bytes_from_source=load.bytes,
        bytes_from_source_is_complete=load.is_complete,
        phases=phases,
        pattern=pattern,
        traffic=traffic,
        blocking=blocking,
        split=split,
        resources=measure_resources(job),
        savings=predict_savings(job, options.cache_sizes, options.memory, run_time),
        warnings=trace.warnings,
        points=_points(job, pattern, turns),
    )


def _ranks(job: Job, split: Split | None) -> int | None:
    """Not only those that read, since one may do that for the others."""
    ranks = set(job.trace.events["rank"].unique()) - {NO_RANK}
    ranks |= {rank.rank for rank in split.ranks} if split else set()
    # One that touched no dataset has left no call, but it has left a part if milkweed wrapped it.
    return max(len(ranks), len(job.trace.parts)) if ranks else None


def _split(named: Sequence[Path], beside: Path, warnings: list[str]) -> Split | None:
    """A job that died before writing its timelines must still get its report."""
    if named or not beside.is_dir():
        return split_time(named, warnings)
    try:
        return split_time([beside], warnings)
    except UsageError as error:
        warnings.append(f"the timelines are left out: {error}")
        return None


def _points(job: Job, pattern: Pattern, turns: pl.DataFrame) -> list[Point]:
    """Thinned by item and not by turn, so that what readers have in common stays in view."""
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
    """The order of the plot's items in which the pattern shows best."""
    if pattern.name == "in step":
        return "by when they were first read"
    return "by their first reader" if "shards" in pattern.name else "by name"
