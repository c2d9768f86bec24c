"""When a node leaves small files to its page cache, and when it caches them again."""

import os
import subprocess

import pytest
from testbed import KIB, close_all, make_dataset, patching_the_agent, wait_until

from milkweed.reading.policy.residence import PATIENCE, PROBE_SECONDS, Reads, Residence


class Node:
    def __init__(self, has_peers=True):
        self.residence, self.now = Residence(), 0
        self._totals, self._has_peers = (0, 0, 0, 0), has_peers

    def look(self, in_memory=0, waited=0, interrupted=0, from_peers=0):
        new = in_memory + waited + interrupted, in_memory, waited, from_peers
        *reads, fetches = self._totals = tuple(map(sum, zip(self._totals, new, strict=True)))
        self.residence.look(self.now, Reads(*reads), fetches, self._has_peers)
        return self.residence.is_in_memory


def test_a_short_job_keeps_caching():
    node = Node()
    assert not node.look(in_memory=PATIENCE - 1) and node.look(from_peers=1)


@pytest.mark.parametrize(
    ("in_memory", "waited", "interrupted", "prefers_source"),
    [
        (790, 10, 200, True),
        (950, 50, 0, False),
        (100, 0, 900, False),  # as by a FUSE server
        (5, 0, 0, False),
        (0, 0, 0, False),
    ],
)
def test_nearly_all_of_enough_reads_must_be_from_memory(
    in_memory, waited, interrupted, prefers_source
):
    assert Node().look(in_memory, waited, interrupted, from_peers=PATIENCE) == prefers_source


def test_a_node_that_is_alone_goes_on():
    assert not Node(has_peers=False).look(in_memory=10 * PATIENCE)


def test_it_probes_now_and_then_and_after_a_wait():
    node = Node()
    assert node.look(in_memory=PATIENCE) and not node.residence.wants_probes
    assert node.look(waited=1) and node.residence.wants_probes
    assert node.look(in_memory=1) and not node.residence.wants_probes
    node.now += PROBE_SECONDS
    assert node.look() and node.residence.wants_probes


@pytest.mark.parametrize("in_memory", [0, 9])
def test_more_waits_end_it_and_patience_starts_afresh(in_memory):
    node = Node()
    assert node.look(in_memory=PATIENCE)
    assert not all(node.look(in_memory, waited=1) for _ in range(20))
    assert not node.look(in_memory=PATIENCE // 2)


FILES = 1200
IMPATIENT = """
    from milkweed.reading.policy import residence
    residence.PATIENCE, residence.MOST_WAITS, residence.PROBE_SECONDS = 100, 0.3, {}
"""


def holder_and_reader(cluster, probe_seconds, *options):
    """The reader has read a quarter of the files, each just after the page cache has got it."""
    data = make_dataset(cluster.folder / "data", FILES, KIB)
    env = patching_the_agent(cluster, IMPATIENT.format(probe_seconds))
    nodes = cluster.puppets(data, 2, env=env, options=options)
    for file in data.rglob("*.bin"):
        file.read_bytes()
    nodes[1](f"epoch(slice({FILES // 4}))")
    return data, nodes


def await_verdict(cluster, verdict):
    wait_until(lambda: f"in memory: {verdict}" in (cluster.folder / "log-1").read_text(), verdict)


@pytest.mark.parametrize("probe_seconds", [0, 600])
def test_it_makes_no_more_copies_and_says_so(cluster, probe_seconds):
    _, nodes = holder_and_reader(cluster, probe_seconds)
    await_verdict(cluster, True)
    before = nodes[1]("counters()")
    count = sum(nodes[1](f"epoch(slice({FILES // 2}, None))") for _ in range(2))
    after = nodes[1]("counters()")
    # Not by bytes from the source: prefetch for the first quarter may still have been under way.
    assert after["bypassed_in_memory"] - before["bypassed_in_memory"] == count
    assert after["reads_from_node"] == before["reads_from_node"]
    close_all(nodes)
    said = "".join(node.process.stderr for node in nodes)
    assert "in the node's own memory" in said and "--strict" in said


def test_unless_it_is_strict(cluster):
    _, nodes = holder_and_reader(cluster, 600, "--strict")
    nodes[1]("time.sleep(0.5); epoch(); epoch()")
    close_all(nodes)
    assert sum(cluster.stats(node)["bytes_from_source"] for node in range(2)) == FILES * KIB
    assert not cluster.stats(1)["bypassed_in_memory"]


def test_it_caches_again_once_reads_wait_for_the_disk(cluster):
    if subprocess.check_output(["stat", "-fc%T", cluster.folder]) == b"tmpfs\n":
        pytest.skip("needs a TMPDIR on a disk")
    data, nodes = holder_and_reader(cluster, 0)
    await_verdict(cluster, True)
    files = list(data.rglob("*.bin"))
    os.sync()

    def is_back():
        for file in files:
            with file.open("rb") as opened:
                os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        nodes[1]("epoch()")
        return "in memory: False" in (cluster.folder / "log-1").read_text()

    wait_until(is_back, "the node to cache again")
    assert nodes[1]("epoch(); epoch(); counters()['reads_from_node']") >= FILES
    close_all(nodes)
