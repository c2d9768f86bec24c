"""Four nodes train on 100,000 small images that lie on a simulated, Lustre-like source.

    python benchmarks/archives.py [WORD...]

A WORD picks the rows that have it in their name; `table` picks that of the index alone.
Needs FUSE, unshare, the `report` extra, and on PATH ratarmount, mksquashfs and squashfuse.

Each node reads a new quarter in each of three epochs, with four threads. The clock starts before
anything is mounted, unpacked or cached. ratarmount's index and the SquashFS image are made beforehand.
"""

import shutil
import subprocess
import sys
import tarfile
import time

from rig import new_cluster, parallel_file_system, publish
from testbed import KIB, MIB, finish_all, make_dataset

from milkweed.sources.archive.files import LocalFiles
from milkweed.sources.archive.indexer import Indexer

IMAGES, SIZE, NODES, LATENCY_US, MIB_PER_S = 100_000, 10 * KIB, 4, 1000, 50
READER = f"""
import os, random, sys, time, zlib
from concurrent.futures import ThreadPoolExecutor
root, node = sys.argv[1], int(sys.argv[2])
paths = sorted(f"{{root}}/{{d}}/{{n}}" for d in os.listdir(root) for n in os.listdir(f"{{root}}/{{d}}"))
assert len(paths) == {IMAGES}
def load(batch):
    for path in batch:
        descriptor = os.open(path, os.O_RDONLY)
        assert zlib.crc32(os.read(descriptor, {SIZE})) == int(path.split(".")[-2], 16)
        os.close(descriptor)
    return time.time()
times = []
with ThreadPoolExecutor(4) as threads:
    for epoch in range(3):
        random.Random(epoch).shuffle(paths)
        mine = paths[node::{NODES}]
        times += threads.map(load, [mine[at : at + 64] for at in range(0, len(mine), 64)])
print(times[0], max(times))
"""
# Each shows the source, $1, at $2, and then runs the rest of its arguments.
FUSE = 'mkdir "$2"; {}; at=$2; shift 2; "$@"; fusermount3 -uz "$at"'
OTHERS = {
    "loose files": 'ln -s "$1/loose" "$2"; shift 2; "$@"',
    "untarring on each node": 'mkdir "$2"; tar -C "$2" -xf "$1/set.tar"; shift 2; "$@"',
    "ratarmount": FUSE.format('ratarmount --index-file "$2.index" "$1/set.tar" "$2" >&2'),
    "squashfuse": FUSE.format('squashfuse "$1/set.squashfs" "$2"'),
}
OURS = ["milkweed, making the index", "milkweed, with the index kept and empty disks"]


def prepare(folder, names):
    loose = make_dataset(folder / "source" / "loose", IMAGES, SIZE, 1000)
    subprocess.run(["tar", "-C", loose, "-cf", tar := loose.with_name("set.tar"), "."], check=True)
    if "squashfuse" in names:
        image = loose.with_name("set.squashfs")
        subprocess.run(
            ["mksquashfs", loose, image, "-quiet", "-no-progress", "-noD", "-noF"], check=True
        )
    if "ratarmount" in names:
        (point := folder / "indexing").mkdir()
        subprocess.run(["ratarmount", "--index-file", folder / "index", tar, point], check=True)
        subprocess.run(["fusermount3", "-uz", point], check=True)
    return loose.parent


def job(cluster, source, name):
    def start(node):
        at, on = cluster.folder / f"{name}-{node}", source.on(node)
        if name in OTHERS:
            if name == "ratarmount":
                shutil.copy(cluster.folder / "index", f"{at}.index")
            script = ["sh", "-ec", OTHERS[name], "-", source.path, at]
            return cluster.start([*on, *script, sys.executable, "-c", READER, at, node])
        at, room = cluster.folder / "shown", f"{IMAGES * SIZE // 2 // MIB}M"
        command, disk = [sys.executable, "-c", READER, at, node], OURS.index(name) * NODES + node
        return cluster.node(f"{at}={source.path}/set.tar", command, disk, NODES, room, before=on)

    before, started = source.load(), time.time()
    outputs = finish_all([start(node) for node in range(NODES)], 3600)
    first, last = (max(float(each.split()[n]) for each in outputs) - started for n in (0, 1))
    load = source.load()
    return {
        "way": name,
        "first batch, s": round(first, 1),
        "whole job, s": round(last, 1),
        "passes": round((load.bytes - before.bytes) / (IMAGES * SIZE), 2),
        "requests": sum(load) - load.bytes - sum(before) + before.bytes,
    }


def training(names):
    rows = []
    with new_cluster() as cluster:
        data = prepare(cluster.folder, names)
        with parallel_file_system(data, NODES, LATENCY_US, MIB_PER_S) as source:
            for name in names:
                subprocess.run(["sync"], check=True)
                for node in range(NODES):  # each node's own cache of the archive
                    words = [f"if={source.path}-{node}/set.tar", "iflag=nocache", "count=0"]
                    subprocess.run(["dd", *words, "status=none"], check=True)
                rows.append(job(cluster, source, name))
                print(rows[-1], flush=True)
    publish("archives", rows, "way", "whole job, s", "way")


def index():
    rows = []
    with new_cluster() as cluster:
        for count in (10_000, 100_000, 1_000_000):
            with open(path := cluster.folder / f"{count}.tar", "wb") as tar:
                for n in range(count):
                    header = tarfile.TarInfo(
                        f"n{n // 1300:08}/n{n // 1300:08}_{n * 7919 % 99991}.JPEG"
                    )
                    header.size, header.mtime = n * 31 % 512 + 1, 1_300_000_000 + n * 17 % 10**6
                    tar.write(header.tobuf(tarfile.GNU_FORMAT) + bytes(512))
                tar.write(bytes(1024))
            files, started = LocalFiles(str(path)), time.monotonic()
            size = len(Indexer(files, files.describe(str(path)), list).run()[0].encode())
            seconds = time.monotonic() - started
            rows.append(
                {
                    "members": count,
                    "µs a member": round(seconds / count * 1e6),
                    "bytes a member": round(size / count),
                }
            )
    publish("archive-index", rows, "members", "µs a member", "members")


if __name__ == "__main__":
    names = [*OURS, *OTHERS, "index table"]
    chosen = [name for name in names if any(word in name for word in sys.argv[1:] or [""])]
    if not chosen:
        sys.exit(__doc__)
    if ways := [name for name in chosen if name != "index table"]:
        training(ways)
    if "index table" in chosen:
        index()
