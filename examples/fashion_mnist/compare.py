"""Train on four simulated nodes, without milkweed and with it, and compare loss and source reads.

Each node's cache has room for 40% of the dataset. The files are in the page cache, which nothing
beats, so milkweed steps aside; a third run forbids that with --strict. The status is 0 if the losses
are the same and, in that run, each file left the source once.
"""

import argparse
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from count_opens import count_opens
from write_pngs import DEBIAN_ARCHIVES, write_pngs

NODES = 4
CACHE_SHARE = 0.4
TRAIN = Path(__file__).with_name("train.py")


def train(dataset, epochs, wrappers):
    """One rank a node, each started under its wrapper. Gives the losses, opens and seconds."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    common = {**os.environ, **meeting, "WORLD_SIZE": str(NODES), "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, TRAIN, dataset, f"--epochs={epochs}"]
    started = time.monotonic()
    folders = [path for path in dataset.iterdir() if path.is_dir()]
    with count_opens(folders, only_if_read=True) as opens:
        ranks = [
            subprocess.Popen(
                [*wrapper, *command], env={**common, "RANK": str(rank)}, stdout=subprocess.PIPE
            )
            for rank, wrapper in enumerate(wrappers)
        ]
        wait_for(ranks)
    return ranks[0].stdout.read().decode(), opens, time.monotonic() - started


def wait_for(ranks):
    while (statuses := {rank.poll() for rank in ranks}) != {0}:
        if any(statuses):
            for rank in ranks:
                rank.terminate()
            sys.exit("a rank failed")
        time.sleep(0.1)


def milkweed(dataset, scratch, size, *options):
    """A wrapper for each node, with an empty cache."""
    folder = tempfile.mkdtemp(dir=scratch)
    run = [sys.executable, "-m", "milkweed", "run", f"--pool={folder}/pool", f"--nodes={NODES}"]
    return [
        [
            *run,
            f"--cache={folder}/cache-{node}:{size}",
            "--listen=127.0.0.1",
            *options,
            dataset,
            "--",
        ]
        for node in range(NODES)
    ]


def compare(dataset, epochs, scratch):
    files = list(dataset.glob("*/*.png"))
    if not files:
        sys.exit(f"{dataset} has no PNG files in class folders")
    on_disk = sum(-(-file.stat().st_size // 4096) * 4096 for file in files)
    size = int(on_disk * CACHE_SHARE)
    print(f"{len(files):,} files, {on_disk / 2**20:.1f} MiB on disk")
    print(f"{NODES} nodes, with {size / 2**20:.1f} MiB of cache each", flush=True)
    runs = {
        "without milkweed": [[]] * NODES,
        "with milkweed": milkweed(dataset, scratch, size),
        "with milkweed --strict": milkweed(dataset, scratch, size, "--strict"),
    }
    losses = set()
    for name, wrappers in runs.items():
        loss, opens, seconds = train(dataset, epochs, wrappers)
        losses.add(loss)
        print(f"\n{name}: {opens.total():,} reads at the source, {seconds:.0f} s")
        print(loss, end="", flush=True)
    same, once = len(losses) == 1, len(opens) == opens.total() == len(files)
    print(f"\nsame losses: {'yes' if same else 'NO'}")
    print(f"under --strict, each file left the source once: {'yes' if once else 'NO'}")
    return same and once


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path, nargs="?", help="default: write Fashion-MNIST afresh")
    parser.add_argument("--epochs", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        dataset = arguments.dataset or Path(scratch, "fashion-mnist")
        if not arguments.dataset:
            print("writing the PNG files", flush=True)
            write_pngs(DEBIAN_ARCHIVES, dataset)
        sys.exit(0 if compare(dataset, arguments.epochs, scratch) else 1)
