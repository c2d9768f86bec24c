"""Finds the job in a trace: its readers, its data files, and each reading of one of them."""

from functools import cached_property
from pathlib import Path

import polars as pl
from polars import col

from milkweed.errors import UsageError
from milkweed.report.intervals import Cover
from milkweed.report.model import TIER_OF_ORIGIN, TIERS, Trace
from milkweed.report.roots import root_of_each
from milkweed.tracing.format.layout import CALLS, NO_RANK, ORIGINS, READS, STATS
from milkweed.tracing.format.manifest import as_text

IS_READ = col("call").is_in(READS)
IS_MAP = (col("call") == CALLS["mmap"]) & (col("result") >= 0)
# What a mapping goes on to touch cannot be seen, so it counts whole.
BYTES = pl.when(IS_READ).then(col("result").clip(0)).when(IS_MAP).then("size").otherwise(0)
END = col("start") + col("duration")
TIER = col("origin").replace_strict(
    {code: TIERS.index(TIER_OF_ORIGIN[name]) for name, code in ORIGINS.items()},
    return_dtype=pl.UInt8,
)
NOT_DATA = r"^/(proc|sys|dev|etc|usr|lib|lib64)/|/(site|dist)-packages/|\.(py|pyc|so[.\d]*)$"
GLANCE = 0.1  # An open that reads less than this share of a file only looked at its header.
NEARLY_ALL = 0.9
LARGEST = 1 << 50  # A size or an offset beyond this counts as this.
MOST_BYTES = 1 << 61  # Below this, no sum overflows.


