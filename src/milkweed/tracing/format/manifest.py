"""A trace is a directory of parts, one for each `milkweed` process. This describes a part."""

from typing import Annotated

import msgspec

MANIFEST = "part.json"
CALLS_FILE = "calls.bin"
SAMPLES_FILE = "samples.jsonl"

# What lies outside these bounds is damage. They leave 64 bits room for sums and differences.
LATEST = 1 << 62  # nanoseconds since 1970: the year 2116
Time = Annotated[int, msgspec.Meta(ge=0, lt=LATEST)]
Count = Annotated[int, msgspec.Meta(ge=0, le=(1 << 63) - 1)]
Amount = Annotated[float, msgspec.Meta(ge=0, le=1e19)]
Name = Annotated[str, msgspec.Meta(max_length=4 * 4096)]  # a path, with each byte escaped


class Root(msgspec.Struct):
    given: Name
    resolved: Name


class AgentReads(msgspec.Struct):
    """What a node's agent has taken from the source, which no call of the command's shows."""

    agent: Count  # the same in the parts of ranks that share one
    bytes: Count


class Manifest(msgspec.Struct):
    version: int
    node: Name  # the host's name, unless the user gave another
    first_tier: Name = ""
    host: Name = ""
    datasets: list[Root] = []
    everywhere: bool = False
    cache_bytes: Count | None = None  # None where the job ran without the cache
    window_bytes: Count = 0
    buffer: Name = ""  # where the records are until the part has ended
    clock_offset: Annotated[int, msgspec.Meta(gt=-LATEST, lt=LATEST)] = 0
    started: Time = 0
    ended: Time | None = None
    agent_reads: AgentReads | None = None


class Sample(msgspec.Struct, omit_defaults=True):
    """A node's load since the sample before. Shares are in percent; rates in bytes a second."""

    time: Time
    cpu: Amount
    io_wait: Amount
    memory: Count
    network_in: Amount
    network_out: Amount
    disk_read: Amount
    disk_written: Amount
    gpu_busy: list[Amount] = []
    gpu_memory: list[Count] = []


def as_text(name: bytes) -> str:
    """A name that any format can hold: bytes that aren't UTF-8 are spelled \\xNN."""
    return name.decode(errors="backslashreplace")
