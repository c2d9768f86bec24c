"""Nodes without disks: their copies are in memory, which they give back."""

import json
import os
import re
import signal
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from source_reads import files_read_in
from testbed import (
    MIB,
    Puppet,
    close_all,
    make_dataset,
    opens_in,
    patching_the_agent,
    pause,
    python,
    strict_patch,
    wait_until,
)

from milkweed.base.files import publish

DISKLESS = python(
    strict_patch("""
    import runpy
    from milkweed.config import storage
    storage.local_disks, storage.HOMES = list, storage.HOMES[:1]
    runpy.run_module("milkweed", run_name="__main__")
    """)
)
GROW = """
    own = int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0]) << 10
    ballast = []
    for _ in range(({size} - own) >> 22):
        ballast.append(mmap.mmap(-1, 1 << 22, mmap.MAP_PRIVATE | mmap.MAP_POPULATE))
        time.sleep(0.005)
"""


def diskless(cluster, dataset, *options, before=(), env=None):
    def start(words, **pipes):
        run = [*before, *DISKLESS, "run", *options, dataset, "--", *words]
        return cluster.start(run, env, **pipes)

    puppet = Puppet(start)
    puppet(f"D = {str(dataset)!r}; await_cache()")
    return puppet


def bytes_in(directory):
    total = 0
    for folder, _, names in os.walk(directory):  # unlike glob, it passes over what vanishes
        for name in names if Path(folder).match("store*/?") else []:
            with suppress(FileNotFoundError):
                total += os.path.getsize(f"{folder}/{name}")
    return total


def bytes_held(puppet):
    """On its tier, by the path that the shims are given."""
    code = """
        from milkweed.abi.session import SessionDirectory
        SessionDirectory(Path(os.environ["MILKWEED_SESSION"])).state.places.tiers[0].value.decode()
    """
    return bytes_in(Path(puppet(code)).parent)


@pytest.fixture
def container(cluster, unshared):
    """Gives the words that enter it, and the way to its /dev/shm from outside."""

    def container(size, has_user_namespaces=True):
        script = f"mount -t tmpfs -o size={size} none /dev/shm"
        if not has_user_namespaces:
            script += " && echo 0 >/proc/sys/user/max_user_namespaces"
        holder = cluster.start([*unshared, "sh", "-c", f"{script} && echo ready && exec sleep 300"])
        wait_until(lambda: holder.stdout, "the mount")
        pid = holder.popen.pid
        enter = ["nsenter", "--target", pid, "--user", "--mount", "--preserve-credentials"]
        return enter, Path(f"/proc/{pid}/root/dev/shm")

    return container


def test_the_tier_needs_no_room_in_dev_shm_and_status_finds_it(cluster, shards, container):
    enter, shm = container("8m")
    node = diskless(cluster, shards, before=enter)
    assert node("epoch()") == 24
    with files_read_in(shards) as read:
        pause(agent := node.process.agent())  # so that the shim must find the copies itself
        assert node("epoch()") == 24
        os.kill(agent, signal.SIGCONT)
    assert not read and not bytes_in(shm)
    caches = json.loads(cluster.start([*enter, *DISKLESS, "status", "--json"]).finish())["caches"]
    assert [each["bytes"] for each in caches if each["is_temporary"]] == [24 * MIB]
    close_all([node])


def test_ranks_in_sibling_user_namespaces_find_the_copies_themselves(cluster, shards, unshared):
    """As with an unprivileged container for each rank. Neither can look into the other's processes."""
    rank = ["--pool", cluster.folder / "pool", "--nodes", 2, "--listen", "127.0.0.1", "--linger", 0]
    first, second = (diskless(cluster, shards, *rank, before=unshared) for _ in range(2))
    agent = first.process.agent()
    assert agent and not second.process.agent()
    assert second.errno(f"os.readlink('/proc/{agent}/fd/0')") == "EACCES"
    assert second("epoch()") == 24
    wait_until(lambda: second("os.path.isdir(os.environ['MILKWEED_TIER'] + '/0')"), "the door")
    pause(agent)  # so that the shim must find the copies itself
    with files_read_in(shards) as read:
        assert second("epoch()") == 24
    os.kill(agent, signal.SIGCONT)
    assert not read
    close_all([first, second])