class Job:
    """A trace's calls on its datasets, and who made them. Times are nanoseconds since 1970.

    A *reader* is what takes a share of the data: a node; or, in a trace of one node, a rank, or
    each of several processes that read everything. A *visit* is the reading that follows one open.
    """

    def __init__(self, trace: Trace, under: Path | None = None) -> None:
        self.trace = trace
        trace.events = _with_bounded_sizes(trace.events)
        self.calls = _on_data(trace, under).with_columns(
            node=pl.lit(trace.node_of_part).gather(col("part"))
        )
        first, last = self.calls.select(col("start").min(), END.max().alias("end")).collect().row(0)
        if first is None:
            reasons = "".join(f"; {warning}" for warning in trace.warnings)
            raise UsageError(f"{trace.name} has no calls on {under or 'a dataset'}{reasons}")
        self.began = min([first, *(part.started for part in trace.parts if part.started)])
        self.ended = max([last + 1, *(part.ended for part in trace.parts if part.ended)])
        self.visits, self.sizes = self._find_visits()
        self.first_read = _number(self.visits["start"].min(), first)
        self.last_read = max(_number(self.visits["end"].max(), last), self.first_read + 1)
        self.noun, self._key, self._readers = self._choose_readers()
        self.readers: list[str] = self._readers["name"].to_list()
        self.visits = self.with_reader(self.visits.lazy()).collect()

    def with_reader(self, rows: pl.LazyFrame) -> pl.LazyFrame:
        """Returns the rows with their reader. Those of a process that is none are left out."""
        readers = self._readers.lazy().select(*self._key, "reader")
        return rows.join(readers, on=self._key, maintain_order="left")

    def seconds(self, time: pl.Expr) -> pl.Expr:
        return (time - self.began) / 1e9

    def calls_while_reading(self) -> pl.LazyFrame:
        during = (self.first_read <= END) & (col("start") <= self.last_read)
        return self.with_reader(self.calls.filter(during))

    @property
    def row_length(self) -> int:
        return self.last_read - self.first_read + 1

    def in_a_row(self, time: pl.Expr) -> pl.Expr:
        """Returns a place on one line, along which the readers' times lie end to end.

        So one sort or search serves all readers. Each takes up `row_length` of the line.
        """
        within = time.clip(self.first_read, self.last_read) - self.first_read
        return within + col("reader").cast(pl.Int64) * self.row_length

    def cover(self, rows: pl.LazyFrame, end: pl.Expr) -> tuple[Cover, float]:
        """Returns the union of the rows' spans on that line, and how many overlap on average."""
        starts, ends = (
            rows.select(self.in_a_row(time)).collect().to_series().to_numpy(writable=True)
            for time in (col("start"), end)
        )
        total = float((ends - starts).sum())
        cover = Cover(starts, ends)
        return cover, total / (cover.length or 1)

    def reader_of(self, rank: int | None, process: int | None) -> int | None:
        """Returns the reader that a rank, or else a process, belongs to, if the calls show it."""
        if len(self.readers) == 1:
            return 0
        for name, value in [("rank", rank), ("process", process)]:
            if len(readers := self._readers_by[name].get(value, [])) == 1:
                return readers[0]
        return None

    @cached_property
    def _readers_by(self) -> dict[str, dict[int | None, list[int]]]:
        who = self.with_reader(self.calls.select("node", "part", "rank", "process").unique())
        return {
            name: dict(who.group_by(name).agg(col("reader").unique()).collect().iter_rows())
            for name in ("rank", "process")
        }

    def _find_visits(self) -> tuple[pl.DataFrame, pl.Series]:
        """Returns the visits in time order, and each file's size as far as the calls show it."""
        reach = (
            pl.when(col("call").is_in(STATS)).then("size").otherwise(col("offset").clip(0) + BYTES)
        )
        extents = self.calls.filter((BYTES > 0) | col("call").is_in(STATS))
        moved = BYTES.cast(pl.Float64).sum()
        known = extents.group_by("file").agg(size=reach.max(), moved=moved).collect()
        if (
            known.select(col("moved").sum() + col("size").cast(pl.Float64).sum()).item()
            > MOST_BYTES
        ):
            raise UsageError(f"{self.trace.name} is damaged: its sizes add up to over 2 EiB")
        sizes = pl.zeros(len(self.trace.paths), pl.Int64, eager=True)
        sizes = sizes.scatter(known["file"], known["size"])
        visits = (
            self.calls.filter(BYTES > 0)
            .group_by("opening")
            .agg(
                col("file", "node", "part", "rank", "process", "start").min(),
                end=END.max(),
                bytes=BYTES.sum(),
                tier=TIER.min(),
            )
            .collect()
        )
        return visits.sort("start").with_columns(size=pl.lit(sizes).gather(col("file"))), sizes

    def _choose_readers(self) -> tuple[str, list[str], pl.DataFrame]:
        """Returns what a reader is called, the columns that identify one, and all of them."""
        rows = self.visits.lazy() if self.visits.height else self.calls

        def distinct(*key: str) -> pl.DataFrame:
            return rows.select(key).unique().sort(key).collect().with_row_index("reader")

        nodes = distinct("node")
        if nodes.height == 1:
            ranks = distinct("rank")
            if ranks.height > 1 and NO_RANK not in ranks["rank"]:
                return "rank", ["rank"], ranks.with_columns(name=pl.format("rank {}", "rank"))
            if (parts := distinct("part")).height > 1:
                return "task", ["part"], parts.with_columns(name=pl.format("task {}", "reader"))
            if self._processes_read_all():
                named = distinct("process").with_columns(name=pl.format("process {}", "process"))
                return "process", ["process"], named
        names = pl.Series(self.trace.nodes, dtype=pl.String).gather(nodes["node"])
        return "node", ["node"], nodes.with_columns(name=names)

    def _processes_read_all(self) -> bool:
        """Returns whether several processes each read everything, as the trials of a sweep do.

        A loader's only worker does not count: it reads everything once, and is then replaced.
        """
        whole = self.visits.filter(col("bytes") >= GLANCE * col("size"))
        files = whole["file"].n_unique()
        each = whole.group_by("process").agg(
            col("start").min(), col("end").max(), files=col("file").n_unique(), visits=pl.len()
        )
        if each.height < 2 or (each["files"] < NEARLY_ALL * files).any():
            return False
        at_once = each.sort("start").select((col("start") < col("end").shift()).any()).item()
        return bool(at_once or (each["visits"] >= 2 * files).all())


def _with_bounded_sizes(events: pl.DataFrame) -> pl.DataFrame:
    """Returns the events with absurd sizes cut. Columns are huge, so a sound one is not copied."""
    for name, least in [("size", 0), ("offset", -1), ("result", -LARGEST)]:
        if not events[name].is_between(least, LARGEST).all():
            events = events.with_columns(col(name).clip(least, LARGEST))
    return events


def _on_data(trace: Trace, under: Path | None) -> pl.LazyFrame:
    """Returns the calls on the data, without those on programs and libraries."""
    if not under and not any(part.everywhere for part in trace.parts):
        return trace.events.lazy()
    given = (root.given for part in trace.parts for root in part.datasets)
    if roots := {root.rstrip("/") for root in ([as_text(bytes(under))] if under else given)}:
        is_data = root_of_each(trace.paths, roots).is_not_null()
    else:
        is_data = ~trace.paths.str.contains(NOT_DATA)
    return trace.events.lazy().filter(pl.lit(is_data).gather(col("file")))


def _number(value: object, otherwise: int) -> int:
    return value if isinstance(value, int) else otherwise
