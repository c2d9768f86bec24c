"""How much memory the job may use on this node."""

import os
from collections.abc import Iterator
from pathlib import Path

from milkweed.config.launchers import number

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIPS = Path("/proc/self/cgroup")
SHARE = 16  # the window's pages count against the job, whose own needs come first
MOST = 4 << 30  # forty shards of 100 MiB: a larger window gains nothing


def memory_limit() -> int:
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *_cgroup_limits(), *_slurm_limits()])


def default_memory() -> int:
    return min(memory_limit() // SHARE, MOST)


def _cgroup_limits() -> Iterator[int]:
    for line in _read(MEMBERSHIPS).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            root, name = CGROUPS, "memory.max"
        elif "memory" in controllers.split(","):
            root, name = CGROUPS / "memory", "memory.limit_in_bytes"
        else:
            continue
        group = Path(path.lstrip("/"))
        for level in (group, *group.parents):
            if (limit := _read(root / level / name).strip()).isdecimal():
                yield int(limit)


def _slurm_limits() -> Iterator[int]:
    """Slurm may enforce --mem by polling, with no cgroup. Zero means the whole node."""
    by_cpu = (number("SLURM_MEM_PER_CPU") or 0) * (number("SLURM_CPUS_ON_NODE") or 0)
    if mebibytes := number("SLURM_MEM_PER_NODE") or by_cpu:
        yield mebibytes << 20


def _read(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""
