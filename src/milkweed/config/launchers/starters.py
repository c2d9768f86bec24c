"""The launchers that start milkweed on every node, as a table of what they tell each task."""

import os
from collections.abc import Callable
from typing import NamedTuple

from milkweed.config.launchers.launch import (
    BY_HAND,
    Launch,
    ancestors,
    job_name,
    named_by,
    number,
    process_status,
)
from milkweed.config.launchers.rendezvous import exported, exported_job
from milkweed.config.launchers.schedulers import lsf_job, pbs_job, slurm_job

FIRST_SPECIAL_STEP = 0xFFFFFFF0  # salloc's shell, an adopted ssh session and the like
FLUX_SYSTEM_INSTANCE = "local:///run/flux/local"


class Starter(NamedTuple):
    """A launcher that starts milkweed on each node. Its other strings are the names of variables."""

    launcher: str
    variables: tuple[str, ...]  # all are set in a task
    job: Callable[[], str | None]
    rank: str
    first_rank: int = 0
    nodes: str = ""
    spread: tuple[str, str, str] = ("", "", "")  # ranks in all, ranks here, this one's place here
    unless: Callable[[], bool] = lambda: False  # the variables are only inherited
    sets_rendezvous: bool = False


def _hydra_job() -> str | None:
    """Names the job by its proxy's port. Hydra aborts a job whose rank asks PMI and never runs MPI."""
    for words in ancestors():
        if words[0].endswith("pmi_proxy") and "--control-port" in words[:-1]:
            return job_name("hydra", words[words.index("--control-port") + 1])
    return None


def _flux_job() -> str | None:
    """Returns the job's name. An id is unique only within its Flux instance."""
    is_system = os.environ.get("FLUX_URI", FLUX_SYSTEM_INSTANCE) == FLUX_SYSTEM_INSTANCE
    if not is_system and not os.environ.get("FLUX_ENCLOSING_ID"):
        return None
    return named_by("flux", "FLUX_ENCLOSING_ID", "FLUX_JOB_ID", "FLUX_JOB_ID_PATH")


def _is_no_slurm_task() -> bool:
    step = number("SLURM_STEP_ID")
    if step is None or step >= FIRST_SPECIAL_STEP:
        return True
    # Steps that are started from the shell of `srun --pty` inherit its port, but have no terminal.
    if "SLURM_PTY_PORT" in os.environ and (task := number("SLURM_TASK_PID")) and _is_typed(task):
        return True
    # A job that was submitted from within a step inherits all of that step's variables.
    titles = (words[0] for words in ancestors() if words[0].startswith("slurmstepd"))
    return ".batch" in next(titles, "")


def _is_typed(task: int) -> bool:
    """Returns whether the task is an interactive shell, which gives each command a process group."""
    status = process_status(task) or process_status(os.getpid())  # a container may hide the task
    return bool(status and status.terminal and not 0 < status.session == os.getpgrp())


HYDRA_SPREAD = ("PMI_SIZE", "MPI_LOCALNRANKS", "MPI_LOCALRANKID")

