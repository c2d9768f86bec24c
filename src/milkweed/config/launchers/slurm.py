"""Slurm. Each element of an array has a SLURM_JOB_ID of its own; a requeue keeps its id."""

import os

from milkweed.config.launchers.launch import Launch, ancestors, job_name, number

FIRST_SPECIAL_STEP = 0xFFFFFFF0  # salloc's shell, an adopted ssh session and the like


def step() -> Launch | None:
    step_id, nodes = number("SLURM_STEP_ID"), number("SLURM_STEP_NUM_NODES")
    if step_id is None or step_id >= FIRST_SPECIAL_STEP or not nodes:
        return None
    # Under `srun --pty bash` one task has the terminal, and what is typed there runs only there.
    if "SLURM_PTY_PORT" in os.environ or _in_batch_script():
        return None
    return Launch("Slurm", nodes, job_name(_job(), step_id), number("SLURM_PROCID") or 0)


def allocation() -> Launch | None:
    if "SLURM_JOB_ID" not in os.environ:
        return None
    return Launch("Slurm", number("SLURM_JOB_NUM_NODES") or 1, _job())


def array() -> Launch | None:
    if not (job := os.environ.get("SLURM_ARRAY_JOB_ID")):
        return None
    return Launch("Slurm", job=job_name("slurm", os.environ.get("SLURM_CLUSTER_NAME"), job))


def _job() -> str:
    cluster, job = os.environ.get("SLURM_CLUSTER_NAME"), os.environ.get("SLURM_JOB_ID")
    return job_name("slurm", cluster, job, number("SLURM_RESTART_COUNT") or 0)


def _in_batch_script() -> bool:
    """A job that was submitted from within a step inherits all of that step's variables."""
    titles = (words[0] for words in ancestors() if words[0].startswith("slurmstepd"))
    return ".batch" in next(titles, "")
