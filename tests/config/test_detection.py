"""What each launcher's variables mean. tests/launchers has the launchers themselves."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given
from hypothesis import settings as examples
from hypothesis import strategies as st

from milkweed.config.launchers import detect_launch
from milkweed.errors import UsageError

BATCH = {"SLURM_JOB_ID": 7, "SLURM_JOB_NUM_NODES": 4, "SLURM_PROCID": 0}
STEP = {**BATCH, "SLURM_STEP_ID": 0, "SLURM_STEP_NUM_NODES": 3}
OPEN_MPI_5 = {"OMPI_COMM_WORLD_SIZE": 8, "OMPI_COMM_WORLD_LOCAL_SIZE": 4, "PMIX_NAMESPACE": "n@1"}
TORCHRUN = {"GROUP_WORLD_SIZE": 2, "TORCHELASTIC_RUN_ID": "r", "MASTER_PORT": 1}
MASTER = {"MASTER_ADDR": "a", "MASTER_PORT": 1}
DEEPSPEED = {**MASTER, "CROSS_SIZE": 3, "CROSS_RANK": 1, "WORLD_SIZE": 24, "RANK": 8}
KUBEFLOW = {**MASTER, "WORLD_SIZE": 24, "RANK": 0, "PET_NNODES": 3, "PET_NODE_RANK": 0}
LIGHTNING = {**MASTER, "WORLD_SIZE": 24, "NODE_RANK": 0}
HYDRA = {"PMI_SIZE": 6, "MPI_LOCALNRANKS": 2}
INTEL_MPI = {**HYDRA, "I_MPI_HYDRA_UUID": "u"}
PALS = {"PBS_JOBID": "1.a", "PBS_TASKNUM": 1, "PALS_APID": "u", "PALS_RANKID": 0}
FLUX = {"FLUX_JOB_ID": "ƒ2", "FLUX_JOB_NNODES": 3, "FLUX_TASK_RANK": 0}
FLUX_BATCH = {**FLUX, "FLUX_URI": "local:///tmp/flux-a/local-0", "FLUX_ENCLOSING_ID": "ƒ1"}
LSF = {"LSB_JOBID": 7, "LSB_JOBINDEX": 0, "LSB_MCPU_HOSTS": "a 4 b 4 "}
BLAUNCH = {**LSF, "LSF_PM_TASKID": 1}
JSRUN = {**LSF, **OPEN_MPI_5, "JSM_NAMESPACE_SIZE": 8, "JSM_NAMESPACE_LOCAL_SIZE": 4}
HERE = os.uname().nodename
AT_A = "torchrun-none-a:1"
MAIN_PROCESS = "--main_process_ip a --main_process_port 1"


@pytest.fixture(autouse=True)
def no_launcher(monkeypatch):
    prefixes = ("MASTER_", "CROSS_", "I_MPI_", "PALS_", "FLUX_", "LSB_", "LSF_", "JSM_", "HF_HOME")
    for name in list(os.environ):
        if name.startswith(prefixes) or name in ("RANK", "NODE_RANK", "WORLD_SIZE"):
            monkeypatch.delenv(name)


@pytest.mark.parametrize(
    ("variables", "nodes"),
    [
        (STEP, 3),
        (BATCH, 1),
        ({**STEP, "SLURM_STEP_ID": 0xFFFFFFFA}, 1),
        ({**STEP, "SLURM_PTY_PORT": 1}, 3),
        (OPEN_MPI_5, 2),
        ({**OPEN_MPI_5, "OMPI_COMM_WORLD_LOCAL_SIZE": 3}, 2),
        ({**STEP, **OPEN_MPI_5, "OMPI_MCA_orte_num_nodes": 4}, 4),
        ({"PMI_SIZE": 6, "MPI_LOCALNRANKS": 2}, 3),
        ({**STEP, "PMI_SIZE": 6}, 3),
        ({**STEP, **TORCHRUN}, 2),
        ({"WORLD_SIZE": 8, "RANK": 0}, 1),
        ({"PMI_SIZE": 5, "MPI_LOCALNRANKS": 1, "PMI_RANK": 4, "MPI_LOCALRANKID": 0}, 2),
        ({**STEP, **INTEL_MPI, "PMI_SIZE": 8}, 4),
        (PALS, 1),
        ({**PALS, "PMI_SIZE": 12, "PALS_LOCAL_SIZE": 4}, 3),
        ({**PALS, **STEP}, 3),
        ({**PALS, **FLUX}, 3),
        (BLAUNCH, 1),
        (JSRUN, 2),
        (DEEPSPEED, 3),
        (KUBEFLOW, 3),
        ({**KUBEFLOW, "PET_NNODES": "2:9"}, 2),
        (LIGHTNING, 1),
        ({**LIGHTNING, "NODE_RANK": 2}, 3),
        ({**MASTER, "WORLD_SIZE": 24, "RANK": 23}, 1),
        ({"TF_CONFIG": "{}"}, 1),
        ({"TF_CONFIG": "not json"}, 1),
    ],
    ids=str,
)
def test_nodes(resolved, export, variables, nodes):
    export(**variables)
    assert resolved().settings.nodes == nodes


@pytest.mark.parametrize(
    ("launch", "change", "same_job"),
    [
        (STEP, {"SLURM_PROCID": 5}, True),
        (STEP, {"SLURM_STEP_ID": 1}, False),
        (STEP, {"SLURM_JOB_ID": 8}, False),
        (STEP, {"SLURM_RESTART_COUNT": 1}, False),
        (OPEN_MPI_5, {"PMIX_NAMESPACE": "m@1"}, False),
        (TORCHRUN, {"RANK": 1, "TORCHELASTIC_RESTART_COUNT": 1}, True),
        (TORCHRUN, {"MASTER_PORT": 2}, False),
        (INTEL_MPI, {"PMI_RANK": 5, "MPI_LOCALNRANKS": 1}, True),
        (INTEL_MPI, {"I_MPI_HYDRA_UUID": "v"}, False),
        (PALS, {"PALS_RANKID": 9, "PALS_NODEID": 2}, True),
        (PALS, {"PALS_APID": "v"}, False),
        (FLUX, {"FLUX_TASK_RANK": 2}, True),
        (FLUX, {"FLUX_JOB_ID": "ƒ3"}, False),
        (FLUX_BATCH, {"FLUX_URI": "local:///tmp/flux-b/local-1"}, True),
        (FLUX_BATCH, {"FLUX_ENCLOSING_ID": "ƒ9"}, False),
        (BLAUNCH, {"LSF_PM_TASKID": 2}, True),
        (BLAUNCH, {"LSB_JOBINDEX": 1}, False),
        (JSRUN, {"JSM_NAMESPACE_RANK": 5}, True),
        (JSRUN, {"PMIX_NAMESPACE": 2}, False),
        (JSRUN, {"LSB_JOBID": 8}, False),
        (DEEPSPEED, {"CROSS_RANK": 2, "RANK": 16}, True),
        (DEEPSPEED, {"MASTER_ADDR": "b"}, False),
        (KUBEFLOW, {"RANK": 1, "PET_NODE_RANK": 1}, True),
        (KUBEFLOW, {"MASTER_ADDR": "b"}, False),
        (LIGHTNING, {"NODE_RANK": 2}, True),
        (LIGHTNING, {"MASTER_PORT": 2}, False),
        ({**LIGHTNING, **STEP, "SLURM_STEP_NUM_NODES": 1}, {"SLURM_STEP_ID": 1}, True),
    ],
    ids=str,
)
def test_the_jobs_name(resolved, export, launch, change, same_job):
    export(**launch)
    before = resolved().settings
    export(**change)
    after = resolved().settings
    assert before.spans_nodes and after.spans_nodes and before.job and after.job
    assert (after.job == before.job) == same_job


@pytest.mark.parametrize(
    "variables",
    [
        MASTER,
        {**MASTER, "WORLD_SIZE": 1, "RANK": 0, "NODE_RANK": 0},
        {**KUBEFLOW, "PET_NNODES": 1},
        {**LIGHTNING, **BATCH, "SLURM_JOB_NUM_NODES": 1},
        {**MASTER, "WORLD_SIZE": 8, "RANK": 3, **STEP, "SLURM_STEP_NUM_NODES": 1},
        {**LIGHTNING, **TORCHRUN, "GROUP_WORLD_SIZE": 1},
    ],
    ids=str,
)
def test_pytorchs_variables_on_one_node_make_no_pool(resolved, export, variables):
    export(**variables)
    assert not resolved().settings.spans_nodes


@pytest.mark.parametrize(
    ("variables", "is_uncounted"),
    [
        (PALS, True),
        (BLAUNCH, True),
        ({**LIGHTNING, "NODE_RANK": 1}, True),
        ({**PALS, "PMI_SIZE": 4, "PALS_LOCAL_SIZE": 4}, False),
        (KUBEFLOW, False),
        (STEP, False),
        ({"PET_NNODES": "1:4", "PET_RDZV_ENDPOINT": "b:2"}, False),
    ],
    ids=str,
)
def test_nodes_that_nobody_counts_give_each_other_a_moment(
    resolved, export, variables, is_uncounted
):
    export(**variables)
    assert resolved().settings.is_uncounted == is_uncounted
    assert not resolved(nodes="3").settings.is_uncounted


def test_a_loopback_rendezvous_is_one_machines_own(resolved, export):
    names = []
    for host in ("localhost", "127.0.0.1", "::1", HERE):
        export(**{**LIGHTNING, "MASTER_ADDR": host})
        names.append(resolved().settings.job)
    assert set(names) == {f"torchrun-none-{HERE}:1"}


def test_nodes_and_a_pool_overrule_a_rendezvous_that_is_spelt_two_ways(resolved, export):
    export(**LIGHTNING)
    assert resolved(nodes="2").settings.job is not None
    assert resolved(nodes="2", pool="pool").settings.job is None


@pytest.mark.parametrize(
    ("variables", "command", "rendezvous"),
    [
        (STEP, "train", None),
        ({**STEP, **MASTER}, "train", "a:1"),
        (STEP, "torchrun --nnodes 3 --rdzv-endpoint b:2 t.py", "b:2"),
        ({**TORCHRUN, **MASTER}, "train", "a:1"),
        (DEEPSPEED, "train", "a:1"),
        ({**KUBEFLOW, "MASTER_ADDR": "fd00::1"}, "train", "[fd00::1]:1"),
        ({**LIGHTNING, "MASTER_ADDR": "127.0.0.1"}, "train", "127.0.0.1:1"),
        ({"PET_NNODES": "1:4", "PET_RDZV_ENDPOINT": "b:2"}, "train", "b:2"),
        ({}, "torchrun --nnodes 2 --rdzv-endpoint b t.py", "b:29400"),
        ({}, "accelerate launch --num_machines 2 --main_process_ip b t.py", "b:29500"),
        ({"WRKS_ADDRS": "a:1,b:1", "TASK_ID": 1}, "train", "a:1"),
        ({"WRKS_ADDRS": "a,b", "TASK_ID": 1}, "train", None),
    ],
    ids=str,
)
def test_the_rendezvous(export, variables, command, rendezvous):
    export(**variables)
    assert detect_launch(command.split()).rendezvous == rendezvous


@pytest.mark.parametrize(("shell", "nodes"), [("bash --norc -ic", "1"), ("bash -c", "3")])
def test_under_a_terminal_only_what_is_typed_runs_alone(export, shell, nodes):
    """The shell stands for the first task of `srun --pty`."""
    export(**STEP, SLURM_PTY_PORT=1)
    ask = "from milkweed.config.launchers import *; print(detect_launch([]).nodes)"
    line = f"SLURM_TASK_PID=$$ {sys.executable} -c '{ask}' >nodes; true"
    under_a_terminal = [sys.executable, "-c", "import pty, sys; pty.spawn(sys.argv[1:])"]
    subprocess.run([*under_a_terminal, *shell.split(), line], input=b"", check=True, timeout=60)
    assert Path("nodes").read_text().strip() == nodes


def test_steps_join_one_pool_when_nodes_is_more_than_each_has(resolved, export):
    export(**STEP)
    first = resolved(nodes="4").settings
    export(SLURM_STEP_ID=1, SLURM_STEP_NUM_NODES=1)
    assert resolved(nodes="4").settings.job == first.job is not None


def test_nodes_with_unequal_numbers_of_ranks_are_one_job(resolved, export):
    export(**{**OPEN_MPI_5, "OMPI_COMM_WORLD_LOCAL_SIZE": 7})
    full = resolved().settings
    export(OMPI_COMM_WORLD_LOCAL_SIZE=1)
    other = resolved().settings
    assert full.job == other.job is not None
    assert full.may_grow and other.may_grow


@pytest.mark.parametrize(
    ("first", "sibling", "stranger"),
    [
        (
            {**BATCH, "SLURM_ARRAY_JOB_ID": 7, "SLURM_ARRAY_TASK_ID": 0},
            {"SLURM_JOB_ID": 8, "SLURM_ARRAY_TASK_ID": 1},
            {"SLURM_ARRAY_JOB_ID": 9},
        ),
        ({"PBS_JOBID": "7[0].a"}, {"PBS_JOBID": "7[11].a"}, {"PBS_JOBID": "8[11].a"}),
    ],
    ids=["Slurm", "PBS"],
)
def test_the_elements_of_an_array_share(resolved, export, first, sibling, stranger):
    shares = []
    for variables in (first, sibling, stranger):
        export(**variables)
        shares.append(resolved().settings.share)
    assert None not in shares
    assert shares[0] == shares[1] != shares[2]
    assert resolved(share="mine").settings.share == "mine"


@pytest.mark.parametrize("variables", [BATCH, STEP, {"PBS_JOBID": "7.a"}], ids=str)
def test_other_jobs_share_nothing(resolved, export, variables):
    export(**variables)
    assert resolved().settings.share is None


def test_pbsdshs_tasks_meet_without_a_count(resolved, export):
    export(PBS_JOBID=1, PBS_TASKNUM="0000000A")
    resolution = resolved(cache=["c"])
    assert resolution.settings.spans_nodes
    assert (resolution.settings.job, resolution.notes) == ("pbs-1", [])


@pytest.mark.parametrize(
    ("variables", "command", "advice"),
    [
        (BATCH, "python train.py", "srun milkweed run DATASET"),
        (BATCH, "srun python train.py", "put milkweed inside: srun"),
        ({}, "/usr/bin/mpiexec.hydra -n 8 train", "put milkweed inside: mpiexec.hydra"),
        ({}, "ray start --block", "--nodes"),
        ({"PBS_JOBID": 1, "PBS_TASKNUM": 1, "PBS_NODEFILE": "hosts"}, "train", "has 2 nodes"),
        (LSF, "train", "blaunch milkweed run DATASET"),
        (LSF, "jsrun -n 2 train", "put milkweed inside: jsrun"),
        ({}, "flux run -N2 train", "put milkweed inside: flux run"),
        ({**BATCH, **KUBEFLOW}, "srun torchrun --nnodes 4 t.py", "put milkweed inside: srun"),
        ({**FLUX, "FLUX_URI": "local:///tmp/flux-a/local-0"}, "train", "3 nodes no name"),
        ({"NODE_RANK": 1}, "train", "MASTER_ADDR or MASTER_PORT is not set"),
        ({}, "accelerate launch --num_machines 2 t.py", "cannot tell where they meet"),
        ({}, "accelerate launch --num_machines 2 --use_deepspeed t.py", "put milkweed inside"),
        ({}, "deepspeed -H slots --master_addr a t.py", "put milkweed inside: deepspeed"),
    ],
    ids=str,
)
def test_a_lone_node_waits_for_nobody_and_says_how_to_do_better(
    resolved, export, variables, command, advice
):
    Path("hosts").write_text("a\na\nb\nb\n")
    Path("slots").write_text("a slots=8\nb slots=8\n")
    export(**variables)
    resolution = resolved(*command.split(), cache=["c"])
    assert resolution.settings.nodes == 1
    [note] = resolution.notes
    assert advice in note


@pytest.mark.parametrize(
    ("command", "nodes", "job"),
    [
        ("torchrun --nnodes 2 --rdzv-id 9 --rdzv_endpoint=a:1 t.py", 2, "torchrun-9-a:1"),
        ("/v/bin/torchrun --no-python --nnode=3 --master_addr a t", 3, "torchrun-none-a:29500"),
        ("python3 -u -m torch.distributed.run --nnodes=2:8 t.py", 2, f"torchrun-none-{HERE}:29500"),
        ("torchrun --nproc-per-node 8 t.py --nnodes 4", 1, None),
        ("torchrun --standalone --nnodes 2 t.py", 1, None),
        ("python t.py --nnodes 2", 1, None),
        ("uv run --with deepspeed torchrun --nnodes 2 --rdzv-endpoint a:1 t.py", 2, AT_A),
        (
            "conda run -n e python -m torch.distributed.run --nnodes 2 --rdzv-endpoint a:1 t",
            2,
            AT_A,
        ),
        ("ssh b torchrun --nnodes 2 --rdzv-endpoint a:1 t.py", 1, None),
        (f"accelerate launch --multi_gpu --num-machines 3 {MAIN_PROCESS} t.py", 3, AT_A),
        (f"accelerate launch --cpu t.py --num_machines 3 {MAIN_PROCESS}", 1, None),
        ("deepspeed -H slots --no_ssh --node_rank 1 --master_addr a --master_port 1 t.py", 2, AT_A),
        ("deepspeed -H slots -e c --no_ssh --master_addr a --master_port 1 t.py", 1, AT_A),
        ("deepspeed -H slots -i b:0,1 --no_ssh --master_addr a --master_port 1 t.py", 1, None),
        ("deepspeed --num_gpus 8 t.py", 1, None),
        ("python t.py --strategy deepspeed -H slots --no_ssh --master_addr a", 1, None),
        ("fabric run --num-nodes 2 --main-address a --main-port 1 t.py", 2, AT_A),
    ],
)
def test_a_launchers_options(resolved, command, nodes, job):
    Path("slots").write_text("a slots=8\nb slots=8\n# c slots=8\n")
    settings = resolved(*command.split()).settings
    assert (settings.nodes, settings.job) == (nodes, job)


@pytest.mark.parametrize(
    ("config", "options", "nodes"),
    [
        ("", "", 3),
        ("", "--num_machines 2", 2),
        ("", "--cpu", 1),
        ("", "--config_file absent.yaml", 1),
        ("distributed_type: DEEPSPEED", "", 1),
        (
            "distributed_type: DEEPSPEED\ndeepspeed_config: {deepspeed_multinode_launcher: nossh}",
            "",
            3,
        ),
        ("mpirun_config: {mpirun_hostfile: hosts}", "", 1),
        ("]", "", 1),
    ],
)
def test_accelerates_file(resolved, config, options, nodes):
    (folder := Path("home/.cache/huggingface/accelerate")).mkdir(parents=True)
    text = f"num_machines: 3\nmain_process_ip: a\nmain_process_port: 1\n{config}"
    (folder / "default_config.yaml").write_text(text)
    settings = resolved("accelerate", "launch", *options.split(), "t.py").settings
    assert (settings.nodes, settings.job) == (nodes, AT_A if nodes > 1 else None)


MEGATRON = """
MASTER_ADDR=${MASTER_ADDR:-a}
export PORT="1" NNODES=$1  # not --nnodes 9
ARGS=(
    --nnodes $NNODES --node_rank "$(hostname | tr -dc 0-9)"
    --master_addr=${MASTER_ADDR} --master_port $PORT
)
uv run torchrun "${ARGS[@]}" \\
    t.py
