"""A tier gives way on its disk, and leaves it tidy."""

import os
import random
import subprocess
import sys
import tempfile
import time
import zlib
from contextlib import contextmanager
from pathlib import Path

import pytest
from testbed import (
    KIB,
    MIB,
    MILKWEED,
    Puppet,
    close_all,
    copies_in,
    disk_use,
    make_dataset,
    patching_the_agent,
    reads_in,
    wait_until,
    workload,
)

from milkweed.sources import keep_within_budget, kept_files

WEEK = 7 * 86400


@contextmanager
def small_disk(path, *making):
    if os.geteuid() != 0:
        pytest.skip("mounting a disk image needs root")
    path.mkdir()
    image = path.with_suffix(".image")
    subprocess.run(
        ["mkfs.ext4", "-q", "-m0", *making[:-1], image, making[-1]], check=True, capture_output=True
    )
    subprocess.run(["mount", "-o", "loop", image, path], check=True)
    try:
        yield path
    finally:
        subprocess.run(["umount", "-l", path], check=True)


def unsized(cluster, data, disk, **more):
    """Returns a puppet whose tier has no size."""
    words = [*MILKWEED, "run", "--cache", disk, "--memory", "0", data, "--"]
    puppet = Puppet(lambda command, **pipes: cluster.start([*words, *command], **more, **pipes))
    puppet(f"D = {str(data)!r}; await_cache()")
    return puppet


def free_share(disk):
    return (space := os.statvfs(disk)).f_bavail / space.f_blocks


def test_copies_give_way_come_back_and_leave_half_of_the_room(cluster):
    data = make_dataset(cluster.folder / "data", 60, MIB)
    with small_disk(cluster.folder / "disk", "64M") as disk:
        puppet = unsized(cluster, data, disk)
        puppet("epoch()")
        full = disk_use(disk)
        assert full > 36 * MIB
        with open(disk / "checkpoint", "wb", buffering=0) as file:
            for _ in range(8):
                wait_until(lambda: free_share(disk) > 0.08, "room")
                file.write(bytes(4 * MIB))
        (disk / "checkpoint").unlink()
        wait_until(lambda: puppet("epoch()") and disk_use(disk) >= full - 2 * MIB, "the copies")
        close_all([puppet])
        assert 0.48 < free_share(disk) < 0.6


def test_tiny_files_leave_inodes_free(cluster):
    data = make_dataset(cluster.folder / "data", 1500, KIB)
    with small_disk(cluster.folder / "disk", "-N", "1000", "64M") as disk:
        assert unsized(cluster, data, disk)("epoch()") == 1500
        assert len(copies_in(disk)) > 400 and os.statvfs(disk).f_favail > 100


def test_a_size_holds_with_large_blocks(cluster):
    data = make_dataset(cluster.folder / "data", 600, KIB)
    with small_disk(cluster.cache(), "-O", "bigalloc", "-C", "65536", "-N", "5000", "200M") as disk:
        cluster.node(data, workload(data), size="10M").finish()
        assert 5 * MIB < disk_use(disk) <= 10 * MIB


def test_a_pod_keeps_a_fifth_of_the_disk_free(cluster, shards):
    with small_disk(cluster.folder / "disk", "64M") as disk:
        (disk / "images").write_bytes(bytes(35 * MIB))
        unsized(cluster, shards, disk, env={"KUBERNETES_SERVICE_HOST": "127.0.0.1"})("epoch()")
        assert copies_in(disk) and free_share(disk) > 0.17


def test_the_next_job_deletes_what_has_been_unused_for_a_week(cluster, shards, small_files):
    cluster.node(shards, workload(shards)).finish()
    for path in cluster.cache().glob("*/store*/*"):
        os.utime(path, (time.time() - WEEK - 60,) * 2)
    cluster.node(small_files, workload(small_files)).finish()
    assert len(copies_in(cluster.cache())) == 600


def test_a_copy_looks_as_old_as_it_is_and_can_be_copied(cluster, shards):
    script = f"cat {shards}/*/* > /dev/null; cp -r {cluster.cache()} {cluster.folder}/out"
    cluster.node(shards, ["sh", "-ec", script]).finish()
    assert len(copies_in(cluster.folder / "out")) == 24
    for status in map(Path.stat, copies_in(cluster.cache())):
        assert 0 < time.time() - status.st_mtime < 86400 and not status.st_mode & 0o7000


def test_copies_with_the_first_stamp_stay_warm(cluster, shards):
    cluster.node(shards, workload(shards)).finish()
    for copy in copies_in(cluster.cache()):
        tag = int(copy.name[:16], 16) >> 6
        copy.chmod(0o1400)
        os.utime(copy, ns=(0, ((1 << 30) + (tag >> 29)) * 10**9 + (tag & (1 << 29) - 1)))
    cluster.node(shards, workload(shards)).finish()
    assert (cluster.stats()["bytes_from_source"], cluster.stats()["reads_from_node"]) == (0, 24)
    assert not any(copy.stat().st_mode & 0o1000 for copy in copies_in(cluster.cache()))


