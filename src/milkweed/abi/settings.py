"""What one node of a job is to do, with every default already filled in."""

import os
from dataclasses import dataclass
from pathlib import Path

SECRET_VARIABLE = "MILKWEED_SECRET"
NOTHING_NAMED = "shared file systems"  # stands for the datasets of a job that has none


@dataclass(frozen=True)
class Dataset:
    path: Path  # absolute, with its links unresolved: programs spell it this way
    url: str | None = None  # what is shown at the path, given as DIR=URL or DIR=ARCHIVE
    is_archive: bool = False  # A glob counts too. For a URL this is known once it is checked.
    is_immutable: bool = False  # by DIR:immutable or --immutable

    @property
    def is_virtual(self) -> bool:
        """Says whether its files exist only through milkweed, so that a read has no fallback."""
        return self.url is not None

    @property
    def name(self) -> str:
        """Returns a name that is the same however the user reached the dataset."""
        return self.url or os.path.realpath(self.path)

    def __str__(self) -> str:
        return f"{self.path}={self.url}" if self.url else str(self.path)


@dataclass(frozen=True)
class Tier:
    path: Path  # absolute; need not exist yet
    size: int
    # If it is not 0, `size` is this share of the free room, and old copies count as free.
    share: float = 0.0
    in_memory: bool = False  # its copies count against the job's memory limit
    is_temporary: bool = False  # it ends with the agent, and uses `path` only if it must
    is_public: bool = False  # the site is staging into it, for all users
    is_unsized: bool = False  # the user gave no size

    @property
    def name(self) -> str:
        return "memory" if self.is_temporary else str(self.path)


@dataclass(frozen=True)
class Site:
    """What the node's owner allows. None is no limit."""

    file: str = ""  # the configuration file that sets these limits
    cache: int | None = None  # on disks, for all users together
    memory: int | None = None  # for one job's copies
    kept_bytes: int | None = None  # on each disk, after a job
    kept_seconds: int = 7 * 86400  # after their last use
    public: Path | None = None  # the tier that all users read
    free_share: float = 0.0  # This share of each disk must stay free.


@dataclass(frozen=True)
class Endpoint:
    """Where nodes with no directory in common meet. The one that has this address listens there."""

    host: str  # a name or an address
    port: int

    def __str__(self) -> str:
        return f"tcp://{f'[{self.host}]' if ':' in self.host else self.host}:{self.port}"


@dataclass(frozen=True)
class Settings:
    datasets: tuple[Dataset, ...]
    tiers: tuple[Tier, ...]  # fastest first; with none, the node only reads from its peers
    memory: int
    # With no dataset: the mounts whose files are cached, and the local ones that lie inside them
    shared_mounts: tuple[Path, ...] = ()
    local_mounts: tuple[Path, ...] = ()
    nodes: int = 1  # a hint: more may come, or fewer
    may_grow: bool = False  # others may come even if `nodes` is 1
    pool: Path | Endpoint | None = None  # None if this node meets no other
    pool_may_be_local: bool = False  # nothing shows that other nodes see its directory
    share: str | None = None
    job: str | None = None  # the same for all ranks of one launch, and for no other launch
    listen: str = "127.0.0.1"  # an IPv4 or IPv6 address that peers can reach
    ports: range | None = None  # The agent listens on one of these, or on any port.
    site: Site = Site()
    encrypt: bool = False  # all traffic with other nodes
    # A link to one of these devices turns encryption on too.
    protected_devices: frozenset[int] = frozenset()
    join_timeout: float = 60.0
    linger: float = 30.0
    is_uncounted: bool = False  # others may be starting right now, whatever `nodes` says
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    stats: Path | None = None
    stats_file: str | None = None  # equal on nodes where `stats` is the very same file
    log: Path | None = None
    trace: Path | None = None
    quiet: bool = False
    strict: bool = False
    immutable: bool = False  # all datasets are, and so is whatever their links lead to
    is_staging: bool = False
    kept_catalogs: Path | None = None  # the pool directory, or where it would be
    usual_catalogs: Path | None = None  # where a job without --pool keeps them

    @property
    def spans_nodes(self) -> bool:
        """Says whether other nodes may be part of this job."""
        return self.nodes > 1 or self.may_grow

    @property
    def roots(self) -> list[Path]:
        """Returns the directories and files below which reads are cached."""
        return [*(dataset.path for dataset in self.datasets), *self.shared_mounts]

    @property
    def dataset_names(self) -> list[str]:
        return [each.url or str(each.path) for each in self.datasets] or [NOTHING_NAMED]

    @property
    def pool_directory(self) -> Path | None:
        return self.pool if isinstance(self.pool, Path) else None

    @property
    def has_virtual_datasets(self) -> bool:
        return any(dataset.is_virtual for dataset in self.datasets)
