"""A peer's sample of a copy is tested against stored checksums, and costs the holder little."""

import os
import random
import time
import zlib
from contextlib import suppress
from pathlib import Path

import pytest
from testbed import KIB, MIB, close_all, copies_in, patching_the_agent, wait_until

SIZE = 22 * MIB + 70 * KIB + 5
CONTENT = random.Random(5).randbytes(SIZE)
SMALL_IS_HUGE = "from milkweed.catalog import units; units.HUGE_FILE = 8 << 20"
HOLDING = {
    "shard": "len(Path(D, 'file').read_bytes())",
    "chunks": "len(Path(D, 'file').read_bytes())",
    "whole copy": "len(m := mmap.mmap(os.open(f'{D}/file', 0), 0, prot=mmap.PROT_READ))",
}
# Inside a block, across two, across several buffers at an odd place, and at the very end.
RANGES = [(13 * MIB + 9, 100), (9 * MIB - 7, 4096), (5 * MIB + 13, 600 * KIB + 1), (SIZE - 50, 50)]


class Job:
    """A holder of the file, and a reader that has no room for it."""

    def __init__(self, cluster, kind):
        self._cluster, self._kind = cluster, kind
        (data := cluster.folder / "data").mkdir()
        (data / "file").write_bytes(CONTENT)
        written = (data / "file").stat().st_ctime
        wait_until(lambda: time.time() > written + 0.1, "the file to be old enough to keep")

    def start(self):
        cluster = self._cluster
        env = {} if self._kind == "shard" else patching_the_agent(cluster, SMALL_IS_HUGE)
        self.holder, self.reader = (
            cluster.puppet(
                cluster.folder / "data", node, 2, size, ["--strict", "--memory=0"], env=env
            )
            for node, size in enumerate(["1G", "0"])
        )
        assert self.holder(HOLDING[self._kind]) == SIZE
        if self._kind == "whole copy":
            wait_until(self._is_whole, "the whole copy")
        self.reader("fd = os.open(f'{D}/file', os.O_RDONLY)")

    def _is_whole(self):
        with suppress(FileNotFoundError):
            copies = copies_in(self._cluster.cache())
            return [(path.suffix, path.stat().st_size) for path in copies] == [("", SIZE)]

    def sample(self):
        """Returns how many bytes the holder's agent has read from files for it."""
        before = self._bytes_read()
        for start, size in RANGES:
            got = self.reader(f"zlib.crc32(os.pread(fd, {size}, {start}))")
            assert got == zlib.crc32(CONTENT[start : start + size])
        return self._bytes_read() - before

    def _bytes_read(self):
        return int(Path(f"/proc/{self.holder.process.agent()}/io").read_text().split()[1])

    def rot(self, start):
        for path in copies_in(self._cluster.cache()):
            if (at := path.read_bytes().find(CONTENT[start:][:32])) >= 0:
                before = path.stat()
                path.chmod(0o600)
                with path.open("r+b") as file:
                    os.pwrite(file.fileno(), bytes([CONTENT[start] ^ 1]), at)
                path.chmod(before.st_mode)
                return os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        raise AssertionError("no copy has those bytes")

    def end(self):
        """Returns what the holder has taken from the source."""
        close_all([self.holder, self.reader])
        assert self._cluster.stats(1)["bytes_from_peers"] >= sum(size for _, size in RANGES)
        assert self._cluster.stats(1)["bytes_from_source"] == 0
        return self._cluster.stats(0)["bytes_from_source"]


@pytest.fixture(params=HOLDING)
def job(cluster, request):
    (job := Job(cluster, request.param)).start()
    return job


def test_rot_in_a_range_does_not_reach_the_peer(job):
    job.sample()
    job.rot(RANGES[2][0] + 400 * KIB)
    job.sample()
    assert job.end() > SIZE


def test_a_sample_is_cheap_in_this_job_and_the_next(job):
    assert job.sample() < 3 * MIB
    assert job.end() == SIZE
    job.start()
    assert job.sample() < 3 * MIB
    assert job.end() == 0


@pytest.mark.parametrize("job", ["shard", "whole copy"], indirect=True)
@pytest.mark.parametrize("damage", ["absent", "noise", "flipped"])
def test_a_store_without_good_waypoints_stays_warm_and_takes_them_afresh(cluster, job, damage):
    """Earlier releases wrote none."""
    job.sample(), job.end()
    [log] = cluster.cache().rglob("waypoints1")
    content = log.read_bytes()
    log.unlink()
    if damage != "absent":
        flipped = content[:40] + bytes(byte ^ 1 for byte in content[40:])
        log.write_bytes(flipped if damage == "flipped" else CONTENT[:999])
    job.start()
    assert job.sample() > 4 * MIB
    assert job.sample() < 3 * MIB
    assert job.end() == 0
