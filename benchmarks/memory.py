"""Counts the kills of a job that grows to 85% of its memory limit, on a node without disks.

    python benchmarks/memory.py [RUNS]

Needs root, and a memory cgroup of version 1.
"""

import mmap
import os
import subprocess
import sys
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

from rig import new_cluster, publish
from testbed import KIB, MIB, make_dataset, python, strict_patch, wait_until

GIB, POPULATE = 1 << 30, 23
ROWS = [  # the limit, the files' size, the job's pages, and what else it does
    (4 * GIB, 4 * MIB, "ordinary", "reads"),
    (2 * GIB, 28 * KIB, "ordinary", "reads"),
    (512 * MIB, 4 * MIB, "huge", "reads"),
    (4 * GIB, 4 * MIB, "huge", "reads"),
    (2 * GIB, 28 * KIB, "huge", "reads"),
    (2 * GIB, 4 * MIB, "huge", "keeps all open"),
    (2 * GIB, 4 * MIB, "huge", "maps all"),
    (GIB, 0, "huge", "lists 300,000 names"),
]
DISKLESS = """
    import runpy
    from milkweed.config import storage
    storage.local_disks, storage.HOMES = list, storage.HOMES[:1]
    runpy.run_module("milkweed", run_name="__main__")
"""
JOB = """
    import ctypes, mmap, os, sys, threading, time
    data, limit, start, pages, does = sys.argv[1], int(sys.argv[2]), float(sys.argv[3]), *sys.argv[4:]
    STEP, RATE, POPULATE = 8 << 20, 4 << 30, 23
    ballast, kept, madvise = [], [], ctypes.CDLL(None).madvise

    def grow_to(share):
        own = int(open("/proc/self/status").read().split("RssAnon:")[1].split()[0]) << 10
        count, began = max(int(share * limit - own) // STEP, 0), time.monotonic()
        steps = iter(range(count))
        def grow():
            for step in steps:
                time.sleep(max(began + step * STEP / RATE - time.monotonic(), 0))
                ballast.append(area := mmap.mmap(-1, STEP, mmap.MAP_PRIVATE))
                area.madvise(mmap.MADV_HUGEPAGE if pages == "huge" else mmap.MADV_NOHUGEPAGE)
                madvise(ctypes.byref(ctypes.c_char.from_buffer(area)), ctypes.c_size_t(STEP), POPULATE)
        threads = [threading.Thread(target=grow) for _ in range(2)]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
        return count * STEP / (time.monotonic() - began)

    grow_to(start)
    is_listing = does.startswith("lists")
    for path in () if is_listing else (f"{d}/{n}" for d, _, names in os.walk(data) for n in names):
        file = open(path, "rb", 0)
        file.read()
        if does == "keeps all open":
            kept.append(file)
        elif does == "maps all":
            kept.append(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))
            kept[-1][::4096]
    print(flush=True), input()
    print(grow_to(0.85))
    time.sleep(0.1)
    if is_listing:
        sum(1 for _ in os.scandir(data + "/class-000"))
"""


@contextmanager
def cgroup(limit):
    lines = Path("/proc/self/cgroup").read_text().split()
    ours = next(line.split(":")[2] for line in lines if ":memory:" in line)
    (group := Path(f"/sys/fs/cgroup/memory{ours}/milkweed-{uuid.uuid4().hex[:8]}")).mkdir()

    def is_removed():
        with suppress(OSError):
            group.rmdir()
        return not group.exists()

    try:
        (group / "memory.limit_in_bytes").write_text(str(limit))
        yield group
    finally:
        wait_until(is_removed, "the cgroup to empty")


def run(data, limit, start, pages, does):
    """Returns the job's growth in bytes a second, or None if it died; and the number of kills."""
    with cgroup(limit) as group, new_cluster() as cluster:
        enter = ["sh", "-c", f'echo $$ >{group}/cgroup.procs && exec "$@"', "-"]
        job = python(JOB, data, limit, start, pages, does)
        node = cluster.start(
            [*enter, *python(strict_patch(DISKLESS)), "run", data, "--", *job],
            stdin=subprocess.PIPE,
        )
        wait_until(lambda: node.stdout or node.popen.poll() is not None, "the reading")
        # A virtual machine's host takes free pages back, and a job could not grow quickly on those.
        with mmap.mmap(-1, limit, mmap.MAP_PRIVATE) as pages, suppress(BrokenPipeError):
            pages.madvise(mmap.MADV_HUGEPAGE), pages.madvise(POPULATE)
            pages.close(), os.write(node.popen.stdin.fileno(), b"\n")
        has_lived = node.popen.wait() == 0
        kills = int((group / "memory.oom_control").read_text().split()[-1])
        assert has_lived or kills, node.stderr
        return float(node.stdout) if has_lived else None, kills


def measure(runs, limit, size, pages, does):
    with new_cluster() as cluster:
        count = limit // 3 // size if size else 300_000
        data = make_dataset(cluster.folder / "data", count, size, 1000 if size else count)
        # Every other job takes half of its limit before it reads, and so has less far to go.
        results = [run(data, limit, 0.5 * (n % 2), pages, does) for n in range(runs)]
    rates = [rate / GIB for rate, _ in results if rate] or [0]
    row = {
        "limit, MiB": limit // MIB,
        "files, KiB": size // KIB,
        "the job's pages": pages,
        "it": does,
        "growth, GiB/s": f"{min(rates):.1f} to {max(rates):.1f}",
        "job killed": sum(rate is None for rate, _ in results),
        "anything killed": sum(kills > 0 for _, kills in results),
    }
    print(row, flush=True)
    return row


if __name__ == "__main__":
    if os.geteuid():
        sys.exit(__doc__)
    rows = [measure(int(sys.argv[1]) if sys.argv[1:] else 20, *row) for row in ROWS]
    publish("memory", rows, "limit, MiB", "anything killed", "it")
