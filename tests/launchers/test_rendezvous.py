"""Launchers that are started on each node by hand, and that know each other only by an address."""

import pytest
from launchers.simulated import READER, cached_reader, digests, need

LIGHTNING = """
import subprocess, sys, lightning

fabric = lightning.Fabric(**({} if "--by-fabric" in sys.argv else {"num_nodes": 2, "strategy": "ddp"}))
if "--by-fabric" not in sys.argv:
    fabric.launch()
subprocess.run(sys.argv[1:3], check=True)
fabric.barrier()
"""
ACCELERATE_CONFIG = """
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
main_process_ip: node1
main_process_port: 29500
num_machines: 2
num_processes: 4
same_network: true
"""


@pytest.fixture
def run_on_two_nodes(nodes, files, read_once):
    def run(words_for_node, ranks_each):
        (digest,) = digests(files, 1)
        with read_once(files):
            for job in [nodes.start(*words_for_node(n), node=f"node{n + 1}") for n in (0, 1)]:
                assert job.finish().stdout.count(digest) == ranks_each

    return run


def around(files, *words):
    return ["milkweed", "run", files, "--", *words]


def test_accelerate_with_options(run_on_two_nodes, files):
    need(modules=["accelerate"])
    launch = ["accelerate", "launch", "--cpu", "--num_machines", 2, "--num_processes", 2]
    launch += ["--main_process_ip", "node1", "--main_process_port", 29500, "--no_python"]
    run_on_two_nodes(lambda n: around(files, *launch, "--machine_rank", n, READER, files), 1)


@pytest.mark.parametrize("place", ["inside", "around"])
def test_accelerate_with_a_file(run_on_two_nodes, files, tmp_path, place):
    need(modules=["accelerate"])
    (config := tmp_path / "config.yaml").write_text(ACCELERATE_CONFIG)

    def words(n):
        launch = ["accelerate", "launch", "--config_file", config, "--machine_rank", n]
        if place == "inside":
            return [*launch, "--no_python", *cached_reader(files)]
        return around(files, *launch, "--no_python", READER, files)

    run_on_two_nodes(words, 2)


@pytest.mark.parametrize("place", ["inside", "around"])
def test_deepspeed(run_on_two_nodes, files, tmp_path, place):
    need(modules=["deepspeed"])
    (hosts := tmp_path / "hosts").write_text("node1 slots=2\nnode2 slots=2\n")

    def words(n):
        launch = ["deepspeed", "--hostfile", hosts, "--no_ssh", "--node_rank", n]
        launch += ["--master_addr", "node1", "--no_python", "--no_local_rank"]
        if place == "inside":
            return [*launch, *cached_reader(files)]
        return around(files, *launch, READER, files)

    run_on_two_nodes(words, 2)


@pytest.mark.parametrize("way", ["variables", "fabric"])
def test_lightning(run_on_two_nodes, files, tmp_path, way):
    need(modules=["lightning"])
    (script := tmp_path / "train.py").write_text(LIGHTNING)

    def words(n):
        if way == "variables":
            told = ["MASTER_ADDR=node1", "MASTER_PORT=29500", "WORLD_SIZE=2", f"NODE_RANK={n}"]
            return ["env", *told, *around(files, "python", script, READER, files)]
        launch = ["fabric", "run", "--accelerator", "cpu", "--num-nodes", 2, "--node-rank", n]
        return around(
            files, *launch, "--main-address", "node1", script, READER, files, "--by-fabric"
        )

    run_on_two_nodes(words, 1)


def test_torchrun_in_a_script(run_on_two_nodes, files, tmp_path):
    need(modules=["torch"])
    (script := tmp_path / "train.sh").write_text(
        f"""HEAD=${{HEAD:-node1}}
        torchrun --nnodes 2 --node-rank "$1" --master-addr "$HEAD" --no-python {READER} {files}"""
    )
    run_on_two_nodes(lambda n: around(files, "sh", script, n), 1)
