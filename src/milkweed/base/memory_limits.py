"""The limits on the job's memory on this node, and how much is left of each."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIPS = Path("/proc/self/cgroup")
MEMORY_INFO = Path("/proc/meminfo")


class _Version(NamedTuple):
    """What one version of cgroups calls things."""

    hierarchy: str
    usages: dict[str, str]  # by limit
    reclaimable: tuple[bytes, ...]  # in memory.stat; a tmpfs's pages are not among these


_VERSION_1 = _Version(
    "memory",
    {
        "memory.limit_in_bytes": "memory.usage_in_bytes",
        "memory.memsw.limit_in_bytes": "memory.memsw.usage_in_bytes",
    },
    (b"total_active_file", b"total_inactive_file"),
)
_VERSION_2 = _Version(
    "",
    {"memory.max": "memory.current", "memory.high": "memory.current"},
    (b"active_file", b"inactive_file", b"slab_reclaimable"),
)


class Cgroup(NamedTuple):
    directory: Path
    version: _Version

    def limit(self) -> int:
        return min([physical_memory(), *(limit for limit, _ in self._limits())])

    def left(self) -> int:
        """Returns what is left of the limit. Page cache counts as left, since the kernel drops it."""
        words = _read(self.directory / "memory.stat").split()
        figures = dict(zip(words[::2], words[1::2], strict=False))
        reclaimable = sum(int(figures.get(name, 0)) for name in self.version.reclaimable)
        unused = (limit - int(_read(usage) or 0) for limit, usage in self._limits())
        return min(unused, default=physical_memory()) + reclaimable

    def _limits(self) -> Iterator[tuple[int, Path]]:
        """Yields each limit and its usage file. They are read afresh, since a pod can be resized."""
        for limit, usage in self.version.usages.items():
            if (text := _read(self.directory / limit).strip()).isdigit():
                yield int(text), self.directory / usage


def memory_limit() -> int:
    physical = physical_memory()
    return min(physical, _slurm_limit() or physical, *map(Cgroup.limit, limiting_cgroups()))


def physical_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def available_memory() -> int:
    """Returns the node's available memory, as the kernel estimates it."""
    figure = _read(MEMORY_INFO).partition(b"MemAvailable:")[2].split()[:1]
    return int(figure[0]) << 10 if figure else physical_memory()


def own_memory() -> int:
    """Returns the part of this process's memory that the kernel cannot drop."""
    words = _read(Path("/proc/self/status")).split()
    names = [name for name in (b"RssAnon:", b"RssShmem:") if name in words]
    return sum(int(words[words.index(name) + 1]) for name in names) << 10


def limiting_cgroups() -> list[Cgroup]:
    """Returns our cgroup and those above it that have a limit, since any of them can be reached."""
    cgroups = []
    for line in os.fsdecode(_read(MEMBERSHIPS)).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            version, group = _VERSION_1 if controllers else _VERSION_2, Path(path.lstrip("/"))
            for level in (group, *group.parents):
                cgroups.append(Cgroup(CGROUPS / version.hierarchy / level, version))
    return [cgroup for cgroup in cgroups if cgroup.limit() < physical_memory()]


def _slurm_limit() -> int:
    """Returns Slurm's limit, which no cgroup need enforce; or 0 for none, or for the whole node."""
    by_cpu = _number("SLURM_MEM_PER_CPU") * _number("SLURM_CPUS_ON_NODE")
    by_gpu = _number("SLURM_MEM_PER_GPU") * _number("SLURM_GPUS_ON_NODE")
    return (_number("SLURM_MEM_PER_NODE") or by_cpu or by_gpu) << 20


def _number(variable: str) -> int:
    text = os.environ.get(variable, "").strip()
    return int(text) if text.isdecimal() and len(text) < 20 else 0


def _read(file: Path) -> bytes:
    try:
        with open(file, "rb", buffering=0) as stream:
            return stream.readall()
    except OSError:
        return b""
