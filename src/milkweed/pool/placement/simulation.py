"""Runs the real placement code for a whole pool in one process."""

from array import array
from collections import deque
from collections.abc import Sequence

from milkweed.pool.placement.machine import Placement
from milkweed.pool.placement.reservations import Reservations


def make_pool(unit_sizes: Sequence[int], capacities: Sequence[int]) -> list[Placement]:
    count, total = len(unit_sizes), sum(unit_sizes)
    return [
        Placement(
            node,
            capacities,
            unit_sizes,
            total,
            Reservations([capacity], unit_sizes),
            array("H", bytes(2 * count)),
        )
        for node, capacity in enumerate(capacities)
    ]


class SimulatedPool:
    """Every message arrives, and at once."""

    def __init__(self, unit_sizes: Sequence[int], capacities: Sequence[int]) -> None:
        self.nodes = make_pool(unit_sizes, capacities)
        self.messages = [0] * len(capacities)  # sent to other nodes, by node

    def locate(self, node: int, unit: int) -> int:
        """The unit's holder, or NOBODY. The first to ask has it placed."""
        if (holder := self.nodes[node].holder(unit)) is not None:
            return holder
        post = deque((node, *each) for each in self.nodes[node].ask(unit))
        while post:
            sender, receiver, message = post.popleft()
            self.messages[sender] += sender != receiver
            post += ((receiver, *reply) for reply in self.nodes[receiver].receive(sender, message))
        holder = self.nodes[node].holder(unit)
        assert holder is not None
        return holder

    def arbiter(self, unit: int) -> int:
        return self.nodes[0].arbiters(unit)[0]

    def reserve_spare(self, node: int, unit: int) -> bool:
        return self.nodes[node].reservations.reserve_spare(unit)
