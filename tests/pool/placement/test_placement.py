"""The real placement code, under any order of messages."""

import random
from collections import Counter, defaultdict, deque

import msgspec
import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from milkweed.pool.placement import NOBODY, Message, Participants
from milkweed.pool.simulation import SimulatedPool
from milkweed.reading.simulation import Simulation

ANY = st.integers(0, 1000)


def pick(items, index):
    return list(items)[index % len(items)]


class OpenPool(SimulatedPool):
    def __init__(self, costs, capacities):
        self.members = {}
        super().__init__(costs, capacities)

    def new_node(self, capacity):
        member = super().new_node(capacity)
        member = msgspec.structs.replace(member, placing_since=member.joined)
        self.members[member.node_id] = member
        return member

    def kill(self, node_id):
        del self.nodes[node_id], self.members[node_id]

    def agree(self):
        participants = Participants(self.members.values())
        outboxes = [
            (node_id, node.set_participants(participants)) for node_id, node in self.nodes.items()
        ]
        for node_id, outbox in outboxes:
            self.deliver(node_id, outbox)

    def holders(self, unit):
        return [node_id for node_id, node in self.nodes.items() if unit in node.pinned]


class Pool(RuleBasedStateMachine):
    """Each connection keeps its order, but is delayed and repeats itself as it likes. Nodes keep
    spares, and give units up."""

    @initialize(
        costs=st.lists(st.integers(1, 9), min_size=1, max_size=8),
        capacities=st.lists(st.integers(0, 20), min_size=1, max_size=5),
    )
    def start(self, costs, capacities):
        self.costs, self.pool, self.post = costs, OpenPool(costs, capacities), defaultdict(deque)
        self.ever_pinned, self.given_up = set(), set()

    def any_node(self, index):
        return pick(self.pool.nodes.values(), index)

    def send(self, node, outbox):
        for receiver, message in outbox:
            as_sent = msgspec.msgpack.decode(msgspec.msgpack.encode(message), type=Message)
            self.post[node.me, receiver].append(as_sent)

    @rule(node=ANY, unit=ANY)
    def ask(self, node, unit):
        node = self.any_node(node)
        self.send(node, node.ask(unit % len(self.costs)))

    @rule(node=ANY, unit=ANY)
    def reserve_spare(self, node, unit):
        self.any_node(node).reservations.reserve_spare(unit % len(self.costs))

    @rule(node=ANY, unit=ANY)
    def release(self, node, unit):
        node = self.any_node(node)
        self.send(node, node.release(unit % len(self.costs)))

    @rule(node=ANY, limit=st.integers(0, 20))
    def resize(self, node, limit):
        node = self.any_node(node)
        self.send(node, node.resize(0, limit))
        assert node.reservations.used(0) <= limit

    @precondition(lambda self: self.post)
    @rule(indices=st.lists(ANY, min_size=1, max_size=4), repeated=st.booleans())
    def deliver(self, indices, repeated=False):
        for index in indices:
            if self.post:
                sender, receiver = pair = pick(self.post, index)
                message = self.post[pair][0] if repeated else self.post[pair].popleft()
                if not self.post[pair]:
                    del self.post[pair]
                if node := self.pool.nodes.get(receiver):
                    self.before_hearing(node, sender)
                    self.send(node, node.receive(sender, message))

    def before_hearing(self, node, sender):
        pass

    def settle(self):
        for _ in range(10_000):
            self.deliver([0])
        assert not self.post

    @invariant()
    def no_limit_is_exceeded(self):
        for node in self.pool.nodes.values():
            kept = {u for u in range(len(self.costs)) if node.reservations.tier_of(u) is not None}
            assert sum(self.costs[unit] for unit in kept) <= node.reservations.limits[0]
            assert node.pinned.keys() <= kept

    @invariant()
    def at_most_one_pinned_copy(self):
        """Once a unit has been given up, a late offer may have it pinned again for a while."""
        nodes = self.pool.nodes
        pinned = {(node_id, unit) for node_id, node in nodes.items() for unit in node.pinned}
        self.given_up |= {unit for _, unit in self.ever_pinned - pinned}
        self.ever_pinned |= pinned
        kept = set(range(len(self.costs))) - self.given_up
        assert all(len(self.pool.holders(unit)) <= 1 for unit in kept)

    def teardown(self):
        """Every question gets an answer in the end."""
        units = range(len(getattr(self, "costs", ())))
        for _ in range(3 if units else 0):
            for node in self.pool.nodes.values():
                self.send(node, [letter for unit in units for letter in node.ask(unit)])
            self.settle()
        for unit in units:
            assert len(self.pool.holders(unit)) <= 1
            assert None not in [node.holder(unit) for node in self.pool.nodes.values()]


