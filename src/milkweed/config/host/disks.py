"""Finds the node's local disks, and how much of each a cache may take."""

import os
from pathlib import Path
from typing import NamedTuple

from milkweed.base.mounts import DISK_TYPES, read_mounts
from milkweed.config.host.mounts import is_in_memory, is_writable, mount_of, nearest_existing
from milkweed.config.host.scratch import scratch_directories

BLOCK_DEVICES = Path("/sys/dev/block")
SPEEDS = ["NVMe", "solid-state", "unidentified", "spinning"]
# Block devices that are really across a network, or in memory.
NOT_DISKS = ("rbd", "nbd", "drbd", "zram", "ram")


class Disk(NamedTuple):
    directory: Path
    speed: str
    kind: str
    holds_system: bool


def local_disks() -> list[Disk]:
    """Returns a writable directory on each disk, fastest first; the system's as a last resort."""
    mounts = read_mounts()
    system = mount_of(Path("/"), mounts)
    disks: dict[str, Disk] = {}
    for directory in scratch_directories(mounts):
        mount = mount_of(directory, mounts) if is_writable(directory) else None
        if mount is None or mount.kind not in DISK_TYPES or mount.device in disks:
            continue
        if not is_in_memory(directory, mounts) and (speed := _speed(BLOCK_DEVICES / mount.device)):
            holds_system = system is not None and mount.device == system.device
            disks[mount.device] = Disk(directory, speed, mount.kind, holds_system)
    chosen = [disk for disk in disks.values() if not disk.holds_system] or disks.values()
    # Nothing that changes may decide the order: ranks find their agent by the first tier.
    return sorted(chosen, key=lambda disk: SPEEDS.index(disk.speed))


def room_in(directory: Path) -> int:
    space = _space_in(directory)
    return space.f_bavail * space.f_frsize if space else 0


def size_of_disk(directory: Path) -> int:
    """Returns the size, which is 0 for a file system in memory that has none of its own."""
    space = _space_in(directory)
    return space.f_blocks * space.f_frsize if space else 0


def _space_in(directory: Path) -> os.statvfs_result | None:
    try:
        return os.statvfs(nearest_existing(directory))
    except OSError:
        return None


def _speed(device: Path) -> str | None:
    """Returns one of SPEEDS, or None for no local disk. A RAID has its slowest member's."""
    device = Path(os.path.realpath(device))
    if (device / "partition").exists():
        device = device.parent
    if members := [_speed(member) for member in device.glob("slaves/*")]:
        return None if None in members else max(filter(None, members), key=SPEEDS.index)
    over_network = any(
        part.startswith(("session", "rport-", "nvme-fabrics")) for part in device.parts
    )
    if over_network or device.name.startswith(NOT_DISKS):
        return None
    if device.name.startswith("nvme"):
        return "NVMe"
    try:
        rotational = (device / "queue" / "rotational").read_text().strip() == "1"
    except OSError:
        return "unidentified"
    # A virtual disk claims to spin whatever is behind it.
    if rotational and device.name.startswith(("vd", "xvd")):
        return "unidentified"
    return "spinning" if rotational else "solid-state"
