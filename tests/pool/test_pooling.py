"""The main job: what reaches the source, as the kernel counts it."""

import os
import threading
from contextlib import suppress
from pathlib import Path

import pytest
from testbed import (
    KIB,
    MIB,
    close_all,
    disk_use,
    finish_all,
    make_dataset,
    patching_the_agent,
    reads_in,
    wait_until,
    workload,
    write_checked,
)


@pytest.mark.parametrize("order", ["own-order", "in-step", "reshuffled-shard"])
def test_small_files_leave_the_source_once(cluster, small_files, order):
    with reads_in(small_files) as reads:
        finish_all(cluster.job(small_files, 3, "4M", "--order", order, "--epochs", 2))
    assert reads.total() == len(reads) == 600


@pytest.mark.parametrize(("order", "rereads"), [("own-order", 3 * 2), ("in-step", 2)])
def test_beyond_the_pool_only_the_rest_is_read_again(cluster, shards, order, rereads):
    with reads_in(shards) as reads:
        finish_all(cluster.job(shards, 3, "5M", "--order", order, "--epochs", 2))
    assert 24 <= reads.total() <= 15 + 9 * rereads
    assert sum(count == 1 for count in reads.values()) >= 15


def test_small_files_read_in_step_share_the_window(cluster, small_files):
    with reads_in(small_files) as reads:
        finish_all(cluster.job(small_files, 3, "1M", "--order", "in-step"))
    assert reads.total() == 600


def test_small_files_skip_a_window_that_does_not_pay(cluster, tmp_path):
    data = make_dataset(tmp_path / "data", 3000, 16 * KIB)
    finish_all(cluster.job(data, 2, "1M", "--order", "reshuffled-shard"))
    assert sum(cluster.stats(node)["bypassed_pool_full"] for node in range(2)) > 2000
    assert sum(cluster.stats(node)["bytes_from_source"] for node in range(2)) == 3000 * 16 * KIB


def test_a_node_may_lag_by_as_much_as_the_windows_hold(cluster, tmp_path):
    data = make_dataset(tmp_path / "data", 80, MIB)
    nodes = cluster.puppets(data, 2, "1M", options=["--memory", "100M"])
    for node in nodes:
        node("epoch()")
    assert sum(node("counters()['bytes_from_source']") for node in nodes) < 82 * MIB


ASKED = """
    import logging
    from milkweed.reading import prefetch, requests
    prefetch.Prefetch.rest_of_unit = lambda *_: None
    serve = requests.Requests.serve
    requests.Requests.serve = lambda *all: logging.info("Python was asked") or serve(*all)
"""


@pytest.mark.parametrize("reader", [0, 1])
def test_a_holder_fills_small_files_without_python(cluster, small_files, reader):
    with reads_in(small_files) as reads:
        holder = cluster.puppet(small_files, 0, 2, env=patching_the_agent(cluster, ASKED))
        nodes = [holder, cluster.puppet(small_files, 1, 2, "0")]
        nodes[reader]("await_cache(); epoch(); epoch()")
        close_all(nodes)
    assert reads.total() == 600 and cluster.stats(0)["bytes_from_source"] == 600 * 16 * KIB
    assert (
        cluster.stats(reader)["reads_from_peers" if reader else "reads_from_source"]
        == 600 << reader
    )
    assert 0 < (cluster.folder / "log-0").read_text().count("Python was asked") < 200


def test_a_tier_never_exceeds_its_limit(cluster, small_files):
    sizes, ended = [], threading.Event()

    def watch():
        while not ended.is_set():
            sizes.append(disk_use(cluster.cache(0)))

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        finish_all(cluster.job(small_files, 3, "3M", "--epochs", 2))
    finally:
        ended.set()
        watcher.join()
    assert 2.5 * MIB < max(sizes) <= 3 * MIB


def test_the_window_counts_copies_that_are_still_open(cluster, shards):
    [puppet] = cluster.puppets(shards, 1, "1M", options=["--memory", "4M"])
    puppet("files = [open(path, 'rb') for path in sorted(Path(D).rglob('*.bin'))]")
    descriptors = Path(f"/proc/{puppet('os.getpid()')}/fd").iterdir()
    assert sum(str(link.readlink()).startswith(("/memfd:", "/#")) for link in descriptors) == 4
    assert puppet("all(f'{zlib.crc32(file.read()):08x}' in file.name for file in files)")


def test_counters_agree_with_the_source(cluster, shards):
    finish_all(cluster.job(shards, 3, "9M", "--epochs", 2))
    stats = [cluster.stats(node) for node in range(3)]
    assert sum(node["bytes_from_source"] for node in stats) == 24 * MIB
    assert sum(node["bytes_to_peers"] - node["bytes_from_peers"] for node in stats) == 0
    assert all(node["bytes_from_peers"] > 0 for node in stats)


def test_a_fixed_shard_stays_on_its_own_node(cluster, shards):
    finish_all(cluster.job(shards, 3, "9M", "--order", "fixed-shard", "--epochs", 2))
    assert [cluster.stats(node)["bytes_from_peers"] for node in range(3)] == [0, 0, 0]