class PoolWithChurn(Pool):
    """Nodes come and die, and each of the others hears of it in its own time."""

    @precondition(lambda self: len(self.pool.nodes) > 1)
    @rule(node=ANY)
    def die(self, node):
        self.pool.kill(self.any_node(node).me)

    @rule(capacity=st.integers(0, 20))
    def join(self, capacity):
        self.pool.new_node(capacity)
        self.notice(len(self.pool.nodes) - 1)

    @rule(node=ANY)
    def notice(self, node):
        node = self.any_node(node)
        self.send(node, node.set_participants(Participants(self.pool.members.values())))

    @rule(node=ANY)
    def have_waited_for_reports(self, node):
        self.any_node(node).is_new = False

    def before_hearing(self, node, sender):
        """A message comes with its sender's description."""
        if sender in self.pool.nodes and sender not in node.participants:
            self.notice(list(self.pool.nodes).index(node.me))

    def at_most_one_pinned_copy(self):
        """Holds again only once the nodes agree, which teardown checks."""

    def teardown(self):
        for index in range(len(self.pool.nodes) if hasattr(self, "pool") else 0):
            self.notice(index)
        super().teardown()


TestPool, TestPoolWithChurn = Pool.TestCase, PoolWithChurn.TestCase
# Shrinking takes minutes here.
TestPool.settings = TestPoolWithChurn.settings = settings(
    max_examples=150, stateful_step_count=60, phases=[Phase.generate], report_multiple_bugs=False
)


def test_arbiters_are_spread_evenly_and_stay_when_a_node_is_added():
    pool = OpenPool([1] * 8000, [1] * 9)
    *eight, ninth = pool.members.values()
    fewer, more = Participants(eight), Participants([*eight, ninth])
    firsts = {key: next(iter(fewer.arbiters(key))) for key in pool.units.keys}
    assert all(850 < count < 1150 for count in Counter(firsts.values()).values())
    assert all(
        next(iter(more.arbiters(key))) in (was, ninth.node_id) for key, was in firsts.items()
    )


def test_a_lost_arbiter_takes_no_knowledge_with_it():
    pool = OpenPool([1] * 60, [30] * 4)
    first, *others = pool.nodes
    holders = [pool.locate(others[unit % 3], unit) for unit in range(60)]
    pool.kill(first)
    pool.agree()
    assert [pool.locate(others[0], unit) for unit in range(60)] == holders == others * 20


@pytest.mark.parametrize("has_heard_from_the_holders", [False, True])
def test_a_join_moves_no_data(has_heard_from_the_holders):
    pool = OpenPool([1] * 60, [30] * 3)
    holders = [pool.locate(pick(pool.nodes, unit), unit) for unit in range(60)]
    newcomers = [pool.new_node(60).node_id for _ in range(5)]
    for node_id in newcomers:
        pool.nodes[node_id].set_participants(Participants(pool.members.values()))
    if has_heard_from_the_holders:
        pool.agree()
    assert [pool.locate(pick(newcomers, unit), unit) for unit in range(60)] == holders


