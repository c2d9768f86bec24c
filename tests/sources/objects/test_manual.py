"""Runs the docs' blocks that need a bucket, with stand-ins for pip, srun and the training program."""

import json
import shlex
import sys

import pytest
from manual import ROOT, S3_PAGE, fenced, path_with
from sources.objects.servers import Minio
from testbed import HERE
from traced_jobs import needs

(TRAINING,) = fenced(S3_PAGE, "sh")  # a further block needs a test of its own
(LOADER_BENCHMARK,) = (b for b in fenced(ROOT / "benchmarks/README.md", "sh") if "run.py" in b)
PYTHON = shlex.quote(sys.executable)


@pytest.fixture
def shell(cluster):
    def run(block, python, **env):
        env["PATH"] = path_with(cluster.folder, pip=":", srun='exec "$@"', python=python)
        return cluster.start(["bash", "-ec", block], env, cwd=ROOT).finish()

    return run


def test_the_training_command_reads_the_bucket(server, proxy, cluster, shell, shards):
    server.upload(shards, "bucket", "imagenet/")
    train = f'exec {PYTHON} {shlex.quote(str(HERE / "workload.py"))} "$3" --epochs 2'
    shell(TRAINING, train, TMPDIR=str(cluster.folder), MILKWEED_CACHE=f"{cluster.cache()}:1G")
    assert len(proxy.downloads()) == 24


@needs("torch")
@pytest.mark.skipif(not Minio.find(), reason=Minio.how_to_get_it())
def test_the_loader_benchmark_writes_tables_and_plots(shell, tmp_path):
    out = tmp_path / "out"
    one_small_case = "--loader pytorch --source s3 --samples 80 --mode filtered"
    python = f'exec {PYTHON} "$@" {one_small_case} --work {tmp_path}'
    printed = shell(LOADER_BENCHMARK.replace("OUT", str(out)), python)
    results = list(map(json.loads, (out / "results.jsonl").read_text().splitlines()))
    assert [result.get("error") for result in results] == [None, None]
    assert "| s3 | s3 + milkweed |" in printed
    assert "s3 + milkweed" in (out / "plots.html").read_text()
