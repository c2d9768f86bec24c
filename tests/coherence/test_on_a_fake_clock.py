"""Doubt and the lease, with the real code and catalogs, but no thread, socket or clock."""

import os
import random
from types import SimpleNamespace

import msgspec
import pytest
from catalogs import empty_catalog, survey_of

from milkweed.abi import pump
from milkweed.abi.layout import LEASE_MS, Scope
from milkweed.coherence import Coherence
from milkweed.pool import Address, Member, Milestone
from milkweed.pool.messages import Replies

STEP_MS = 500
NO_WRITERS = SimpleNamespace(among=lambda *_: [], now=lambda: SimpleNamespace(paths=()))


class Node:
    """It is its own `Job`."""

    def __init__(self, world, node_id, folder):
        self.world, self.me = world, node_id
        self.catalog = empty_catalog(folder / f"catalog-{node_id}")
        self.coherence = Coherence(
            self.catalog, self, NO_WRITERS, world.expected, lambda: world.now, self._sleep
        )
        self.is_asleep = False

    def _sleep(self, seconds):
        self.is_asleep = True
        self.world.pass_time(1000 * seconds)
        self.is_asleep = False

    def job_nodes(self):
        return list(self.world.members.values())

    def is_reachable(self, node):
        return frozenset([self.me, node]) not in self.world.cut

    def spread(self, word, nodes, _):
        replies = Replies()
        for node in nodes:
            if self.is_reachable(node):
                self.world.sent[type(word).__name__] += node != self.me
                replies |= self.world.nodes[node].coherence.hear(word)
            else:
                replies |= Replies(silent=frozenset([node]))
        return replies

    def believes(self, path):
        """Whether a shim here would answer for that file without asking the source."""
        entry = self.catalog.find(path)
        return self.coherence.has_lease and bool(pump.is_entry_undoubted(self.catalog.view, entry))


class World:
    def __init__(self, folder, nodes, expected=None):
        self.now, self.expected, self.cut = 10 * LEASE_MS, expected or nodes, set()
        self.sent = dict.fromkeys(["Doubted", "Round"], 0)
        self.data = folder / "data"
        self.data.mkdir()
        self.files = [os.fsencode(self.data / str(number)) for number in range(40)]
        for path in self.files:
            open(path, "w").close()
        node_ids = range(1, nodes + 1)
        self.members = {t: Member(t, 1, t, Address("", 0), machine=t, job=1) for t in node_ids}
        self.nodes = {node_id: Node(self, node_id, folder) for node_id in node_ids}
        for node in self.nodes.values():
            node.coherence.start(is_restart=False)
        self.list_all(is_first=True)
        self.pass_time(3 * STEP_MS)

    def list_all(self, is_first=False, meanwhile=lambda: None):
        began = {t: node.coherence.begin_scan(is_first) for t, node in self.nodes.items()}
        survey, replies, ids = survey_of(self.data), Replies(), {}
        meanwhile()
        for node_id, node in self.nodes.items():
            ids[node_id] = node.catalog.add(survey, survey.scanned_at)
            replies |= node.coherence.check_survey(ids[node_id], began[node_id])
        for node_id, node in self.nodes.items():
            flags = survey.entries["flags"].copy()
            node.coherence.believe(ids[node_id], flags, began[node_id], replies.doubts)

    def pass_time(self, milliseconds):
        end = self.now + milliseconds
        while self.now < end:
            self.now = min(self.now + STEP_MS, int(end + 0.999))
            for node_id, node in self.nodes.items():
                if self.members[node_id].is_live and not node.is_asleep:
                    node.coherence.step()

    def change(self, node_id, path):
        self.nodes[node_id].coherence.announce([(pump.hash_of_path(path), Scope.ENTRY)])

    def isolate(self, node_id):
        self.cut |= {frozenset([node_id, other]) for other in self.nodes if other != node_id}

    def describe(self, node_id, **fields):
        self.members[node_id] = msgspec.structs.replace(self.members[node_id], **fields)

    def believers(self, path):
        return [node_id for node_id, node in self.nodes.items() if node.believes(path)]


@pytest.fixture
def world(tmp_path):
    return World(tmp_path, 3)


