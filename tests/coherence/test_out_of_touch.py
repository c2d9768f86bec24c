"""A change is never missed, even in bulk, whatever is wrong with the nodes or the pool's directory."""

import os
import shutil
import signal
import time
from contextlib import suppress
from pathlib import Path

import pytest
from testbed import close_all, pad_to_bulk, patching_the_agent, pause, wait_until

from milkweed.abi.layout import LEASE_MS

HANGS_WHILE_THE_FLAG_IS_THERE = """
    def hanging(function):
        def call(path, *rest, **more):
            while "/pool/" in str(path) and os.path.exists(os.environ["FLAG"]):
                time.sleep(0.05)
            return function(path, *rest, **more)
        return call
    for name in ("utime", "listdir", "mkdir", "rmdir"):
        setattr(os, name, hanging(getattr(os, name)))
"""


@pytest.fixture
def data(tmp_path):
    folder = pad_to_bulk(tmp_path / "data")
    for name in ("note", "memo"):
        (folder / name).write_text("old")
    return folder


def believing(puppets):
    for puppet in puppets:
        wait_until(lambda: puppet("use_in_bulk(); is_believed('note')"), "trust")  # noqa: B023
    return puppets


@pytest.fixture
def small_disk(cluster, unshared):
    """A file system with few inodes, seen through the process that has it mounted."""
    (point := cluster.folder / "small").mkdir()
    script = f"mount -t tmpfs -o nr_inodes=32 tmpfs {point} && echo mounted && exec sleep 600"
    holder = cluster.start([*unshared, "sh", "-c", script])
    wait_until(lambda: holder.stdout, "the mount")
    return Path(f"/proc/{holder.popen.pid}/root{point}")


def fill(disk):
    with suppress(OSError):
        for _ in range(99):
            (disk / os.urandom(4).hex()).touch()


def cut_off(how, writer, reader):
    if how == "the reader's node":
        pause(*reader.process.pids())
    elif how == "the writer's agent":
        pause(writer.process.popen.pid)  # or it would start another
        os.kill(writer.process.agent(), signal.SIGKILL)


def assert_writes_are_seen(writer, reader):
    for name in ("note", "memo"):
        assert writer(f"Path(D, {name!r}).write_text('new')") == 3
    reader.process.signal_all(signal.SIGCONT)
    deadline = time.monotonic() + 2.5  # long enough for a wrong renewal
    while time.monotonic() < deadline:
        assert reader("read('note'), read('memo')") == ["new", "new"]


@pytest.mark.parametrize("silent", ["nobody", "the reader's node", "the writer's agent"])
def test_the_directory_fills_up(cluster, data, small_disk, silent):
    writer, reader = believing(cluster.puppets(data, 2, options=["--pool", small_disk]))
    fill(small_disk)
    cut_off(silent, writer, reader)
    assert_writes_are_seen(writer, reader)


def test_nodes_that_cannot_meet_check_each_open(cluster, data, small_disk):
    fill(small_disk)
    writer, reader = cluster.puppets(data, 2, options=["--pool", small_disk])
    assert reader("epoch(), epoch(), is_believed('note')") == [40, 40, False]
    assert reader("counters()['reads_from_node']") >= 40
    assert_writes_are_seen(writer, reader)


@pytest.mark.parametrize("writer_is", ["first", "late"])
def test_a_latecomer_and_a_full_directory(cluster, data, small_disk, writer_is):
    options = ["--pool", small_disk, "--join-timeout", 0]
    nodes = []
    for node in range(2):
        nodes.append(cluster.puppet(data, node, 2, options=options))
        assert nodes[-1]("epoch(), read('note'), read('memo')") == [40, "old", "old"]
    fill(small_disk)
    assert_writes_are_seen(*(nodes if writer_is == "first" else reversed(nodes)))


