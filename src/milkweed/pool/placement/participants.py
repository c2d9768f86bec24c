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
    def node_id(self) -> int: ...
    @property
    def placing_since(self) -> int: ...
    @property
    def data(self) -> int: ...
    @property
    def capacity(self) -> int: ...


class Participants:
    """The nodes in placement at one time. It never changes, and its arrays are by a node's place."""

    def __init__(self, nodes: Iterable[Node] = ()) -> None:
        rows = sorted((n.placing_since, n.node_id, n.data, n.capacity) for n in nodes)
        table = np.array(rows, np.uint64).reshape(-1, 4)
        self.digest = zlib.crc32(table.tobytes())
        self.since, self._node_ids, self.data, self.capacities = table.T.copy()
        self.node_ids: list[int] = self._node_ids.tolist()  # the longest in placement first
        self.places = {node_id: place for place, node_id in enumerate(self.node_ids)}
        self.arbiters = lru_cache(1 << 16)(self._arbiters)

    def __contains__(self, node_id: object) -> bool:
        return node_id in self.places

    def has_the_nodes_of(self, other: "Participants") -> bool:
        return self.node_ids == other.node_ids and np.array_equal(self.since, other.since)

    def first(self, key: int, among: NDArray[np.bool_] | slice) -> int | None:
        """Returns the first in rendezvous order, which a node that comes or goes does not disturb."""
        node_ids = self._node_ids[among]
        return int(node_ids[_weights(key, node_ids).argmin()]) if len(node_ids) else None

    def earlier_arbiter(self, key: int, node_id: int) -> int | None:
        """Returns the unit's arbiter from before that node came."""
        return self.first(key, slice(self.places.get(node_id)))

    def _arbiters(self, key: int) -> dict[int, int]:
        """Returns the arbiter and the next in line, each with its `placing_since`."""
        weights = _weights(key, self._node_ids)
        places = np.argpartition(weights, 1)[:2] if len(weights) > 1 else range(len(weights))
        return {self.node_ids[place]: int(self.since[place]) for place in places}


def _weights(key: int, node_ids: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Returns each node's weight, by the unit's name, so that its versions share an arbiter."""
    weights = node_ids ^ np.uint64((key >> KEY_SHIFT) * 0x9E3779B97F4A7C15 % (1 << 64))
    for factor in (0xD6E8FEB86659FD93, 0x9E3779B97F4A7C15):
        weights *= np.uint64(factor)
        weights ^= weights >> np.uint64(32)
    return weights
