"""Predicts what a cache would spare the source, by playing the reads through the real plan.

It predicts no run time. That depends on what a trace cannot show, such as how the source answers
under a lighter load and how many cores the job leaves free, so real runs fall outside any useful range.
"""

from bisect import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache

import numpy as np
import polars as pl
from polars import col

from milkweed.abi.layout import CHUNK_SIZE, MOST_IN_WINDOW
from milkweed.catalog import cost_of, cut
from milkweed.pool.simulation import SimulatedPool
from milkweed.reading.simulation import Simulation
from milkweed.report.job import BYTES, IS_READ, Job

SHARES = [0.125, 0.25, 0.5, 0.75, 1, 1.1, 1.5]  # The caches together hold these shares of the data.
# Beyond this many reads, a sample of the units is played against the same share of the room.
MOST_READS = 100_000
UNITS_A_NODE = 32  # A sample with fewer would not pack into the caches as the whole does.
AS_GOOD = 0.005
SURELY_CHUNKED = 1 << 32
# The model's size follows the number of calls, and not how much they claim to have read.
CHUNKS_A_READ, MOST_CHUNKS = 256, 4_000_000


@dataclass
class Saving:
    """The share of the job's bytes that would not leave the source, for one size of cache a node."""

    cache_bytes: int
    saved: float
    saved_without_memory: float


@dataclass
class Savings:
    by_size: list[Saving]
    asked: list[Saving]  # These are for the sizes that the user named.
    enough: (
        Saving  # This is the smallest cache that saves as much as any, with no help from memory.
    )
    predicted: Saving | None  # This is for the cache that the job ran with.
    memory_bytes: int  # All of the above assume this --memory.
    saved_as_run: float  # This is predicted for the job's own cache and its own --memory.


def predict_savings(job: Job, asked: Sequence[int], memory: int | None) -> Savings | None:
    """Returns the savings for a range of sizes. If `memory` is None, the trace's own is assumed."""
    if job.visits.is_empty():
        return None
    model, own, own_memory = _Model(job), job.trace.cache_bytes, job.trace.memory_bytes
    memory = own_memory if memory is None else memory
    sizes = {_rounded(share * model.cost / model.nodes) for share in SHARES} | set(asked)
    found = {
        size: Saving(size, model.saved(size, memory), model.saved(size, 0))
        for size in sorted(sizes if own is None else sizes | {own})
    }
    nearly_all = max(saving.saved_without_memory for saving in found.values()) - AS_GOOD
    return Savings(
        by_size=list(found.values()),
        asked=[found[size] for size in asked],
        enough=next(each for each in found.values() if each.saved_without_memory >= nearly_all),
        predicted=None if own is None else found[own],
        memory_bytes=memory,
        saved_as_run=0 if own is None else model.saved(own, own_memory),
    )


