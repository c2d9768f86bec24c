"""The nodes that take part in placement, and the order in which each unit turns to them."""

import zlib
from collections.abc import Iterable
from functools import lru_cache
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from milkweed.abi.layout import KEY_SHIFT


class Node(Protocol):
    @property
    def token(self) -> int: ...
    @property
    def placing_since(self) -> int: ...
    @property
    def data(self) -> int: ...
    @property
    def capacity(self) -> int: ...


class Lineup:
    """The nodes in placement at one time. It never changes, and its arrays are by a node's place."""

    def __init__(self, nodes: Iterable[Node] = ()) -> None:
        rows = sorted((n.placing_since, n.token, n.data, n.capacity) for n in nodes)
        table = np.array(rows, np.uint64).reshape(-1, 4)
        self.digest = zlib.crc32(table.tobytes())
        self.since, self._tokens, self.data, self.capacities = table.T.copy()
        self.tokens: list[int] = self._tokens.tolist()  # the longest in placement first
        self.places = {token: place for place, token in enumerate(self.tokens)}
        self.arbiters = lru_cache(1 << 16)(self._arbiters)

    def __contains__(self, token: object) -> bool:
        return token in self.places

    def has_the_nodes_of(self, other: "Lineup") -> bool:
        return self.tokens == other.tokens and np.array_equal(self.since, other.since)

    def first(self, key: int, among: NDArray[np.bool_] | slice) -> int | None:
        """Returns the first in rendezvous order, which a node that comes or goes does not disturb."""
        tokens = self._tokens[among]
        return int(tokens[_weights(key, tokens).argmin()]) if len(tokens) else None

    def elder(self, key: int, token: int) -> int | None:
        """Returns the unit's arbiter from before that node came."""
        return self.first(key, slice(self.places.get(token)))

    def _arbiters(self, key: int) -> dict[int, int]:
        """Returns the arbiter and the next in line, each with its `placing_since`."""
        weights = _weights(key, self._tokens)
        places = np.argpartition(weights, 1)[:2] if len(weights) > 1 else range(len(weights))
        return {self.tokens[place]: int(self.since[place]) for place in places}


def _weights(key: int, tokens: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Returns a weight for each node, by the unit's name alone, so that its versions share an
    arbiter."""
    weights = tokens ^ np.uint64((key >> KEY_SHIFT) * 0x9E3779B97F4A7C15 % (1 << 64))
    for factor in (0xD6E8FEB86659FD93, 0x9E3779B97F4A7C15):
        weights *= np.uint64(factor)
        weights ^= weights >> np.uint64(32)
    return weights
