"""Four nodes load GPT-2 from a Hugging Face cache on a simulated, Lustre-like source.

    python benchmarks/weights.py PYTHON

PYTHON is that of an environment with:

    pip install torch transformers runai-model-streamer

Needs FUSE, unshare, ip and the `report` extra.
The model is fetched once, to build/benchmarks/hub; all else runs where there is only loopback.

The nodes are let go together, and each is timed from just before `from_pretrained` to the end of one
forward pass. A job's time is its slowest node's. Imports and milkweed's start-up come before that, and
are not timed. Passes count all that the source sends during a job, over the size of the model's files.
"""

import argparse
import os
import statistics
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from rig import HERE, RESULTS, Source, new_cluster, parallel_file_system, publish
from testbed import MIB, Cluster, Process, finish_all, free_port

REPOSITORY = "openai-community/gpt2"
HUB = RESULTS / "hub"
NODES = 4
LATENCY_US, SOURCE_MIB_PER_S = 1000, 50
FETCH = f"""
import huggingface_hub as hub
files = ["config.json", "generation_config.json", "model.safetensors"]
hub.snapshot_download({REPOSITORY!r}, cache_dir={str(HUB)!r}, allow_patterns=files)
"""
ISOLATED = ["unshare", "--map-root-user", "--net", "--mount"]
ISOLATED += ["sh", "-c", 'ip link set lo up && exec "$@"', "-"]
ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_GCE_CHECK": "true",
    "OMP_NUM_THREADS": "1",
}
# The streamer can have the ranks of a torch.distributed job each read a part, and broadcast it.
TOGETHER = {
    "RUNAI_STREAMER_DIST": "1",
    "RUNAI_STREAMER_DIST_GLOBAL": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "MASTER_ADDR": "127.0.0.1",
    "WORLD_SIZE": str(NODES),
}
OTHERS = {"no cache": "hub", "a copy first": "copy", "runai-model-streamer": "stream"}
DISTRIBUTED = "runai-model-streamer, distributed"
PAGES = {"from the disk": False, "from the page cache": True}


class Result(NamedTuple):
    seconds: float
    passes: float
    digests: set[str]


def files_in(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_file() and not path.is_symlink()]


def set_pages(folder: Path, cached: bool) -> None:
    """Puts all of its files into the page cache, or none."""
    for path in files_in(folder):
        with path.open("rb", 0) as file:
            while cached and file.read(MIB):
                pass
            if not cached:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def next_line(process: Process) -> str:
    line = process.popen.stdout.readline()
    assert line, process.stderr
    return line


@dataclass
class Nodes:
    python: str
    cluster: Cluster
    source: Source

    def disk(self, node: int) -> Path:
        return self.cluster.folder / f"disk-{node}"

    def start(self, node: int, way: str, milkweed: bool, env: dict[str, str]) -> Process:
        hub, mount = self.source.path, self.source.on(node)
        command = [self.python, HERE / "weights_loader.py", way, REPOSITORY, hub, self.disk(node)]
        options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        options["env"] = env | {"RANK": str(node)} if way == "stream-together" else env
        if milkweed:
            return self.cluster.node(hub, command, node, NODES, before=mount, **options)
        return self.cluster.start([*mount, *command], **options)

    def job(self, way: str, milkweed: bool = False, cached: bool = False) -> Result:
        """`cached` is about what the nodes' disks hold. No job finds pages of the source."""
        env = ENVIRONMENT
        if way == "stream-together":
            env = env | TOGETHER | {"MASTER_PORT": str(free_port())}
        before = self.source.load().bytes
        processes = [self.start(node, way, milkweed, env) for node in range(NODES)]
        for process in processes:
            next_line(process)
        os.sync()  # only clean pages can be dropped
        for node in range(NODES):
            set_pages(Path(f"{self.source.path}-{node}"), False)
            set_pages(self.cluster.cache(node) if milkweed else self.disk(node), cached)
        for process in processes:
            print(file=process.popen.stdin, flush=True)
        seconds, digests = zip(*(next_line(process).split() for process in processes), strict=True)
        for process in processes:
            process.popen.stdin.close()
        finish_all(processes)
        size = sum(path.stat().st_size for path in files_in(HUB))
        passes = (self.source.load().bytes - before) / size
        return Result(max(map(float, seconds)), passes, set(digests))


def measure(nodes: Nodes, rounds: int) -> Iterator[tuple[str, Result]]:
    for name, way in OTHERS.items():
        yield name, nodes.job(way)
    yield DISTRIBUTED, nodes.job("stream-together")
    yield "milkweed, cold", nodes.job("hub", milkweed=True)
    for pages, cached in PAGES.items():
        for _ in range(rounds):  # in turns, since the machine's speed drifts
            yield f"milkweed, warm, {pages}", nodes.job("hub", milkweed=True, cached=cached)
            yield f"a local disk, {pages}", nodes.job("disk", cached=cached)


def report(results: dict[str, list[Result]]) -> bool:
    """Returns whether all outputs were the same."""
    seconds = {name: statistics.median(r.seconds for r in own) for name, own in results.items()}
    digests = {name: set().union(*(r.digests for r in own)) for name, own in results.items()}
    rows = [
        {
            "contender": name,
            "seconds": round(seconds[name], 2),
            "range": f"{min(own).seconds:.2f} to {max(own).seconds:.2f}" if own[1:] else "",
            "passes": f"{max(result.passes for result in own):.2f}",
            "logits": " ".join(sorted(digests[name])),
        }
        for name, own in results.items()
    ]
    publish("weights", rows, "contender", "seconds", "contender")

    [cold], best = results["milkweed, cold"], min(OTHERS, key=seconds.__getitem__)
    goals = [
        ("cold, passes over the source", cold.passes, 1.05),
        (f"cold, over the best of {', '.join(OTHERS)}", cold.seconds / seconds[best], 0.4),
    ]
    for pages in PAGES:
        ratio = seconds[f"milkweed, warm, {pages}"] / seconds[f"a local disk, {pages}"]
        goals.append((f"warm, over a local disk, both {pages}", ratio, 1.15))
    print(f"\nThe source gives {SOURCE_MIB_PER_S} MiB/s. Imports and start-up are not timed.")
    for what, figure, goal in goals:
        print(f"{what}: {figure:.2f} ({'meets' if figure <= goal else 'MISSES'} {goal})")
    print(f"cold, over {DISTRIBUTED}: {cold.seconds / seconds[DISTRIBUTED]:.2f}")
    identical = len(set().union(*digests.values())) == 1
    print(f"outputs: {'identical' if identical else 'DIFFERENT'}")
    return identical


def main(python: str, rounds: int) -> None:
    if not os.environ.get("WEIGHTS_ISOLATED"):
        os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "WEIGHTS_ISOLATED": "1"}
        subprocess.run([python, "-c", FETCH], check=True)
        os.execvp(ISOLATED[0], [*ISOLATED, sys.executable, *sys.argv])
    results: dict[str, list[Result]] = {}
    with (
        parallel_file_system(HUB, NODES, LATENCY_US, SOURCE_MIB_PER_S) as source,
        new_cluster() as cluster,
    ):
        for name, result in measure(Nodes(python, cluster, source), rounds):
            print(f"{name}: {result.seconds:.2f} s, {result.passes:.2f} passes", flush=True)
            results.setdefault(name, []).append(result)
    sys.exit(not report(results))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("python", metavar="PYTHON")
    parser.add_argument("--rounds", type=int, default=5, help="of the warm and local jobs (5)")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("needs one round or more")
    main(options.python, options.rounds)