def test_what_is_kept_in_the_pool_directory_has_a_budget(tmp_path, monkeypatch):
    monkeypatch.setattr(kept_files, "MOST_KEPT", 250)
    for days in (0, 3, 4, 31):
        for ending in ("", ".json"):
            (path := tmp_path / f"catalog2-{days:02}{ending}").write_bytes(bytes(100))
            os.utime(path, (time.time() - days * 86400,) * 2)
    keep_within_budget(tmp_path)
    assert {path.stem for path in tmp_path.iterdir()} == {"catalog2-00", "catalog2-03"}


def test_copies_in_memory_are_mapped_only_up_to_a_tenth_of_the_limit(cluster, shards):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as memory:
        options = ["--cache", f"{memory}:30M", "--memory", "0", shards, "--"]
        code = """
import glob, mmap, sys
maps = []
for path in glob.glob(sys.argv[1] + "/*/*"):
    with open(path) as file:
        maps.append(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))
print(open("/proc/self/maps").read().count("/store2-"))
"""
        node = cluster.milkweed(
            "run", *options, sys.executable, "-c", code, shards, env={"SLURM_MEM_PER_NODE": "100"}
        )
        assert 5 <= int(node.finish()) <= 10 and "a tenth of the job's" in node.stderr


def test_a_users_jobs_share_one_budget(cluster):
    first, second = (
        cluster.puppet(make_dataset(cluster.folder / name, 20, MIB), size="20M") for name in "ab"
    )
    first("await_cache(); epoch()")
    assert disk_use(cluster.cache()) == 20 * MIB

    def holdings():
        assert second("epoch()") == 20
        return [len([*job.glob("?/*")]) for job in cluster.cache().glob("*/store*")]

    wait_until(lambda: holdings() == [10, 10], "equal parts")
    close_all([first])
    wait_until(lambda: max(holdings()) == 20 == sum(holdings()), "the second to take it all")
    assert "shared with your other jobs" in first.process.stderr


def test_a_job_that_takes_a_deleted_directorys_name_shares_the_budget_too(cluster):
    data, other = (make_dataset(cluster.folder / name, 20, MIB) for name in "ab")
    cluster.puppet(data, size="20M")("await_cache(); epoch()")
    cluster.node(other, ["sleep", "0.6"], size="20M").finish()
    second = cluster.puppet(other, size="20M")
    wait_until(lambda: second("epoch()") and disk_use(cluster.cache()) == 20 * MIB, "one budget")


def test_what_two_jobs_have_in_common_counts_once(cluster, shards):
    first = cluster.puppet(shards, size="25M")
    first("await_cache(); epoch()")
    with reads_in(shards) as reads:
        second = cluster.puppet(shards, size="25M")
        assert second("await_cache(); epoch()") == first("time.sleep(0.5); epoch()") == 24
    assert not reads and len(copies_in(cluster.cache())) == 48
    assert disk_use(cluster.cache()) == 24 * MIB


@pytest.mark.parametrize("is_pooled", [False, True])
@pytest.mark.parametrize("is_huge", [False, True])
def test_jobs_that_load_the_same_weights_at_once_make_one_copy(cluster, is_huge, is_pooled):
    (data := cluster.folder / "data").mkdir()
    (data / "model.safetensors").write_bytes(random.Random(1).randbytes(40 * MIB))
    patch = "from milkweed.catalog import units; units.HUGE_FILE = 8 << 20"
    env = patching_the_agent(cluster, patch) if is_huge else {}
    pool = ["--pool", cluster.folder / "pool", "--listen", "127.0.0.1", "--share", "lab"]
    jobs = [
        cluster.puppet(data, options=pool * is_pooled, env=env | {"PBS_JOBID": f"{n}.server"})
        for n in range(3)
    ]
    for job in jobs:
        job("await_cache()")
    for job in jobs:
        job.send("""
            weights = mmap.mmap(os.open(D + "/model.safetensors", 0), 0, prot=mmap.PROT_READ)
            zlib.crc32(weights)
        """)
    assert {job.result() for job in jobs} == {zlib.crc32((data / "model.safetensors").read_bytes())}
    assert sum(job("counters()['bytes_from_source']") for job in jobs) == 40 * MIB
    assert disk_use(cluster.cache()) == 40 * MIB


def test_a_directory_too_large_for_the_jobs_memory_is_left_to_the_source(cluster, shards):
    make_dataset(shards / "many", 3000, 16, per_folder=3000)
    patch = "from milkweed.store.room import allowance; allowance.FEWEST_NAMES = 1000"
    env = {"SLURM_MEM_PER_NODE": "200", **patching_the_agent(cluster, patch)}
    puppet = cluster.puppet(shards, env=env)
    puppet("await_cache()")
    assert puppet("len([path.read_bytes() for path in Path(D).rglob('*.bin')])") == 3024
    close_all([puppet])
    assert disk_use(cluster.cache()) == 24 * MIB
    assert puppet.process.stderr.count("class-000' has too many files to list") == 1
