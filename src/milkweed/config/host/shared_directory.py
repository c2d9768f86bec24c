"""Finds a directory that all of a job's nodes see."""

import os
from pathlib import Path

from milkweed.config.host.mounts import (
    NETWORK_TYPES,
    is_writable,
    mount_of,
    nearest_existing,
    read_mounts,
)

SHARED_VARIABLES = ["SCRATCH", "WORK", "SLURM_SUBMIT_DIR", "PBS_O_WORKDIR", "PWD"]


def default_pool() -> tuple[Path, str] | None:
    """The directory, and why. Some sites mount homes read-only on their nodes, or not at all."""
    places = {"the home directory": Path(os.path.expanduser("~"), ".cache", "milkweed", "pools")}
    for variable in SHARED_VARIABLES:
        places[f"${variable}"] = Path(os.environ.get(variable, ""), ".milkweed-pools")
    usable = {
        name: path
        for name, path in places.items()
        if path.is_absolute() and is_writable(nearest_existing(path))
    }
    mounts = read_mounts()
    for name, path in usable.items():
        mount = mount_of(path, mounts)
        if mount and mount.kind in NETWORK_TYPES:
            return path, f"{name} is on {mount.kind}"
    for name, path in usable.items():
        return path, f"{name}; no network mount was found, so check that all nodes see it"
    return None
