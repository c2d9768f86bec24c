"""Where sites let a job write on a node's own disks."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from milkweed.base.mounts import DISK_TYPES, Mount
from milkweed.config.host.mounts import mount_of

SCRATCH_VARIABLES = [
    *("SLURM_TMPDIR", "LOCAL_SCRATCH", "TMPDIR", "SLURM_SCRATCH", "PBS_JOBFS"),
    *("__LSF_JOB_TMPDIR__", "L_SCRATCH_JOB", "LOCALWORKDIR", "SNIC_TMP"),
]
SCRATCH_DIRECTORIES = [
    *("/local", "/localscratch", "/local_scratch", "/scratch", "/raid"),
    *("/lscratch", "/scratch/local", "/mnt/bb"),
]
TEMPORARY_DIRECTORIES = ["/tmp", "/var/tmp"]
JOB_VARIABLES = ["SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID"]
SYSTEM_DIRECTORIES = {"boot", "efi", "etc", "home", "nix", "opt", "root", "run", "usr", "var"}
SCRATCH_WORDS = re.compile("scratch|nvme|ssd|raid|ephemeral", re.IGNORECASE)


def scratch_directories(mounts: Sequence[Mount]) -> Iterator[Path]:
    """Yields places for a cache, the likeliest first. They need not exist, nor be on a local disk."""
    for variable in SCRATCH_VARIABLES:
        if os.path.isabs(value := os.environ.get(variable, "")):
            yield Path(value)
    user = os.environ.get("USER")
    usual = [*([user] if user else []), "scratch", "tmp", "."]
    of_this_job = list(_names_for_this_job(user))
    data_disks = sorted(mount.point for mount in mounts if _is_data_disk(mount))
    for place in filter(os.path.isdir, (*map(Path, SCRATCH_DIRECTORIES), *data_disks)):
        # Each guess there would cost a shared file system a request from every rank.
        is_shared = (mount := mount_of(place, mounts)) and mount.is_shared
        yield from (place / name for name in (usual if is_shared else of_this_job + usual))
    yield from map(Path, TEMPORARY_DIRECTORIES)


def tiers_of_any_user(mounts: Sequence[Mount]) -> Iterator[Path]:
    """Yields the tiers in the usual places, or up to two levels below them. It follows no link."""
    data_disks = (mount.point for mount in mounts if _is_data_disk(mount))
    for place in (*map(Path, SCRATCH_DIRECTORIES + TEMPORARY_DIRECTORIES), *data_disks):
        mount = mount_of(place, mounts)
        for parent, below, _ in os.walk(place) if mount and not mount.is_shared else ():
            if any(name.startswith("milkweed-") for name in below):
                yield Path(parent)
            is_deep = len(Path(parent).relative_to(place).parts) == 2
            below[:] = [name for name in below if not is_deep and not name.startswith("milkweed-")]


def _names_for_this_job(user: str | None) -> Iterator[str]:
    for job in filter(None, map(os.environ.get, JOB_VARIABLES)):
        for name in (job, f"job_{job}", f"job.{job}", f"slurm_{job}"):
            yield from (name, f"{user}/{name}") if user else (name,)


def _is_data_disk(mount: Mount) -> bool:
    """Returns whether a job may use the disk. Below the system's directories, or bound into a
    container, most are a service's, so there the name must tell."""
    if mount.kind not in DISK_TYPES:
        return False
    is_apart = bool(set(mount.point.parts[1:2]) - SYSTEM_DIRECTORIES)
    return (is_apart and mount.whole) or bool(SCRATCH_WORDS.search(mount.point.name))
