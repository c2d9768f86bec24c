"""Separate jobs that share a pool, and nodes that come and go."""

import signal
import time

import pytest
from testbed import (
    MIB,
    close_all,
    make_dataset,
    patching_the_agent,
    pause,
    reads_in,
    wait_until,
)

from milkweed.reading.requests import READS_FOR_OTHER_JOBS


def job(cluster, dataset, node, size="1G", share="sweep", options=(), **more):
    """Of one node. Returns once it is in the pool."""
    options = ["--pool", cluster.folder / "pool", "--listen", "127.0.0.1", *options]
    options += ["--share", share] if share else []
    puppet = cluster.puppet(dataset, node, 1, size, options, **more)
    puppet("await_cache()")
    return puppet


@pytest.mark.parametrize(
    "variables",
    [
        lambda n: {"SLURM_JOB_ID": f"{7 + n}", "SLURM_ARRAY_JOB_ID": "7"},
        lambda n: {"PBS_JOBID": f"7[{n}].server", "PBS_ARRAY_ID": "7[].server"},
    ],
    ids=["Slurm", "PBS"],
)
def test_the_elements_of_an_array_share_with_no_option(cluster, shards, variables):
    with reads_in(shards) as reads:
        jobs = [job(cluster, shards, n, "9M", share=None, env=variables(n)) for n in range(3)]
        assert [each("epoch() + epoch()") for each in jobs] == [48] * 3
    assert reads.total() == 24


def test_jobs_with_other_names_never_meet(cluster, shards):
    with reads_in(shards) as reads:
        assert [job(cluster, shards, n, share=f"{n}")("epoch()") for n in range(2)] == [24, 24]
    assert reads.total() == 48


def test_jobs_whose_datasets_overlap_share_the_overlap(cluster, small_files):
    part = small_files / "class-002"
    assert job(cluster, part, 0)("epoch()") == 100
    with reads_in(small_files) as reads:
        assert job(cluster, small_files, 1)("epoch()") == 600
        assert job(cluster, small_files / "class-003", 2)("epoch()") == 100
    assert reads.total() == 500


def test_a_new_job_does_not_inherit_the_view_of_an_older_one(cluster, small_files):
    (note := small_files / "class-000/note").write_text("old")
    time.sleep(0.1)  # only its own job can vouch for a file as new as the scan
    first = job(cluster, small_files, 0)
    assert first("epoch(), read('class-000/note')") == [600, "old"]
    note.write_text("new")
    with reads_in(small_files) as reads:
        second = job(cluster, small_files, 1)
        assert second("epoch(), read('class-000/note')") == [600, "new"]
    wait_until(lambda: first("read('class-000/note')") == "new", "the sweep")
    assert reads.total() == 1  # not even its neighbours in the unit


def test_one_name_on_different_data_shares_nothing_and_harms_nothing(cluster, shards, unshared):
    other = make_dataset(cluster.folder / "other", 10, MIB + 1)
    bind = ["sh", "-c", f'mount --bind {other} {shards} && exec "$@"', "-"]
    for folder in (shards, other):
        (folder / "note").write_text(folder.name[:5])
    with reads_in(shards) as reads, reads_in(other) as other_reads:
        here, there = job(cluster, shards, 0), job(cluster, shards, 1, before=[*unshared, *bind])
        for _ in range(2):
            assert here("epoch(), read('note')") == [24, "shard"]
            assert there("epoch(), read('note')") == [10, "other"]
    assert (reads.total(), other_reads.total()) == (25, 11)


def test_two_releases_cache_apart_and_say_so(cluster, shards):
    env = patching_the_agent(
        cluster, "from milkweed.pool import meeting\nmeeting.LAYOUT_VERSION = 0"
    )
    jobs = [job(cluster, shards, 0, env=env), job(cluster, shards, 1)]
    with reads_in(shards) as reads:
        assert [each("epoch() + epoch()") for each in jobs] == [48, 48]
    assert reads.total() == 48
    for each in jobs:
        wait_until(lambda each=each: "another release" in each.process.stderr, "the warning")


