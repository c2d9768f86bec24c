"""What kind of file system a path lies on."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

MOUNT_TABLE = Path("/proc/self/mountinfo")
DISK_TYPES = {"ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "bcachefs", "overlay"}
NETWORK_TYPES = {
    *("nfs", "nfs4", "lustre", "gpfs", "beegfs", "ceph", "panfs", "wekafs", "cifs", "smb3"),
    *("dvs", "pvfs2", "afs", "fuse.glusterfs", "fuse.ceph-fuse", "fuse.daos", "fuse.juicefs"),
}


class Mount(NamedTuple):
    point: Path
    kind: str
    device: str  # major:minor
    whole: bool  # the file system's root, and not a directory of it bound here


def read_mounts() -> list[Mount]:
    try:
        lines = os.fsdecode(MOUNT_TABLE.read_bytes()).splitlines()
    except OSError:
        return []
    mounts = []
    for line in lines:
        before, _, after = line.partition(" - ")
        _, _, device, root, point, *_ = before.split(" ")
        point = re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), point)
        mounts.append(Mount(Path(point), after.split(" ")[0], device, root == "/"))
    return mounts


def mount_of(path: Path, mounts: Sequence[Mount]) -> Mount | None:
    """The path need not exist. Of mounts on one point, the later hides the earlier."""
    real = os.path.realpath(path) + "/"
    above = [mount for mount in mounts if real.startswith(str(mount.point).rstrip("/") + "/")]
    return max(reversed(above), key=lambda mount: len(mount.point.parts), default=None)


def nearest_existing(path: Path) -> Path:
    return next(place for place in (path, *path.parents) if os.path.exists(place))


def is_writable(directory: Path) -> bool:
    return os.path.isdir(directory) and os.access(directory, os.W_OK | os.X_OK)
