"""Jobs on a distributed file system that we did not write."""

import tempfile
import time

import pytest
from sources.mounts.moose import Moose
from testbed import KIB, MIB, MILKWEED, close_all, finish_all, make_dataset, python, workloads

NODES = 2
WHOLE_SECONDS = 2.1  # MooseFS keeps no fractions, and the copy of a newer file is not kept


@pytest.fixture(scope="module")
def moose(tmp_path_factory):
    moose = Moose(tmp_path_factory.mktemp("moose"), NODES)
    try:
        moose.start()
        make_dataset(moose.files / "read", 24, 256 * KIB, 8)
        make_dataset(moose.files / "read/shards", 4, 2 * MIB)
        make_dataset(moose.files / "scratch-data", 8, MIB)
        for name in ("own", "outside"):
            (moose.files / name).mkdir()
            (moose.files / name / "a").write_text("old")
        time.sleep(WHOLE_SECONDS)
        yield moose
    finally:
        moose.stop()


def in_step(cluster, data):
    return workloads(data, NODES, "--epochs", 2, "--barriers", tempfile.mkdtemp(dir=cluster.folder))


def on_each(cluster, moose, dataset, commands):
    """The nodes meet on MooseFS too."""
    pool = ["--pool", moose.path / "pool"]
    return finish_all(
        [
            cluster.node(dataset, command, n, NODES, options=pool, before=moose.on(n))
            for n, command in enumerate(commands)
        ]
    )


def test_data_leaves_the_server_once_and_the_next_job_reads_none(cluster, moose):
    size, data = 24 * 256 * KIB + 8 * MIB, moose.path / "read"
    for expected in (size, 0):
        before = moose.bytes_sent()
        on_each(cluster, moose, data, in_step(cluster, data))
        assert sum(cluster.stats(n)["bytes_from_source"] for n in range(NODES)) == expected
        assert expected <= moose.bytes_sent() - before < expected + 0.05 * size


def test_nodes_with_local_homes_meet_in_their_scratch(cluster, moose):
    data, job = moose.path / "scratch-data", []
    for node, command in enumerate(in_step(cluster, data)):
        (home := cluster.folder / f"home-{node}").mkdir()
        options = [*cluster.options(node), "--nodes", NODES, "--listen", "127.0.0.1"]
        words = [*moose.on(node), *MILKWEED, "run", *options, data, "--", *command]
        job.append(cluster.start(words, {"HOME": str(home), "SCRATCH": str(moose.path)}))
    finish_all(job)
    assert (moose.files / ".milkweed-pools").is_dir()
    assert sum(cluster.stats(n)["bytes_from_source"] for n in range(NODES)) == 8 * MIB


def test_one_node_s_write_is_seen_on_the_other(cluster, moose):
    data, pool = moose.path / "own", ["--pool", moose.path / "pool"]
    writer, reader = (
        cluster.puppet(data, n, NODES, options=pool, before=moose.on(n)) for n in (0, 1)
    )
    for node in (writer, reader):
        assert node("await_cache(); read('a')") == "old"
    writer("Path(D, 'a').write_text('new')")
    assert reader("read('a')") == "new"
    close_all([writer, reader])


def test_a_change_between_jobs_is_seen(cluster, moose):
    read = ["cat", moose.path / "outside/a"]
    assert on_each(cluster, moose, read[1].parent, [read] * NODES) == ["old"] * NODES
    (moose.files / "outside/a").write_text("new")
    assert on_each(cluster, moose, read[1].parent, [read] * NODES) == ["new"] * NODES


def test_a_copy_allows_and_refuses_what_moosefs_does(cluster, moose):
    code = """
        import errno, glob, os, sys
        for _ in range(2):
            fd = os.open(min(glob.glob(sys.argv[1] + "/*/*")), os.O_DIRECT)
            print(os.pread(fd, 5, 3).hex())
            for place in sys.argv[2:]:
                try: print(os.copy_file_range(fd, os.open(place, os.O_CREAT | os.O_WRONLY), 4096))
                except OSError as error: print(errno.errorcode[error.errno])
    """
    data = moose.path / "scratch-data"
    command = python(code, data, moose.path / "out", cluster.folder / "out")
    plain = cluster.start([*moose.on(0), *command]).finish()
    assert plain.split()[1:3] == ["4096", "EXDEV"]
    assert cluster.node(data, command, before=moose.on(0)).finish() == plain
    assert cluster.stats()["reads_from_node"] == 1
