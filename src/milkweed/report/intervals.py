"""Measures the time that is covered by spans which may overlap."""

from typing import Any

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]


class Cover:
    """The union of spans. It sorts the arrays that it is given in place, because they can be huge."""

    def __init__(self, starts: Array, ends: Array) -> None:
        starts.sort()
        ends.sort()
        after_gap = np.ones(len(starts) + 1, bool)
        after_gap[1:-1] = starts[1:] > ends[:-1]
        self._starts, self._ends = starts[after_gap[:-1]], ends[after_gap[1:]]
        self._sums = self._ends - self._starts
        np.cumsum(self._sums, out=self._sums)

    @property
    def length(self) -> float:
        return float(self._sums[-1]) if len(self._sums) else 0.0

    def between(self, edges: Array) -> Array:
        """Returns how much is covered between each edge and the next, along the last axis."""
        if not len(self._sums):
            return np.diff(np.zeros(edges.shape))
        last = np.searchsorted(self._starts, edges, side="right") - 1
        until = self._sums[last] - np.maximum(self._ends[last] - edges, 0)
        return np.diff(np.where(last >= 0, until, 0))
