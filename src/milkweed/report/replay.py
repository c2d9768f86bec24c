"""Plays a job's reads against a pool: the real placement code, and a model of the agents' windows."""

from collections import OrderedDict
from collections.abc import Sequence
from functools import cache

from milkweed.agent.trials import WindowTrial
from milkweed.layout import NOBODY, SMALL_FILE
from milkweed.pool.simulation import SimulatedPool


class _Window:
    def __init__(self, limit: int, most_copies: int) -> None:
        self._limit, self._most_copies, self._used = limit, most_copies, 0
        self._copies: OrderedDict[int, int] = OrderedDict()

    def take(self, piece: int, size: int) -> bool:
        """Whether the piece was there already."""
        if piece in self._copies:
            self._copies.move_to_end(piece)
            return True
        self._copies[piece] = size
        self._used += size
        while self._used > self._limit or len(self._copies) > self._most_copies:
            self._used -= self._copies.popitem(last=False)[1]
        return False


class Replay:
    def __init__(
        self, costs: Sequence[int], nodes: int, cache_bytes: int, window: int, most_copies: int
    ) -> None:
        self._window = window
        self._pool = SimulatedPool(costs, [cache_bytes] * nodes)
        self._arbiters = cache(self._pool.nodes[0].arbiters)
        self._windows = [_Window(window, most_copies) for _ in range(nodes)]
        self._trial = WindowTrial()
        self._holders: list[dict[int, int]] = [{} for _ in range(nodes)]

    def read(self, node: int, unit: int, piece: int, size: int, wanted: int) -> int:
        """The bytes that leave the source. `size` is the piece's, or 0 if it isn't fetched whole."""
        is_first = unit not in self._holders[node]
        if is_first:
            self._holders[node][unit] = self._pool.locate(node, unit)
        holder = self._holders[node][unit]
        if holder == NOBODY:
            return self._unpinned(node, unit, piece, size, wanted)
        # A peer's copy that finds no room on disk crowds the window, but for relayed small files.
        crowds = holder != node and (is_first or size >= SMALL_FILE) and 0 < size <= self._window
        if crowds and not self._pool.nodes[node].room.keep_spare(unit):
            self._windows[node].take(piece, size)
        return self._pool.read_pinned(unit)

    def _unpinned(self, node: int, unit: int, piece: int, size: int, wanted: int) -> int:
        sampled = WindowTrial.samples(piece)
        if not 0 < size <= self._window:
            return wanted
        alone = len(self._pool.nodes) == 1
        if size < SMALL_FILE and (alone or not (sampled or self._trial.pays())):
            return wanted
        arbiter = self._arbiters(unit)[0]
        if arbiter != node and self._windows[node].take(piece, size):
            return 0
        hit = self._windows[arbiter].take(piece, size)
        if sampled:
            self._trial.observe(hit)
        return 0 if hit else size
