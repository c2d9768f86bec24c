"""Finds the few directories below which this node's programs have used the most bytes."""

import os
from collections import Counter

import numpy as np

from milkweed.base.console import printable
from milkweed.catalog import Catalog

# The summary names three. Only the largest of each level are added up.
MOST_NAMED, MOST_ADDED_UP = 3, 20_000
LEAST_SHARE = 0.1  # A directory is named only if it has this share of all bytes.


def busiest_directories(catalog: Catalog) -> dict[str, int]:
    """Returns their bytes by their paths. None lies within another."""
    entries, used = catalog.entries, np.flatnonzero(catalog.uses != 0)
    parents, places = np.unique(entries["parent"][used], return_inverse=True)
    sizes = np.bincount(places, entries["size"][used].astype(float), len(parents))
    below: Counter[int] = Counter()
    while len(parents):  # a level of the tree at a time
        largest = np.argsort(sizes)[-MOST_ADDED_UP:]
        below.update(dict(zip(parents[largest].tolist(), sizes[largest].tolist(), strict=True)))
        above, sizes = entries["parent"][parents[parents != 0]], sizes[parents != 0]
        parents, places = np.unique(above, return_inverse=True)
        sizes = np.bincount(places, sizes, len(parents))
    large = [each for each, size in below.most_common() if size >= max(LEAST_SHARE * below[0], 1)]
    named, settled = large[:1] and [0], set()
    while (top := next((each for each in named if each not in settled), None)) is not None:
        parts = [each for each in large if each and entries["parent"][each] == top]
        is_explained = sum(below[each] for each in parts) >= (1 - LEAST_SHARE) * below[top]
        if parts and (is_explained or not top) and len(named) + len(parts) <= MOST_NAMED + 1:
            named = [each for each in named if each != top] + parts
        settled.add(top)
    return {printable(os.fsdecode(catalog.path_of(each))): int(below[each]) for each in named}
