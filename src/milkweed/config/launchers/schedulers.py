"""What Slurm, PBS and LSF say of a whole job, whichever of its nodes run this command."""

import os
import re
from pathlib import Path

from milkweed.config.launchers.launch import Launch, job_name, named_by, number

USUAL_STARTER = {"Slurm": "srun", "PBS": "mpiexec", "LSF": "blaunch"}


def detect_allocation() -> Launch | None:
    """Returns the nodes that a scheduler gave the job."""
    if "SLURM_JOB_ID" in os.environ:
        return Launch("Slurm", number("SLURM_JOB_NUM_NODES") or 1, slurm_job())
    if "PBS_JOBID" in os.environ:
        return Launch("PBS", len(_pbs_hosts()) or 1, pbs_job())
    if "LSB_JOBID" in os.environ:
        hosts = os.environ.get("LSB_MCPU_HOSTS", "").split()[::2]  # each is followed by its slots
        return Launch("LSF", len(set(hosts)) or 1, lsf_job())
    return None


def detect_array() -> Launch | None:
    """Returns a launch whose `job` names the array that this job is an element of, or None."""
    if os.environ.get("SLURM_ARRAY_JOB_ID"):
        return Launch("Slurm", job=named_by("slurm", "SLURM_CLUSTER_NAME", "SLURM_ARRAY_JOB_ID"))
    # An element's id is the array's with an index, as in 123[4].server.
    job, is_element = re.subn(r"\[\d+\]", "[]", os.environ.get("PBS_JOBID", ""))
    return Launch("PBS", job=job_name("pbs", job)) if is_element else None


def slurm_job() -> str:
    """Returns the job's name. Each element of an array has an id of its own; a requeue keeps its id."""
    job = named_by("slurm", "SLURM_CLUSTER_NAME", "SLURM_JOB_ID")
    return job_name(job, number("SLURM_RESTART_COUNT") or 0)


def pbs_job() -> str:
    return named_by("pbs", "PBS_JOBID")


def lsf_job() -> str:
    """Returns the job's name. The elements of an array have one id, so the index is added."""
    return named_by("lsf", "LSB_JOBID", "LSB_JOBINDEX")


def _pbs_hosts() -> set[bytes]:
    try:
        return set(Path(os.environ["PBS_NODEFILE"]).read_bytes().split())
    except (KeyError, OSError):
        return set()
