"""What the Ray driver tells each node, with no Ray: run/ray_roll.py."""

from milkweed.run.ray_link import EVERYONE, Report
from milkweed.run.ray_roll import Roll
from milkweed.run.ray_signs import ARRIVAL_MS

AHEAD = 500_000  # each node's clock, of the driver's


def report(roll, node, now, *fences):
    roll.orders(node)
    said = Report(now + AHEAD, frozenset(fences), node.encode(), has_started=True)
    roll.hear(node, said, now, now)


def running(*nodes):
    roll = Roll()
    roll.count(nodes, 1)
    roll.found()
    for node in nodes:
        report(roll, node, 2)
        roll.count(nodes, 2)
    return roll


def test_only_one_agent_at_a_time_starts_without_a_contact():
    roll = Roll()
    roll.count("abc", 1)
    assert not roll.orders("a").nodes
    roll.found()
    assert [roll.orders(node).nodes for node in "abc"] == [3, 0, 0]
    roll.hear("a", Report(has_started=True, is_settled=True, trouble="no agent"), 2, 2)
    assert [roll.orders(node).nodes for node in "bc"] == [3, 0]
    report(roll, "b", 3)
    roll.count("abc", 3)
    assert (roll.orders("c").nodes, roll.orders("c").contacts) == (3, [b"b"])


def test_a_silent_node_holds_leases_back_until_it_is_dead():
    roll = running("a", "b")
    report(roll, "a", 9_000)
    roll.count("ab", 9_000)
    assert roll.orders("a").complete_as_of == AHEAD + 2
    roll.count("a", 9_001)
    assert roll.orders("a").complete_as_of == AHEAD + 9_000


def test_a_new_nodes_time_runs_from_when_it_was_last_absent():
    roll = running("a")
    for now, as_of in [(9_000, 9_000), (2 * ARRIVAL_MS, 2 + ARRIVAL_MS)]:
        report(roll, "a", now)
        roll.count("ab", now)
        assert roll.orders("a").complete_as_of == AHEAD + as_of


def test_a_newcomer_gets_a_gone_nodes_fences_while_its_catalog_lives():
    roll = running("a", "b")
    report(roll, "b", 3, "fence.2.1f", "fence.2.all.early")
    roll.count("ac", 4)
    assert roll.orders("c").fences == {"fence.2.1f", "fence.2.all"}
    roll.count("d", 5)
    assert not roll.orders("d").fences


def test_only_an_early_fence_is_lifted():
    roll = running("a", "b")
    report(roll, "b", 3, "fence.2.1f", "fence.2.all.early")
    report(roll, "b", 4)
    roll.count("ab", 4)
    assert roll.orders("a").fences == {"fence.2.1f"}


def test_a_node_that_lives_on_without_its_keeper_stops_all():
    roll = running("a", "b")
    roll.give_up_on("b", stops_all=True)
    roll.count("ab", 3)
    assert roll.orders("a").fences == {EVERYONE}
