"""What a launcher says about the processes that it started."""

import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from milkweed.base.sizes import MOST_DIGITS

# Ends the sentence that says why a job has no name.
BY_HAND = (
    ", so this node caches alone. To pool the nodes' caches, give each of them --nodes, and a "
    "--pool directory that only this job uses"
)


class Launch(NamedTuple):
    launcher: str
    nodes: int = 1
    job: str | None = None  # the same in all of this launch's processes, and in no others
    rank: int = 0  # only rank 0 prints notes
    estimated: bool = False  # more nodes may come; --nodes corrects the count, and adds no launches
    address: str | None = None  # this node's, where the launcher names one for us
    advice: str | None = None  # for a user who gave no --nodes
    rendezvous: str | None = None  # HOST:PORT of the first node; the launcher itself listens there
    is_uncounted: bool = False  # others may be starting right now, but nothing says how many
    is_elastic: bool = False  # its nodes may come from several launches
    is_inferred: bool = False  # --nodes with --pool overrules its name, which may be spelt two ways


class ProcessStatus(NamedTuple):
    parent: int
    session: int
    terminal: int  # 0 if it has none


def is_number(text: str) -> bool:
    return text.isdecimal() and len(text) <= MOST_DIGITS


def number(variable: str) -> int | None:
    value = os.environ.get(variable, "")
    return int(value) if is_number(value) else None


def job_name(launcher: str, *parts: object) -> str:
    return "-".join([launcher, *(str(part) for part in parts if part not in (None, ""))])


def named_by(launcher: str, *variables: str) -> str:
    return job_name(launcher, *map(os.environ.get, variables))


def digest(value: object) -> str:
    return f"{zlib.crc32(ascii(value).encode()):08x}"


def host_of(endpoint: str) -> str:
    """Returns the host of `host`, `host:port`, `[v6]:port` or a bare IPv6 address."""
    if endpoint.startswith("["):
        return endpoint[1:].partition("]")[0]
    return endpoint.partition(":")[0] if endpoint.count(":") == 1 else endpoint


def is_loopback(host: str) -> bool:
    """Returns whether the name or address reaches only the machine itself."""
    return host in ("", "localhost", "::1", "0.0.0.0") or host.startswith("127.")


def process_status(pid: int) -> ProcessStatus | None:
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        return ProcessStatus(int(fields[1]), int(fields[3]), int(fields[4]))
    except (OSError, IndexError):
        return None


def ancestors() -> Iterator[list[str]]:
    """Yields the command lines above this process, nearest first, as far as they can be seen."""
    pid = os.getppid()
    while status := process_status(pid):
        try:
            command_line = Path(f"/proc/{pid}/cmdline").read_bytes()
        except OSError:
            return
        yield os.fsdecode(command_line).split("\0")
        pid = status.parent
