"""A survey's outcome reaches the nodes at different times, and a node may join while it is due."""

from testbed import LATE_OUTCOMES, MIB, close_all, make_dataset, patching_the_agent, wait_until

HOLDING_BACK = """
    from pathlib import Path
    from milkweed.agent.listings.intake import Intake
    take = Intake._take_outcome
    def take_later(self, outcome):
        Path("{folder}/due").touch()
        while not Path("{folder}/go").exists():
            time.sleep(0.01)
        take(self, outcome)
    Intake._take_outcome = take_later
"""


def assert_read_once(puppets, size):
    for puppet in puppets:
        puppet("epoch()")
    counters = [puppet("counters()") for puppet in puppets]
    assert sum(each["bytes_from_source"] for each in counters) == size
    assert not any(each["bytes_bypassed"] for each in counters)
    close_all(puppets)


def join_while_it_is_due(cluster, data, **more):
    env = patching_the_agent(cluster, HOLDING_BACK.format(folder=cluster.folder))
    first = cluster.puppet(data, 0, 2, "16M", env=env, **more)
    wait_until((cluster.folder / "due").exists, "the outcome")
    second = cluster.puppet(data, 1, 2, "16M")
    wait_until(lambda: "serving" in (cluster.folder / "log-1").read_text(), "the second node")
    (cluster.folder / "go").touch()
    for puppet in (first, second):
        puppet("await_cache()")
    return first, second


def test_a_node_that_has_copied_a_catalog_before_the_outcome_gets_that_too(cluster, shards):
    assert_read_once(join_while_it_is_due(cluster, shards), 24 * MIB)


def test_such_a_node_makes_no_copy_of_what_another_is_writing(cluster, shards):
    (written := shards / "written").write_bytes(bytes(2 * MIB))
    with open(written, "r+b") as file:
        _, second = join_while_it_is_due(cluster, shards, pass_fds=[file.fileno()])
    second("len(read('written'))")
    assert second("counters()['bytes_bypassed']") == 2 * MIB


def test_a_holder_waits_for_the_outcome_that_its_asker_has_had(cluster):
    (data := cluster.folder / "data").mkdir()
    first = cluster.puppet(data, 0, 2, "1M")
    second = cluster.puppet(data, 1, 2, env=patching_the_agent(cluster, LATE_OUTCOMES))
    for puppet in (first, second):
        puppet("await_lease()")
    make_dataset(data, 2, 2 * MIB)
    first("time.sleep(0.1)")
    assert_read_once([first, second], 4 * MIB)