def test_a_killed_agents_tier_is_emptied_though_the_job_has_a_copy_open(cluster, shards, container):
    node = diskless(cluster, shards, before=container("8m")[0])
    assert node("epoch()") == 24
    node("kept = open(min(Path(D).glob('*/*')), 'rb')")
    # From outside, since the shim would answer for the source.
    kept = os.open(node("f'/proc/{os.getpid()}/fd/{kept.fileno()}'"), os.O_RDONLY)

    def mebibytes_in_use():
        space = os.statvfs(kept)
        return (space.f_blocks - space.f_bfree) * space.f_frsize // MIB

    assert mebibytes_in_use() == 24
    os.kill(node.process.agent(), signal.SIGKILL)
    wait_until(lambda: mebibytes_in_use() == 1, "the other copies to go")
    os.close(kept)
    assert node("len(kept.read())") == MIB
    wait_until(lambda: node("epoch()") and bytes_held(node) == 24 * MIB, "a new tier")


@pytest.mark.parametrize("killed", ["nothing", "run and the agent", "all"])
def test_without_user_namespaces_the_tier_is_swept(cluster, shards, container, killed):
    enter, shm = container("2g", has_user_namespaces=False)
    node = diskless(cluster, shards, before=enter)
    assert node("epoch()") == 24 and bytes_in(shm) == 24 * MIB
    if killed == "nothing":
        close_all([node])
    elif killed == "all":
        pause(*node.process.pids())
        node.process.signal_all()
        wait_until(lambda: not node.process.pids(), "the job to die")
        cluster.start([*enter, *DISKLESS, "clean"]).finish()
    else:
        pause(*(pids := [node.process.popen.pid, node.process.agent()]))
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not bytes_in(shm), "the copies to go", 10)


def test_without_user_namespaces_a_small_dev_shm_is_left_to_the_job(cluster, shards, container):
    enter, shm = container("64m", has_user_namespaces=False)
    node = diskless(cluster, shards, before=enter, env={"SLURM_MEM_PER_NODE": "128"})
    assert node("epoch()") == 24
    with files_read_in(shards) as read:
        assert node("epoch()") == 24
    assert not read and not bytes_in(shm)  # the window has the tier's room
    close_all([node])
    assert "make /dev/shm larger" in node.process.stderr


def test_staging_says_that_the_tier_would_not_last(cluster, shards):
    with opens_in(shards) as opens:
        (staging := cluster.start([*DISKLESS, "stage", shards])).finish()
    assert "this node stages nothing" in staging.stderr and not opens


@pytest.fixture
def limited(cluster):
    """The words that hold a command to 1 GiB, in a new cgroup."""
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        # In version 2, a cgroup that has processes cannot limit those below it.
        above = path if controllers else os.path.dirname(path)
        group = Path(f"/sys/fs/cgroup/{controllers}{above}/milkweed-test-{os.getpid()}")
        limit = group / ("memory.limit_in_bytes" if controllers else "memory.max")
        if controllers not in ("memory", "") or not os.access(
            group.with_name("cgroup.procs"), os.W_OK
        ):
            continue
        group.mkdir()
        try:
            if limit.exists():
                limit.write_text(str(1024 * MIB))
                yield ["sh", "-c", f'echo $$ >{group}/cgroup.procs && exec "$@"', "-"]
                cluster.close()
                return
        finally:
            wait_until(lambda group=group: is_removed(group), "the cgroup to empty")
    pytest.skip("no memory cgroup can be made")


class Gauge:
    """Stands in for the kernel's word on how much memory the node has left."""

    def __init__(self, cluster):
        self._path = cluster.folder / "meminfo"
        self.show(1 << 40)
        code = f"""
            import pathlib
            from milkweed.store.room import allowance
            from milkweed.base import memory_limits
            memory_limits.MEMORY_INFO = pathlib.Path({str(self._path)!r})
            allowance.CALM_SECONDS = allowance.LONGEST_PAUSE = 0.1
        """
        self.env = {"SLURM_MEM_PER_NODE": "256", **patching_the_agent(cluster, code)}

    def show(self, left):
        publish(self._path, b"MemAvailable: %d kB\n" % (left >> 10))


def is_removed(group):
    with suppress(OSError):
        group.rmdir()
    return not group.exists()


def test_a_job_that_grows_to_its_limit_gets_the_memory(cluster, limited):
    data = make_dataset(cluster.folder / "data", 80, 4 * MIB)
    node = diskless(cluster, data, before=limited)
    agent = node.process.agent()
    assert node("epoch()") == 80 and bytes_held(node) == 256 * MIB
    node(GROW.format(size=int(0.9 * 1024) * MIB))
    wait_until(lambda: not bytes_held(node), "the copies to go")
    assert node("epoch()") == 80 and node.process.agent() == agent
    close_all([node])
    assert node.process.stderr.count("memory is short") == 1