# Innermost first: ranks inherit the variables of the srun that started mpirun's daemons.
STARTERS = (
    # TORCHELASTIC_RESTART_COUNT is left out: it rises only on the node whose worker failed.
    Starter(
        "torchrun",
        variables=("GROUP_WORLD_SIZE", "TORCHELASTIC_RUN_ID"),
        job=lambda: named_by("torchrun", "TORCHELASTIC_RUN_ID", "MASTER_ADDR", "MASTER_PORT"),
        rank="RANK",
        nodes="GROUP_WORLD_SIZE",
        sets_rendezvous=True,
    ),
    Starter(
        "DeepSpeed",
        variables=("CROSS_SIZE", "MASTER_ADDR", "MASTER_PORT"),
        job=exported_job,
        rank="RANK",
        nodes="CROSS_SIZE",
        sets_rendezvous=True,
    ),
    Starter(
        "jsrun",
        variables=("JSM_NAMESPACE_SIZE", "LSB_JOBID"),
        job=lambda: named_by(lsf_job(), "PMIX_NAMESPACE"),
        rank="JSM_NAMESPACE_RANK",
        spread=("JSM_NAMESPACE_SIZE", "JSM_NAMESPACE_LOCAL_SIZE", "JSM_NAMESPACE_LOCAL_RANK"),
    ),
    # Version 4's namespace comes of a short hash, so its random transport key is added.
    Starter(
        "Open MPI",
        variables=("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
        job=lambda: named_by("ompi", "PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports"),
        rank="OMPI_COMM_WORLD_RANK",
        nodes="OMPI_MCA_orte_num_nodes",
        spread=("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ),
    Starter(
        "Intel MPI",
        variables=("I_MPI_HYDRA_UUID", "PMI_SIZE", "MPI_LOCALNRANKS"),
        job=lambda: named_by("impi", "I_MPI_HYDRA_UUID"),
        rank="PMI_RANK",
        spread=HYDRA_SPREAD,
    ),
    Starter(
        "Hydra",
        variables=("PMI_SIZE", "MPI_LOCALNRANKS"),
        job=_hydra_job,
        rank="PMI_RANK",
        spread=HYDRA_SPREAD,
    ),
    Starter(
        "Flux",
        variables=("FLUX_JOB_ID", "FLUX_JOB_NNODES", "FLUX_TASK_RANK"),
        job=_flux_job,
        rank="FLUX_TASK_RANK",
        nodes="FLUX_JOB_NNODES",
        unless=lambda: "FLUX_TERMINUS_SESSION" in os.environ and _is_typed(os.getpid()),
    ),
    Starter(
        "Slurm",
        variables=("SLURM_STEP_ID", "SLURM_STEP_NUM_NODES"),
        job=lambda: job_name(slurm_job(), number("SLURM_STEP_ID")),
        rank="SLURM_PROCID",
        nodes="SLURM_STEP_NUM_NODES",
        unless=_is_no_slurm_task,
    ),
    # On Cray's machines, Slurm and Flux set these variables too.
    Starter(
        "PALS",
        variables=("PALS_APID", "PALS_RANKID"),
        job=lambda: named_by("pals", "PBS_JOBID", "PALS_APID"),
        rank="PALS_RANKID",
        spread=("PMI_SIZE", "PALS_LOCAL_SIZE", "PALS_LOCAL_RANKID"),
        unless=lambda: "SLURM_JOB_ID" in os.environ or "FLUX_JOB_ID" in os.environ,
    ),
    Starter(
        "PBS",
        variables=("PBS_JOBID", "PBS_TASKNUM"),
        job=pbs_job,
        rank="PBS_NODENUM",
        unless=lambda: os.environ["PBS_TASKNUM"].lstrip("0") == "1",  # the job's script
    ),
    Starter(
        "LSF",
        variables=("LSB_JOBID", "LSF_PM_TASKID"),
        job=lsf_job,
        rank="LSF_PM_TASKID",
        first_rank=1,
    ),
)


def detect() -> Launch | None:
    for starter in STARTERS:
        if all(name in os.environ for name in starter.variables) and not starter.unless():
            return _launch_by(starter)
    return None


def _launch_by(starter: Starter) -> Launch:
    rank = max((number(starter.rank) or 0) - starter.first_rank, 0)
    counted, job = number(starter.nodes), starter.job()
    if counted and counted > 1 and job is None:
        advice = f"{starter.launcher} gives this job of {counted} nodes no name of its own{BY_HAND}"
        return Launch(starter.launcher, rank=rank, advice=advice)
    ranks, here, place_here = map(number, starter.spread)
    nodes = counted or _estimate(rank, ranks, here, place_here)
    place = exported() if starter.sets_rendezvous else None
    launch = Launch(starter.launcher, nodes, job, rank, estimated=not counted, rendezvous=place)
    return launch._replace(is_uncounted=not counted and not (ranks and here))


def _estimate(rank: int, ranks: int | None, here: int | None, place: int | None) -> int:
    """Returns how many nodes are sure to come. With ranks spread unevenly, that is only two."""
    if not ranks or not here or here >= ranks:
        return 1
    has_the_remainder = place is not None and rank - place + here == ranks
    return 2 if ranks % here or has_the_remainder else ranks // here
