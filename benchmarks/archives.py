"""Four nodes train on 100,000 small images that lie on a simulated, Lustre-like source.

    python benchmarks/archives.py [WORD...]
    python benchmarks/archives.py CONDA_ENVIRONMENT

A WORD picks the rows that have it in their name; `table` picks that of the listing alone.
Needs FUSE, unshare, the `report` extra, and on PATH ratarmount, mksquashfs 4.5 and squashfuse.
Given an environment, it packs that and runs `import torch` from it, with its own Python.

Each node reads a new quarter in each of three epochs, with four threads. The clock starts before
anything is mounted, unpacked or cached. ratarmount's index and the SquashFS image are made beforehand.
"""

import shutil
import subprocess
import sys
import tarfile
import time
import zipfile
from pathlib import Path

from rig import new_cluster, parallel_file_system, publish
from testbed import KIB, MIB, finish_all, make_dataset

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
OURS = {
    "milkweed, a tar, making the index": "set.tar",
    "milkweed, a tar, with the index kept and empty disks": "set.tar",
    "milkweed, an image": "set.squashfs",
}
LISTER = """
import resource, sys, time
from milkweed.abi.settings import Dataset
from milkweed.sources import Filter, Surroundings
from milkweed.sources.archive import open_source
from milkweed.sources.tree import Tree
source = open_source(Dataset("/shown", sys.argv[1], is_archive=True), Surroundings())
def costs():
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
before = costs()
source.list(Tree(), Filter([], []), [])
print(*(now - then for now, then in zip(costs(), before)))
"""
TORCH = "import sys, torch; print(sys.prefix, torch.__file__, int((torch.ones(9) @ torch.ones(9))))"
IMAGE_OPTIONS = [
    "-quiet",
    "-no-progress",
    "-no-duplicates",
]  # it would compare all files of one size


def prepare(folder, names):
    loose = make_dataset(folder / "source" / "loose", IMAGES, SIZE, 1000)
    subprocess.run(["tar", "-C", loose, "-cf", tar := loose.with_name("set.tar"), "."], check=True)
    if {"squashfuse", "milkweed, an image"} & set(names):
        image = loose.with_name("set.squashfs")
        subprocess.run(["mksquashfs", loose, image, *IMAGE_OPTIONS, "-noD", "-noF"], check=True)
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
        command, disk = (
            [sys.executable, "-c", READER, at, node],
            list(OURS).index(name) * NODES + node,
        )
        return cluster.node(
            f"{at}={source.path}/{OURS[name]}", command, disk, NODES, room, before=on
        )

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
                for path in source.path.parent.glob("data-*/set.*"):  # each node's page cache
                    words = [f"if={path}", "iflag=nocache", "count=0"]
                    subprocess.run(["dd", *words, "status=none"], check=True)
                rows.append(job(cluster, source, name))
                print(rows[-1], flush=True)
    publish("archives", rows, "way", "whole job, s", "way")


def pack_many(folder, count):
    """Returns a tar, a zip and an image of as many tiny files."""
    paths = [folder / f"{count}.{kind}" for kind in ("tar", "zip", "squashfs")]
    with open(paths[0], "wb") as tar, zipfile.ZipFile(paths[1], "w") as zipped:
        for n in range(count):
            header = tarfile.TarInfo(f"n{n // 1300:08}/n{n // 1300:08}_{n * 7919 % 99991}.JPEG")
            header.size, header.mtime = n * 31 % 64 + 1, 1_300_000_000 + n * 17 % 10**6
            tar.write(header.tobuf(tarfile.GNU_FORMAT) + bytes(512))
            zipped.writestr(zipfile.ZipInfo(header.name), bytes(header.size))
        tar.write(bytes(1024))
    with open(paths[0], "rb") as tar:
        words = ["mksquashfs", "-", paths[2], "-tar", "-comp", "zstd", "-Xcompression-level", "1"]
        subprocess.run([*words, *IMAGE_OPTIONS], stdin=tar, check=True)
    return paths


def listing():
    rows = []
    with new_cluster() as cluster:
        for count in (10_000, 100_000, 1_000_000):
            for path in pack_many(cluster.folder, count):
                # A process inherits its parent's peak of memory, so a shell comes between.
                words = ["sh", "-c", '"$@"; :', "-", sys.executable, "-c", LISTER, path]
                memory, seconds = map(float, subprocess.check_output(words).split())
                costs = {"µs a member": seconds * 1e6, "bytes of memory a member": memory}
                costs = {name: round(cost / count) for name, cost in costs.items()}
                rows.append({"kind": path.suffix[1:], "members": count, **costs})
    publish("archive-listing", rows, "members", "µs a member", "kind")


def environment(prefix):
    packers = {
        "tar": lambda to: ["tar", "-C", prefix, "-cf", to, "."],
        "squashfs": lambda to: ["mksquashfs", prefix, to, "-comp", "lz4", *IMAGE_OPTIONS],
    }
    with new_cluster() as cluster:
        for node, (kind, words) in enumerate(packers.items()):
            subprocess.run(words(archive := cluster.folder / f"env.{kind}"), check=True)
            at, started = cluster.folder / "env", time.monotonic()
            job = cluster.node(f"{at}={archive}", [at / "bin/python", "-c", TORCH], node, 1, "8G")
            own_prefix, module, product = job.finish(600).split()
            assert own_prefix == str(at) and module.startswith(own_prefix) and product == "9"
            print(f"{kind}: {time.monotonic() - started:.1f} s", job.stderr, sep="\n")


if __name__ == "__main__":
    if len(sys.argv) == 2 and Path(sys.argv[1], "bin/python").exists():
        sys.exit(environment(sys.argv[1]))
    names = [*OURS, *OTHERS, "listing table"]
    chosen = [name for name in names if any(word in name for word in sys.argv[1:] or [""])]
    if not chosen:
        sys.exit(__doc__)
    if ways := [name for name in chosen if name != "listing table"]:
        training(ways)
    if "listing table" in chosen:
        listing()
