"""The directory where a job's `run`s, agent and shims find each other on one node.

It lives in memory, apart from the cache: its files are mapped, and must survive a cache that is
wiped or full. Whoever uses it holds a shared lock on it, so one without a lock is a leftover.
"""

import ctypes
import errno
import fcntl
import hashlib
import mmap
import os
import pickle
import resource
import shutil
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cached_property
from pathlib import Path

from milkweed.abi import pump
from milkweed.abi.layout import (
    LAYOUT_VERSION,
    LEASE_MS,
    ROOTS_SIZE,
    Bypass,
    Counter,
    Phase,
    Root,
    Session,
    Setup,
)
from milkweed.abi.settings import Settings
from milkweed.base.clock import monotonic_ns
from milkweed.base.files import DRAFT_PREFIX, make_private, open_if_private, private_paths
from milkweed.errors import CannotCacheError

# TMPDIR will not do: a socket's path must be short, and all ranks must agree on it.
HOMES = (Path("/dev/shm"), Path("/tmp"))
LOCK_SECONDS = 5.0  # We wait this long for another process to unlock the directory of sessions.
# A seal lies between one and two times this far ahead of its copy's ctime.
SEAL_NS = 2 * 24 * 3600 * 10**9
LEAST_ROOM = 1 << 20  # A session is not made on a file system with fewer bytes free.
PLENTY_OF_DESCRIPTORS = 256  # With a lower limit, none can be spared to hold the session's files.


def now_ms() -> int:
    return monotonic_ns() // 1_000_000


def digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]


def data_digest(settings: Settings) -> str:
    """Returns a digest of the datasets and filters, whatever path a virtual one is shown at."""
    names = sorted(dataset.url or str(dataset.path) for dataset in settings.datasets)
    return digest(names, settings.include, settings.exclude)


def job_meeting_name(settings: Settings) -> str:
    """Names the directory where a job's nodes meet, whichever datasets each has."""
    return "-" + digest("job", settings.job)


def meeting_names(settings: Settings) -> list[str]:
    """Returns the names of the directories where this node meets others, the widest pool's first."""
    endings = ["-" + digest("share", settings.share)] if settings.share else []
    if settings.spans_nodes:
        endings.append(job_meeting_name(settings))
    return endings or ["-" + digest("data", data_digest(settings))]


def _name_for(settings: Settings) -> str:
    if settings.job is None and settings.nodes == 1:
        return os.urandom(8).hex()
    where = (
        settings.datasets,
        data_digest(settings),
        settings.pool,
        [tier.path for tier in settings.tiers[:1]],
    )
    return digest(LAYOUT_VERSION, job_meeting_name(settings), settings.share, *where)


class SessionDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._overflow_locks: defaultdict[Path, list[int]] = defaultdict(list)
        self._held: dict[str, int] = {}
        self._lock = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            with open(path / "session", "r+b") as file:
                mapping = mmap.mmap(file.fileno(), ctypes.sizeof(Session))
                self._mapped_file = os.fstat(file.fileno())
        except (OSError, ValueError) as error:
            os.close(self._lock)
            raise FileNotFoundError(f"{path} holds no session") from error
        self.state = state = Session.from_buffer(mapping)
        self.setup, self.status, self.stats = state.setup, state.status, state.stats
        self.places, self.trust = state.places, state.trust

    @classmethod
    def enter(cls, settings: Settings, name: str | None = None) -> "SessionDirectory":
        """Joins the session of this job's other ranks on the node, or starts it."""
        failures = []
        for home in HOMES:
            try:
                base = make_private(home)
                with _locked(base):
                    _sweep(base)
                    return cls._join_or_create(
                        base / f"job-{name or _name_for(settings)}", settings
                    )
            except OSError as error:
                failures.append(f"{home}: {error.strerror or error}")
        raise CannotCacheError(f"no place to keep track of the cache ({'; '.join(failures)})")

    @classmethod
    def _join_or_create(cls, path: Path, settings: Settings) -> "SessionDirectory":
        if path.exists():
            with suppress(FileNotFoundError):
                session = cls(path)
                if not session.status.closed:
                    return session
                os.close(session._lock)
            path.rename(path.with_name(f"job-{os.urandom(8).hex()}"))
        disk = os.statvfs(path.parent)
        if disk.f_blocks and disk.f_bavail * disk.f_frsize < LEAST_ROOM:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        path.mkdir(mode=0o700)
        try:
            (path / "settings").write_bytes(pickle.dumps(settings))
            # It is made now, so that `hold_files` has it from the start.
            (path / "catalog").touch(0o600)
            # Written out in full: touching a hole in a mapped file on a full disk is SIGBUS.
            (path / "session").write_bytes(bytes(_initial_state(settings)))
            return cls(path)
        except OSError:
            shutil.rmtree(path, ignore_errors=True)
            raise

    @cached_property
    def settings(self) -> Settings:
        settings: Settings = pickle.loads((self.path / "settings").read_bytes())
        return settings

    def fresh_file(self, name: str, size: int) -> Path:
        """Returns where to write a large table. If /dev/shm is small, as in a container, the name is
        a link to the disk, since data loaders need that room."""
        path = self.path / name
        memory = os.statvfs(self.path)
        if 4 * size > memory.f_bavail * memory.f_frsize:
            with suppress(OSError):
                target = self._overflow_directory() / f"{name}.{os.urandom(4).hex()}"
                path.unlink(missing_ok=True)
                path.symlink_to(target)
        return path

    def _overflow_directory(self) -> Path:
        base = make_private(HOMES[-1])
        path = base / f"job-{os.urandom(8).hex()}"
        with _locked(base):
            _sweep(base)
            path.mkdir(mode=0o700)
            self._overflow_locks[base].append(lock := os.open(path, os.O_RDONLY))
            fcntl.flock(lock, fcntl.LOCK_SH)
        return path

    def exclusively(self) -> AbstractContextManager[None]:
        return _locked(self.path.parent)

    def is_in_place(self) -> bool:
        """Returns False once something has wiped the session, so that new processes cannot find it."""
        try:
            return os.path.samestat(self._mapped_file, os.stat(self.path / "session"))
        except OSError:
            return False

    def hold_files(self) -> None:
        """Keeps the files alive for `restore`, since systemd may wipe /dev/shm at a logout."""
        if resource.getrlimit(resource.RLIMIT_NOFILE)[0] < PLENTY_OF_DESCRIPTORS:
            return
        with suppress(OSError):
            for name in os.listdir(self.path):
                if not name.startswith(DRAFT_PREFIX):
                    with suppress(OSError):
                        self._hold(name)

    def _hold(self, name: str) -> None:
        descriptor = os.open(self.path / name, os.O_PATH)
        if name not in self._held:
            self._held[name] = descriptor
        else:  # It must keep its number, which a link may name.
            os.dup2(descriptor, self._held[name], inheritable=False)
            os.close(descriptor)

    def restore(self) -> bool:
        """Puts wiped files back as links to our descriptors. Returns whether that worked."""
        if self.is_in_place() and all((self.path / name).exists() for name in self._held):
            return True
        with suppress(OSError), _locked(base := make_private(self.path.parent.parent)):
            if base == self.path.parent and self._held and not self._is_replaced():
                self.path.mkdir(mode=0o700, exist_ok=True)
                lock = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
                fcntl.flock(lock, fcntl.LOCK_SH)
                os.close(self._lock)
                self._lock = lock
                for name, descriptor in self._held.items():
                    if not (path := self.path / name).exists():
                        path.unlink(missing_ok=True)
                        path.symlink_to(f"/proc/{os.getpid()}/fd/{descriptor}")
        return self.is_in_place()

    def _is_replaced(self) -> bool:
        """Returns whether a rank that came after a wipe has started a session of its own."""
        path = self.path / "session"
        return path.exists() and not os.path.samestat(self._mapped_file, path.stat())

    def counter(self, counter: Counter) -> int:
        return sum(stripe[counter] for stripe in self.stats.counters)

    def counters(self) -> dict[str, int]:
        counts = {counter.name.lower(): self.counter(counter) for counter in Counter}
        return counts | {f"bypassed_{why.name.lower()}": self.stats.bypasses[why] for why in Bypass}

    def condition(self) -> str:
        if self.status.phase < Phase.LIVE:
            return "starting"
        is_serving = self.status.phase == Phase.LIVE and now_ms() < self.status.serving_until
        return "serving" if is_serving else "uncached"

    def leave(self) -> None:
        while self._held:
            os.close(self._held.popitem()[1])
        for base, locks in [(self.path.parent, [self._lock]), *self._overflow_locks.items()]:
            for lock in locks:
                os.close(lock)
            with suppress(OSError), _locked(base):
                _sweep(base)


