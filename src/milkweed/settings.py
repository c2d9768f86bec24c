"""What one node of a job is to do, with every default already filled in."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Dataset:
    path: Path  # absolute, with its links unresolved: programs spell it this way
    url: str | None = None  # s3://bucket/prefix, where the path only stands in for a bucket


@dataclass(frozen=True)
class Tier:
    path: Path  # absolute; need not exist yet
    size: int
    share: float = 0.0  # if `size` is this share of the free room, old copies count as free


@dataclass(frozen=True)
class Settings:
    datasets: tuple[Dataset, ...]
    tiers: tuple[Tier, ...]  # fastest first; with none, the node only reads from its peers
    memory: int
    nodes: int = 1
    pool: Path | None = None  # set whenever nodes > 1
    job: str | None = None  # the same for all ranks of one launch, and for no other launch
    listen: str = "127.0.0.1"  # an IPv4 or IPv6 address that peers can reach
    join_timeout: float = 60.0
    linger: float = 30.0
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    stats: Path | None = None
    log: Path | None = None
    trace: Path | None = None
    quiet: bool = False
    strict: bool = False

    @property
    def has_buckets(self) -> bool:
        return any(dataset.url for dataset in self.datasets)


@dataclass(frozen=True)
class TraceSettings:
    everywhere: bool = False
    limit: int = 4 << 30
    buffer: Path | None = None  # only if the user named it
    node: str | None = None
