"""Measures how long the readers were inside file calls, and how many reads they had under way.

This is not time lost: a loader that runs ahead may be blocked all day while training never waits.
"""

from dataclasses import dataclass

import numpy as np
from polars import col

from milkweed.report.job import END, Job

BINS = 60


@dataclass
class Blocking:
    """The shares of time in which some thread was in a call, from the first read to the last."""

    share: float
    by_reader: list[float]
    times: list[float]
    over_time: list[list[float]]  # There is a row for each reader.
    streams: float  # This counts a reader's processes, open files or calls at once: the most.


def measure_blocking(job: Job) -> Blocking:
    span = job.last_read - job.first_read
    cover, calls_at_once = job.cover(job.calls_while_reading(), END)
    edges = np.linspace(0, span, BINS + 1).astype(np.int64)
    covered = cover.between(edges + job.row_length * np.arange(len(job.readers))[:, None])
    by_reader = covered.sum(axis=1) / span

    visits = job.visits.lazy()
    lives = visits.group_by("reader", "part", "process").agg(col("start").min(), col("end").max())
    at_once = [job.cover(rows, col("end"))[1] for rows in (visits, lives)]
    return Blocking(
        share=float(by_reader.mean()),
        by_reader=by_reader.tolist(),
        times=((edges[:-1] + edges[1:]) / 2e9 + (job.first_read - job.began) / 1e9).tolist(),
        over_time=(covered / np.maximum(np.diff(edges), 1)).round(4).tolist(),
        streams=max(1.0, calls_at_once, *at_once),
    )