def test_spares_take_the_place_of_a_killed_job_s_copies(cluster, shards):
    first, second = job(cluster, shards, 0), job(cluster, shards, 1)
    assert first("epoch()") == second("epoch()") == 24
    first.process.signal_all()
    with reads_in(shards) as reads:
        assert job(cluster, shards, 2, "0")("epoch()") == 24
    assert not reads


def test_a_job_that_ends_hands_over_what_only_it_has(cluster, shards):
    first = job(cluster, shards, 0, options=["--linger", 60])
    assert first("epoch()") == 24
    second = job(cluster, shards, 1, "16M")
    with reads_in(shards) as reads:
        first.close().finish(30)
        assert second("epoch()") == 24
    assert reads.total() == 8


def test_other_jobs_never_hold_a_job_beyond_its_linger(cluster, shards):
    slow = """
    from milkweed.agent import cache
    cache.take_over = lambda *arguments: time.sleep(600)
    """
    first = job(cluster, shards, 0, options=["--linger", 1])
    assert first("epoch()") == 24
    job(cluster, shards, 1, env=patching_the_agent(cluster, slow))
    asker = job(cluster, shards, 2, "0")
    asker.send("while True: epoch()")
    first.close().finish(30)
    assert asker.process.popen.poll() is None


def test_other_jobs_do_not_take_all_of_a_node_s_turns_at_the_source(cluster):
    data = make_dataset(cluster.folder / "data", 101, MIB)
    held = """
    from milkweed.sources.directory.source import DirectorySource
    read = DirectorySource.read
    def held(self, file, *rest):
        while b"class-000" in file.path and not os.path.exists(os.environ["FLAG"]):
            open(f"{os.environ['FLAG']}.{hash(file.path)}", "w").close()
            time.sleep(0.05)
        return read(self, file, *rest)
    DirectorySource.read = held
    from milkweed.abi import pump
    pump.is_source_stalled = lambda: False
    """
    flag = cluster.folder / "go on"
    host = job(cluster, data, 0, env=patching_the_agent(cluster, held) | {"FLAG": str(flag)})
    guest = job(cluster, data, 1, "0")
    guest.send("""
        from concurrent.futures import ThreadPoolExecutor
        sum(ThreadPoolExecutor(100).map(lambda n: epoch(slice(n, n + 1)), range(100)))
    """)
    wait_until(lambda: list(cluster.folder.glob("go on.*")), "the guest's reads")
    time.sleep(1)
    assert len(list(cluster.folder.glob("go on.*"))) <= READS_FOR_OTHER_JOBS
    assert host("epoch(slice(100, 101)), counters()['bytes_from_source']") == [1, MIB]
    flag.touch()
    assert guest.result() == 100


def test_a_pool_s_directory_is_all_that_nodes_need(cluster, shards):
    with reads_in(shards) as reads:
        nodes = [job(cluster, shards, n, "13M", share=None) for n in range(2)]
        assert [node("epoch() + epoch()") for node in nodes] == [48, 48]
        close_all(nodes)
    assert reads.total() == 24


@pytest.mark.parametrize("writer_is", ["the admitter", "another node"])
def test_a_node_that_comes_in_the_middle_of_a_write_never_reads_old_bytes(
    cluster, shards, writer_is
):
    """The write waits for a paused node, and the newcomer is admitted meanwhile."""
    for name in ("note", "memo"):
        (shards / name).write_text("old")
    nodes = [cluster.puppet(shards, 0, 4, options=["--join-timeout", 0])]
    nodes[0]("await_cache()")
    nodes += [cluster.puppet(shards, n, 4, options=["--join-timeout", 0]) for n in (1, 2)]
    assert [node("await_cache(); read('note'), read('memo')") for node in nodes] == [
        ["old"] * 2
    ] * 3
    writer = nodes[writer_is != "the admitter"]
    pause(*nodes[2].process.pids())
    writer.send("Path(D, 'note').write_text('new')")
    late = cluster.puppet(shards, 3, 4)
    late("await_cache(); read('note'), read('memo')")
    assert writer.result() == 3
    assert late("read('note')") == "new"
    nodes[2].process.signal_all(signal.SIGCONT)
    writer("Path(D, 'memo').write_text('new')")
    assert [node("read('note'), read('memo')") for node in (*nodes, late)] == [["new"] * 2] * 4


