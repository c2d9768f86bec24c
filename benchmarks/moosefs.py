"""Compares no cache, a full local copy, rclone's cache and milkweed, on a real MooseFS.

    python benchmarks/moosefs.py [images] [shards] [weights]

Two nodes each read everything, in an order of their own, in each epoch. The servers' link is
limited, and the clients keep no pages between opens, as for a dataset that is larger than memory.
Needs root, MooseFS, rclone and tc.
"""

import json
import random
import shutil
import statistics
import sys
import tempfile
import time
from contextlib import contextmanager

from rig import new_cluster, publish
from sources.mounts.moose import Moose
from testbed import KIB, MIB, finish_all, make_dataset, patching_the_agent, python, workloads

NODES, ROUNDS, MEGABITS = 2, 3, 800
LOADING = """
    import json, mmap, sys, time, zlib
    seconds = []
    for _ in range(int(sys.argv[2])):
        started = time.perf_counter()
        with open(sys.argv[1] + "/model.safetensors") as file:
            with mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as weights:
                zlib.crc32(weights)
        seconds.append(time.perf_counter() - started)
    print(json.dumps(seconds))
"""
RCLONE = """
    source=$1 mount=$2 cache=$3; shift 3; mkdir "$mount"
    rclone mount --config= --vfs-cache-mode=full --cache-dir="$cache" "$source" "$mount" &
    until mountpoint -q "$mount"; do sleep 0.01; done
    "$@"; kill $!
"""


def make(root, kind):
    if kind == "weights":
        root.mkdir()
        (root / "model.safetensors").write_bytes(random.Random(0).randbytes(MIB) * 300)
    else:
        make_dataset(root, *{"images": (2000, 110 * KIB), "shards": (28, 8 * MIB)}[kind], 500)


def no_cache(cluster, moose, node, data, command):
    return cluster.start([*moose.on(node), *command(data)])


def full_copy(cluster, moose, node, data, command):
    script = ["sh", "-ec", 'cp -r "$1" "$2"; shift 2; exec "$@"', "-", data, cluster.cache(node)]
    return cluster.start([*moose.on(node), *script, *command(cluster.cache(node))])


def rclone(cluster, moose, node, data, command):
    mount = cluster.folder / f"mount-{node}"
    script = ["sh", "-ec", RCLONE, "-", data, mount, cluster.cache(node)]
    return cluster.start([*moose.on(node), *script, *command(mount)])


def milkweed(cluster, moose, node, data, command, size="2G", patch=None):
    env = patching_the_agent(cluster, patch) if patch else {}
    return cluster.node(data, command(data), node, NODES, size, before=moose.on(node), env=env)


def epochs(moose, kind, contender, count=3):
    """Returns the seconds of the first epoch, with all that comes before it, and of a later one."""
    with new_cluster() as cluster:
        barriers = tempfile.mkdtemp(dir=cluster.folder)

        def command(node):
            if kind == "weights":
                return lambda data: python(LOADING, data, count)
            options = ["--epochs", count, "--barriers", barriers]
            return lambda data: workloads(data, NODES, *options)[node]

        started = time.perf_counter()
        job = [contender(cluster, moose, n, moose.path / kind, command(n)) for n in range(NODES)]
        outputs = [json.loads(output) for output in finish_all(job, 600)]
        later = max((seconds[1:] for seconds in outputs), key=sum)
        return time.perf_counter() - started - sum(later), statistics.median(later)


@contextmanager
def limited_moose(kinds):
    with new_cluster() as cluster:
        moose = Moose(cluster.folder, NODES, ",mfscachemode=NO")
        try:
            moose.start()
            for kind in kinds:
                make(cluster.folder / kind, kind)
                shutil.copytree(cluster.folder / kind, moose.files / kind)
            moose.limit_link(MEGABITS)
            yield moose
        finally:
            moose.stop()


def main(kinds):
    rows, contenders = [], {no_cache: 2, full_copy: 12, rclone: 3, milkweed: 12}  # epochs
    with limited_moose(kinds) as moose:
        for kind in kinds:
            rounds = [
                [epochs(moose, kind, *each) for each in contenders.items()] for _ in range(ROUNDS)
            ]
            for contender, times in zip(contenders, zip(*rounds, strict=True), strict=True):
                first, later = (statistics.median(each) for each in zip(*times, strict=True))
                rows.append(
                    {
                        "data": kind,
                        "contender": contender.__name__.replace("_", " "),
                        "first epoch, s": round(first, 2),
                        "a later one, s": round(later, 3),
                    }
                )
    publish("moosefs", rows, "data", "first epoch, s", "contender")


if __name__ == "__main__":
    main(sys.argv[1:] or ["images", "shards", "weights"])
