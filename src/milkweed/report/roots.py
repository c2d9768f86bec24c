"""Finds which of some directories each path lies in."""

from collections.abc import Collection

import polars as pl
from polars import col


def root_of_each(paths: pl.Series, roots: Collection[str]) -> pl.Series:
    """Returns the longest root that is each path or lies above it, or null.

    No root may end in a slash. It makes one pass for each length of root, and not for each root,
    since a job may name thousands of files as its datasets.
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
