"""Runs the real placement code for a whole pool in one process."""

from array import array
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from milkweed.layout import NOBODY
from milkweed.pool.placement import Placement
from milkweed.pool.room import Room


def make_pool(unit_sizes: Sequence[int], capacities: Sequence[int]) -> list[Placement]:
    count, total = len(unit_sizes), sum(unit_sizes)
    return [
        Placement(
            node,
            capacities,
            unit_sizes,
            total,
            Room([capacity], unit_sizes),
            array("H", bytes(2 * count)),
        )
        for node, capacity in enumerate(capacities)
    ]


class SimulatedPool:
    """Every message arrives, and at once."""

    def __init__(self, unit_sizes: Sequence[int], capacities: Sequence[int]) -> None:
        self.nodes = make_pool(unit_sizes, capacities)
        self.messages = [0] * len(capacities)  # sent to other nodes, by node
        self._unit_sizes = unit_sizes
        self._filled: set[int] = set()

    def locate(self, node: int, unit: int) -> int:
        """The unit's holder, or NOBODY. The first to ask has it placed."""
        post = deque((node, *letter) for letter in self.nodes[node].ask(unit))
        while post:
            sender, receiver, message = post.popleft()
            self.messages[sender] += sender != receiver
            post += ((receiver, *reply) for reply in self.nodes[receiver].receive(sender, message))
        holder = self.nodes[node].holder(unit)
        assert holder is not None
        return holder

    def read_pinned(self, unit: int) -> int:
        """The bytes that leave the source: the whole unit at its first read, as prefetch makes it."""
        if unit in self._filled:
            return 0
        self._filled.add(unit)
        return self._unit_sizes[unit]


@dataclass
class Outcome:
    bytes_asked: int
    bytes_from_source: int
    bytes_from_peers: int
    bytes_served: list[int]  # to peers, by node
    messages: list[int]  # of placement, sent to other nodes, by node


def replay(
    unit_sizes: Sequence[int],
    capacities: Sequence[int],
    reads: Iterable[tuple[int, int, int]],
) -> Outcome:
    """Play reads of (node, unit, size of one whole file of that unit), in order.

    The window is left out: what has no room in the pool is read from the source each time.
    """
    pool = SimulatedPool(unit_sizes, capacities)
    outcome = Outcome(0, 0, 0, [0] * len(capacities), pool.messages)
    spare_bytes: dict[tuple[int, int], int] = {}
    for node, unit, size in reads:
        outcome.bytes_asked += size
        holder = pool.locate(node, unit)
        if holder == NOBODY:
            outcome.bytes_from_source += size
            continue
        outcome.bytes_from_source += pool.read_pinned(unit)
        if holder == node:
            continue
        if pool.nodes[node].room.keep_spare(unit):
            fetched = spare_bytes.get((node, unit), 0)
            size = min(size, unit_sizes[unit] - fetched)
            spare_bytes[node, unit] = fetched + size
        outcome.bytes_from_peers += size
        outcome.bytes_served[holder] += size
    return outcome
