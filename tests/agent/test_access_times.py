"""What a job reads from the cache must not look unused at the source, and the rest must."""

import os
import time

import pytest
from source_reads import files_read_in
from sources.archive.packing import tar_of
from testbed import (
    KIB,
    close_all,
    finish_all,
    make_dataset,
    opens_in,
    patching_the_agent,
    wait_until,
    workload,
)

DAY = 86400


def age(paths, days=20):
    for path in paths:
        os.utime(path, ns=(time.time_ns() - days * DAY * 10**9, path.stat().st_mtime_ns))
    time.sleep(0.05)  # the copy of a file that has only just changed is not kept


def accessed(paths):
    return [path for path in paths if path.stat().st_atime > time.time() - DAY]


@pytest.fixture
def files(tmp_path):
    if os.statvfs(tmp_path).f_flag & os.ST_NOATIME:
        pytest.skip("the temporary directory is mounted with noatime")
    age(paths := sorted(make_dataset(tmp_path / "data", 60, 40 * KIB).rglob("*.bin")))
    return paths


@pytest.fixture
def data(files):
    return files[0].parents[1]


def stage(cluster, data, node=0):
    cluster.milkweed("stage", *cluster.options(node), data).finish()


@pytest.mark.parametrize("options", [[], ["--immutable"]])
def test_a_warm_job_moves_the_times_of_what_it_reads(cluster, data, files, options):
    cluster.milkweed("stage", *cluster.options(), *options, data).finish()
    assert not accessed(files)
    for reads in (2, 0):
        with files_read_in(data) as read:
            cluster.node(data, ["cksum", *files[3:5]], options=options).finish()
        assert accessed(files) == files[3:5] and read.total() == reads
        assert cluster.stats()["reads_from_node"] == 2


def test_what_is_only_prefetched_keeps_its_time(cluster, data, files):
    puppet = cluster.puppet(data)
    puppet("epoch(slice(1))")
    wait_until(lambda: puppet("counters()['bytes_from_source']") > 40 * KIB, "the prefetch")
    wait_until(lambda: accessed(files), "the time to move while the job runs")
    close_all([puppet])
    assert len(accessed(files)) == 1


def test_one_node_reads_each_file_though_all_have_used_it(cluster, data, files):
    for node in range(3):
        stage(cluster, data, node)
    puppets = cluster.puppets(data, 3)
    with files_read_in(data) as read:
        assert [puppet("epoch()") for puppet in puppets] == [60] * 3
        close_all(puppets)
    assert accessed(files) == files and read.total() == 60


def test_a_file_that_only_one_node_has_used_is_not_missed(cluster, data, files):
    nodes = [cluster.node(data, ["true"], 0, 2), cluster.node(data, workload(data), 1, 2)]
    finish_all(nodes)
    assert accessed(files) == files


def test_a_file_that_was_accessed_this_week_is_left_alone(cluster, data, files):
    age(files, days=6)
    stage(cluster, data)
    with files_read_in(data) as read:
        cluster.node(data, workload(data)).finish()
    assert not read


def test_it_gives_up_on_a_mount_whose_times_do_not_move(cluster, data, unshared):
    (fixed := cluster.folder / "fixed").mkdir()
    script = f'mount -t tmpfs -o noatime none {fixed} && cp -a {data}/. {fixed} && exec "$@"'
    puppet = cluster.puppet(fixed, before=[*unshared, "sh", "-c", script, "-"])
    with files_read_in(f"/proc/{puppet('os.getpid()')}/root{fixed}") as read:
        assert puppet("epoch()") == 60
        close_all([puppet])
    assert read.total() == 60 + 3


def test_a_source_that_hangs_does_not_hold_the_job_for_ever(cluster, data, files):
    hanging = """
        from milkweed.agent import access_times
        access_times.FINISHING_SECONDS = 0.5
        access_times.AccessTimes._read = lambda *_: time.sleep(3600)
    """
    cluster.node(data, workload(data), env=patching_the_agent(cluster, hanging)).finish()
    assert cluster.stats()["bytes_from_source"] == 60 * 40 * KIB and not accessed(files)


@pytest.mark.usefixtures("files")
def test_a_member_moves_the_time_of_its_archive(cluster):
    """Listing them moves all, so the agent is told that no time is recent enough."""
    (shelf := cluster.folder / "shelf").mkdir()
    for name in "abc":
        tar_of(shelf / f"{name}.tar", (name, name.encode()))
    time.sleep(0.05)
    word = f"{cluster.folder}/shown={shelf}/*.tar"
    stage(cluster, word)
    env = patching_the_agent(
        cluster, "from milkweed.agent import access_times; access_times.STALE_ACCESS_S = -60"
    )
    with opens_in(shelf) as opens:
        assert cluster.node(word, ["cat", cluster.folder / "shown/b"], env=env).finish() == "b"
    names = {name.rstrip(b"\0"): count for (_, name), count in opens.items()}
    assert names[b"b.tar"] == 1 and b"c.tar" not in names