def test_nodes_that_come_while_another_keeps_writing_read_nothing_old(cluster):
    (data := cluster.folder / "data").mkdir()
    for number in range(3000):
        (data / str(number)).write_text("old")
    progress = cluster.folder / "progress"
    progress.mkdir()
    writer = cluster.puppet(data, 0, 4, options=["--join-timeout", 0])
    writer("await_cache(); [read(str(n)) for n in range(3000)] and None")
    writer.send(f"""
        for n in range(3000):
            Path(D, str(n)).write_text("new")
            os.truncate(os.open("{progress}/count", os.O_WRONLY | os.O_CREAT), n + 1)
            os.closerange(3, 99)
            time.sleep(0.001)
    """)
    wait_until((progress / "count").exists, "the first write")
    readers = [cluster.puppet(data, n, 4, options=["--join-timeout", 0]) for n in (1, 2, 3)]
    for reader in readers:
        reader.send(f"""
            stale = count = 0
            while count < 3000:
                if count := os.stat("{progress}/count").st_size:
                    stale += read(str(count - 1)) != "new"
                    os.stat(f"{{D}}/{{min(count + 5, 2999)}}"), read(str(min(count + 5, 2999)))
                time.sleep(0.001)
            stale + sum(read(str(n)) != "new" for n in range(3000))
        """)
    assert [reader.result() for reader in readers] == [0, 0, 0]
    writer.result()
    close_all([writer, *readers])
    assert not any("out of touch" in reader.process.stderr for reader in readers)


def test_a_job_that_was_suspended_meets_those_that_came_meanwhile(cluster, shards):
    first = job(cluster, shards, 0)
    first("epoch()")
    pause(*first.process.pids())
    close_all([job(cluster, shards, 1)])
    third = job(cluster, shards, 2)
    first.process.signal_all(signal.SIGCONT)
    files = iter(range(24))

    def reads_from_a_peer():
        time.sleep(0.7)
        return third(f"epoch(slice(n := {next(files)}, n + 1)) and counters()['reads_from_peers']")

    wait_until(reads_from_a_peer, "the two to meet")


def test_a_job_that_is_still_scanning_is_handed_the_copies_too(cluster, shards):
    slow_scan = """
    from milkweed.agent.listings.tree_scan import TreeScan
    run = TreeScan.run
    TreeScan.run = lambda *arguments: time.sleep(2) or run(*arguments)
    """
    first = job(cluster, shards, 0)
    first("epoch()")
    options = ["--pool", cluster.folder / "pool", "--listen", "127.0.0.1", "--share", "sweep"]
    second = cluster.puppet(shards, 1, 1, "1G", options, env=patching_the_agent(cluster, slow_scan))
    log = cluster.folder / "log-1"
    wait_until(lambda: log.exists() and "of job" in log.read_text(), "it to join")
    close_all([first])
    with reads_in(shards) as reads:
        second("await_cache(), epoch()")
    assert reads.total() == 0


def test_a_pool_whose_first_job_has_no_room_cuts_its_units_alike(cluster, small_files):
    first, second = job(cluster, small_files, 0, "0"), job(cluster, small_files, 1)
    second("epoch()")
    with reads_in(small_files) as reads:
        first("epoch()")
    assert reads.total() == 0
