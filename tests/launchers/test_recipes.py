"""Runs the blocks of docs/recipes.md as they stand."""

import json
import os
import re
import shlex
import shutil
import tarfile
import textwrap
from contextlib import closing

import pytest
import yaml
from launchers.simulated import READER, ROOT, SimulatedCluster, digests, need
from testbed import reads_in, wait_until

TRAIN = f"""
    import subprocess, sys

    def train(data):
        return subprocess.check_output(["{READER}", data], text=True).strip()

    if __name__ == "__main__":
        print(train(sys.argv[1]), flush=True)
"""
LIGHTNING = """
    import sys, pathlib, lightning, torch

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(8, 1)

        def training_step(self, batch, _):
            return self.layer(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1e-7)

    class Files(torch.utils.data.Dataset):
        paths = sorted(pathlib.Path(sys.argv[1]).glob("*/*"))
        __len__ = lambda self: len(self.paths)
        __getitem__ = lambda self, at: torch.tensor(list(self.paths[at].read_bytes()[:8])).float()

    trainer = lightning.Trainer(num_nodes=2, devices=2, max_epochs=2, barebones=True)
    trainer.fit(Model(), torch.utils.data.DataLoader(Files(), 16, shuffle=True))
    print(f"trained on {trainer.world_size} ranks", flush=True)
"""
SAVE_MODEL = """
    import hashlib, os, pathlib, transformers

    config = transformers.BertConfig(hidden_size=144, num_hidden_layers=1, intermediate_size=144)
    model = pathlib.Path(os.environ["HF_HOME"], "hub/models--tests--small")
    transformers.BertModel(config).save_pretrained(snapshot := model / "snapshots" / ("a" * 40))
    (model / "blobs").mkdir(), (model / "refs").mkdir()
    (model / "refs/main").write_text(snapshot.name)
    for file in list(snapshot.iterdir()):  # as the Hub's client leaves them: links to nameless blobs
        blob = file.rename(model / "blobs" / hashlib.sha256(file.read_bytes()).hexdigest())
        file.symlink_to(f"../../blobs/{blob.name}")
"""
LOAD_MODEL = """
    import transformers

    model = transformers.AutoModel.from_pretrained("tests/small")
    print("sum", sum(weights.double().sum().item() for weights in model.parameters()), flush=True)
"""


def recipe(title, language="sh"):
    section = (ROOT / "docs/recipes.md").read_text().split(f"\n## {title}\n")[1]
    return re.search(rf"^```{language}\n(.*?)^```", section, re.M | re.S)[1]


@pytest.fixture
def start(files, tmp_path):
    """Runs a script in a directory that has train.py."""

    def start(cluster, script, train=TRAIN, **variables):
        (tmp_path / "train.py").write_text(textwrap.dedent(train))
        variables = {"DATA": str(files), "HF_HUB_DISABLE_TELEMETRY": "1", **variables}
        return cluster.start("bash", "-ec", f"cd {tmp_path}\n{script}", **variables)

    return start


def test_a_job_array(slurm, start, files, tmp_path):
    # The first three wait for each other, as long jobs overlap.
    overlap = """
        import glob, time
        while sum(len(open(out).read()) > 60 for out in glob.glob("slurm-*.out")) < 3:
            time.sleep(0.1)
    """
    (digest,) = digests(files, 1)
    with reads_in(files) as opens:
        start(
            slurm, recipe("A job array"), TRAIN + textwrap.indent(textwrap.dedent(overlap), "    ")
        ).finish()
        wait_until(lambda: not slurm.run("squeue", "--noheader").stdout, "the array to end", 120)
    assert [digest in out.read_text() for out in tmp_path.glob("slurm-*.out")] == [True] * 6
    assert opens.total() <= 1.1 * len(opens)


