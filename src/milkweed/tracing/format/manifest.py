"""A trace is a directory of parts, one for each `milkweed` process. This describes a part."""

from typing import Annotated

import msgspec

MANIFEST = "part.json"
CALLS_FILE = "calls.bin"
SAMPLES_FILE = "samples.jsonl"

# What lies outside these bounds is damage. They leave 64 bits room for sums and differences.
LATEST = 1 << 62  # In nanoseconds since 1970, this is the year 2116.
Time = Annotated[int, msgspec.Meta(ge=0, lt=LATEST)]
Count = Annotated[int, msgspec.Meta(ge=0, le=(1 << 63) - 1)]
Amount = Annotated[float, msgspec.Meta(ge=0, le=1e19)]
Name = Annotated[str, msgspec.Meta(max_length=4 * 4096)]  # This fits a path with each byte escaped.


class Root(msgspec.Struct):
    """A dataset's path, as the user gave it and with its links resolved."""

    given: Name
    resolved: Name


class AgentReads(msgspec.Struct):
    """The bytes that a node's agent has read from the source. No call of the command shows them."""

    agent: Count  # Ranks that share an agent have the same number here.
    bytes: Count


class Manifest(msgspec.Struct):
    """The content of part.json."""

    version: int
    node: Name  # This is the host's name, unless the user gave another.
    first_tier: Name = ""
    host: Name = ""
    datasets: list[Root] = []
    everywhere: bool = False
    cache_bytes: Count | None = None  # This is None if the job ran without the cache.
    window_bytes: Count = 0
    buffer: Name = ""  # The records lie here until the command has ended.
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
    """Returns a name that any format can hold: bytes that aren't UTF-8 are spelled \\xNN."""
    return name.decode(errors="backslashreplace")
