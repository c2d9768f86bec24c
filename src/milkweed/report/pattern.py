"""Recognises how the readers divide the data among them, and where the epochs lie."""

from dataclasses import dataclass

import polars as pl
from polars import col

from milkweed.report.job import BYTES, END, GLANCE, NEARLY_ALL, TIER, Job

MOST_TURNS = 400_000  # beyond this, a sample of the items is as telling
SAME_PLACE = 0.1  # of an epoch; two shuffles put an item 0.29 apart, at the median
APART = 0.2  # the most of a first epoch's items that shards may share
FEW = 0.1  # of the largest epoch: fewer turns than this are stragglers, not an epoch

MEANINGS = {
    "own order": "every {0} reads all the data, each at its own pace or in its own order",
    "in step": "every {0} reads all the data, in the same order and at about the same time",
    "fixed shards": "each {0} reads its own share of the data, the same one in every epoch",
    "reshuffled shards": "each {0} reads its own share of the data, and a new one in every epoch",
    "shards": "each {0} reads its own share; a second epoch would show whether the shares change",
    "shuffled": "one {0} reads all the data, in a new order in every epoch",
    "same order": "one {0} reads all the data, in the same order in every epoch",
    "single pass": "one {0} reads the data once",
    "irregular": "the shares overlap, but no {0} reads everything",
    "no reads": "files were opened or looked at, but nothing was read",
}


@dataclass
class Epoch:
    start: float  # seconds since the command began
    end: float
    bytes: int
    from_source: float  # a share of the bytes


@dataclass
class Pattern:
    name: str
    meaning: str
    item: str  # "file"; or "piece", where files are read in parts or held open across epochs
    epochs: list[Epoch]
    overlap: float | None  # within an epoch, the share of a reader's items that another reads too
    overlap_overall: float | None

    @property
    def all_read_all(self) -> bool:
        return self.name in ("own order", "in step")


def find_pattern(job: Job) -> tuple[Pattern, pl.DataFrame]:
    """Also gives the *turns* that it rests on: which reader read which item when, in time order."""
    item, turns, scale = _turns(job)
    count = pl.len().over("item")
    typical = turns.group_by("item").len()["len"].median()
    # An index or a header is read again and again, and says nothing of the order of the samples.
    usual = turns.filter(count <= 2 * pl.lit(typical) + 2)
    name, usual = _recognise(usual) if usual.height else ("no reads", usual.with_columns(epoch=0))
    several = usual["reader"].n_unique() > 1
    pattern = Pattern(
        name,
        MEANINGS[name].format(job.noun),
        item,
        _epochs(job, usual, scale),
        overlap=_overlap(usual, "item", "epoch") if several else None,
        overlap_overall=_overlap(usual, "item") if several else None,
    )
    return pattern, turns


def _turns(job: Job) -> tuple[str, pl.DataFrame, int]:
    columns = ["reader", "item", "file", "offset", "start", "end", "bytes", "tier"]
    whole = (col("bytes") / col("size")).is_between(0.8, 1.9)
    mostly_whole = 2 * col("bytes").filter(whole).sum() >= col("bytes").sum()
    enough_to_share = col("file").n_unique() >= max(len(job.readers), 2)
    if job.visits.select(mostly_whole & enough_to_share).item():
        item, count = "file", job.visits.height
        rows = job.visits.lazy().filter(col("bytes") >= GLANCE * col("size"))
        rows = rows.with_columns(item=col("file").hash(), offset=0)
    else:
        rows = job.with_reader(job.calls.filter(BYTES > 0))
        item, count = "piece", rows.select(pl.len()).collect().item()
        piece = (col("file").hash() ^ col("offset").hash(1)).hash()
        rows = rows.with_columns(item=piece, end=END, bytes=BYTES, tier=TIER)
    scale = count // MOST_TURNS + 1
    sample = rows.filter(col("item") // 1024 % scale == 0).select(columns).collect()
    if scale > 1 and sample["item"].n_unique() < 100:  # few items, read very often
        sample, scale = rows.select(columns).head(MOST_TURNS).collect(), 1
    return item, sample.sort("start"), scale


def _nth(*key: str) -> pl.Expr:
    return pl.int_range(pl.len()).over(key)


def _recognise(turns: pl.DataFrame) -> tuple[str, pl.DataFrame]:
    """The pattern's name, and the turns with their epochs."""
    items, readers = turns["item"].n_unique(), turns["reader"].n_unique()
    passes = turns.with_columns(epoch=_nth("reader", "item"))
    if readers == 1:
        if passes["epoch"].max() == 0:
            return "single pass", passes
        return "same order" if _in_one_order(passes, "item") else "shuffled", passes

    first = turns.filter(_nth("reader") < items).group_by("reader")
    coverage = first.agg(covered=col("item").n_unique(), turns=pl.len())
    reads_all = coverage.select(col("covered").median() >= NEARLY_ALL * items).item()
    early = turns.filter(_nth("reader") < max(items // readers, 1))
    if not reads_all and _overlap(early, "item") <= APART:
        return _kind_of_shards(turns), turns.with_columns(epoch=_nth("item"))
    # A run that was cut short in its first epoch has covered little, but repeated nothing.
    if reads_all or coverage.select((col("covered") >= NEARLY_ALL * col("turns")).all()).item():
        in_step = _in_one_order(passes, "item", "epoch") and _at_one_time(passes)
        return "in step" if in_step else "own order", passes
    return "irregular", turns.with_columns(epoch=_nth("item"))


def _kind_of_shards(turns: pl.DataFrame) -> str:
    items = turns.group_by("item").agg(turns=pl.len(), readers=col("reader").n_unique())
    again = items.filter(col("turns") > 1)
    if again.height <= FEW * items.height:
        return "shards"
    kept = again.select((col("readers") == 1).mean()).item()
    return "fixed shards" if kept >= NEARLY_ALL else "reshuffled shards"


def _in_one_order(passes: pl.DataFrame, *same: str) -> bool:
    """Whether the turns that agree in `same` lie at about the same place in their epochs."""
    placed = passes.with_columns(place=_nth("reader", "epoch") / col("item").n_unique())
    step = (col("place") - col("place").shift().over(same, order_by=["reader", "epoch"])).abs()
    return bool(placed.select(step.quantile(0.6) < SAME_PLACE).item())


def _at_one_time(passes: pl.DataFrame) -> bool:
    """Trials with one seed share an order too, but run one after another."""
    spans = passes.group_by("reader").agg(col("start").min(), col("end").max())
    shared = col("end").quantile(0.25, "lower") - col("start").quantile(0.75, "higher")
    return bool(spans.select(shared > (col("end") - col("start")).median() / 2).item())


def _overlap(turns: pl.DataFrame, *same: str) -> float:
    distinct = turns.select("reader", *same).unique()
    return float(distinct.select((pl.len().over(same) > 1).mean()).item())


def _epochs(job: Job, turns: pl.DataFrame, scale: int) -> list[Epoch]:
    epochs = turns.group_by("epoch").agg(
        start=job.seconds(col("start").quantile(0.002, "lower")),
        end=job.seconds(col("end").quantile(0.998, "higher")),
        bytes=col("bytes").sum() * scale,
        from_source=col("bytes").filter(col("tier") == 0).sum() / col("bytes").sum(),
        turns=pl.len(),
    )
    full = epochs.filter(col("turns") >= FEW * col("turns").max()).sort("epoch")
    return [Epoch(**row) for row in full.drop("epoch", "turns").iter_rows(named=True)]
