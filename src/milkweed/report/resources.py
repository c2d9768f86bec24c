"""Gives the nodes' load over time, from the samples that were taken beside the command."""

from dataclasses import dataclass

import polars as pl
from polars import col

from milkweed.report.job import Job

BINS = 200


@dataclass
class Load:
    """One kind of load over time, on each node and across them."""

    times: list[float]
    mean: list[float]
    highest: list[float]
    while_reading: float | None
    by_node: dict[str, list[float | None]]  # A value is None where the node has no sample.


def measure_resources(job: Job) -> dict[str, Load]:
    """Returns a load for each field of a sample. What no node has, such as GPUs, is left out."""
    by_length = sorted(job.trace.samples.items(), key=lambda item: item[1].height)
    # Every rank samples its whole node, so the longest series stands for the rest.
    by_node = {job.trace.node_of_part[part]: samples for part, samples in by_length}
    if not by_node:
        return {}
    samples = pl.concat(
        samples.with_columns(
            gpu_busy=col("gpu_busy").list.mean(),
            gpu_memory=col("gpu_memory").list.mean(),
            node=node,
        )
        for node, samples in by_node.items()
    )
    most = max(samples.height for samples in by_node.values())
    width = (job.ended - job.began) // min(BINS, most) + 1
    loads = {}
    for name in samples.drop("time", "node").columns:
        known = samples.select("time", "node", value=name).drop_nulls()
        if known.is_empty():
            continue
        each = known.group_by("node", bin=(col("time") - job.began) // width).mean()
        series = each.group_by("bin").agg(
            times=job.seconds(col("time").mean()).round(2),
            mean=col("value").mean().round(1),
            highest=col("value").max().round(1),
        )
        places = {number: place for place, number in enumerate(series["bin"].sort())}
        rows: dict[str, list[float | None]] = {
            job.trace.nodes[node]: [None] * len(places) for node in each["node"].unique()
        }
        for node, number, value in each.select("node", "bin", "value").iter_rows():
            rows[job.trace.nodes[node]][places[number]] = value
        reading = known.filter(col("time").is_between(job.first_read, job.last_read))
        loads[name] = Load(
            **series.sort("bin").drop("bin").to_dict(as_series=False),
            while_reading=reading.select(col("value").mean()).item(),
            by_node=rows,
        )
    return loads
