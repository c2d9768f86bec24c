"""Measures what the job asked of its storage, and how fast that answered. Times are in seconds."""

from dataclasses import dataclass

import numpy as np
import polars as pl
from polars import col

from milkweed.report.intervals import Array
from milkweed.report.job import BYTES, IS_MAP, IS_READ, TIER, Job
from milkweed.report.model import TIERS
from milkweed.tracing.format.layout import CALL_NAMES, OPENS, READS, WRITES, codes

BINS = 120
LISTED = 10
PERCENTILES = [50, 90, 99, 100]
MOVE_DATA = READS + WRITES + codes("mmap", "munmap")


@dataclass
class CallKind:
    call: str
    tier: str
    is_metadata: bool
    count: int
    failed: int
    seconds: float
    percentiles: list[float]


@dataclass
class SlowFile:
    path: str
    calls: int
    bytes: int
    seconds: float
    slowest: float


@dataclass
class NodeLoad:
    name: str
    calls: int
    bytes: int
    seconds: float


@dataclass
class Traffic:
    calls: int
    files: int
    dataset_bytes: int  # This adds up the sizes of the files that were read.
    bytes_by_tier: dict[str, int]
    mapped_bytes: int
    written_bytes: int
    opens: int
    times: list[float]  # These are the middles of the bins.
    throughput: dict[str, list[float]]
    throughput_by_reader: dict[str, list[list[float]]]
    request_sizes: dict[int, int]  # This counts reads by their size, rounded up to a power of two.
    kinds: list[CallKind]
    slowest_files: list[SlowFile]
    nodes: list[NodeLoad]  # The one that takes longest for a byte comes first.

    @property
    def bytes(self) -> int:
        return sum(self.bytes_by_tier.values())

    @property
    def is_mostly_mapped(self) -> bool:
        """Returns whether most bytes were mapped, so that the waits are page faults, not calls."""
        return 2 * self.mapped_bytes > self.bytes

    def count(self, *calls: str) -> int:
        return sum(kind.count for kind in self.kinds if kind.call in calls)


def measure_traffic(job: Job) -> Traffic:
    totals = job.calls.select(
        calls=pl.len(),
        opens=col("call").is_in(OPENS).sum(),
        mapped_bytes=(IS_MAP * col("size")).sum(),
        written_bytes=(col("call").is_in(WRITES) * col("result").clip(0)).sum(),
    )
    files = job.visits["file"].unique()
    width = -(-(job.last_read + 1 - job.first_read) // BINS)
    moved = _bytes_by_reader_and_bin(job, width)
    return Traffic(
        **totals.collect().row(0, named=True),
        files=len(files),
        dataset_bytes=int(job.sizes.gather(files).sum()),
        bytes_by_tier={tier: int(rows.sum()) for tier, rows in moved.items()},
        times=[(job.first_read - job.began + (at + 0.5) * width) / 1e9 for at in range(BINS)],
        throughput={tier: (rows.sum(0) * 1e9 / width).tolist() for tier, rows in moved.items()},
        throughput_by_reader={tier: (rows * 1e9 / width).tolist() for tier, rows in moved.items()},
        request_sizes=_request_sizes(job),
        kinds=_kinds(job),
        slowest_files=_slowest_files(job) if job.trace.timed else [],
        nodes=_nodes(job),
    )


def _bytes_by_reader_and_bin(job: Job, width: int) -> dict[str, Array]:
    """Returns an array of readers by bins for each of the source, the peers and the node."""
    moved = {tier: np.zeros((len(job.readers), BINS), np.int64) for tier in TIERS}
    reads = job.with_reader(job.calls.filter(BYTES > 0))
    bins = reads.group_by(TIER, "reader", (col("start") - job.first_read) // width)
    for tier, reader, at, amount in bins.agg(bytes=BYTES.sum()).collect().iter_rows():
        moved[TIERS[tier]][reader, at] = amount
    return moved


def _request_sizes(job: Job) -> dict[int, int]:
    """Counts reads by the bytes that they returned, since programs ask for more than a file holds."""
    power = col("result").log(2).ceil().cast(pl.Int32)
    counts = job.calls.filter(IS_READ & (col("result") > 0)).group_by(power).len().collect()
    return {1 << power: count for power, count in sorted(counts.iter_rows())}


def _kinds(job: Job) -> list[CallKind]:
    counts = job.calls.group_by("call", tier=TIER).agg(pl.len(), failed=(col("result") < 0).sum())
    kinds = []
    for call, tier, count, failed in sorted(counts.collect().iter_rows()):
        # Exact percentiles need all of a kind's durations in memory, so the kinds take turns.
        rows = job.calls.filter(col("call") == call, tier == TIER).select("duration").collect()
        seconds = rows["duration"].to_numpy() / 1e9
        total = float(seconds.sum())
        percentiles = np.percentile(seconds, PERCENTILES, overwrite_input=True).tolist()
        name, is_metadata = CALL_NAMES[call], call not in MOVE_DATA
        kinds.append(CallKind(name, TIERS[tier], is_metadata, count, failed, total, percentiles))
    return kinds


def _load() -> dict[str, pl.Expr]:
    return {"calls": pl.len(), "bytes": BYTES.sum(), "seconds": col("duration").sum() / 1e9}


def _slowest_files(job: Job) -> list[SlowFile]:
    times = job.calls.group_by("file").agg(col("duration").sum()).top_k(LISTED, by="duration")
    chosen = job.calls.filter(col("file").is_in(times.collect()["file"].to_list()))
    files = chosen.group_by("file").agg(**_load(), slowest=col("duration").max() / 1e9).collect()
    rows = files.sort("seconds", descending=True).iter_rows()
    return [SlowFile(job.trace.paths[file], *rest) for file, *rest in rows]


def _nodes(job: Job) -> list[NodeLoad]:
    nodes = job.calls.group_by("node").agg(**_load()).collect()
    slowness = pl.when(col("bytes") > 0).then(col("seconds") / col("bytes")).otherwise(-1)
    rows = nodes.sort(-slowness, "node").iter_rows()
    return [NodeLoad(job.trace.nodes[node], *rest) for node, *rest in rows]
