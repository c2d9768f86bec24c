"""Each example learns, and reads its dataset once."""

import re

from launchers.simulated import assert_learns, losses, need


def test_fashion_mnists_comparison(nodes, images):
    need(modules=["torch"])
    report = nodes.run("python", "fashion_mnist/compare.py", images).stdout
    assert "without milkweed: 1,440 reads" in report
    assert "with milkweed --strict: 480 reads" in report
    assert losses(report)[:3] == losses(report)[3:6] == losses(report)[6:]
    assert_learns(report)


def test_ddp_under_slurm(slurm, images, tmp_path, read_once):
    need(modules=["torch"])
    with read_once(images):
        slurm.run("sbatch", "--wait", f"--output={tmp_path}/out", "slurm/ddp.sbatch", images)
    assert_learns((tmp_path / "out").read_text())


def test_all_reduce_under_mpirun(nodes, images, read_once):
    need("ompi_info", modules=["mpi4py"])
    with read_once(images):
        assert_learns(nodes.run("mpi/run.sh", images, "-np", 4, "-H", "node1:2,node2:2").stdout)


def test_many_models(nodes, images, read_once):
    need(modules=["torch"])
    with read_once(images):
        lines = nodes.run("many_models/run.sh", images, node="node1").stdout
    for model in ("linear", "perceptron", "convolutional"):
        assert_learns(" ".join(re.findall(rf"{model}, epoch \d: loss [\d.]+", lines)))


def test_mirrored(nodes, records, read_once):
    command = ["python", "tensorflow/train.py", "mirrored", records]
    with read_once(records):
        assert_learns(nodes.run("milkweed", "run", records, "--", *command, node="node1").stdout)


def start_task(nodes, records, strategy, role, index):
    words = ["tensorflow/task.sh", records, strategy, role, index, "node1", "node2"]
    return nodes.start(*words, node=f"node{index + 1}")


def test_multi_worker(nodes, records, read_once):
    with read_once(records):
        for task in [start_task(nodes, records, "multi-worker", "worker", n) for n in (0, 1)]:
            assert_learns(task.finish().stdout)


def test_parameter_server(nodes, records, read_once):
    tasks = [("chief", 0), ("ps", 0), ("worker", 0), ("worker", 1)]
    with read_once(records):
        chief, *servers = [start_task(nodes, records, "parameter-server", *task) for task in tasks]
        assert_learns(chief.finish().stdout)
    for server in servers:
        server.terminate()
