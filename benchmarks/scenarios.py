"""milkweed against the alternatives, on simulated nodes and a simulated parallel file system.

    python benchmarks/scenarios.py [contenders] [sweep] [links] [limits]

Needs FUSE and the `report` extra; rclone on PATH for its column; and root for `links`.
"""

import json
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from rig import mounted, new_cluster, publish, slow_source
from soak import bridged_node
from testbed import KIB, MIB, finish_all, make_dataset, workload

EPOCHS, SHARDS = 3, 129  # of 1 MiB: the published 517 GiB, scaled down 4,096 times
SCENARIOS = {  # nodes, MiB of cache each, order
    "4 x 110, own order": (4, 27.5, "own-order"),
    "4 x 60, own order": (4, 15, "own-order"),
    "6 x 110, own order": (6, 27.5, "own-order"),
    "6 x 60, own order": (6, 15, "own-order"),
    "4 x 110, in step": (4, 27.5, "in-step"),
    "4 x 60, in step": (4, 15, "in-step"),
    "4 x 140, fixed shards": (4, 35, "fixed-shard"),
    "4 x 140, reshuffled shards": (4, 35, "reshuffled-shard"),
    "4 x 140, different models": (4, 35, None),
}


# Each contender returns what starts a command, made for a dataset's path, on a node.


def no_cache(cluster, source, nodes, size, stack):
    return lambda node, command: cluster.start(command(source))


def milkweed(cluster, source, nodes, size, stack, entries=None):
    def start(node, command):
        options = ["--memory", "4M", *(["--listen", f"10.78.0.{node + 1}"] if entries else [])]
        before = entries[node] if entries else ()
        return cluster.node(source, command(source), node, nodes, f"{size}M", options, before)

    return start


def cache_without_peers(cluster, source, nodes, size, stack):
    return milkweed(cluster, source, 1, size, stack)


def rclone(cluster, source, nodes, size, stack):
    """It enforces its limit by polling, so it holds more than that in between."""
    for node in range(nodes):
        (mount := cluster.folder / f"mount-{node}").mkdir()
        cache = [
            "--vfs-cache-mode=full",
            f"--vfs-cache-max-size={size}M",
            "--vfs-cache-poll-interval=100ms",
        ]
        cluster.start(
            [
                "rclone",
                "mount",
                "--config=",
                source,
                mount,
                *cache,
                f"--cache-dir={cluster.cache(node)}",
            ]
        )
        stack.enter_context(mounted(mount))
    return lambda node, command: cluster.start(command(cluster.folder / f"mount-{node}"))


def full_copy(cluster, source, nodes, size, stack):
    """Needs a disk that holds it all, which the other contenders are not given."""
    finish_all(
        [cluster.start(["cp", "-r", source, cluster.cache(node)]) for node in range(nodes)], 900
    )
    return lambda node, command: cluster.start(command(cluster.cache(node)))


def one_copy_for_all(cluster, source, nodes, size, stack):
    """What no pool can beat: the nodes copy a part each, and reach each other's disks at no cost."""
    files = sorted(source.rglob("*.bin"))
    (copy := cluster.cache(0)).mkdir()
    finish_all([cluster.start(["cp", *files[node::nodes], copy]) for node in range(nodes)], 900)
    return lambda node, command: cluster.start(command(copy))


