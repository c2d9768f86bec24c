"""What other caches would save: the job's reads, played through the real plan and placement."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl
from polars import col

from milkweed.abi.layout import CHUNK_SIZE
from milkweed.agent.reading.simulation import Simulation
from milkweed.catalog import cost_of, cut
from milkweed.store import MOST_COPIES
from milkweed.tracing.report.job import BYTES, IS_READ, Job

SHARES = [0.125, 0.25, 0.5, 0.75, 1, 1.1, 1.5]  # of the dataset, held by the nodes together
MOST_READS = (
    100_000  # in one simulation; beyond that, a sample of the units gets a share of the room
)
UNITS_A_NODE = 32  # the fewest that a sample may leave, for them to pack as the whole would
AS_GOOD = 0.005
DEFAULT_WINDOW = 1 << 30  # for logs that do not say what --memory would be


@dataclass
class Saving:
    cache_bytes: int  # on each node
    saved: float  # the share of the job's bytes that would not come from the source


@dataclass
class Savings:
    by_size: list[Saving]
    asked: list[Saving]  # for the sizes that the user named
    enough: Saving  # the smallest that saves about as much as any
    predicted: Saving | None  # for the cache that the job ran with


def predict_savings(job: Job, asked: Sequence[int], memory: int | None) -> Savings | None:
    if job.visits.is_empty():
        return None
    model = _Model(job, memory)
    sizes = {_rounded(share * model.cost / model.nodes) for share in SHARES} | set(asked)
    had = [part.cache_bytes for part in job.trace.parts if part.cache_bytes is not None]
    actual = sum(had) // len(had) if had else None
    found = {
        size: Saving(size, model.saved(size))
        for size in sorted(sizes if actual is None else sizes | {actual})
    }
    best = max(saving.saved for saving in found.values())
    return Savings(
        by_size=[saving for size, saving in found.items() if size <= max(sizes)],
        asked=[found[size] for size in asked],
        enough=next(saving for saving in found.values() if saving.saved >= best - AS_GOOD),
        predicted=None if actual is None else found[actual],
    )


def _rounded(size: float) -> int:
    """Up, to a figure that one would type."""
    unit = 1 << 10 * (max(int(size).bit_length() - 4, 0) // 10)
    return int(-(-size // unit)) * unit


class _Model:
    """Knows only the files that the job read. Bytes are counted as the room that they take."""

    def __init__(self, job: Job, memory: int | None) -> None:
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
        self._window = self._likely_window() if memory is None else memory

    def saved(self, cache_bytes: int) -> float:
        costs, reads = self._reads(cache_bytes)
        enough = max(MOST_READS / (reads.height or 1), UNITS_A_NODE * self.nodes / len(costs))
        kept = pl.Series(np.random.default_rng(0).random(len(costs)) < enough)
        sample = reads.filter(pl.lit(kept).gather(col("unit"))).sort("start")
        if sample.is_empty():
            return 0.0
        share = float(costs.filter(kept).sum()) / float(costs.sum())
        least_window = min(self._window, 2 * sample.select(col("size").max()).item())
        simulation = Simulation(
            costs.filter(kept).to_list(),
            [round(cache_bytes * share)] * self.nodes,
            window=max(round(self._window * share), least_window),
            most_copies=max(round(MOST_COPIES * share), 2),
        )
        renumbered = (kept.cum_sum().gather(sample["unit"]) - 1).alias("unit")
        rows = sample.select("node", renumbered, "piece", "size", "wanted").iter_rows()
        for row in rows:
            simulation.read(*row)
        spared = 1 - simulation.bytes_from_source / float(sample["wanted"].sum())
        return spared * float(reads["wanted"].sum()) / float(self._visits["wanted"].sum())

    def _likely_window(self) -> int:
        parts = self._job.trace.parts
        window = max(part.window_bytes for part in parts)
        if any(part.cache_bytes is not None for part in parts):
            return window
        # A small dataset would fit the default window whole, and no disk would seem to be needed.
        largest = int(cost_of(self._files["size"].to_numpy()).max())
        return min(window or DEFAULT_WINDOW, max(self.cost // self.nodes // 16, 2 * largest))

    def _reads(self, cache_bytes: int) -> tuple[pl.Series, pl.DataFrame]:
        """Each unit's cost, and who read how much of which piece when."""
        sizes, folders, hashes = (
            self._files[name].to_numpy() for name in ("size", "folder", "hash")
        )
        pieces, units, first_pieces, chunked = cut(sizes, folders, hashes, cache_bytes)

        def by_file(values: pl.Series) -> pl.Expr:
            table = pl.zeros(len(self._job.sizes), values.dtype, eager=True)
            return pl.lit(table.scatter(self._files["file"], values)).gather(col("file"))

        first = by_file(pl.Series(first_pieces))
        in_chunks = by_file(pl.Series(chunked.astype(np.uint8))) > 0
        columns = ["node", "start", "size", "wanted"]
        reads = self._visits.filter(~in_chunks).select(*columns, piece=first)
        if chunked.any():
            chunks = self._chunks.filter(in_chunks).select(*columns, piece=first + col("chunk"))
            reads = pl.concat([reads, chunks], how="vertical_relaxed")
        return pl.Series(units["cost"].astype(np.int64)), reads.with_columns(
            node=pl.lit(self._node_numbers).search_sorted(col("node")),
            unit=pl.lit(pl.Series(pieces["unit"].copy())).gather(col("piece")),
        )

    @cached_property
    def _chunks(self) -> pl.DataFrame:
        """The reads of files that may be cut up. Chunks serve no mapping, so that is left out."""
        large = pl.lit(self._job.sizes > CHUNK_SIZE).gather(col("file"))
        offset = col("offset").clip(0)
        spans = (
            self._job.calls.filter(IS_READ, BYTES > 0, large)
            .group_by(
                "opening", first=offset // CHUNK_SIZE, last=(offset + BYTES - 1) // CHUNK_SIZE
            )
            .agg(col("node", "file", "start").min(), end=col("start").max(), wanted=BYTES.sum())
            .collect()
        )
        each = spans.with_columns(
            chunk=pl.int_ranges("first", col("last") + 1),
            wanted=col("wanted") // (col("last") + 1 - col("first")),
        ).explode("chunk")
        chunks = each.group_by("opening", "chunk").agg(
            col("node", "file", "start").min(), col("end").max(), col("wanted").sum()
        )
        # A sequential reader is done with one chunk before the next, and is sent each one whole.
        spent = (col("end") - col("start")).sum() <= col("end").max() - col("start").min()
        whole = spent.over("opening") & (2 * col("wanted") > CHUNK_SIZE)
        return chunks.with_columns(size=whole * col("wanted").clip(0, CHUNK_SIZE))
