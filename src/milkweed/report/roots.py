"""Which of some directories each path lies in."""

from collections.abc import Collection

import polars as pl
from polars import col


def root_of_each(paths: pl.Series, roots: Collection[str]) -> pl.Series:
    """The longest of the roots that is the path or lies above it, or null. None ends in a slash.

    One pass for each length of root, since a job may name thousands of files as its datasets.
    """
    found = pl.DataFrame({"path": paths}).with_columns(root=pl.lit(None, pl.String))
    by_length: dict[int, list[str]] = {}
    for root in roots:
        by_length.setdefault(len(root), []).append(root)
    for length in sorted(by_length):
        head, following = col("path").str.slice(0, length), col("path").str.slice(length, 1)
        is_below = head.is_in(by_length[length]) & following.is_in(["", "/"])
        found = found.with_columns(root=pl.when(is_below).then(head).otherwise("root"))
    return found["root"]