def test_one_node_too_many_comes_after_a_change(cluster, data):
    writer, _ = believing(cluster.puppets(data, 2))
    writer("Path(D, 'note').write_text('first')")
    # As a launcher's job, where a complete pool cannot be another job's.
    unique = """
    from milkweed.agent import joining
    choose = joining.choose_job
    joining.choose_job = lambda me, all, lost, most, wait: choose(me, all, lost, None, wait)
    """
    late = cluster.puppet(data, 2, 2, env=patching_the_agent(cluster, unique))
    assert late("epoch(), read('note'), read('memo')") == [40, "first", "old"]
    assert_writes_are_seen(writer, late)


def test_a_hung_directory_costs_a_healthy_pool_nothing(cluster, data):
    flag = cluster.folder / "hung"
    env = patching_the_agent(cluster, HANGS_WHILE_THE_FLAG_IS_THERE) | {"FLAG": str(flag)}
    puppets = believing(cluster.puppets(data, 4, env=env))
    flag.touch()
    time.sleep(LEASE_MS / 1000 + 1)
    puppets[3]("Path(D, 'note').write_text('new')")
    assert [puppet("read('note'), is_believed('memo')") for puppet in puppets] == [
        ["new", True]
    ] * 4
    close_all(puppets)


@pytest.mark.parametrize("then_killed", [False, True])
def test_a_wiped_session_is_put_back(cluster, data, then_killed):
    wiped, other = puppets = believing(cluster.puppets(data, 2))
    session = wiped.process.session()
    descriptors = Path(f"/proc/{wiped.process.popen.pid}/fd")
    wait_until(
        lambda: any(each.resolve().name == "catalog" for each in descriptors.iterdir()), "`run`"
    )
    shutil.rmtree(session)
    if then_killed:
        os.kill(agent := wiped.process.agent(), signal.SIGKILL)
        wait_until(lambda: wiped.process.agent() not in (None, agent), "another agent")
    assert wiped("os.system(f'printf new > {D}/note')") == 0
    assert other("read('note')") == "new"
    time.sleep(LEASE_MS / 1000 + 1)
    before = wiped("counters()['reads_from_node']")
    assert wiped("os.system(f'cat {D}/padding* > /dev/null')") == 0
    assert wiped("counters()['reads_from_node']") == before + 40
    close_all(puppets)
    assert not session.exists()


def test_nothing_piles_up_in_the_pool_directory(cluster, data):
    pool = cluster.folder / "pool"
    for puppet in cluster.puppets(data, 2, options=["--exclude", "other"]):
        puppet.process.signal_all()
    [dead] = pool.iterdir()
    os.utime(dead, (time.time() - 2 * 3600,) * 2)
    (pool / "not ours").mkdir()
    nodes = [cluster.node(data, ["sh", "-c", f"cat {data}/note; exit 1"], n, 2) for n in range(2)]
    assert [node.popen.wait(60) for node in nodes] == [1, 1]
    assert os.listdir(pool) == ["not ours"]


def test_a_change_made_by_a_node_that_the_others_gave_up_waiting_for(cluster, data):
    flag = cluster.folder / "go on"
    slow_to_start = f"""
    from milkweed.agent import node
    node.START_BARRIER_SECONDS, start = 0.5, node.Node.start
    def slowly(self):
        while os.environ.get("SLOW") and not os.path.exists("{flag}"):
            time.sleep(0.05)
        return start(self)
    node.Node.start = slowly
    """
    env = patching_the_agent(cluster, slow_to_start)
    reader = cluster.puppet(data, 0, 2, env=env)
    wait_until(lambda: list(cluster.folder.glob("pool/*/*/contact.")), "its contact")
    writer = cluster.puppet(data, 1, 2, "0", env=env | {"SLOW": "1"})
    assert reader("await_cache(); epoch(), read('note')") == [40, "old"]
    writer("Path(D, 'note').write_text('new')")
    assert reader("read('note')") == "new"
    flag.touch()
    wait_until(lambda: reader("epoch() and is_believed('memo')"), "a lease and a listing")
    assert reader("read('note')") == "new"


