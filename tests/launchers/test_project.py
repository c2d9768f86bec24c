"""examples/project under Slurm, with and without milkweed, counted at a Lustre-like source."""

import os
import re
import shutil
import struct
import subprocess
import sys
import sysconfig
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import pytest
from launchers.simulated import EXAMPLES, ROOT, SimulatedCluster, need
from testbed import wait_until

NODES = [f"node{number}" for number in range(1, 6)]  # the last is the evaluator's
MINUTES = 60
WITHOUT_MILKWEED = '#!/bin/sh\nshift 2\nexec "$@"\n'


class Load(NamedTuple):
    bytes: int
    calls: int


@pytest.fixture
def project(tmp_path):
    """As its README sets it up, but with the packages that these tests have."""
    need("uv", "fusermount3", modules=["accelerate", "datasets", "torch", "transformers"])
    root = shutil.copytree(EXAMPLES / "project", tmp_path / "project")
    (root / "data").mkdir()
    lines = (f"Number {n} went up the hill, and then came down again.\n" for n in range(20_000))
    (root / "data/lines.txt").write_text("".join(lines))
    subprocess.run(["uv", "venv", "-q", "--python", sys.executable], cwd=root, check=True)
    [packages] = root.glob(".venv/lib/*/site-packages")
    ours = Path(sysconfig.get_path("purelib"))
    wanted = [
        each for each in ours.iterdir() if not re.search("milkweed|tensorflow|keras", each.name)
    ]
    subprocess.run(["cp", "-aln", *wanted, packages], check=True)
    from huggingface_hub import snapshot_download

    files = ["*.json", "*.txt", "model.safetensors"]
    snapshot_download("distilbert/distilgpt2", cache_dir=root / "hub/hub", allow_patterns=files)
    return root


class Site:
    """Each job gets new mounts, so that it finds no page or name cached by their clients."""

    def __init__(self, cluster, backing):
        self.cluster, self.backing, self.folder = cluster, backing, backing.parent
        self.path, self.slowfs = self.folder / "shared", self.folder / "slowfs"
        self.path.mkdir()
        build = 'cc -O2 -o "$1" "$2" $(pkg-config --cflags --libs fuse3)'
        subprocess.run(
            ["sh", "-c", build, "-", self.slowfs, ROOT / "benchmarks/slowfs.c"], check=True
        )
        cluster.run("mount", "--bind", backing, self.path)
        install = ["uv", "pip", "install", "-q", "--offline", "--no-deps", "--no-build-isolation"]
        cluster.run("env", f"--chdir={self.path}", *install, "-e", ".")
        (self.folder / "plain").mkdir()
        (self.folder / "plain/milkweed").write_text(WITHOUT_MILKWEED)
        (self.folder / "plain/milkweed").chmod(0o755)

    @contextmanager
    def mounted(self, nodes):
        """Gives a function that returns what these nodes have asked of the source."""
        (counters := self.folder / f"counters-{nodes[0]}").write_bytes(bytes(48))
        for node in nodes:
            words = self.slowfs, self.backing, self.path, counters, 0, 0, "client"
            self.cluster.start(*words, node=node)
            mounted = f"until grep -q '{self.path} fuse' /proc/mounts; do sleep 0.1; done"
            self.cluster.run("sh", "-c", mounted, node=node)

        def load():
            opens, _, size, stats, listings = struct.unpack_from("5Q", counters.read_bytes())
            return Load(size, opens + stats + listings)

        yield load
        for node in nodes:
            self.cluster.run("umount", "-l", self.path, node=node)

    def submit(self, script, nodes, is_cached):
        """Returns the job's number, and the file that has its output."""
        output = self.folder / f"{os.urandom(4).hex()}.out"
        path = "" if is_cached else f"PATH={self.folder}/plain:$PATH"
        line = f"cd {self.path}; {path} sbatch --parsable -w {','.join(nodes)} -o {output} {script}"
        variables = {
            "HF_HOME": str(self.path / "hub"),
            "HF_HUB_OFFLINE": "1",
            "OMP_NUM_THREADS": "1",
        }
        variables |= {"HF_HUB_DISABLE_TELEMETRY": "1", "GLOO_SOCKET_IFNAME": "eth0"}
        return self.cluster.run("sh", "-c", line, **variables).stdout.strip(), output

    def is_running(self, job):
        return bool(self.cluster.run("sh", "-c", f"sleep 1; squeue -hj {job} || true").stdout)

    def finish(self, job, output):
        wait_until(lambda: not self.is_running(job), "the job to end", 15 * MINUTES)
        text = output.read_text()
        assert "Traceback" not in text, text
        return text

    def train_and_evaluate(self, is_cached):
        """Returns the loads of the killed job and the resumed one, its output, and the last loss."""
        for made in ("outputs", "hub/datasets"):
            shutil.rmtree(self.backing / made, ignore_errors=True)
        with self.mounted(NODES[4:]):
            with self.mounted(NODES[:4]) as load:
                job, output = self.submit("train.sbatch", NODES[:4], is_cached)
                newest = self.backing / "outputs/newest"
                wait_until(
                    lambda: newest.exists() or not self.is_running(job), "a save", 15 * MINUTES
                )
                self.cluster.run("scancel", "--signal=KILL", job)
                self.finish(job, Path(os.devnull))
                assert newest.exists(), output.read_text()
                assert not (self.backing / "outputs/done").exists()
                first = load()
            evaluator = self.submit("evaluate.sbatch", NODES[4:], is_cached)
            with self.mounted(NODES[:4]) as load:
                said = self.finish(*self.submit("train.sbatch", NODES[:4], is_cached))
                second = load()
            [loss] = re.findall(r"^checkpoint-6 loss (.*)", self.finish(*evaluator), re.M)
        return first, second, said, loss


@pytest.mark.timeout(45 * MINUTES)
def test_a_whole_project_with_nothing_named(project):
    need("slurmd", "slurmctld", "munged")
    if os.geteuid() != 0:
        pytest.skip("Slurm's daemons need root")
    with closing(SimulatedCluster("--slurm", "--nodes", str(len(NODES)))) as cluster:
        site = Site(cluster, project)
        first, warm, said, loss = site.train_and_evaluate(is_cached=True)
        print(f"\nfirst: {first}\nwarm: {warm}\n{said}", flush=True)
        plain_first, plain_second, _, plain_loss = site.train_and_evaluate(is_cached=False)
    print(f"without: {plain_first}, {plain_second}")
    assert loss == plain_loss
    assert first.bytes <= plain_first.bytes / 2 and warm.bytes <= plain_second.bytes / 10
    # Each job lists the packages that it imports, which keeps the calls above a half and a quarter.
    assert first.calls <= 0.7 * plain_first.calls and warm.calls <= plain_second.calls / 2
    claims = re.findall(r"spared the source (?:at least )?(\d+)%", said)
    assert all(int(claim) <= 100 * (1 - warm.bytes / plain_second.bytes) for claim in claims)
