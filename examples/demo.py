"""Four nodes on this machine read a dataset for three epochs, without milkweed and with it.

    python examples/demo.py [DIR]

Each node reads every file in an order of its own, as the trials of a sweep do, and has a cache for a
third of the dataset. Opens of the source's files are counted by the kernel, through inotify,
which now and then merges two simultaneous opens of one file.

With no DIR it reads a sample, whose directory slow_source.c makes as slow as a shared file system.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
import zlib
from pathlib import Path

from fashion_mnist.count_opens import count_opens

from milkweed.base.sizes import format_size

NODES, EPOCHS = 4, 3


def files_in(dataset):
    paths = (Path(folder, name) for folder, _, names in os.walk(dataset) for name in names)
    return sorted(path for path in paths if os.path.isfile(path) and os.access(path, os.R_OK))


def train(dataset, node):
    files, digest = files_in(dataset), 0
    for epoch in range(EPOCHS):
        random.Random(f"{node}/{epoch}").shuffle(files)
        for path in files:
            with open(path, "rb", buffering=0) as file:
                while block := file.read(1 << 20):
                    digest = zlib.crc32(block, digest)
    print(digest)


def write_sample(dataset):
    noise = random.Random(0)
    for index in range(2000):
        (folder := dataset / f"class-{index % 10}").mkdir(parents=True, exist_ok=True)
        (folder / f"{index:04}.jpg").write_bytes(noise.randbytes(noise.randrange(20_000, 100_000)))
    return dataset


def slow_down(dataset, scratch):
    """For the processes that start from now on."""
    code, library = Path(__file__).with_name("slow_source.c"), f"{scratch}/slow_source.so"
    compiler = ["cc", "-O2", "-Wall", "-Wextra", "-Werror", "-U_FORTIFY_SOURCE", "-shared", "-fPIC"]
    subprocess.run([*compiler, "-o", library, code, "-ldl"], check=True)
    os.environ |= {"LD_PRELOAD": library, "SLOW_SOURCE": f"{dataset.resolve()}/"}
    print("The source is simulated: a file takes 1 ms, and then comes at 100 MB/s.")
    return dataset


def job(dataset, folders, wrapper):
    """Returns what each node read, as a digest; the opens of the source's files; and the seconds."""
    started = time.monotonic()
    with count_opens(folders) as opens:
        commands = ([*wrapper(n), sys.executable, __file__, dataset, str(n)] for n in range(NODES))
        nodes = [subprocess.Popen(command, stdout=subprocess.PIPE) for command in commands]
        digests = [node.communicate()[0] for node in nodes]
    if any(node.returncode for node in nodes):
        sys.exit("demo: a node failed")
    return digests, opens.total(), time.monotonic() - started


def compare(dataset, scratch):
    files = files_in(dataset)
    if not files:
        sys.exit(f"demo: {dataset} is not a directory with readable files")
    sizes = [path.stat().st_size for path in files]
    room = (sum(sizes) + 4096 * len(sizes)) // 3
    folders = {path.resolve().parent for path in files}
    print(f"{len(files):,} files, {format_size(sum(sizes))}, in {dataset}")
    print(
        f"{NODES} simulated nodes read them {EPOCHS} times each; a cache holds {format_size(room)}.\n"
    )

    def milkweed(node):
        return [
            *(
                sys.executable,
                "-m",
                "milkweed",
                "run",
                "--cache",
                f"{scratch}/{node}:{room}",
                "--quiet",
            ),
            *("--pool", scratch, "--nodes", str(NODES), "--listen", "127.0.0.1", "--strict"),
            *("--stats", f"{scratch}/{node}.json", dataset, "--"),
        ]

    plain, plain_opens, plain_seconds = job(dataset, folders, lambda node: [])
    cached, cached_opens, cached_seconds = job(dataset, folders, milkweed)
    stats = [json.loads(Path(scratch, f"{node}.json").read_text()) for node in range(NODES)]
    fetched = sum(node["bytes_from_source"] for node in stats)
    print(f"{'':18}{'time':>10}{'source opens':>14}{'source bytes':>14}")
    for name, seconds, opens, size in [
        ("without milkweed", plain_seconds, plain_opens, NODES * EPOCHS * sum(sizes)),
        ("with milkweed", cached_seconds, cached_opens, fetched),
    ]:
        print(f"{name:18}{seconds:>8.1f} s{opens:>14,}{format_size(size):>14}")
    if cached != plain:
        sys.exit("\ndemo: the two jobs read different bytes. Did the directory change meanwhile?")
    print("\nBoth jobs read the same bytes in the same order.")
    if cached_seconds > plain_seconds:
        print("No time was saved: this source is as quick as the cache, or the job is very short.")


if __name__ == "__main__":
    if len(sys.argv) == 3:
        train(*sys.argv[1:])
        sys.exit()
    with tempfile.TemporaryDirectory(prefix="milkweed-demo-") as scratch:
        given = sys.argv[1:] and Path(sys.argv[1]).expanduser().absolute()
        try:
            compare(given or slow_down(write_sample(Path(scratch, "sample")), scratch), scratch)
        except OSError as error:
            sys.exit(f"demo: {error}")
