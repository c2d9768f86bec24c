"""How long the readers were inside file calls, and how many reads they had under way at once.

This is not time lost: a loader that runs ahead may be blocked all day while training never waits.
"""

from dataclasses import dataclass

import numpy as np
import polars as pl
from polars import col

from milkweed.report.intervals import Cover
from milkweed.report.job import END, Job

BINS = 60


@dataclass
class Blocking:
    """Shares of the time from the job's first read to its last, with some thread inside a call."""

    share: float
    by_reader: list[float]
    times: list[float]
    over_time: list[list[float]]  # by reader
    streams: float  # a reader's processes, open files or calls at work at once, whichever is most


def measure_blocking(job: Job) -> Blocking:
    span = job.last_read - job.first_read
    during = (job.first_read <= END) & (col("start") <= job.last_read)
    cover, calls_at_once = _cover(job, job.with_reader(job.calls.filter(during)), END)
    edges = np.linspace(0, span, BINS + 1).astype(np.int64)
    covered = cover.between(edges + _stride(job) * np.arange(len(job.readers))[:, None])
    by_reader = covered.sum(axis=1) / span

    visits = job.visits.lazy()
    lives = visits.group_by("reader", "part", "process").agg(col("start").min(), col("end").max())
    at_once = [_cover(job, rows, col("end"))[1] for rows in (visits, lives)]
    return Blocking(
        share=float(by_reader.mean()),
        by_reader=by_reader.tolist(),
        times=((edges[:-1] + edges[1:]) / 2e9 + (job.first_read - job.began) / 1e9).tolist(),
        over_time=(covered / np.maximum(np.diff(edges), 1)).round(4).tolist(),
        streams=max(1.0, calls_at_once, *at_once),
    )


def _stride(job: Job) -> int:
    """The readers' times are laid end to end, this far apart, so that one sort serves them all."""
    return job.last_read - job.first_read + 1


def _cover(job: Job, rows: pl.LazyFrame, end: pl.Expr) -> tuple[Cover, float]:
    """The spans' union, and how many of them lie over a point of it, on average."""

    def laid_out(time: pl.Expr) -> pl.LazyFrame:
        within = time.clip(job.first_read, job.last_read) - job.first_read
        return rows.select(within + col("reader").cast(pl.Int64) * _stride(job))

    starts, ends = (
        laid_out(time).collect().to_series().to_numpy(writable=True) for time in (col("start"), end)
    )
    total = float((ends - starts).sum())
    cover = Cover(starts, ends)
    return cover, total / (cover.length or 1)