"""


@pytest.mark.parametrize(
    ("script", "nodes", "job", "is_advised"),
    [
        (MEGATRON, 3, AT_A, False),
        ("cd x && exec torchrun --nnodes 2 \\\n --rdzv-endpoint=$HEAD:1 t.py", 2, AT_A, False),
        ("torchrun --nnodes $(wc -l <hosts) --rdzv-endpoint a:1 t.py", 1, AT_A, False),
        ('torchrun --rdzv-endpoint a:1 "$@"', 4, AT_A, False),
        ("torchrun --nnodes 2 --rdzv-endpoint $(head -1 hosts):1 t.py", 1, None, True),
        ("torchrun --nnodes 2 --rdzv-endpoint $UNSET:1 t.py", 1, None, True),
        ("torchrun --nnodes 2 --rdzv-endpoint a:1 --rdzv-id `cat id` t.py", 1, None, True),
        ("torchrun --nnodes 2 $MORE t.py", 1, None, True),
        ("H=a; [ $2 ] && H=b; torchrun --nnodes 2 --rdzv-endpoint $H:1 t.py", 1, None, True),
        ("A=$B; B=$A; torchrun --nnodes 2 --rdzv-endpoint $A:1 t.py", 1, None, True),
        ("shift; torchrun --nnodes 2 --rdzv-endpoint $1:1 t.py", 1, None, True),
        ("srun torchrun --nnodes 2 --rdzv-endpoint a:1 t.py", 1, None, False),
        ("# torchrun\npython t.py --nnodes 2 --rdzv-endpoint a:1", 1, None, False),
        ("torchrun --nproc-per-node 8 t.py", 1, None, False),
    ],
)
@pytest.mark.parametrize("way", ["./train", "bash -eo pipefail train", "uv run train.sh", "sh -ec"])
def test_a_launcher_in_a_script(resolved, export, way, script, nodes, job, is_advised):
    export(HEAD="a")
    for name in ("train", "train.sh"):
        Path(name).write_text(f"#!/usr/bin/env bash\n{script}\n")
    command = [*way.split(), *([script, "name"] if way == "sh -ec" else [])]
    arguments = ["--nnodes=4"] if "$@" in script else ["3"]
    resolution = resolved(*command, *arguments, cache=["c"])
    assert (resolution.settings.nodes, resolution.settings.job) == (nodes, job)
    assert ["give each of them --nodes" in note for note in resolution.notes] == [True] * is_advised


PIECES = "torchrun --nnodes --rdzv-endpoint --master-addr 2 1:3 : [ ] a:1 A= $A ${A:- } $1 - -- $@"


@examples(max_examples=100, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.sampled_from([*PIECES.split(), *" \n\"'\\#(`;²\udcff", ""])), st.booleans())
def test_no_command_or_script_gives_a_broken_name(pieces, is_script):
    words = ["torchrun", "--nnodes=2", *pieces]
    launch = detect_launch(["sh", "-c", " ".join(words)] if is_script else words)
    assert launch.nodes >= 1
    assert launch.job or launch.nodes == 1
    assert "\0" not in f"{launch.job}{launch.rendezvous}{launch.advice}"


@pytest.mark.parametrize(("nodes", "may_grow"), [("1:3", True), ("1:1", False), ("1", False)])
def test_an_elastic_torchrun_may_grow_from_one_node(resolved, nodes, may_grow):
    settings = resolved("torchrun", "--nnodes", nodes, "t.py").settings
    assert (settings.nodes, settings.may_grow) == (1, may_grow)


def test_an_elastic_torchrun_is_one_job_whoever_starts_its_nodes(resolved, export):
    command = ["torchrun", "--nnodes=1:8", "--rdzv-endpoint=a:1", "t.py"]
    by_hand = resolved(*command).settings
    export(**STEP)
    in_a_step = resolved(*command).settings
    assert (in_a_step.job, in_a_step.nodes) == (by_hand.job, 3)


def test_torchruns_options_from_its_variables(resolved, export):
    export(PET_NNODES=5)
    assert resolved("torchrun", "t.py").settings.nodes == 5


def test_a_tensorflow_cluster_pools_the_hosts_that_read(resolved, export):
    cluster = {"chief": ["a:1"], "worker": ["a:2", "[fd00::1]:1", "b:1"], "ps": ["b:2", "c:1"]}
    found = {}
    for role, index in [("chief", 0), ("worker", 1), ("ps", 0), ("ps", 1), ("evaluator", 0)]:
        export(TF_CONFIG=json.dumps({"cluster": cluster, "task": {"type": role, "index": index}}))
        found[role, index] = resolved().settings
    assert [settings.nodes for settings in found.values()] == [3, 3, 3, 1, 1]
    assert len({settings.job for settings in found.values()}) == 1


def test_distmonarchs_variables_give_the_nodes_and_the_address(resolved, export):
    export(WRKS_ADDRS="127.0.0.1, 127.0.0.2:50051,127.0.0.3,", TASK_ID=1, **STEP)
    settings = resolved(listen=None).settings
    assert (settings.nodes, settings.listen) == (3, "127.0.0.2")


@pytest.mark.parametrize("task", ["", "2", "-1", "one"])
def test_a_task_id_outside_the_list_is_a_mistake(resolved, export, task):
    export(WRKS_ADDRS="127.0.0.1,127.0.0.2", TASK_ID=task)
    with pytest.raises(UsageError, match="from 0 to 1"):
        resolved()
