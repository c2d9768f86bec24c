"""Reads the table of mounts."""

import os
import re
from pathlib import Path
from typing import NamedTuple

MOUNT_TABLE = Path("/proc/self/mountinfo")
DISK_TYPES = {"ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "bcachefs", "overlay"}
MEMORY_TYPES = {"tmpfs", "ramfs", "rootfs", "devtmpfs"}
# Shared kinds are too many to list, and MooseFS's is plain "fuse". So these are the ones that are not.
LOCAL_TYPES = {
    *DISK_TYPES,
    *MEMORY_TYPES,
    *("squashfs", "erofs", "iso9660", "vfat", "exfat", "ntfs3", "jfs", "ecryptfs", "aufs"),
    *("fuseblk", "fuse.fuse-overlayfs", "fuse.squashfuse", "fuse.squashfuse_ll", "fuse.fuse2fs"),
}
UNSHARED_TYPES = {
    *LOCAL_TYPES,
    *("9p", "virtiofs"),  # a virtual machine's host
    # Their clients see each other's files late, and make no links.
    *("fuse.gcsfuse", "fuse.s3fs", "fuse.goofys", "fuse.geesefs", "fuse.rclone"),
}


class Mount(NamedTuple):
    point: Path
    kind: str
    device: str  # major:minor
    whole: bool  # the file system's root, and not a directory of it bound here
    source: str = ""
    options: tuple[str, ...] = ()  # the file system's own

    @property
    def is_shared(self) -> bool:
        """Says whether other nodes can work in it too, as far as its kind tells."""
        return self.kind not in UNSHARED_TYPES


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
        kind, source, options, *_ = *after.split(" "), "", ""
        mounts.append(Mount(Path(point), kind, device, root == "/", source, (*options.split(","),)))
    return mounts