def test_hugging_face(slurm, start, tmp_path):
    need(modules=["transformers"])
    home = {"HF_HOME": str(tmp_path / "hf")}
    alone = start(slurm, "python train.py", SAVE_MODEL + LOAD_MODEL, HF_HUB_OFFLINE="1", **home)
    expected = alone.finish().stdout

    job = start(slurm, recipe("Hugging Face"), LOAD_MODEL, MILKWEED_STATS="stats.json", **home)

    assert job.finish().stdout == 3 * expected
    stats = json.loads((tmp_path / "stats.json").read_text())
    size = sum(blob.stat().st_size for blob in tmp_path.glob("hf/hub/*/blobs/*"))
    assert stats["bytes_from_source"] == pytest.approx(size, rel=0.01)
    assert stats["bytes_bypassed"] == 0 and stats["bytes_read"] >= 3 * size


def test_accelerate(nodes, start, files, read_once):
    need(modules=["accelerate"])
    (digest,) = digests(files, 1)
    with read_once(files):
        jobs = [
            start(
                nodes,
                recipe("accelerate"),
                node=f"node{n + 1}",
                HEAD="node1",
                NODE=str(n),
                ACCELERATE_USE_CPU="true",
            )
            for n in (0, 1)
        ]
        assert all(digest in job.finish().stdout for job in jobs)


def test_lightning(slurm, start, files, read_once):
    need(modules=["lightning"])
    with read_once(files):
        job = start(slurm, recipe("Lightning"), LIGHTNING).finish()
    assert job.stdout.count("trained on 4 ranks") == 4


def test_submitit(slurm, start, files, tmp_path, read_once):
    need(modules=["submitit"])
    (tmp_path / "submit.py").write_text(recipe("submitit", "python"))
    (digest,) = digests(files, 1)
    with read_once(files):
        job = start(slurm, "python submit.py").finish()
    assert job.stdout.count(digest) == 6  # among its warnings that the cluster has no sacct


def test_an_archive(slurm, start, files, tmp_path):
    with tarfile.open(archive := f"{files}.tar", "w") as tar:
        tar.add(files, ".")
    expected = digests(files, 3)
    shutil.rmtree(files)

    job = start(slurm, recipe("An archive"), MILKWEED_STATS="stats.json").finish()

    assert job.stdout.split() == expected
    stats = json.loads((tmp_path / "stats.json").read_text())
    assert stats["bytes_from_source"] == pytest.approx(os.path.getsize(archive), rel=0.05)


def test_nodes_without_disks(start, files, read_once):
    need("slurmd")
    with closing(SimulatedCluster("--slurm", "--diskless")) as cluster:
        choices = start(cluster, "srun milkweed run --dry-run $DATA").finish().stdout
        expected = digests(files, 3)
        with read_once(files):
            assert start(cluster, recipe("Nodes without disks")).finish().stdout.split() == expected
    assert re.search(r"^cache +memory", choices, re.M)


def test_kubernetes(nodes, start, files, tmp_path, read_once):
    need(modules=["kubernetes_validate", "torch"])
    from kubernetes_validate import latest_version, validate

    service, job = yaml.safe_load_all(recipe("Kubernetes", "yaml"))
    for resource in (service, job):
        validate(resource, latest_version(), strict=True)
    pod = job["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    assert pod["subdomain"] == service["metadata"]["name"]
    assert [m["name"] for m in container["volumeMounts"]] == [v["name"] for v in pod["volumes"]]
    first_pod = f"{job['metadata']['name']}-0.{pod['subdomain']}"

    def start_pod(index):
        """With a node for the pod, and a home of its own."""
        script = shlex.join(container["command"]).replace("$(JOB_COMPLETION_INDEX)", str(index))
        script = script.replace("/cache:400G", "/var/tmp:1G").replace(" /data", " $DATA")
        secret = {variable["name"]: "a secret of the tests" for variable in container["env"]}
        script = f"HOME=/var/tmp {script.replace(first_pod, 'node1')}"
        return start(nodes, script, node=f"node{index + 1}", **secret)

    expected = digests(files, 1)
    with read_once(files):
        for each in [start_pod(index) for index in range(job["spec"]["completions"])]:
            assert each.finish().stdout.split() == expected