def test_spare_room_saves_the_network(cluster, shards):
    finish_all(cluster.job(shards, 2, "50M", "--epochs", 3))
    assert sum(cluster.stats(node)["bytes_from_peers"] for node in range(2)) == 24 * MIB


def test_small_spare_copies_save_the_network_and_outlive_the_job(cluster, small_files):
    holder, reader = cluster.puppets(small_files, 2)
    holder("epoch()")
    assert reader("epoch() + epoch()") == 1200
    close_all([holder, reader])
    assert (
        cluster.stats(1)["bytes_from_peers"] + cluster.stats(1)["bytes_from_source"] == 9600 * KIB
    )
    with reads_in(small_files) as reads:
        cluster.node(small_files, workload(small_files), 1).finish()
    assert not reads


def test_an_idle_node_lends_its_disk_until_the_end(cluster, shards):
    with reads_in(shards) as reads:
        reader = cluster.node(shards, workload(shards, "--epochs", 3), 0, 2, "13M")
        finish_all([reader, cluster.node(shards, ["true"], 1, 2, "13M")])
    assert reads.total() == 24


def test_a_node_stops_lingering_when_nobody_asks(cluster, shards):
    reader, idle = cluster.puppets(shards, 2, options=["--linger", 0.5])
    idle.close().finish()
    assert reader("epoch()") == 24


def test_a_node_whose_command_failed_does_not_linger(cluster, shards):
    reader, failing = cluster.puppets(shards, 2, options=["--linger", 600])
    failing.send("os._exit(3)")
    assert failing.process.popen.wait(30) == 3
    assert reader("epoch()") == 24


def test_ranks_on_one_node_share_its_agent(cluster, shards):
    with reads_in(shards) as reads:
        ranks = [cluster.puppet(shards, rank % 2, 2, "13M") for rank in range(4)]
        assert [rank("epoch()") for rank in ranks] == [24] * 4
        assert sum(bool(rank.process.agent()) for rank in ranks) == 2
        close_all(ranks)
    assert reads.total() == 24
    assert sum("from the source" in rank.process.stderr for rank in ranks) == 1


def test_tiers_add_up_and_the_first_fills_first(cluster, shards):
    second = cluster.folder / "second"
    with reads_in(shards) as reads:
        command = workload(shards, "--epochs", 2)
        cluster.node(shards, command, size="10M", options=["--cache", f"{second}:20M"]).finish()
    assert (reads.total(), disk_use(cluster.cache()), disk_use(second)) == (24, 10 * MIB, 14 * MIB)


def test_a_touch_prefetches_its_unit_and_nothing_far_from_it(cluster, small_files):
    [puppet] = cluster.puppets(small_files, 1)
    puppet("epoch(slice(200, 300, 25))")
    wait_until(lambda: disk_use(cluster.cache()) > 8 * 16 * KIB, "prefetch")
    puppet.close().finish()
    assert cluster.stats()["bytes_from_source"] <= 100 * 16 * KIB


def test_a_shard_larger_than_memory_is_streamed_from_its_holder(cluster, tmp_path):
    data = make_dataset(tmp_path / "data", 2, 6 * MIB)
    holder = cluster.puppet(data, 0, 2)
    reader = cluster.puppet(data, 1, 2, "1M", options=["--memory", "2M"])
    assert reader("epoch() + epoch()") == 4
    close_all([holder, reader])
    assert cluster.stats(0)["bytes_from_source"] == 12 * MIB
    assert (cluster.stats(1)["bytes_from_source"], cluster.stats(1)["bytes_from_peers"]) == (
        0,
        24 * MIB,
    )


@pytest.mark.parametrize("one_core", [False, True])
def test_shards_come_whole_into_the_window_at_any_size(cluster, one_core):
    data, sizes = cluster.folder / "data", [2 * MIB - 1, 2 * MIB, 4 * MIB, 4 * MIB + 1, 11 * MIB]
    for size in sizes:
        write_checked(data, str(size), b"\xff" * size)  # a stray zero would show
    holder, reader = cluster.puppet(data, 0, 2), cluster.puppet(data, 1, 2, "0")
    reader("await_cache()")
    for thread in Path(f"/proc/{reader.process.agent()}/task").iterdir() if one_core else ():
        with suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread.name), [min(os.sched_getaffinity(0))])
    assert reader("epoch()") == len(sizes)
    close_all([holder, reader])
    # The first large one is streamed, until it is seen to be read through.
    assert 0 <= cluster.stats(1)["bytes_from_peers"] - sum(sizes) < MIB


def test_waits_may_be_as_good_as_endless(cluster, shards):
    options = ["--strict", "--join-timeout", "1e10", "--linger", "1e300"]
    commands = [["true"], ["sh", "-c", f"sleep 1; cat {shards}/*/* > /dev/null"]]
    finish_all([cluster.node(shards, c, n, 2, options=options) for n, c in enumerate(commands)])
    assert sum(cluster.stats(node)["bytes_from_source"] for node in (0, 1)) == 24 * MIB
