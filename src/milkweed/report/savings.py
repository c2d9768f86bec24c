"""What other caches would save: the job's reads, played through the real plan and placement."""

from bisect import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
import polars as pl
from polars import col

from milkweed.abi.layout import CHUNK_SIZE
from milkweed.catalog import cost_of, cut
from milkweed.pool.simulation import SimulatedPool
from milkweed.reading.simulation import Simulation
from milkweed.report.job import BYTES, IS_READ, Job
from milkweed.report.run_time import RunTime
from milkweed.store import MOST_COPIES

SHARES = [0.125, 0.25, 0.5, 0.75, 1, 1.1, 1.5]  # of the dataset, held by the nodes together
MOST_READS = (
    100_000  # in one simulation; beyond that, a sample of the units gets a share of the room
)
UNITS_A_NODE = 32  # the fewest that a sample may leave, for them to pack as the whole would
AS_GOOD = 0.005
SURELY_CHUNKED = 1 << 32
# The model's size follows the number of calls, and not how much they claim to have read.
CHUNKS_A_READ, MOST_CHUNKS = 256, 4_000_000


@dataclass
class Saving:
    cache_bytes: int  # on each node
    saved: float  # the share of the job's bytes that would not come from the source
    seconds: float | None  # that the run would take


@dataclass
class Savings:
    by_size: list[Saving]
    asked: list[Saving]  # for the sizes that the user named
    enough: Saving  # the smallest that saves about as much as any
    predicted: Saving | None  # for the cache that the job ran with
    memory_bytes: int  # the --memory that all of these assume
    saved_as_run: float  # predicted for the job's own cache and its own --memory


def predict_savings(
    job: Job, asked: Sequence[int], memory: int | None, run_time: RunTime | None
) -> Savings | None:
    """Without a `memory`, that of the run is assumed; or what `run` would have chosen there."""
    if job.visits.is_empty():
        return None
    parts, model = job.trace.parts, _Model(job)
    own_memory = max(part.window_bytes for part in parts)
    memory = own_memory if memory is None else memory
    by_node = zip(job.trace.node_of_part, parts, strict=True)
    had = {node: part.cache_bytes for node, part in by_node if part.cache_bytes is not None}
    actual = sum(had.values()) // len(had) if had else None
    served_now = model.uncached() if actual is None else model.served(actual, own_memory)

    def saving(size: int) -> Saving:
        served, seconds = model.served(size, memory), None
        if run_time:
            then, now = map(run_time.call_seconds_for, (served, served_now))
            seconds = run_time.after(then - now)
        return Saving(size, 1 - served["source"] / model.bytes, seconds)

    sizes = {_rounded(share * model.cost / model.nodes) for share in SHARES} | set(asked)
    found = {size: saving(size) for size in sorted(sizes if actual is None else sizes | {actual})}
    best = max(saving.saved for saving in found.values())
    return Savings(
        by_size=list(found.values()),
        asked=[found[size] for size in asked],
        enough=next(saving for saving in found.values() if saving.saved >= best - AS_GOOD),
        predicted=None if actual is None else found[actual],
        memory_bytes=memory,
        saved_as_run=1 - served_now["source"] / model.bytes,
    )


def _rounded(size: float) -> int:
    """Up, to a figure that one would type."""
    unit = 1 << 10 * (max(int(size).bit_length() - 4, 0) // 10)
    return int(-(-size // unit)) * unit


def _largest_whole(sizes: pl.Series, cache_bytes: int) -> int:
    """The largest of the sizes that the catalog would not cut into chunks; asked, not copied."""

    def is_chunked(size: int) -> bool:
        one = np.zeros(1, np.uint64)
        return bool(cut(np.array([min(size, SURELY_CHUNKED)]), one, one, cache_bytes).chunked[0])

    distinct = [0, *sizes.unique().sort()]
    return int(distinct[bisect(distinct, False, key=is_chunked) - 1])


class _Model:
    """Knows only the files and chunks that were read. Bytes count as the room that they take."""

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
        self.bytes = float(job.visits["bytes"].sum())
        self.served = cache(self._served)

    def uncached(self) -> dict[str, float]:
        return {"source": self.bytes}

    def _served(self, cache_bytes: int, window: int) -> dict[str, float]:
        """The bytes that each tier would have to give. Those that a peer fetches count for both."""
        costs, reads = self._reads(cache_bytes)
        if reads.is_empty():
            return self.uncached()
        enough = max(MOST_READS / reads.height, UNITS_A_NODE * self.nodes / len(costs))
        kept = pl.Series(np.random.default_rng(0).random(len(costs)) < enough)
        sample = reads.filter(pl.lit(kept).gather(col("unit"))).sort("start")
        if sample.is_empty():
            return self.uncached()
        share = float(costs.filter(kept).sum()) / float(costs.sum())
        least_window = min(window, 2 * sample.select(col("size").max()).item())
        capacities = [round(min(cache_bytes, 2 * self.cost) * share)] * self.nodes
        pool = SimulatedPool(costs.filter(kept).to_list(), capacities)
        simulation = Simulation(
            pool,
            window=max(round(window * share), least_window),
            most_copies=max(round(MOST_COPIES * share), 2),
        )
        renumbered = (kept.cum_sum().gather(sample["unit"]) - 1).alias("unit")
        rows = sample.select("node", renumbered, "piece", "size", "wanted").iter_rows()
        tokens = list(pool.nodes)
        for node, *read in rows:
            simulation.read(tokens[node], *read)
        cacheable = self.bytes * float(reads["wanted"].sum()) / float(self._visits["wanted"].sum())
        scale = cacheable / float(sample["wanted"].sum())
        source = simulation.bytes_from_source * scale + self.bytes - cacheable
        peer = simulation.bytes_served.total() * scale
        return {"source": source, "peer": peer, "local": max(self.bytes - source - peer, 0)}

    def _reads(self, cache_bytes: int) -> tuple[pl.Series, pl.DataFrame]:
        """Each unit's cost, and who read how much of which piece when."""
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
        """The reads of files that may be cut up. Chunks serve no mapping, so that is left out."""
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
