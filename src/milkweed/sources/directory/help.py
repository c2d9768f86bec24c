"""Lets one node scan for another. A client has only a few requests in flight, so N nodes scan
N times as fast.

A helper's path may lead to other files. So it answers only for the very directory that the scanning
node has seen, and only if nothing is mounted in it on either node.
"""

import os
from functools import cache
from typing import NamedTuple

import msgspec
import numpy as np

from milkweed.abi import pump
from milkweed.abi.layout import Flag
from milkweed.base.mounts import read_mounts
from milkweed.sources.directory.listing import as_folder, describe, list_names
from milkweed.sources.directory.threads import HelpFailedError
from milkweed.sources.folder import ENTRY, Folder
from milkweed.sources.tree import Helper

MOST_NAMES = 1 << 14  # in one answer


class Directory(NamedTuple):
    path: bytes
    ino: int
    ctime: int
    device: int  # its index in the tree


class _Order(msgspec.Struct, array_like=True):
    directory: Directory
    names: bytes | None  # these are to be described; with None, the directory is to be listed
    most_described: int = 0  # a listing with more names comes without their attributes


class _Result(msgspec.Struct, array_like=True):
    names: bytes  # this is empty if there are too many
    entries: bytes
    targets: dict[int, bytes]


def may_be_helped(path: bytes) -> bool:
    return path not in _parents_of_mounts()


@cache
def _parents_of_mounts() -> set[bytes]:
    return {os.path.dirname(os.fsencode(mount.point)) for mount in read_mounts()}


def have_listed(helper: Helper, directory: Directory, most_described: int) -> Folder | None:
    """Returns a helper's listing, or None if too large. What it has described is flagged as known."""
    return _ask(helper, _Order(directory, None, most_described))


def have_described(
    helper: Helper, directory: Directory, folder: Folder, start: int, stop: int
) -> None:
    """Has a helper do what `describe` does."""
    entries = folder.entries[start:stop]
    if not len(wanted := np.flatnonzero(entries["flags"] == Flag.KNOWN)):
        return
    names = b"".join(folder.name(start + index) + b"\0" for index in wanted.tolist())
    if not (part := _ask(helper, _Order(directory, names))) or part.names != names:
        raise HelpFailedError
    for field in ("name_at", "type"):
        part.entries[field] = entries[field][wanted]
    unknown = part.entries["flags"] == 0
    part.entries["ino"][unknown] = entries["ino"][wanted][unknown]
    entries[wanted] = part.entries
    folder.targets.update((start + int(wanted[at]), target) for at, target in part.targets.items())


def _ask(helper: Helper, order: _Order) -> Folder | None:
    if not (answer := helper(msgspec.msgpack.encode(order))):
        raise HelpFailedError
    result = msgspec.msgpack.decode(answer, type=_Result)
    entries = np.frombuffer(result.entries, ENTRY).copy()
    return Folder(result.names, entries, result.targets) if result.names else None


def scan_part(encoded: bytes) -> bytes | None:
    """Carries out another node's order. Returns None if this node cannot."""
    order = msgspec.msgpack.decode(encoded, type=_Order)
    if not may_be_helped(order.directory.path):
        return None
    timer = pump.begin_source_call(0)
    try:
        descriptor = os.open(order.directory.path + b"/.", os.O_RDONLY | os.O_DIRECTORY)
    except OSError:
        return None
    finally:
        pump.end_source_call(timer)
    try:
        result = _carry_out(order, descriptor)
        return msgspec.msgpack.encode(result) if result else None
    except OSError:
        return None
    finally:
        os.close(descriptor)


def _carry_out(order: _Order, descriptor: int) -> _Result | None:
    status = os.fstat(descriptor)
    if (status.st_ino, status.st_ctime_ns) != (order.directory.ino, order.directory.ctime):
        return None
    if order.names is None:
        batches = []
        for names in list_names(descriptor):
            batches.append(names)
            if sum(len(each.types) for each in batches) > MOST_NAMES:
                return _Result(b"", b"", {})
        folder = as_folder(batches)
    else:
        folder = Folder.of_names(order.names)
    if order.names or len(folder.entries) <= order.most_described:
        flags = folder.entries["flags"]
        flags[flags == 0] = Flag.KNOWN
        devices = describe(descriptor, folder, 0, len(flags))
        if (devices[flags == Flag.KNOWN] != status.st_dev).any():
            return None
    return _Result(folder.names, folder.entries.tobytes(), folder.targets)
