"""Finds a directory that all of a job's nodes see."""

import os
from contextlib import suppress
from pathlib import Path

from milkweed.base.mounts import DISK_TYPES, MEMORY_TYPES, read_mounts
from milkweed.config.host.mounts import is_writable, mount_of, nearest_existing

SHARED_VARIABLES = ["SCRATCH", "WORK", "SLURM_SUBMIT_DIR", "PBS_O_WORKDIR", "PWD"]


def is_on_the_network(path: Path) -> bool:
    mount = mount_of(path, read_mounts())
    return bool(mount and mount.is_shared)


def name_across_nodes(path: Path) -> str:
    """Returns a name for the file that is the same on all nodes, unless the file is surely local."""
    parent, mount = os.path.realpath(path.parent), mount_of(path, read_mounts())
    where = ""
    if mount and mount.kind in DISK_TYPES | MEMORY_TYPES:
        with suppress(OSError):
            where = (
                f"{Path('/proc/sys/kernel/random/boot_id').read_text()} {os.stat(parent).st_dev}"
            )
    return ascii((where, parent, path.name))


def default_pool() -> tuple[Path, str] | None:
    """Returns the directory, and why it was chosen. Some sites' nodes cannot write to homes."""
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
        if mount and mount.is_shared:
            return path, f"{name} is on {mount.kind}"
    for name, path in usable.items():
        return path, f"{name}; no network mount was found, so check that all nodes see it"
    return None
