"""Who the user is to the node's other users."""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path


def user_number() -> int:
    """Returns the user's number on the host. Under Pyxis's remap-root, rootless Podman or fakeroot,
    every user is root by `geteuid`."""
    return _seen_from_outside(os.geteuid())


@cache
def _seen_from_outside(user: int) -> int:
    with suppress(OSError, IndexError, ValueError):
        # fakeroot replaces libc's functions, and cannot change this.
        user = int(Path("/proc/self/status").read_bytes().split(b"\nUid:")[1].split()[1])
        for line in Path("/proc/self/uid_map").read_bytes().splitlines():
            inside, outside, count = map(int, line.split())
            # A range is lent to a container, and differs from one node or pod to the next.
            if (inside, count) == (user, 1):
                return outside
    return user