def test_the_pool_takes_over_what_a_node_gives_back_and_later_uses_its_room(cluster, shards):
    gauge = Gauge(cluster)
    pool = ["--pool", cluster.folder / "pool", "--nodes", 2, "--listen", "127.0.0.1"]
    other = cluster.puppet(shards, 1, 2, size="12M", options=["--memory", "2M"])
    node = diskless(cluster, shards, *pool, env=gauge.env)
    other("await_cache()")

    def source_reads_in_an_epoch():
        with files_read_in(shards) as read:
            assert other("epoch()") == 24
        return len(read)

    assert node("epoch()") == 24
    wait_until(lambda: source_reads_in_an_epoch() == 0, "the pool to hold it all")
    gauge.show(0)
    wait_until(lambda: not bytes_held(node), "the copies to go")
    wait_until(lambda: source_reads_in_an_epoch() == 12, "the other node to fill up")
    gauge.show(1 << 40)
    wait_until(lambda: source_reads_in_an_epoch() == 0, "the room to be used again")
    close_all([node, other])


def test_the_window_is_given_back_too(cluster, shards):
    gauge = Gauge(cluster)
    node = cluster.puppet(shards, size="0", env=gauge.env)
    node("await_cache()")
    descriptors = Path(f"/proc/{node.process.agent()}/fd")

    def copies_in_the_window():
        with suppress(FileNotFoundError):
            return sum(
                bool(re.match("/memfd:|/#", os.readlink(path))) for path in descriptors.iterdir()
            )

    assert node("epoch()") == 24
    wait_until(lambda: copies_in_the_window() == 16, "a full window")
    gauge.show(0)
    wait_until(lambda: copies_in_the_window() == 0, "the copies to go")
    assert node("epoch()") == 24
    close_all([node])
    assert "memory is short" in node.process.stderr


@pytest.mark.parametrize("size", [4 * MIB, 200 << 10])
@pytest.mark.parametrize("opening", ["os.open(path, 0)", "libc.fileno(fopen(path))"])
def test_a_job_keeps_only_a_tenth_of_its_limit_open(cluster, container, size, opening):
    data = make_dataset(cluster.folder / "data", 48 * MIB // size, size)
    node = diskless(cluster, data, before=container("8m")[0], env=Gauge(cluster).env)
    node("""
        import ctypes
        libc, paths = ctypes.CDLL(None), sorted(map(bytes, Path(D).glob("*/*")))
        libc.fopen.restype = ctypes.c_void_p
        fopen = lambda path: ctypes.c_void_p(libc.fopen(path, b"r"))
        epoch()
    """)
    descriptors = Path(f"/proc/{node('os.getpid()')}/fd")

    def open_all_and_count_copies():
        kept = node(f"kept = [{opening} for path in paths]; kept")
        return size * sum("/store2-" in os.readlink(descriptors / str(fd)) for fd in kept)

    assert 8 * MIB <= open_all_and_count_copies() <= 256 * MIB / 10
    with files_read_in(data) as read:
        check = "b'%08x' % zlib.crc32(os.read(fd, 1 << 23)) in path"
        assert node(f"all({check} for fd, path in zip(kept, paths))")
    assert not read

    def close_all_and_try_again():
        node("[os.close(fd) for fd in kept] and None")
        return open_all_and_count_copies() >= 8 * MIB

    wait_until(close_all_and_try_again, "the closed copies to count no more")


def test_an_earlier_jobs_copies_in_a_named_tmpfs_stay_until_memory_is_short(
    cluster, shards, container
):
    (enter, shm), gauge, cache = container("1g"), Gauge(cluster), ["--cache", "/dev/shm"]
    cluster.start([*enter, *DISKLESS, "stage", *cache, shards], gauge.env).finish()
    other = make_dataset(cluster.folder / "other", 1, MIB)
    node = diskless(cluster, other, *cache, before=enter, env=gauge.env)
    assert bytes_in(shm) == 24 * MIB and "/dev/shm get only 112 MiB" in node.process.stderr
    gauge.show(0)
    wait_until(lambda: not bytes_in(shm), "the copies to go")


def test_an_overlay_on_memory_is_no_disk(cluster, shards, unshared):
    (layers := cluster.folder / "layers").mkdir()
    script = f"""
        mount -t tmpfs none {layers}; cd {layers}; mkdir lower upper work merged
        mount -t overlay -o lowerdir=lower,upperdir=upper,workdir=work none merged
        TMPDIR={layers}/merged "$@"; "$@" --cache merged:1T
    """
    dry_run = [sys.executable, "-m", "milkweed", "run", "--dry-run", shards]
    shown = cluster.start([*unshared, "sh", "-ec", script, "-", *dry_run])
    by_default, named = (line for line in shown.finish().splitlines() if line.startswith("cache"))
    assert "merged" not in by_default and "within 50% of the job's memory" in named
