"""When a node steps aside, and when it comes back."""

import itertools

import pytest
from testbed import MIB, close_all, patching_the_agent, wait_until

from milkweed.reading.policy.pace import LONGEST_BYPASS, Pace, Totals


class Node:
    """Each look follows one transfer of 4 MiB from each side that has a speed, in MiB/s."""

    def __init__(self):
        self.pace, self.now, self._totals = Pace(), 1.0, [Totals(), Totals()]

    def look(self, peers=None, source=None, times=1, is_contended=False):
        for _, (side, speed) in itertools.product(range(times), enumerate([peers, source])):
            files, size, seconds = self._totals[side]
            if speed:
                self._totals[side] = Totals(files + 1, size + 4 * MIB, seconds + 4 / speed)
            self.now += 0.1
            self.pace.look(self.now, *self._totals, is_contended)
        return self.pace.peers_are_slower


@pytest.mark.parametrize(
    ("peers", "source", "is_slower"),
    [(10, 400, True), (60, 100, False), (300, 5000, False), (10, None, True), (60, None, False)],
)
def test_peers_must_be_clearly_the_slower(peers, source, is_slower):
    assert Node().look(peers, source, times=20) == is_slower


def test_one_hiccup_is_not_enough():
    node = Node()
    node.look(1000, 400, times=5)
    assert not node.look(1, 400) and not node.look(1000, 400, times=20)


def test_nor_is_a_moment_in_which_many_transfers_are_slow():
    assert not Node().look(0.5, 400, times=2)


def test_nor_is_a_lack_of_processors():
    assert not Node().look(10, 400, times=20, is_contended=True)


def test_but_a_busy_moment_now_and_then_hides_no_slow_network():
    node = Node()
    assert any(
        node.look(10, 400, times=2) or node.look(10, 400, is_contended=True) for _ in range(5)
    )


def test_peers_are_tried_again_after_a_spell():
    node = Node()
    assert node.look(10, 400, times=8) and node.look(None, 400, times=20)
    node.now += LONGEST_BYPASS
    assert not node.look(None, 400)


def test_and_at_once_if_the_source_turns_out_as_slow():
    node = Node()
    assert node.look(10, None, times=12) and node.pace.wants_source_timed
    assert not node.look(None, 5)


SLOW_PEERS = """
    from milkweed.reading.policy import pace
    def look(self, now, from_peers, *_):
        self.peers_are_slower = from_peers.seconds > 0
    pace.Pace.look = look
"""


@pytest.mark.parametrize("dataset", ["shards", "small_files"])
@pytest.mark.parametrize("is_strict", [False, True])
def test_it_reads_the_source_and_says_so_unless_it_is_strict(cluster, request, dataset, is_strict):
    data, env = request.getfixturevalue(dataset), patching_the_agent(cluster, SLOW_PEERS)
    holder = cluster.puppet(data, 0, 2)
    reader = cluster.puppet(data, 1, 2, "0", env=env, options=["--strict"] * is_strict)
    holder("epoch()"), reader("epoch(slice(1)); time.sleep(0.5)")
    if not is_strict:
        wait_until(lambda: "slower: True" in (cluster.folder / "log-1").read_text(), "the verdict")
    count = reader("epoch(slice(1, None))")
    assert reader("counters()['bypassed_peers_slower']") == (0 if is_strict else count)
    close_all([holder, reader])
    said = holder.process.stderr + reader.process.stderr
    assert ("the source was much quicker" in said) != is_strict
