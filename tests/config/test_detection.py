"""What each launcher's variables mean. tests/launchers has the launchers themselves."""

import json
from pathlib import Path

import pytest

from milkweed.errors import UsageError

BATCH = {"SLURM_JOB_ID": 7, "SLURM_JOB_NUM_NODES": 4, "SLURM_PROCID": 0}
STEP = {**BATCH, "SLURM_STEP_ID": 0, "SLURM_STEP_NUM_NODES": 3}
OPEN_MPI_5 = {"OMPI_COMM_WORLD_SIZE": 8, "OMPI_COMM_WORLD_LOCAL_SIZE": 4, "PMIX_NAMESPACE": "n@1"}
TORCHRUN = {"GROUP_WORLD_SIZE": 2, "TORCHELASTIC_RUN_ID": "r", "MASTER_PORT": 1}


@pytest.mark.parametrize(
    ("variables", "nodes"),
    [
        (STEP, 3),
        (BATCH, 1),
        ({**STEP, "SLURM_STEP_ID": 0xFFFFFFFA}, 1),
        ({**STEP, "SLURM_PTY_PORT": 1}, 1),
        (OPEN_MPI_5, 2),
        ({**OPEN_MPI_5, "OMPI_COMM_WORLD_LOCAL_SIZE": 3}, 2),
        ({**STEP, **OPEN_MPI_5, "OMPI_MCA_orte_num_nodes": 4}, 4),
        ({"PMI_SIZE": 6, "MPI_LOCALNRANKS": 2}, 3),
        ({**STEP, "PMI_SIZE": 6}, 3),
        ({**STEP, **TORCHRUN}, 2),
        ({"WORLD_SIZE": 8, "RANK": 0}, 1),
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
    ],
    ids=str,
)
def test_the_jobs_name(resolved, export, launch, change, same_job):
    export(**launch)
    before = resolved().settings.job
    export(**change)
    assert (resolved().settings.job == before) == same_job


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
    ],
    ids=str,
)
def test_a_lone_node_waits_for_nobody_and_says_how_to_do_better(
    resolved, export, variables, command, advice
):
    Path("hosts").write_text("a\na\nb\nb\n")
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
        (
            "python3 -u -m torch.distributed.run --nnodes=2:8 t.py",
            2,
            "torchrun-none-127.0.0.1:29500",
        ),
        ("torchrun --nproc-per-node 8 t.py --nnodes 4", 1, None),
        ("torchrun --standalone --nnodes 2 t.py", 1, None),
        ("python t.py --nnodes 2", 1, None),
    ],
)
def test_torchruns_options(resolved, command, nodes, job):
    settings = resolved(*command.split()).settings
    assert (settings.nodes, settings.job) == (nodes, job)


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
