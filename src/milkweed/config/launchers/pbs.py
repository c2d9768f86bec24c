"""OpenPBS, PBS Professional and Torque. They name the job; mpiexec is what counts its nodes."""

import os
import re
from pathlib import Path

from milkweed.config.launchers.launch import Launch, job_name, number


def task() -> Launch | None:
    """One that pbsdsh started. It is not told on how many nodes, and has no PBS_NODEFILE."""
    job, is_job_script = allocation(), os.environ.get("PBS_TASKNUM", "1").lstrip("0") == "1"
    if job is None or is_job_script:
        return None
    return Launch("PBS", 1, job.job, number("PBS_NODENUM") or 0, estimated=True)


def array() -> Launch | None:
    """An element's id is the array's with an index, as in 123[4].server."""
    job, is_element = re.subn(r"\[\d+\]", "[]", os.environ.get("PBS_JOBID", ""))
    return Launch("PBS", job=job_name("pbs", job)) if is_element else None


def allocation() -> Launch | None:
    if "PBS_JOBID" not in os.environ:
        return None
    try:
        hosts = set(Path(os.environ["PBS_NODEFILE"]).read_bytes().split())
    except (KeyError, OSError):
        hosts = set()
    return Launch("PBS", len(hosts) or 1, job_name("pbs", os.environ["PBS_JOBID"]))
