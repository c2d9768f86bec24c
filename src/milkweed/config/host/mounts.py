"""What kind of file system a path lies on."""

import errno
import fcntl
import os
import struct
from collections.abc import Sequence
from pathlib import Path

from milkweed.base.memory_limits import physical_memory
from milkweed.base.mounts import LOCAL_TYPES, MEMORY_TYPES, Mount

NEVER_CACHED_TYPES = {
    *LOCAL_TYPES,
    *("proc", "sysfs", "cgroup", "cgroup2", "devpts", "mqueue", "hugetlbfs", "nsfs", "bpf"),
    *("debugfs", "tracefs", "securityfs", "configfs", "rpc_pipefs", "nfsd", "binfmt_misc"),
    *("fuse.lxcfs", "fuse.portal", "fuse.gvfsd-fuse", "fuse.snapfuse"),
    *("fuse.gocryptfs", "fuse.encfs", "fuse.cryfs"),  # a copy would lie on the disk unencrypted
}
KERNEL_PLACES = ("/proc", "/sys", "/dev")
FS_IOC_FIEMAP = 0xC020660B
FIRST_BYTE = struct.pack("QQ16x", 0, 1)  # It asks that call about a file's first byte.


def mount_of(path: Path, mounts: Sequence[Mount]) -> Mount | None:
    """Returns the mount of a path, which need not exist. Of mounts on one point, the later counts."""
    real = os.path.realpath(path) + "/"
    above = [mount for mount in mounts if real.startswith(str(mount.point).rstrip("/") + "/")]
    return max(reversed(above), key=lambda mount: len(mount.point.parts), default=None)


def mounts_to_cache(mounts: Sequence[Mount]) -> tuple[tuple[Path, ...], tuple[Path, ...]]:
    """Returns the points below which files are cached, and those inside them where that stops."""
    is_cached = {
        mount.point: mount.kind not in NEVER_CACHED_TYPES
        and not any(map(mount.point.is_relative_to, KERNEL_PLACES))
        for mount in mounts
    }

    def differs_from_above(point: Path) -> bool:
        return is_cached[point] != next(
            (is_cached[p] for p in point.parents if p in is_cached), False
        )

    edges = sorted(filter(differs_from_above, is_cached))
    return tuple(p for p in edges if is_cached[p]), tuple(p for p in edges if not is_cached[p])


def is_in_memory(path: Path, mounts: Sequence[Mount]) -> bool:
    """Returns whether what is written there counts against the job's memory."""
    kind = mount.kind if (mount := mount_of(path, mounts)) else None
    return kind in MEMORY_TYPES or (kind == "overlay" and _lacks_blocks(nearest_existing(path)))


def _lacks_blocks(directory: Path) -> bool:
    """Returns whether an overlay's upper layer is in memory. A container cannot see that layer, but
    can ask where on the disk a new file is. ZFS has no answer either, so the size must also be one
    that a tmpfs could have."""
    import tempfile

    try:
        space = os.statvfs(directory)
        if space.f_blocks * space.f_frsize > 2 * physical_memory():
            return False
        with tempfile.TemporaryFile(dir=directory) as file:
            fcntl.ioctl(file, FS_IOC_FIEMAP, FIRST_BYTE)
    except OSError as error:
        return error.errno == errno.EOPNOTSUPP
    return False


def nearest_existing(path: Path) -> Path:
    return next(place for place in (path, *path.parents) if os.path.exists(place))


def is_writable(directory: Path) -> bool:
    return os.path.isdir(directory) and os.access(directory, os.W_OK | os.X_OK)
