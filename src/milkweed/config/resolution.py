"""Fills in everything that the user left out, and remembers where each choice came from."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from milkweed.abi.settings import SECRET_VARIABLE, Dataset, Endpoint, Settings
from milkweed.base.mounts import read_mounts
from milkweed.config.datasets import hints_for, parse_datasets
from milkweed.config.encryption import reason_to_encrypt
from milkweed.config.given import Flags, Given
from milkweed.config.host import (
    default_pool,
    is_on_the_network,
    mounts_to_cache,
    name_across_nodes,
    protected_devices,
)
from milkweed.config.interpreter import tip_for
from milkweed.config.launchers import (
    Launch,
    detect_allocation,
    detect_array,
    detect_launch,
    is_loopback,
)
from milkweed.config.options import OPTIONS, split_ports
from milkweed.config.storage import Storage
from milkweed.errors import CannotCacheError, UsageError

LOOPBACK = "127.0.0.1"
FIRST_PORT, PORTS = 21000, 1000  # below those that the kernel hands out, and those of PyTorch
PLAIN_OPTIONS = [
    *("join_timeout", "linger", "include", "exclude", "immutable"),
    *("stats", "log", "trace", "quiet", "strict"),
]


class Resolution(NamedTuple):
    settings: Settings
    origins: dict[str, str]  # by field of Settings
    notes: list[str]
    dry_run: bool


def resolve(flags: Flags, datasets: Sequence[str], command: Sequence[str] = ()) -> Resolution:
    """Returns the settings, or raises UsageError at the first mistake. It creates nothing."""
    resolution = _Resolver(Given(flags), launch := detect_launch(command)).resolve(datasets)
    settings = resolution.settings
    is_tipped = launch.rank == 0 and not settings.quiet and settings.datasets
    resolution.notes.extend(hints_for(settings.datasets) if is_tipped else ())
    if is_tipped and settings.nodes > 1 and (tip := tip_for(command, settings.datasets)):
        resolution.notes.append(tip)
    return resolution


def is_in_a_job() -> bool:
    """Returns whether a launcher started us, and not a login shell or a batch script."""
    return detect_launch(()).job is not None


def pool_to_ask(flags: Flags) -> Path | Endpoint | None:
    """Returns where jobs that are started with these flags meet."""
    return _given_pool(Given(flags)) or (default_pool() or (None,))[0]


def directory_for_catalogs(pool: Path | Endpoint | None) -> Path | None:
    return pool if isinstance(pool, Path) else (default_pool() or (None,))[0]


def _given_pool(given: Given) -> Path | Endpoint | None:
    pool: Path | Endpoint | None = given.get("pool")
    if isinstance(pool, Endpoint) and not _has_secret():
        raise UsageError(
            f"{given.origin('pool')}: {pool} needs {SECRET_VARIABLE}, the same on all nodes, to keep "
            "others out. `openssl rand -hex 32` makes one"
        )
    return pool


def _has_secret() -> bool:
    return bool(os.environ.get(SECRET_VARIABLE, "").strip())


def _from_here(globs: Sequence[str]) -> tuple[str, ...]:
    """Makes each glob with a slash absolute, since there is no dataset for it to start from."""
    return tuple(os.path.abspath(glob) if "/" in glob.rstrip("/") else glob for glob in globs)


class _Resolver:
    def __init__(self, given: Given, launch: Launch) -> None:
        self.given, self.launch = given, launch
        self.origins = {name: given.origin(name) for name in OPTIONS}
        self.notes = list(given.notes) if launch.rank == 0 else []

    def resolve(self, words: Sequence[str]) -> Resolution:
        plain = {name: self.given.get(name) for name in PLAIN_OPTIONS if self.given.text(name)}
        datasets = self._datasets(words, plain.get("immutable", False))
        is_any_immutable = any(dataset.is_immutable for dataset in datasets)
        if not datasets:
            plain |= {
                name: _from_here(plain[name]) for name in plain.keys() & {"include", "exclude"}
            }
        nodes, job = self._nodes_and_job()
        share = self._share()
        is_unnamed = not (job or share or self.given.text("nodes"))
        # Such nodes may be one job, so none may miss another's changes.
        is_by_hand = is_unnamed and bool(self.given.text("pool"))
        may_grow = self.launch.estimated or is_by_hand
        is_wanted = nodes > 1 or bool(self.given.text("share") or self.given.text("pool"))
        meets = is_wanted or may_grow or share is not None
        pool, listen = self._pool(meets), self._listen(meets)
        if is_by_hand and isinstance(pool, Endpoint):
            job, self.origins["job"] = "tcp", "all that meet there with these datasets"
        if meets and not (pool and listen):
            lack = "network interface: give --listen" if pool else "shared directory: give --pool"
            # A job that has not asked for others need not hear of their lack.
            if nodes > 1 or self.given.text("share"):
                self._warn(f"this node caches alone, since it found no {lack}")
            nodes, may_grow, pool = 1, False, None
            self.origins["nodes"] = f"this node can meet no others, since it found no {lack}"
        storage = Storage(self.given, self.origins, self.notes if self.launch.rank == 0 else [])
        mounts = read_mounts() if pool or not datasets else []
        shared_mounts, local_mounts = ((), ()) if datasets else mounts_to_cache(mounts)
        settings = Settings(
            datasets=datasets,
            tiers=storage.tiers(datasets),
            memory=storage.memory(),
            shared_mounts=shared_mounts,
            local_mounts=local_mounts,
            nodes=nodes,
            is_uncounted=may_grow and self.launch.is_uncounted and not self.given.text("nodes"),
            may_grow=may_grow,
            pool=pool,
            pool_may_be_local=isinstance(pool, Path) and not is_on_the_network(pool),
            share=share,
            job=job,
            listen=listen or LOOPBACK,
            ports=self._listen_given()[1],
            site=self.given.site,
            encrypt=self._encrypts(reason_to_encrypt(datasets, pool, mounts) if pool else None),
            protected_devices=protected_devices(mounts),
            stats_file=name_across_nodes(plain["stats"]) if "stats" in plain else None,
            kept_catalogs=directory_for_catalogs(pool or self.given.get("pool"))
            if is_any_immutable or any(dataset.is_virtual for dataset in datasets)
            else None,
            usual_catalogs=directory_for_catalogs(None) if is_any_immutable else None,
            **plain,
        )
        return Resolution(settings, self.origins, self.notes, self.given.get("dry_run", False))

    def _datasets(self, words: Sequence[str], all_immutable: bool) -> tuple[Dataset, ...]:
        if words:
            self.origins["datasets"] = "the command line"
            return parse_datasets(words, all_immutable)
        if (text := self.given.text("dataset")) is None:
            if all_immutable:
                raise UsageError(
                    f"{self.given.origin('immutable')}: name the datasets that do not change"
                )
            self.origins["datasets"] = "none is named, so what the job reads from shared mounts"
            return ()
        self.origins["datasets"] = text.origin
        try:
            return parse_datasets(text.words, all_immutable)
        except UsageError as error:
            raise UsageError(f"{text.origin}: {error}") from None

    def _nodes_and_job(self) -> tuple[int, str | None]:
        launch, nodes = self.launch, self.given.get("nodes")
        self.origins["job"] = launch.launcher
        if nodes is None:
            self.origins["nodes"] = launch.launcher
            if launch.advice and launch.rank == 0:
                self.notes.append(launch.advice)
            return launch.nodes, launch.job
        is_overruled = launch.is_inferred and self.given.text("pool")
        if not is_overruled and (nodes <= launch.nodes or launch.estimated):
            return nodes, launch.job
        # Several launches make up this pool, such as an srun for each node of a Ray cluster.
        allocation = detect_allocation()
        self.origins["job"] = allocation.launcher if allocation else "the pool directory names it"
        return nodes, allocation.job if allocation else None

    def _share(self) -> str | None:
        share: str | None = self.given.get("share")
        if share is None and (array := detect_array()):
            share, self.origins["share"] = array.job, f"{array.launcher}'s array"
        return share

    def _pool(self, meets: bool) -> Path | Endpoint | None:
        pool = _given_pool(self.given)
        if pool or not meets:
            self.origins["pool"] = self.origins["pool"] if pool else "one node needs none"
            return pool
        if found := default_pool():
            pool, self.origins["pool"] = found
        if _has_secret() and not (found and is_on_the_network(found[0])):
            return self._near_the_rendezvous() or pool
        return pool

    def _near_the_rendezvous(self) -> Endpoint | None:
        """Returns an endpoint on the job's first node, at a port derived from the launcher's."""
        host, _, port = (self.launch.rendezvous or "").rpartition(":")
        if not host or not port.isdecimal():
            return None
        if is_loopback(host := host.strip("[]")) and self._listen_given()[0] != LOOPBACK:
            host = os.uname().nodename  # by which the others know this node
        self.origins["pool"] = f"the job's first node, as {SECRET_VARIABLE} is set"
        return Endpoint(host, FIRST_PORT + int(port) % PORTS)

    def _listen_given(self) -> tuple[str | None, range | None]:
        try:
            address, ports = split_ports(self.given.get("listen", ""))
        except UsageError as error:
            raise UsageError(f"{self.given.origin('listen')}: {error}") from None
        return address or None, ports

    def _listen(self, meets: bool) -> str | None:
        text, origin = self._listen_given()[0], self.given.origin("listen")
        if text is None and self.launch.address:
            text = self.launch.address
            origin = self.origins["listen"] = self.launch.launcher
        if text == LOOPBACK:
            return LOOPBACK
        if text is None and not meets:
            self.origins["listen"] = "one node has no peers"
            return LOOPBACK

        from milkweed.config.host import network

        if text is not None:
            try:
                return network.own_address(text.strip())
            except UsageError as error:
                raise UsageError(f"{origin}: {error}") from None
        if interface := network.fastest_interface():
            speed = f" ({interface.megabits / 1000:g} Gbit/s)" if interface.megabits else ""
            self.origins["listen"] = f"{interface.name}, the fastest interface{speed}"
            return interface.address
        return None

    def _encrypts(self, reason: str | None) -> bool:
        """Returns whether to encrypt. The option can turn that on, but not off."""
        is_asked_for: bool = self.given.get("encrypt", False)
        if reason and not is_asked_for:
            self.origins["encrypt"] = reason
        return is_asked_for or bool(reason)

    def _warn(self, message: str) -> None:
        if self.given.get("strict") and not self.given.get("dry_run"):
            raise CannotCacheError(message)
        self.notes.append(message)
