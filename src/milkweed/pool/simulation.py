"""Runs the real placement code for a whole pool in one process. Every message arrives, and at once."""

import random
from collections import deque
from collections.abc import Sequence

from milkweed.abi.layout import KEY_SHIFT
from milkweed.pool.placement import Message, Outbox, Participants, Placement, Units
from milkweed.pool.roster import Address, Member, Milestone
from milkweed.store.room.reservations import Reservations


class SimulatedPool:
    """A pool whose nodes agree on who is there, unless a subclass lets them differ."""

    def __init__(self, unit_costs: Sequence[int], capacities: Sequence[int] = ()) -> None:
        keys = range(0, len(unit_costs) << KEY_SHIFT, 1 << KEY_SHIFT)
        self.units = Units(keys, unit_costs, lambda key: key >> KEY_SHIFT, sum(unit_costs), data=0)
        self.nodes: dict[int, Placement] = {}
        self.messages: dict[int, int] = {}  # sent to other nodes, by node
        self._random = random.Random(0)
        participants = Participants([self.new_node(capacity) for capacity in capacities])
        for node in self.nodes.values():
            node.is_new = False
            node.set_participants(participants)

    def new_node(self, capacity: int) -> Member:
        """Returns a new node, of which the others know nothing yet."""
        node_id, costs = self._random.getrandbits(63) | 1, self.units.costs
        pins = memoryview(bytearray(len(costs)))
        self.nodes[node_id] = Placement(node_id, self.units, Reservations([capacity], costs), pins)
        self.messages[node_id] = 0
        return Member(
            node_id, 1, len(self.messages), Address("", 0), capacity, milestone=Milestone.PLACING
        )

    def deliver(self, sender: int, outbox: Outbox) -> None:
        post = deque((sender, *letter) for letter in outbox)
        while post:
            sender, receiver, message = post.popleft()
            if sender != receiver:
                self.messages[sender] += 1
            post += ((receiver, *reply) for reply in self.receive(receiver, sender, message))

    def receive(self, node: int, sender: int, message: Message) -> Outbox:
        return self.nodes[node].receive(sender, message)

    def locate(self, node: int, unit: int) -> int:
        """Returns the unit's holder, or NOBODY. The first to ask has it placed."""
        if (holder := self.nodes[node].holder(unit)) is None:
            self.deliver(node, self.nodes[node].ask(unit))
            holder = self.nodes[node].holder(unit)
        assert holder is not None
        return holder