def _rounded(size: float) -> int:
    """Returns the size, rounded up to a figure that one would type."""
    unit = 1 << 10 * (max(int(size).bit_length() - 4, 0) // 10)
    return int(-(-size // unit)) * unit


def _largest_whole(sizes: pl.Series, cache_bytes: int) -> int:
    """Returns the largest of the sizes that the catalog would not cut into chunks."""

    def is_chunked(size: int) -> bool:
        one = np.zeros(1, np.uint64)
        return bool(cut(np.array([min(size, SURELY_CHUNKED)]), one, one, cache_bytes).chunked[0])

    distinct = [0, *sizes.unique().sort()]
    return int(distinct[bisect(distinct, False, key=is_chunked) - 1])


class _Model:
    """A pool that knows only the files and chunks that were read, each by the room that it takes."""

    def __init__(self, job: Job) -> None:
        self._job = job
        room = pl.Series(cost_of(job.visits["size"].to_numpy()))
        wanted = (col("bytes") / col("size") * room).round().cast(pl.Int64)
        self._visits = job.visits.select("node", "file", "start", size=room, wanted=wanted)
        self._node_numbers = job.visits["node"].unique().sort()
        numbers = job.visits["file"].unique()
        folder = col("path").str.replace(r"/[^/]*$", "").hash()
        self._files = (
            pl.DataFrame([numbers, job.trace.paths.gather(numbers)])
            .sort(folder, "path")
            .select("file", folder=folder, hash=col("path").hash())
            .with_columns(size=pl.lit(job.sizes).gather(col("file")))
        )
        self.nodes = len(self._node_numbers)
        self.cost = int(cost_of(self._files["size"].to_numpy()).sum())
        self.saved = cache(self._saved)
        self._reads = lru_cache(1)(self._cut_up)

    def _saved(self, cache_bytes: int, window: int) -> float:
        costs, reads = self._reads(cache_bytes)
        if reads.is_empty():
            return 0
        enough = max(MOST_READS / reads.height, UNITS_A_NODE * self.nodes / len(costs))
        kept = pl.Series(np.random.default_rng(0).random(len(costs)) < enough)
        sample = reads.filter(pl.lit(kept).gather(col("unit"))).sort("start")
        if sample.is_empty():
            return 0
        share = float(costs.filter(kept).sum()) / float(costs.sum())
        least_window = min(window, 2 * sample.select(col("size").max()).item())
        capacities = [round(min(cache_bytes, 2 * self.cost) * share)] * self.nodes
        pool = SimulatedPool(costs.filter(kept).to_list(), capacities)
        simulation = Simulation(
            pool,
            window=max(round(window * share), least_window),
            most_copies=max(round(MOST_IN_WINDOW * share), 2),
        )
        renumbered = (kept.cum_sum().gather(sample["unit"]) - 1).alias("unit")
        rows = sample.select("node", renumbered, "piece", "size", "wanted").iter_rows()
        node_ids = list(pool.nodes)
        for node, *read in rows:
            simulation.read(node_ids[node], *read)
        cacheable = float(reads["wanted"].sum()) / float(self._visits["wanted"].sum())
        return cacheable * (1 - simulation.bytes_from_source / float(sample["wanted"].sum()))

    def _cut_up(self, cache_bytes: int) -> tuple[pl.Series, pl.DataFrame]:
        """Returns each unit's cost, and who read how much of which piece when."""
        files = self._files.filter(col("size") <= _largest_whole(self._files["size"], cache_bytes))
        sizes, folders, hashes = (files[name].to_numpy() for name in ("size", "folder", "hash"))
        pieces, units, *_ = cut(sizes, folders, hashes, cache_bytes)
        whole = files.select("file", unit=pl.Series(pieces["unit"].copy())).with_row_index("piece")
        columns = ["node", "start", "size", "wanted", "piece", "unit"]
        reads = self._visits.join(whole, on="file", maintain_order="left").select(columns)
        costs = pl.Series(units["cost"].astype(np.int64))
        if files.height < self._files.height:
            chunks = self._chunks.join(whole, on="file", how="anti")
            number = pl.struct("file", "chunk").rank("dense").cast(pl.Int64) - 1
            chunks = chunks.with_columns(number=number).with_columns(
                piece=col("number") + len(pieces), unit=col("number") + len(units)
            )
            reads = pl.concat([reads, chunks.select(columns)], how="vertical_relaxed")
            each = chunks.unique("number").sort("number")["length"]
            costs = pl.concat([costs, pl.Series(cost_of(each.to_numpy()))])
        return costs, reads.with_columns(node=pl.lit(self._node_numbers).search_sorted(col("node")))

    @cached_property
    def _chunks(self) -> pl.DataFrame:
        """Returns the reads of large files, by chunk. Mappings are left out: no chunk serves one."""
        large = pl.lit(self._job.sizes > CHUNK_SIZE).gather(col("file"))
        calls = self._job.calls.filter(IS_READ, BYTES > 0, large)
        count, total = calls.select(pl.len(), BYTES.sum()).collect().row(0)
        most = count + min(CHUNKS_A_READ * count, MOST_CHUNKS)
        chunk_size = CHUNK_SIZE * (total // (CHUNK_SIZE * (most or 1)) + 1)
        offset = col("offset").clip(0)
        spans = (
            calls.group_by(
                "opening", first=offset // chunk_size, last=(offset + BYTES - 1) // chunk_size
            )
            .agg(col("node", "file", "start").min(), end=col("start").max(), wanted=BYTES.sum())
            .collect()
        )
        each = spans.with_columns(
            chunk=pl.int_ranges("first", col("last") + 1),
            wanted=(col("wanted") // (col("last") + 1 - col("first"))).clip(1),
        ).explode("chunk")
        chunks = each.group_by("opening", "chunk").agg(
            col("node", "file", "start").min(), col("end").max(), col("wanted").sum()
        )
        # A sequential reader is done with one chunk before the next, and is sent each one whole.
        spent = (col("end") - col("start")).sum() <= col("end").max() - col("start").min()
        whole = spent.over("opening") & (2 * col("wanted") > chunk_size)
        rest = pl.lit(self._job.sizes).gather(col("file")) - col("chunk") * chunk_size
        return chunks.with_columns(
            size=whole * col("wanted").clip(0, chunk_size), length=rest.clip(1, chunk_size)
        )