def measure(contender, data, nodes, size, order, latency_us=1000, mib_per_s=400):
    """Without an order, nodes run free of each other, for one to four epochs."""
    with (
        slow_source(data, latency_us, mib_per_s) as (source, load),
        new_cluster() as cluster,
        ExitStack() as stack,
    ):
        started = time.monotonic()
        start = contender(cluster, source, nodes, size, stack)
        staging = time.monotonic() - started if contender in (full_copy, one_copy_for_all) else 0
        barriers = Path(tempfile.mkdtemp(dir=cluster.folder))

        def command(node):
            how = (
                ["--order", order, "--epochs", EPOCHS, "--barriers", barriers]
                if order
                else ["--epochs", node + 1]
            )
            # The listing waits for milkweed's start-up, which is thus left out of the times.
            listed = ["sh", "-c", 'ls "$1" >/dev/null && shift && exec "$@"', "-"]
            return lambda path: [
                *listed,
                path,
                *workload(path, "--rank", node, "--nodes", nodes, *how),
            ]

        job = [start(node, command(node)) for node in range(nodes)]
        finish_all(job, 900)
        times = [json.loads(process.stdout) for process in job]
        served = load()
    epochs = sum(map(len, times)) / nodes
    return {
        "MiB an epoch": round(served.bytes / MIB / epochs),
        "requests an epoch": round((served.opens + served.reads + served.file_stats) / epochs),
        "staging, s": round(staging, 2),
        "first epoch, s": round(max(each[0] for each in times), 2),
        "last epoch, s": round(times[-1][-1], 2),
        "in all, s": round(staging + max(map(sum, times)), 2),
    }


def named(contender):
    return contender.__name__.replace("_", " ")


def contenders(data):
    everyone = [
        no_cache,
        cache_without_peers,
        *[rclone] * bool(shutil.which("rclone")),
        full_copy,
        milkweed,
    ]
    rows = [
        {"scenario": name, "contender": named(contender), **measure(contender, data, *scenario)}
        for name, scenario in SCENARIOS.items()
        for contender in everyone
    ]
    publish("contenders", rows, "scenario", "in all, s", "contender")


def sweep(data):
    """Every node reads everything, and the pool just holds it."""
    cases = [(4, speed) for speed in (100, 1600)] + [(nodes, 400) for nodes in (1, 2, 4, 8)]
    rows = [
        {
            "case": f"a pool of {nodes}, {speed} MiB/s",
            "contender": named(contender),
            **measure(contender, data, nodes, 1.1 * SHARDS // nodes, "own-order", mib_per_s=speed),
        }
        for nodes, speed in cases
        for contender in (no_cache, milkweed)
    ]
    publish("sweep", rows, "case", "in all, s", "contender")


def links(data):
    """Each node in a network namespace of its own, with its outgoing link shaped."""

    def shaped(rate):
        def contender(cluster, source, nodes, size, stack):
            # The switch lives in a namespace too, so that this machine's network is left alone.
            switch = bridged_node(cluster)
            entries = [bridged_node(cluster, node, switch) for node in range(nodes)]
            for enter in entries:
                shape = ["tbf", "rate", rate, "burst", "512k", "latency", "50ms"]
                subprocess.run(
                    [*enter, "tc", "qdisc", "add", "dev", "eth0", "root", *shape], check=True
                )
            return milkweed(cluster, source, nodes, size, stack, entries)

        return contender

    cases = {"none": no_cache, **{rate: shaped(rate) for rate in ("10gbit", "1gbit", "200mbit")}}
    rows = [
        {
            "link": rate,
            "contender": "no cache" if rate == "none" else "milkweed",
            **measure(case, data, 4, 35, "own-order"),
        }
        for rate, case in cases.items()
    ]
    publish("links", rows, "link", "in all, s", "contender")


def limits(data):
    """Where milkweed does not help."""
    with new_cluster() as cluster:
        small = make_dataset(cluster.folder / "small", 4000, 4 * KIB)
        cases = {
            "a source with no delay and no cap": (data, 4, 35, "reshuffled-shard", 0, 0),
            "the same, with 4 KiB files": (small, 4, 5, "reshuffled-shard", 0, 0),
            "a pool that holds a tenth": (data, 4, 3, "reshuffled-shard"),
        }
        rows = [
            {"case": name, "contender": named(contender), **measure(contender, *case)}
            for name, case in cases.items()
            for contender in (no_cache, one_copy_for_all, milkweed)
        ]
    publish("limits", rows, "case", "in all, s", "contender")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (contenders, sweep, links, limits)}
    if set(sys.argv[1:]) - set(parts):
        sys.exit(__doc__)
    with new_cluster() as scratch:
        dataset = make_dataset(scratch.folder / "data", SHARDS, MIB)
        for part in sys.argv[1:] or parts:
            parts[part](dataset)