def test_a_change_is_doubted_everywhere_at_once_and_its_neighbours_are_not(world):
    before = world.now
    world.change(2, world.files[0])
    assert world.now == before
    assert (world.believers(world.files[0]), world.believers(world.files[1])) == ([], [1, 2, 3])


def test_a_doubt_that_stands_needs_no_more_messages(world):
    for _ in range(10):
        world.change(2, world.files[0])
    assert world.sent["Doubted"] == 2


def test_a_writer_waits_out_the_lease_of_a_node_that_it_cannot_tell(world):
    world.isolate(3)
    before = world.now
    world.change(1, world.files[0])
    assert 0 < world.now - before <= LEASE_MS
    assert not world.believers(world.files[0])


def test_a_node_that_has_missed_a_doubt_gets_its_lease_back_but_believes_nothing_old(world):
    world.isolate(3)
    world.change(1, world.files[0])
    world.cut.clear()
    world.pass_time(LEASE_MS)
    assert world.nodes[3].coherence.has_lease
    assert world.believers(world.files[1]) == [1, 2]


def test_a_node_that_cannot_write_costs_the_others_nothing_when_it_is_lost(world):
    world.describe(3, may_write=False)
    world.isolate(3)
    world.pass_time(3 * LEASE_MS)
    assert world.believers(world.files[0]) == [1, 2]


def test_no_lease_while_a_dead_nodes_programs_may_live_on(world):
    world.isolate(3)
    world.describe(3, is_dead=True)
    world.pass_time(2 * LEASE_MS)
    assert not any(node.coherence.has_lease for node in world.nodes.values())
    for node_id in (1, 2):
        world.nodes[node_id].coherence.hear_launcher([3], has_unseen_writer=False)
    world.pass_time(LEASE_MS)
    assert world.nodes[1].coherence.has_lease and not world.believers(world.files[0])


def test_a_node_that_has_left_in_good_order_costs_nothing(world):
    assert not world.nodes[3].coherence.leave()
    world.describe(3, milestone=Milestone.LEFT)
    world.pass_time(2 * LEASE_MS)
    assert world.believers(world.files[0]) == [1, 2]


def test_no_lease_while_an_expected_node_has_yet_to_come(tmp_path):
    world = World(tmp_path, 2, expected=3)
    assert not world.believers(world.files[0])
    assert "yet to come" in world.nodes[1].coherence.why_no_lease()


def test_a_change_that_reached_no_agent_has_everything_doubted(world):
    world.nodes[2].catalog.trust.is_untold = True
    world.pass_time(STEP_MS)
    assert not world.believers(world.files[5])


def test_a_new_listing_ends_a_doubt(world):
    for node in world.nodes.values():  # as after the quiet seconds
        pump.stamp_objection(node.catalog.view, pump.hash_of_path(world.files[0]), Scope.ENTRY)
    assert not world.believers(world.files[0])
    world.list_all()
    assert world.believers(world.files[0]) == [1, 2, 3]


def test_a_listing_does_not_end_a_doubt_that_was_raised_while_it_was_made(world):
    world.change(2, world.files[0])
    world.list_all(meanwhile=lambda: [world.change(2, path) for path in world.files[:2]])
    assert [world.believers(path) for path in world.files[:3]] == [[], [], [1, 2, 3]]


@pytest.mark.parametrize("seed", range(30))
def test_nobody_believes_a_changed_file_whatever_the_network_does(tmp_path, seed):
    dice = random.Random(seed)
    world, changed = World(tmp_path, dice.randrange(2, 6)), []
    for path in dice.sample(world.files, 12):
        for _ in range(dice.randrange(6)):
            match dice.choice(["cut", "isolate", "heal", "heal", "wait", "wait"]):
                case "cut":
                    world.cut.add(frozenset(dice.sample(sorted(world.nodes), 2)))
                case "isolate":
                    world.isolate(dice.choice(sorted(world.nodes)))
                case "heal":
                    world.cut.clear()
                case "wait":
                    world.pass_time(dice.randrange(2 * LEASE_MS))
            assert not any(map(world.believers, changed))
        world.change(dice.choice(sorted(world.nodes)), path)
        changed.append(path)
        assert not world.believers(path)
    world.cut.clear()
    world.pass_time(LEASE_MS)
    assert all(node.coherence.has_lease for node in world.nodes.values())
    assert not any(map(world.believers, changed))
