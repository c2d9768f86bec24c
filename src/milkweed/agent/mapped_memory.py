"""Counts the copies in memory that programs have mapped, which nobody can free meanwhile.

A shim adds each such mapping to the count, and maps the source instead once that is at its limit
(native/shim/copies.c). It cannot see a process end, so this finds out what is still mapped.
"""

import os
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from milkweed.abi import pump
from milkweed.abi.layout import Session
from milkweed.base.memory_limits import memory_limit
from milkweed.store import OpenTier

SHARE_OF_LIMIT = 0.09  # with what is mapped between two looks, it stays under a tenth
LOOK_SECONDS = 0.25
_MAPPING = re.compile(rb"^(\w+)-(\w+) \S+ (\w+) (\w+):(\w+) (\d+) +(/.*)$", re.MULTILINE)
_A_COPY = re.compile(rb"/memfd:milkweed |/[0-9a-f]/[0-9a-f]{32}|/#\d+ ")


def limit_mappings(session: Session, tiers: Sequence[OpenTier]) -> None:
    session.most_mapped_in_memory = int(SHARE_OF_LIMIT * memory_limit())
    session.has_tier_in_memory = any(tier.in_memory for tier in tiers)


def keep_counting(session: Session, tiers: Sequence[OpenTier]) -> None:
    while True:
        time.sleep(LOOK_SECONDS)
        if 2 * (counted := session.mapped_in_memory) > session.most_mapped_in_memory:
            began = time.monotonic()
            with suppress(OSError):
                devices = {os.fstat(t.directory.descriptor).st_dev for t in tiers if t.in_memory}
                pump.recount_mapped_memory(session, _still_mapped(devices) - counted)
            time.sleep(20 * (time.monotonic() - began))


def _still_mapped(devices: set[int]) -> int:
    sizes: dict[tuple[int, bytes], int] = {}
    for maps in Path("/proc").glob("[0-9]*/maps"):
        with suppress(OSError):
            for start, end, offset, major, minor, inode, path in _MAPPING.findall(
                maps.read_bytes()
            ):
                device = os.makedev(int(major, 16), int(minor, 16))
                if (device in devices or path.startswith(b"/memfd:")) and _A_COPY.search(path):
                    size = int(offset, 16) + int(end, 16) - int(start, 16)
                    sizes[device, inode] = max(sizes.get((device, inode), 0), size)
    return sum(sizes.values())