def test_a_spare_takes_the_place_of_a_pinned_copy_before_anybody_asks():
    pool = OpenPool([1] * 9, [9] * 4)
    holder, with_spares, *_ = pool.nodes
    units = [unit for unit in range(9) if pool.locate(holder, unit) == holder]
    for unit in units:
        pool.locate(with_spares, unit)
        pool.nodes[with_spares].reservations.reserve_spare(unit)
    pool.kill(holder)
    pool.agree()
    assert units and all(pool.holders(unit) == [with_spares] for unit in units)


def test_a_node_that_shrinks_keeps_pinned_copies_before_spares_and_fills_again_as_it_grows():
    pool = OpenPool([1] * 8, [6, 4])
    first, second = pool.nodes

    def resize(limit):
        pool.deliver(first, pool.nodes[first].resize(0, limit))
        pool.members[first] = msgspec.structs.replace(pool.members[first], capacity=limit)
        pool.agree()

    def holders():
        return Counter(pool.locate(first, unit) for unit in range(8))

    assert [pool.locate(first if unit < 4 else second, unit) for unit in range(8)].count(first) == 4
    assert pool.nodes[first].reservations.reserve_spare(7)
    resize(4)
    assert len(pool.nodes[first].pinned) == 4 and not list(pool.nodes[first].reservations.spares())
    resize(1)
    assert holders() == {first: 1, second: 4, NOBODY: 3}
    resize(6)
    assert holders() == {first: 4, second: 4}


def replay(unit_sizes, capacities, reads):
    simulation = Simulation(pool := SimulatedPool(unit_sizes, capacities))
    node_ids = list(pool.nodes)
    for node, unit, size in reads:
        simulation.read(node_ids[node], unit, unit, size, size)
    return pool, simulation


def reshuffled(nodes, units, epochs):
    for epoch in range(epochs):
        order = random.Random(epoch).sample(range(units), units)
        yield from ((index % nodes, unit, 100) for index, unit in enumerate(order))


@pytest.mark.parametrize("room", [0.5, 1.0, 3.0])
def test_a_thousand_nodes_read_the_source_once_with_no_more_messages_each(room):
    messages = []
    for nodes in (64, 1024):
        units = 8 * nodes
        pool, outcome = replay(
            [100] * units, [int(800 * room)] * nodes, reshuffled(nodes, units, 2)
        )
        assert outcome.bytes_from_source == 100 * units * (2 - min(room, 1))
        assert max(outcome.bytes_served.values()) <= 2 * outcome.bytes_served.total() / nodes
        messages.append(sum(pool.messages.values()) / nodes)
    assert messages[1] <= 1.3 * messages[0]


def test_one_fast_reader_does_not_end_up_serving_everything():
    reads = [(node, unit, 100) for unit in range(320) for node in range(16)]
    _, outcome = replay([100] * 320, [10**6] * 16, reads)
    assert outcome.bytes_from_source == 32_000
    assert max(outcome.bytes_served.values()) <= 2 * outcome.bytes_served.total() / 16


def test_a_question_from_a_lost_node_does_not_get_it_the_unit():
    pool = OpenPool([1], [1, 1])
    arbiter, asker = (
        pool.nodes[node_id] for node_id in Participants(pool.members.values()).arbiters(0)
    )
    [(_, question)] = asker.ask(0)
    pool.kill(asker.me)
    pool.agree()
    assert [node for node, _ in arbiter.receive(asker.me, question)] == [arbiter.me]


def test_a_full_pool_says_so():
    pool = SimulatedPool([5, 5], [7])
    [node] = pool.nodes
    assert [pool.locate(node, unit) for unit in (0, 1)] == [node, NOBODY]
    assert len(pool.nodes[node].unplaced()) == 1


def test_a_node_that_leaves_does_not_make_the_pool_seem_too_small():
    pool = OpenPool([1] * 12, [4] * 3)
    leaver, *others = pool.nodes
    for has_left in (False, True):
        holders = [pool.locate(node, unit) for node in others for unit in range(12)]
        assert (NOBODY in holders) == has_left
        if not has_left:
            pool.kill(leaver)
            pool.agree()
    assert not any(node.unplaced() for node in pool.nodes.values())
