"""Once its holder is known, a piece of any kind comes from a peer without the agent's Python."""

import os
import random
import signal
import zlib

import pytest
from testbed import KIB, close_all, make_dataset, patching_the_agent, pause, wait_until

from milkweed.abi.layout import CHUNK_SIZE

COUNTING = """
    from milkweed.catalog import units
    from milkweed.reading import Requests
    units.HUGE_FILE = 8 << 20
    def counted(self, request, silent_peer=None, serve=Requests.serve):
        with open({path!r}, "ab") as file:
            file.write(b"%c" % request.op)
        return serve(self, request, silent_peer)
    Requests.serve = counted
"""
HUGE = random.Random(3).randbytes(12 * CHUNK_SIZE + 77)
IN_ORDER = """
    crc, fd = 0, os.open(D + "/huge", 0)
    while part := os.read(fd, 200 << 10):
        crc = zlib.crc32(part, crc)
    os.close(fd), crc
"""
PLACES = [*range(5, len(HUGE), 1_000_003), CHUNK_SIZE - 9, len(HUGE) - 9]
SAMPLES = f"[zlib.crc32(os.pread(fd, 110 << 10, at)) for at in {PLACES}]"


class Pair:
    """A holder of all the data, and a reader that has no room for it."""

    def __init__(self, cluster, data, memory):
        self._calls = cluster.folder / "calls"
        env = patching_the_agent(cluster, COUNTING.format(path=str(self._calls)))
        self.holder, self.reader = (
            cluster.puppet(data, node, 2, size, ["--strict", "--memory", memory], env=env)
            for node, size in enumerate(["1G", "0"])
        )
        self.holder("[len(path.read_bytes()) for path in Path(D).rglob('*') if path.is_file()]")

    def again(self, code):
        """Returns the second run's result, its requests to Python, and its bytes from the peer."""
        self.reader(code)
        self._calls.write_bytes(b"")
        before = self.reader("counters()['bytes_from_peers']")
        result = self.reader(code)
        after = self.reader("counters()")
        assert not after["bytes_from_source"]
        return result, self._calls.stat().st_size, after["bytes_from_peers"] - before


@pytest.fixture
def huge(cluster):
    (data := cluster.folder / "data").mkdir()
    (data / "huge").write_bytes(HUGE)
    return data


@pytest.mark.parametrize("size", [110 * KIB, 1536 * KIB])
def test_whole_files(cluster, size):
    data = make_dataset(cluster.folder / "data", 12, size)
    assert Pair(cluster, data, "4M").again("epoch()") == (12, 0, 12 * size)


def test_samples_of_a_huge_file(cluster, huge):
    pair = Pair(cluster, huge, "32M")
    pair.reader("fd = os.open(D + '/huge', 0)")
    samples = [HUGE[at : at + 110 * KIB] for at in PLACES]
    assert pair.again(SAMPLES) == ([*map(zlib.crc32, samples)], 0, sum(map(len, samples)))


@pytest.mark.parametrize("memory", ["5M", "32M"])
def test_a_huge_file_in_order_crosses_the_network_once(cluster, huge, memory):
    (_, crc), calls, moved = Pair(cluster, huge, memory).again(IN_ORDER)
    # Python hears of the open, and dials the connections on which chunks come side by side.
    assert crc == zlib.crc32(HUGE) and calls <= 8 and moved <= len(HUGE) + CHUNK_SIZE


def test_chunks_come_ahead_of_the_reader(cluster, huge):
    reader = Pair(cluster, huge, "64M").reader
    reader("fd = os.open(D + '/huge', 0); [len(os.read(fd, 1 << 20)) for _ in range(10)]")
    wait_until(lambda: reader("counters()['bytes_from_peers']") >= 5 * CHUNK_SIZE, "two more")


def test_a_peer_that_stops_while_chunks_come_ahead_costs_speed_only(cluster, huge):
    pair = Pair(cluster, huge, "32M")
    pair.reader(IN_ORDER)
    pair.reader("fd = os.open(D + '/huge', 0); head = os.read(fd, 9 << 20)")
    pause(agent := pair.holder.process.agent())
    assert pair.reader("zlib.crc32(head + os.read(fd, 1 << 30))") == zlib.crc32(HUGE)
    os.kill(agent, signal.SIGCONT)
    close_all([pair.reader, pair.holder])
