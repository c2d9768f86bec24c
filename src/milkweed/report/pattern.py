"""Recognises how the readers divide the data among them, and where the epochs lie.

An *item* is a file or a piece of one, and a *turn* is one reader's reading of one item.
"""

from dataclasses import dataclass

import polars as pl
from polars import col

from milkweed.report.job import BYTES, END, GLANCE, NEARLY_ALL, TIER, Job
from milkweed.report.phases import FEW, Phase, find_epochs

MOST_TURNS = 400_000  # Beyond this, a sample of the items tells as much.
SAME_PLACE = 0.1  # This is a share of an epoch. For two shuffles, the median distance is 0.29.
APART = 0.2  # Shards may have this share of the first epoch's items in common.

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
class Pattern:
    name: str
    meaning: str
    item: str  # This is "file", or "piece" where files are read in parts or held open.
    epochs: list[Phase]
    overlap: float | None  # This share of a reader's items is read by another in the same epoch.
    overlap_overall: float | None

    @property
    def all_read_all(self) -> bool:
        return self.name in ("own order", "in step")


def find_pattern(job: Job) -> tuple[Pattern, pl.DataFrame]:
    """Returns the pattern, and the turns that it rests on, in time order."""
    item, turns = _turns(job)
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
        find_epochs(job, usual),
        overlap=_overlap(usual, "item", "epoch") if several else None,
        overlap_overall=_overlap(usual, "item") if several else None,
    )
    return pattern, turns


def _turns(job: Job) -> tuple[str, pl.DataFrame]:
    """Returns what an item is, and the turns. Of a large trace, it takes a sample of the items."""
    columns = ["reader", "item", "opening", "file", "offset", "start", "end", "bytes", "tier"]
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
    if scale > 1 and sample["item"].n_unique() < 100:  # A few items are read very often.
        sample = rows.select(columns).head(MOST_TURNS).collect()
    return item, sample.sort("start")


def _nth(*key: str) -> pl.Expr:
    return pl.int_range(pl.len()).over(key)


def _recognise(turns: pl.DataFrame) -> tuple[str, pl.DataFrame]:
    """Returns the pattern's name, and the turns with their epochs."""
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
    """Returns whether turns that agree in `same` lie at about one place in their epochs."""
    placed = passes.with_columns(place=_nth("reader", "epoch") / col("item").n_unique())
    step = (col("place") - col("place").shift().over(same, order_by=["reader", "epoch"])).abs()
    return bool(placed.select(step.quantile(0.6) < SAME_PLACE).item())


def _at_one_time(passes: pl.DataFrame) -> bool:
    """Returns whether the readers ran together. Trials with one seed may run one after another."""
    spans = passes.group_by("reader").agg(col("start").min(), col("end").max())
    shared = col("end").quantile(0.25, "lower") - col("start").quantile(0.75, "higher")
    return bool(spans.select(shared > (col("end") - col("start")).median() / 2).item())


def _overlap(turns: pl.DataFrame, *same: str) -> float:
    distinct = turns.select("reader", *same).unique()
    return float(distinct.select((pl.len().over(same) > 1).mean()).item())