def _existing_bases() -> Iterator[Path]:
    for base in (path for home in HOMES for path in private_paths(home)):
        if (descriptor := open_if_private(base)) is not None:
            os.close(descriptor)
            yield base


def sweep_dead_sessions() -> None:
    for base in _existing_bases():
        with _locked(base):
            _sweep(base)


def running_sessions() -> Iterator[SessionDirectory]:
    """Yields this user's jobs on this node, and deletes what dead ones have left."""
    for base in _existing_bases():
        with _locked(base):
            _sweep(base)
            paths = sorted(base.glob("job-*"))
        for path in paths:
            with suppress(FileNotFoundError):
                session = SessionDirectory(path)
                if session.setup.version == LAYOUT_VERSION and not session.status.closed:
                    yield session
                session.leave()


def _initial_state(settings: Settings) -> Session:
    node_id = int.from_bytes(os.urandom(8)) >> 1 | 1
    state = Session(setup=Setup(version=LAYOUT_VERSION, node_id=node_id))
    state.trust.generation, state.trust.has_other_nodes = 1, settings.spans_nodes
    state.trust.inherited_until = now_ms() + LEASE_MS if settings.spans_nodes else 0
    state.setup.has_datasets, state.setup.is_immutable = bool(settings.datasets), settings.immutable
    state.setup.has_virtual_datasets = settings.has_virtual_datasets
    promised = [each for each in settings.datasets if each.is_immutable and not settings.immutable]
    for place, dataset in enumerate(promised):
        state.setup.immutable_roots[place] = pump.hash_of_path(
            os.path.realpath(os.fsencode(dataset.path))
        )
    state.setup.seal_ns = _seal_of_this_boot()
    kinds = dict.fromkeys(settings.shared_mounts, Root.REAL)
    kinds |= dict.fromkeys(settings.local_mounts, Root.LOCAL)
    for dataset in settings.datasets:
        for path in (dataset.path, Path(os.path.realpath(dataset.path))):
            kinds[path] = Root.VIRTUAL if dataset.is_virtual else Root.REAL
    roots = b"".join(  # the inner one first, if nested
        bytes([kinds[path]]) + os.fsencode(path).rstrip(b"/") + b"\0"
        for path in sorted(kinds, reverse=True)
    )
    if len(roots) >= ROOTS_SIZE:
        raise CannotCacheError("too many datasets: name a directory that holds them instead")
    ctypes.memmove(state.setup.roots, roots, len(roots))
    return state


def _seal_of_this_boot() -> int:
    """Returns a seal's offset. It differs with each boot, since a crash may have damaged any copy."""
    boot = os.urandom(16).hex()
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    return SEAL_NS + int(digest(boot), 16) % SEAL_NS


@contextmanager
def _locked(base: Path) -> Iterator[None]:
    descriptor = os.open(base, os.O_RDONLY | os.O_DIRECTORY)
    try:
        deadline = time.monotonic() + LOCK_SECONDS
        while not _try_lock(descriptor):
            if time.monotonic() > deadline:
                raise TimeoutError(f"another process keeps {base} locked")
            time.sleep(0.002)
        yield
    finally:
        # Closing would not unlock it while a child between fork and exec shares the lock.
        fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _sweep(base: Path) -> None:
    for path in base.glob("job-*"):
        with suppress(OSError):
            descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                if _try_lock(descriptor):
                    shutil.rmtree(path)
            finally:
                os.close(descriptor)