def test_a_session_that_is_wiped_before_the_pool_has_formed(cluster, data):
    wiped = cluster.puppet(data, 0, 2)
    wait_until(lambda: list(cluster.folder.glob("pool/*/*/contact.")), "its contact")
    shutil.rmtree(session := wiped.process.session(), ignore_errors=True)
    wait_until((session / "session").exists, "the session")
    other = cluster.puppet(data, 1, 2)
    assert other("read('note'), counters()['reads_from_source']") == ["old", 1]
    assert wiped("await_cache(); os.system(f'printf new > {D}/note'), epoch()") == [0, 40]
    assert other("read('note')") == "new"
    assert wiped("counters()['bypassed_fault']") == 0


def test_the_directory_was_full_only_while_the_writer_started(cluster, data, small_disk):
    options = ["--pool", small_disk, "--join-timeout", 0]
    fill(small_disk)
    writer = cluster.puppet(data, 0, 2, options=options)
    writer("await_cache()")
    for path in small_disk.iterdir():
        path.unlink()
    reader = cluster.puppet(data, 1, 2, options=options)
    assert reader("epoch(), read('note'), read('memo')") == [40, "old", "old"]
    assert_writes_are_seen(writer, reader)


def test_a_writer_that_can_reach_no_agent(cluster, data, unshared):
    writer, reader = believing(cluster.puppets(data, 2, before=unshared))
    assert writer("os.chroot(D); Path('/note').write_text('new')") == 3
    assert reader("read('note')") == "new"


def test_a_program_with_another_dev_shm_is_named(cluster, data, unshared):
    script = f"mount -t tmpfs shm /dev/shm && cat {data}/note"
    node = cluster.node(data, [*unshared, "sh", "-c", script])
    assert node.finish() == "old"
    assert "'cat' ran uncached" in node.stderr and "a /dev/shm of its own" in node.stderr


def uncounted(cluster, data, node, variables=(), **more):
    """Of a job that has a name, but no count of its nodes."""
    task = {"PBS_JOBID": "7.server", "PBS_TASKNUM": str(node + 2), "PBS_NODENUM": str(node)}
    pool = ["--pool", cluster.folder / "pool", "--listen", "127.0.0.1"]
    puppet = cluster.puppet(data, node, 1, "1G", pool, env=task | dict(variables), **more)
    puppet("await_cache()")
    return puppet


NO_ROUTE_WHILE_THE_FLAG_IS_THERE = """
    from milkweed.abi import pump
    from milkweed.pool import gossip, peers
    is_cut = lambda: os.path.exists(os.environ["FLAG"])
    dial, take = peers.dial, pump.take_connection
    peers.dial = gossip.dial = lambda to, *rest: dial(type(to)(to.host, 1) if is_cut() else to, *rest)
    pump.take_connection = lambda node: -1 if is_cut() else take(node)
"""


def test_a_node_that_is_cut_off_from_everything_does_not_take_itself_for_the_last(cluster, data):
    hangs = HANGS_WHILE_THE_FLAG_IS_THERE.replace('os.environ["FLAG"]', "os.getenv('HANGS', '')")
    flag = cluster.folder / "cut"
    env = patching_the_agent(cluster, NO_ROUTE_WHILE_THE_FLAG_IS_THERE + hangs) | {"FLAG": flag}
    writer = uncounted(cluster, data, 0, env)
    reader = uncounted(cluster, data, 1, env | {"HANGS": flag})
    wait_until(lambda: reader("epoch() and is_believed('note')"), "trust")
    flag.touch()
    writer("Path(D, 'note').write_text('new')")
    assert reader("read('note')") == "new"


def test_a_node_that_has_missed_a_change_gets_its_trust_back(cluster, data):
    writer, reader = believing(cluster.puppets(data, 2))
    cut_off("the reader's node", writer, reader)
    assert_writes_are_seen(writer, reader)
    wait_until(lambda: reader("epoch() and is_believed('note')"), "a new listing")
    assert reader("read('note')") == "new"


def test_a_dead_node_costs_the_others_a_check_and_not_their_copies(cluster, data):
    lost, reader = believing(cluster.puppets(data, 2))
    lost.process.signal_all()
    wait_until(lambda: not reader("is_believed('note')"), "the lease to end")
    before = reader("counters()['reads_from_node']")
    assert reader("epoch(), counters()['reads_from_node']") == [40, before + 40]
    wait_until(lambda: "out of touch" in reader.process.stderr, "the warning")
