"""Counts the copies in memory that programs have open or mapped, which nobody can free meanwhile.

A shim adds each to the count, and gives the program the source once that is at its limit
(native/shim/held_memory.c). It cannot see a process end, so this finds out what is still held.
"""

import os
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from milkweed.abi import pump
from milkweed.abi.layout import Session
from milkweed.store.tier import OpenTier

LOOK_SECONDS = 0.25
_MAPPING = re.compile(rb"^(\w+)-(\w+) \S+ (\w+) (\w+):(\w+) (\d+) +(/.*)$", re.MULTILINE)
_A_COPY = re.compile(rb"/memfd:milkweed |/[0-9a-f]/[0-9a-f]{32}|/#\d+ ")

Held = tuple[bytes, int, int, int]  # a path, a device, an inode, and a size


def keep_counting(session: Session, session_file: Path, tiers: Sequence[OpenTier]) -> None:
    while True:
        time.sleep(LOOK_SECONDS)
        if 0 <= 2 * session.memory.held_in_memory <= session.memory.most_held_in_memory:
            continue
        session.memory.recounts += 1
        began, counted = time.monotonic(), session.memory.held_in_memory
        with suppress(OSError):
            devices = {os.fstat(t.directory.descriptor).st_dev for t in tiers if t.in_memory}
            held = _still_held(os.fsencode(session_file), {*devices, pump.device_of_nameless()})
            pump.correct_held_memory(session, held - counted)
        time.sleep(20 * (time.monotonic() - began))


def _still_held(session_file: bytes, devices: set[int]) -> int:
    """Returns the bytes that the job's processes hold, which are those that map its session."""
    sizes: dict[tuple[int, int], int] = {}
    others = set(filter(str.isdigit, os.listdir("/proc"))) - {os.readlink("/proc/self")}
    for process in (Path("/proc", pid) for pid in others):
        with suppress(OSError):
            if session_file not in (maps := (process / "maps").read_bytes()):
                continue
            for path, device, inode, size in (*_mapped_in(maps), *_open_in(process)):
                if device in devices or path.startswith(b"/memfd:"):
                    sizes[device, inode] = max(sizes.get((device, inode), 0), size)
    return sum(sizes.values())


def _mapped_in(maps: bytes) -> Iterator[Held]:
    for start, end, offset, major, minor, inode, path in _MAPPING.findall(maps):
        if _A_COPY.search(path):
            size = int(offset, 16) + int(end, 16) - int(start, 16)
            yield path, os.makedev(int(major, 16), int(minor, 16)), int(inode), size


def _open_in(process: Path) -> Iterator[Held]:
    for link in (process / "fd").iterdir():
        with suppress(OSError):
            # The name comes first, since a look at any other file might wait for its server.
            if _A_COPY.search(path := os.readlink(os.fsencode(link))):
                status = link.stat()
                yield path, status.st_dev, status.st_ino, status.st_blocks * 512
