"""Which mounts protect their bytes, so that those must not cross between nodes in the clear."""

import fcntl
import os
import re
import struct
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from milkweed.base.mounts import Mount
from milkweed.config.host.mounts import mount_of

# These are NFS's, SMB's, Ceph's and Lustre's. Signing counts, since we do not sign in the clear.
OPTIONS = re.compile(
    r"sec=krb5[ip]|xprtsec=m?tls|seal|sign|sec=ntlm\w*i|ms_mode=(prefer-)?secure|skpath=.*"
)
# Clients that speak TLS or SSH, or that decrypt. FUSE shows the name as the type or as the source.
CLIENTS = {
    *("gcsfuse", "s3fs", "goofys", "geesefs", "mountpoint-s3", "blobfuse", "blobfuse2", "rclone"),
    *("juicefs", "sshfs", "davfs", "ecryptfs", "gocryptfs", "encfs", "cryfs", "securefs"),
}
LUSTRE_STATES = (Path("/proc/fs/lustre/osc"), Path("/sys/kernel/debug/lustre/osc"))
LUSTRE_FLAVOUR = re.compile(r"flavor:\s*(krb5[ip]|skp?i)\b")
BLOCK_DEVICES = Path("/sys/dev/block")
FS_IOC_GETFLAGS, FS_ENCRYPT_FL = 0x80086601, 0x800
FSCRYPT_TYPES = {"ext4", "f2fs", "ceph", "lustre"}


def is_protected(mount: Mount) -> bool:
    if any(map(OPTIONS.fullmatch, mount.options)):
        return True
    if mount.kind.removeprefix("fuse.") in CLIENTS:
        return True
    if mount.kind == "fuse":
        return mount.source in CLIENTS or mount.source.startswith("https://")
    if mount.kind in ("nfs", "nfs4"):  # a tunnel, as Amazon's and Azure's helpers make for TLS
        return any(option.startswith("addr=127.") for option in mount.options)
    if mount.kind == "lustre":
        return _has_a_lustre_flavour(mount.source.rpartition(":/")[2].partition("/")[0])
    return _text_of(BLOCK_DEVICES / mount.device / "dm/uuid").startswith("CRYPT-")


def protected_place(path: Path, mounts: Sequence[Mount]) -> Path | None:
    """Returns the path, or the point of a mount above or below it, if what lies there is protected."""
    real, above = Path(os.path.realpath(path)), mount_of(path, mounts)
    if above and above.kind in FSCRYPT_TYPES and _is_encrypted_by_fscrypt(real):
        return path
    near = (each for each in mounts if each is above or each.point.is_relative_to(real))
    return next((mount.point for mount in near if is_protected(mount)), None)


def protected_devices(mounts: Sequence[Mount]) -> frozenset[int]:
    numbers = (mount.device.split(":") for mount in mounts if is_protected(mount))
    return frozenset(os.makedev(int(major), int(minor)) for major, minor in numbers)


def _has_a_lustre_flavour(name: str) -> bool:
    """Asks a Lustre target whether it encrypts, since no mount option shows that."""
    for directory in LUSTRE_STATES:
        with suppress(OSError):
            if state := next(directory.glob(f"{name}-OST*/srpc_info"), None):
                return bool(LUSTRE_FLAVOUR.search(_text_of(state)))
    return False


def _is_encrypted_by_fscrypt(path: Path) -> bool:
    with suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            [flags] = struct.unpack_from("I", fcntl.ioctl(descriptor, FS_IOC_GETFLAGS, bytes(8)))
            return bool(flags & FS_ENCRYPT_FL)
        finally:
            os.close(descriptor)
    return False


def _text_of(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
