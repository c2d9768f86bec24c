"""A trace is a directory of parts, one for each `milkweed` process. This describes a part."""

import msgspec

MANIFEST = "part.json"
CALLS_FILE = "calls.bin"
SAMPLES_FILE = "samples.jsonl"


class Root(msgspec.Struct):
    given: str
    resolved: str


class Manifest(msgspec.Struct):
    version: int
    node: str  # the host's name, unless the user gave another
    first_tier: str = ""
    host: str = ""
    datasets: list[Root] = []
    everywhere: bool = False
    cache_bytes: int | None = None  # None where the job ran without the cache
    window_bytes: int = 0
    buffer: str = ""  # where the records are until the part has ended
    clock_offset: int = 0
    started: int = 0  # nanoseconds since 1970
    ended: int | None = None


class Sample(msgspec.Struct, omit_defaults=True):
    """A node's load since the sample before. Shares are in percent; rates in bytes a second."""

    time: int
    cpu: float
    io_wait: float
    memory: int
    network_in: float
    network_out: float
    disk_read: float
    disk_written: float
    gpu_busy: list[float] = []
    gpu_memory: list[int] = []


def as_text(name: bytes) -> str:
    """A name that any format can hold: bytes that aren't UTF-8 are spelled \\xNN."""
    return name.decode(errors="backslashreplace")
