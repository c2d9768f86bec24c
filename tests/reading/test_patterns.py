"""No more is read than the job would read, and what it waits for comes first."""

import random
import time
import zlib

import pytest
from testbed import KIB, MIB, close_all, patching_the_agent, write_checked

from milkweed.abi import pump
from milkweed.abi.layout import CHUNK_SIZE, Run

CONTENT = random.Random(5).randbytes(20 * MIB + 5)


@pytest.mark.parametrize("buffer", [8 * KIB, 128 * KIB, 4 * MIB])
def test_a_sampler_costs_what_it_would_alone(cluster, buffer):
    path = write_checked(cluster.folder / "data", "shard", CONTENT)
    puppet = cluster.puppet(path.parent, size="0", options=["--memory", "100M"])
    puppet(f"""
        for at in (5_000_000, 15_000_000, 11_000_000):
            with open("{path}", "rb", {buffer}) as file:
                file.read(128), file.seek(at), file.read(1000)
    """)
    assert puppet("counters()['bytes_from_source']") == 6 * buffer


def test_a_shard_that_is_read_through_is_loaded_whole_from_then_on(cluster):
    paths = [write_checked(cluster.folder / "data", name, CONTENT) for name in "ab"]
    puppet = cluster.puppet(paths[0].parent, size="0", options=["--memory", "100M"])
    for path in paths:
        puppet(f"file = open('{path}', 'rb', 0); [file.read(256 << 10) for _ in range(81)]; 0")
    assert puppet("counters()['bytes_from_source']") == 2 * len(CONTENT) + 3 * 256 * KIB


@pytest.mark.parametrize(
    ("so_far", "to_come", "last_time", "ahead"),
    [
        (1, 0, 0, 1),
        (9, 0, 0, 4),
        (1, 0, 4, 3),
        (4, 0, 4, 0),
        (7, 0, 4, 0),
        (16, 0, 4, 2),
        (4, 3, 4, 3),
    ],
)
def test_a_strided_reader_is_not_overrun(so_far, to_come, last_time, ahead):
    sizes = (CHUNK_SIZE * chunks for chunks in (so_far, to_come, last_time))
    assert pump.chunks_ahead(Run(1, *sizes)) == ahead


HELD_UP = """
    from milkweed.abi import pump
    def held_up(source, start, length, *rest, copy=pump.copy_source_range):
        while 0 < start < 19 << 20 and not os.path.exists("{gate}"):
            time.sleep(0.01)
        return copy(source, start, length, *rest)
    pump.copy_source_range = held_up
"""


@pytest.mark.parametrize("sizes", [["1G"], ["1G", "0"]])
def test_the_ends_of_a_cold_shard_come_before_the_rest(cluster, sizes):
    path, gate = write_checked(cluster.folder / "data", "video", CONTENT), cluster.folder / "gate"
    more = {
        "env": patching_the_agent(cluster, HELD_UP.format(gate=gate)),
        "options": ["--memory", "99M"],
    }
    puppets = [cluster.puppet(path.parent, n, len(sizes), s, **more) for n, s in enumerate(sizes)]
    puppets[0](f"await_cache(); os.close(os.open('{path}', 0))")
    reader = puppets[-1]
    reader(f"fd = os.open('{path}', 0)")
    assert reader("os.read(fd, 9).hex()") == CONTENT[:9].hex()
    assert reader(f"os.pread(fd, 99, {len(CONTENT) - 9}).hex()") == CONTENT[-9:].hex()
    reader.send("zlib.crc32(os.read(fd, 1 << 25))")
    gate.touch()
    assert reader.result() == zlib.crc32(CONTENT[9:])
    close_all(puppets)
    assert sum(cluster.stats(n)["bytes_from_source"] for n in range(len(sizes))) == len(CONTENT)


def test_streams_that_crowd_the_window_do_not_reload_at_each_read(cluster):
    content = CONTENT[: 5 * MIB]
    paths = [str(write_checked(cluster.folder / "data", name, content)) for name in "abcdef"]
    puppet = cluster.puppet(cluster.folder / "data", size="0", options=["--memory", "24M"])
    puppet(f"files = [open(path, 'rb', 0) for path in {paths}]")
    puppet("[len(file.read(256 << 10)) for _ in range(20) for file in files]")
    assert puppet("counters()['bytes_from_source']") < 2 * 6 * len(content)


def test_an_open_waits_for_a_copy_in_the_window_since_a_stream_would_not_keep_it(cluster):
    path, gate = write_checked(cluster.folder / "data", "b", CONTENT), cluster.folder / "gate"
    code = f"""{HELD_UP.format(gate=gate)}
    from milkweed.reading import requests
    from milkweed.reading.policy import trials
    trials.FEWEST_SHARDS, requests.OPEN_SECONDS = 1, 0.01
    """
    env = patching_the_agent(cluster, code)
    puppet = cluster.puppet(path.parent, size="0", options=["--memory", "99M"], env=env)
    puppet("await_cache()")
    puppet.send(f"fd = os.open('{path}', 0); len(os.pread(fd, 9999, 5 << 20))")
    time.sleep(0.2)
    gate.touch()
    assert puppet.result() == 9999
    assert puppet("counters()['bytes_from_source']") == len(CONTENT)


def test_once_a_stream_has_become_standard_input_opens_wait_for_their_copies(cluster):
    paths = [write_checked(cluster.folder / "data", name, CONTENT) for name in "ab"]
    code = "from milkweed.reading import requests; requests.OPEN_SECONDS = 0.001"
    script = f"md5sum <{paths[0]} >/dev/null; env -u LD_PRELOAD readlink /dev/fd/0 <{paths[1]}"
    env = patching_the_agent(cluster, code)
    shown = cluster.node(paths[0].parent, ["sh", "-c", script], env=env).finish()
    assert shown.startswith(str(cluster.cache()))
