"""The real placement code, under any order of messages."""

import random

import msgspec
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from milkweed.abi.layout import NOBODY
from milkweed.agent.reading.simulation import Simulation
from milkweed.pool.placement.machine import Message, ranking
from milkweed.pool.placement.simulation import make_pool

ANY = st.integers(0, 1000)


def pick(items, index):
    return items[index % len(items)]


class Pool(RuleBasedStateMachine):
    """Messages are delayed, reordered and repeated; nodes keep spares and give units up."""

    @initialize(
        costs=st.lists(st.integers(1, 9), min_size=1, max_size=8),
        capacities=st.lists(st.integers(0, 20), min_size=1, max_size=5),
    )
    def start(self, costs, capacities):
        self.costs, self.capacities = costs, capacities
        self.everyone = make_pool(costs, capacities)
        self.nodes, self.post = list(self.everyone), []

    def send(self, node, outbox):
        for receiver, message in outbox:
            as_sent = msgspec.msgpack.decode(msgspec.msgpack.encode(message), type=Message)
            self.post.append((node.me, receiver, as_sent))

    @rule(node=ANY, unit=ANY)
    def ask(self, node, unit):
        node = pick(self.nodes, node)
        self.send(node, node.ask(unit % len(self.costs)))

    @rule(node=ANY, unit=ANY)
    def reserve_spare(self, node, unit):
        pick(self.nodes, node).reservations.reserve_spare(unit % len(self.costs))

    @rule(node=ANY, unit=ANY)
    def release(self, node, unit):
        node = pick(self.nodes, node)
        self.send(node, node.release(unit % len(self.costs)))

    @precondition(lambda self: self.post)
    @rule(indices=st.lists(ANY, min_size=1, max_size=4), repeated=st.booleans())
    def deliver(self, indices, repeated=False):
        for index in indices:
            if self.post:
                letter = self.post.pop(index % len(self.post))
                self.post += [letter] * repeated
                sender, receiver, message = letter
                if (node := self.everyone[receiver]) in self.nodes:
                    self.send(node, node.receive(sender, message))

    def settle(self):
        for _ in range(10_000):
            self.deliver([0])
        assert not self.post

    def holders(self, unit):
        return [node.me for node in self.nodes if unit in node.pinned]

    @invariant()
    def no_limit_is_exceeded(self):
        for node in self.nodes:
            kept = [
                unit
                for unit in range(len(self.costs))
                if node.reservations.tier_of(unit) is not None
            ]
            assert sum(self.costs[unit] for unit in kept) <= self.capacities[node.me]
            assert node.pinned <= set(kept)

    @invariant()
    def at_most_one_pinned_copy(self):
        assert all(len(self.holders(unit)) <= 1 for unit in range(len(self.costs)))

    def teardown(self):
        """Every question gets an answer in the end."""
        units = range(len(getattr(self, "costs", ())))
        for _ in range(3 if units else 0):
            for node in self.nodes:
                self.send(node, [letter for unit in units for letter in node.ask(unit)])
            self.settle()
        for unit in units:
            assert len(self.holders(unit)) <= 1
            assert None not in [node.holder(unit) for node in self.nodes]


class PoolWithLosses(Pool):
    """Nodes die, and each survivor hears of it in its own time."""

    @precondition(lambda self: len(self.nodes) > 1)
    @rule(node=ANY)
    def die(self, node):
        self.nodes.remove(pick(self.nodes, node))

    @rule(node=ANY)
    def notice(self, node):
        node = pick(self.nodes, node)
        self.send(node, node.set_lost(n.me for n in self.everyone if n not in self.nodes))

    def at_most_one_pinned_copy(self):
        """Holds again only once the nodes agree, which teardown checks."""

    def teardown(self):
        for index in range(len(getattr(self, "nodes", ()))):
            self.notice(index)
        super().teardown()


TestPool, TestPoolWithLosses = Pool.TestCase, PoolWithLosses.TestCase
TestPool.settings = TestPoolWithLosses.settings = settings(max_examples=150, stateful_step_count=60)


def test_arbiters_are_spread_evenly_and_stay_when_a_node_is_added():
    firsts = [ranking(unit, 8)[0] for unit in range(8000)]
    assert all(850 < firsts.count(node) < 1150 for node in range(8))
    for unit in range(100):
        assert [node for node in ranking(unit, 9) if node != 8] == list(ranking(unit, 8))


def test_a_lost_arbiter_takes_no_knowledge_with_it():
    pool = make_pool([1] * 60, [30] * 4)

    def deliver(sender, outbox):
        for receiver, message in outbox:
            deliver(receiver, pool[receiver].receive(sender, message))

    for unit in range(60):
        deliver(1 + unit % 3, pool[1 + unit % 3].ask(unit))
    pool[1].set_lost([0]), pool[2].set_lost([0]), pool[3].set_lost([0])
    for unit in range(60):
        deliver(1, pool[1].ask(unit))
        assert pool[1].holder(unit) == 1 + unit % 3


def replay(unit_sizes, capacities, reads):
    simulation = Simulation(unit_sizes, capacities)
    for node, unit, size in reads:
        simulation.read(node, unit, unit, size, size)
    return simulation


def reshuffled(nodes, units, epochs):
    for epoch in range(epochs):
        order = random.Random(epoch).sample(range(units), units)
        yield from ((index % nodes, unit, 100) for index, unit in enumerate(order))


@pytest.mark.parametrize("room", [0.5, 1.0, 3.0])
def test_a_thousand_nodes_read_the_source_once_with_no_more_messages_each(room):
    messages = []
    for nodes in (64, 1024):
        units = 8 * nodes
        outcome = replay([100] * units, [int(800 * room)] * nodes, reshuffled(nodes, units, 2))
        assert outcome.bytes_from_source == 100 * units * (2 - min(room, 1))
        assert max(outcome.bytes_served) <= 2 * sum(outcome.bytes_served) / nodes
        messages.append(sum(outcome.messages) / nodes)
    assert messages[1] <= 1.3 * messages[0]


def test_one_fast_reader_does_not_end_up_serving_everything():
    reads = [(node, unit, 100) for unit in range(320) for node in range(16)]
    outcome = replay([100] * 320, [10**6] * 16, reads)
    assert outcome.bytes_from_source == 32_000
    assert max(outcome.bytes_served) <= 2 * sum(outcome.bytes_served) / 16


def test_a_question_from_a_lost_node_does_not_get_it_the_unit():
    pool = make_pool([1], [1, 1])
    arbiter, asker = (pool[node] for node in pool[0].arbiters(0))
    [(_, question)] = asker.ask(0)
    arbiter.set_lost([asker.me])
    assert [node for node, _ in arbiter.receive(asker.me, question)] == [arbiter.me]


def test_a_full_pool_says_so():
    [node] = make_pool([5, 5], [7])
    for unit in (0, 1):
        post = node.ask(unit)
        while post:
            post += node.receive(0, post.pop()[1])
    assert [node.holder(0), node.holder(1)] == [0, NOBODY]
