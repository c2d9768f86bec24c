"""A pool whose nodes come and go, in one process: the real meeting, roster, placement and plan.

Calls take the place of sockets, and rounds that of the clock. The pool's directory is a real one.
"""

import random
import sys
from collections import Counter
from functools import partial
from types import SimpleNamespace

import numpy as np

from milkweed.pool import Address, Meeting
from milkweed.pool.placement import Participants
from milkweed.pool.roster import Roster
from milkweed.pool.simulation import SimulatedPool
from milkweed.reading.simulation import Simulation

UNITS_A_NODE, UNIT = 8, 1 << 20
calls_on_files = Counter()


def count_call(event, arguments):
    if event == "open" or event.startswith("os."):
        calls_on_files["all"] += 1


sys.addaudithook(count_call)


class ChurningPool(SimulatedPool):
    def __init__(self, directory, units):
        super().__init__([UNIT] * units)
        self.directory, self.directory_calls = directory, Counter()
        self.rosters, self.meetings = {}, {}
        self.behind = set()  # nodes whose placement has yet to follow their roster
        self.participants, self.participants_of = None, None

    def join(self, capacity):
        member = self.new_node(capacity)
        node_id, key_owner = member.node_id, SimpleNamespace(pool_key=b"key")
        self.rosters[node_id] = Roster(member)
        greet = partial(self.greet, node_id)
        self.meetings[node_id] = Meeting(self.directory, node_id, Address("", 0), key_owner, greet)
        self.on_directory(node_id, partial(self.meetings[node_id].attend, may_take_key=True))
        self.rosters[node_id].start_placing(now=0)

    def kill(self, node_id):
        del self.nodes[node_id], self.rosters[node_id], self.meetings[node_id]

    def on_directory(self, node_id, work):
        before = calls_on_files["all"]
        work()
        self.directory_calls[node_id] += calls_on_files["all"] - before

    def greet(self, node_id, contact, as_parent):
        answered = self.trade_news(node_id, contact.node_id)
        if answered and as_parent:
            self.rosters[node_id].prefer_as_parent(contact.node_id)
        return answered

    def reach(self, caller, called):
        self.messages[caller] += 1
        if called not in self.rosters:
            self.rosters[caller].declare_dead(called)
            return False
        self.messages[called] += 1
        return True

    def trade_news(self, caller, called):
        if answered := self.reach(caller, called):
            ours, theirs = self.rosters[caller], self.rosters[called]
            theirs.hear(ours.news_for(called))
            ours.hear(theirs.news_for(caller))
        return answered

    def gossip(self):
        """Until all agree. Each second's poll is followed by ten rounds of news."""
        everyone = set(self.rosters)
        for _ in range(20):
            if all(roster.live == everyone for roster in self.rosters.values()):
                self.behind = set(everyone)
                return
            for round_number in range(11):
                self.play_round(is_poll=not round_number)
        raise AssertionError("the rosters still differ")

    def play_round(self, is_poll):
        """Nodes choose whom to call before any has called, so news does not race through."""
        calls = [
            (node_id, other)
            for node_id, roster in self.rosters.items()
            for other in roster.partners()
            if is_poll or not roster.has_heard(other, roster.end)
        ]
        self._random.shuffle(calls)
        for node_id, other in calls:
            self.trade_news(node_id, other)
        for node_id, roster in self.rosters.items() if is_poll else ():
            self.reach(node_id, roster.watched())
            if not roster.parent():
                self.on_directory(node_id, self.meetings[node_id].revisit)

    def follow_roster(self, node_id):
        """Nodes whose rosters agree share one participants, to spare memory."""
        if node_id not in self.behind:
            return []
        self.behind.remove(node_id)
        roster = self.rosters[node_id]
        if roster.live != self.participants_of:
            self.participants_of = set(roster.live)
            self.participants = Participants(roster.members[each] for each in roster.live)
        return self.nodes[node_id].set_participants(self.participants)

    def receive(self, node, sender, message):
        return self.follow_roster(node) + super().receive(node, sender, message)

    def locate(self, node, unit):
        self.deliver(node, self.follow_roster(node))
        return super().locate(node, unit)


def run_with_churn(directory, nodes, room, epochs):
    """Each epoch deals the units out afresh. A node's placement hears of the newcomers only when it
    next reads or gets a message, so they are asked about units whose holders have not reported."""
    units, capacity = UNITS_A_NODE * nodes, int(room * UNITS_A_NODE) * UNIT
    pool, chance, left = ChurningPool(directory, units), random.Random(0), 0
    simulation = Simulation(pool)
    for epoch in range(epochs):
        for node_id in chance.sample(list(pool.nodes), nodes // 10) if epoch else ():
            left += len(pool.nodes[node_id].pinned)
            pool.kill(node_id)
        while len(pool.nodes) < nodes:
            pool.join(capacity)
        pool.gossip()
        readers = list(pool.nodes)
        for index, unit in enumerate(chance.sample(range(units), units)):
            simulation.read(readers[index % nodes], unit, unit, UNIT, UNIT)
            if index == nodes:  # every node has now reported
                for node in pool.nodes.values():
                    node.is_new = False
    served = [simulation.bytes_served[node_id] for node_id in pool.nodes]
    return SimpleNamespace(
        passes=simulation.bytes_from_source / (units * UNIT),
        passes_that_left=left / units,
        messages=np.array([pool.messages[node_id] for node_id in pool.nodes]),
        directory_calls=np.array([pool.directory_calls[node_id] for node_id in pool.nodes]),
        busiest_server=max(served) * nodes / sum(served),
    )
