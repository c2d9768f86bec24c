"""What the Ray driver tells each node, with no Ray."""

from milkweed.ray.cluster_state import ClusterState
from milkweed.ray.link import Report


def report(cluster_state, node, node_id=None, **more):
    cluster_state.orders(node)
    cluster_state.hear(
        node, Report(node_id or ord(node), contact=node.encode(), has_started=True, **more)
    )


def running(*nodes):
    cluster_state = ClusterState()
    cluster_state.count(nodes)
    cluster_state.let_agents_start()
    for node in nodes:
        report(cluster_state, node)
        cluster_state.count(nodes)
    return cluster_state


def test_only_one_agent_at_a_time_starts_without_a_contact():
    cluster_state = ClusterState()
    cluster_state.count("abc")
    assert not cluster_state.orders("a").nodes
    cluster_state.let_agents_start()
    assert [cluster_state.orders(node).nodes for node in "abc"] == [3, 0, 0]
    cluster_state.hear("a", Report(has_started=True, is_settled=True, trouble="no agent"))
    assert [cluster_state.orders(node).nodes for node in "bc"] == [3, 0]
    report(cluster_state, "b")
    cluster_state.count("abc")
    assert (cluster_state.orders("c").nodes, cluster_state.orders("c").contacts) == (3, [b"b"])


def test_all_hear_of_an_agent_whose_node_is_dead():
    cluster_state = running("a", "b")
    cluster_state.count("ac")
    assert cluster_state.orders("a").ended == cluster_state.orders("c").ended == {ord("b")}


def test_an_agent_has_not_ended_while_another_ray_node_shares_it():
    cluster_state = running("a", "b", "c")
    report(cluster_state, "c", node_id=ord("b"))
    cluster_state.count("ac")
    assert not cluster_state.orders("a").ended


def test_a_change_with_no_agent_is_told_to_all_for_good():
    cluster_state = running("a", "b")
    assert not cluster_state.orders("a").has_unseen_writer
    report(cluster_state, "b", has_unseen_writer=True)
    report(cluster_state, "b")
    assert cluster_state.orders("a").has_unseen_writer


def test_a_node_that_lives_on_without_its_agent_host_counts_as_an_unseen_writer():
    cluster_state = running("a", "b")
    cluster_state.give_up_on("b", may_write=True)
    assert cluster_state.orders("a").has_unseen_writer
