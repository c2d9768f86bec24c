"""What the Ray driver tells each node, with no Ray."""

from milkweed.ray.link import Report
from milkweed.ray.roll import Roll


def report(roll, node, token=None, **more):
    roll.orders(node)
    roll.hear(node, Report(token or ord(node), contact=node.encode(), has_started=True, **more))


def running(*nodes):
    roll = Roll()
    roll.count(nodes)
    roll.found()
    for node in nodes:
        report(roll, node)
        roll.count(nodes)
    return roll


def test_only_one_agent_at_a_time_starts_without_a_contact():
    roll = Roll()
    roll.count("abc")
    assert not roll.orders("a").nodes
    roll.found()
    assert [roll.orders(node).nodes for node in "abc"] == [3, 0, 0]
    roll.hear("a", Report(has_started=True, is_settled=True, trouble="no agent"))
    assert [roll.orders(node).nodes for node in "bc"] == [3, 0]
    report(roll, "b")
    roll.count("abc")
    assert (roll.orders("c").nodes, roll.orders("c").contacts) == (3, [b"b"])


def test_all_hear_of_an_agent_whose_node_is_dead():
    roll = running("a", "b")
    roll.count("ac")
    assert roll.orders("a").ended == roll.orders("c").ended == {ord("b")}


def test_an_agent_has_not_ended_while_another_ray_node_shares_it():
    roll = running("a", "b", "c")
    report(roll, "c", token=ord("b"))
    roll.count("ac")
    assert not roll.orders("a").ended


def test_a_change_with_no_agent_is_told_to_all_for_good():
    roll = running("a", "b")
    assert not roll.orders("a").has_unseen_writer
    report(roll, "b", has_unseen_writer=True)
    report(roll, "b")
    assert roll.orders("a").has_unseen_writer


def test_a_node_that_lives_on_without_its_keeper_counts_as_an_unseen_writer():
    roll = running("a", "b")
    roll.give_up_on("b", may_write=True)
    assert roll.orders("a").has_unseen_writer
