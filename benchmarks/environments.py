"""Four nodes import torch and transformers from a conda environment on a simulated, Lustre-like source.

    python benchmarks/environments.py ENVIRONMENT PACKED

ENVIRONMENT has those two packages, and PACKED is what `conda-pack` has made of it, beside it in a
directory of their own. Needs FUSE, unshare, cc and the `report` extra.

A job's time is its slowest node's, from before anything is unpacked or started.
"""

import shutil
import subprocess
import sys
import time
from pathlib import Path

from rig import new_cluster, parallel_file_system, publish
from testbed import finish_all

NODES, LATENCY_US, MIB_PER_S = 4, 2000, 200
IMPORT = ["-B", "-c", "import time, torch, transformers; print(time.time())"]
UNPACK = 'mkdir "$2"; tar -C "$2" -xf "$1"; at=$2; shift 2; exec "$at/bin/python" "$@"'
CALLS = r"""
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
int main(void) {
    long best = 1L << 60;
    for (int round = 0; round < 20; round++) {
        long started = clock();
        for (int i = 0; i < 10000000; i++) abs(i);
        if (clock() - started < best) best = clock() - started;
    }
    printf("%.2f", best / 1e4);
}
"""


def job(cluster, environment, way, start):
    """On mounts of its own, which have nothing cached."""
    with parallel_file_system(environment.parent, NODES, LATENCY_US, MIB_PER_S) as source:
        # A kept catalog goes by the path, so that stays the same.
        (shown := cluster.folder / "source").mkdir(exist_ok=True)
        script = 'mount --bind "$1" "$2" && shift 2 && exec "$@"'
        started = time.time()
        nodes = [
            start(
                node,
                ["unshare", "--mount", "sh", "-c", script, "-", f"{source.path}-{node}", shown],
            )
            for node in range(NODES)
        ]
        seconds, load = max(map(float, finish_all(nodes, 1800))) - started, source.load()
    row = {
        "way": way,
        "seconds": round(seconds, 1),
        "MiB": load.bytes >> 20,
        "metadata calls": load.opens + load.file_stats + load.listings,
    }
    print(row, flush=True)
    return row


def imports(cluster, environment, packed):
    shown = cluster.folder / "source"
    command = [shown / environment.name / "bin/python", *IMPORT]

    def plain(node, on):
        return cluster.start([*on, *command])

    def unpacking(node, on):
        places = shown / packed.name, cluster.folder / f"unpacked-{node}"
        return cluster.start([*on, "sh", "-ec", UNPACK, "-", *places, *IMPORT])

    def local(node, on):
        return cluster.start([*on, cluster.folder / f"unpacked-{node}/bin/python", *IMPORT])

    def cached(node, on):
        dataset = shown / environment.name
        return cluster.node(dataset, command, node, NODES, "4G", ["--immutable"], before=on)

    rows = [job(cluster, environment, "no cache", plain)]
    rows.append(job(cluster, environment, "conda-pack", unpacking))
    for node in range(NODES):  # conda-pack leaves bytecode out, or stale
        python = cluster.folder / f"unpacked-{node}/bin/python"
        subprocess.run([python, *IMPORT[1:]], check=True, stdout=subprocess.DEVNULL)
    rows.append(job(cluster, environment, "milkweed, the first job", cached))
    for node in range(NODES):
        shutil.rmtree(cluster.cache(node))
    rows.append(job(cluster, environment, "milkweed, kept catalog, empty disks", cached))
    subprocess.run(["sync"], check=True)
    for _ in range(3):
        rows.append(job(cluster, environment, "milkweed, warm", cached))
        rows.append(job(cluster, environment, "a local disk", local))
    publish("environments", rows, "way", "seconds", "way")


def calls(cluster):
    """Through the PLT, bound lazily."""
    (data := cluster.folder / "data").mkdir()
    (data / "libnothing.so").touch()
    words = [
        "cc",
        "-O1",
        "-fno-builtin",
        "-Wl,-z,lazy",
        "-xc",
        "-",
        "-o",
        program := data.with_name("calls"),
    ]
    subprocess.run(words, input=CALLS, text=True, check=True)
    plain, audited = cluster.start([program]).finish(), cluster.node(data, [program]).finish()
    print(f"a call through the PLT: {plain} ns, and {audited} ns under the auditor")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    with new_cluster() as scratch:
        imports(scratch, *(Path(word).resolve() for word in sys.argv[1:]))
        calls(scratch)
