"""One job's directory in a tier. Its owner holds a lock on it, so a crash leaves it free.

All writing and deleting is relative to descriptors, and only of names that we make.
"""

import fcntl
import itertools
import json
import os
import re
import struct
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from milkweed.abi.layout import STORE_FORMAT
from milkweed.base.files import DRAFT_PREFIX, publish
from milkweed.store.shares import withdraw

DIRECTORY_NAME = re.compile(rf"store([1-{STORE_FORMAT}])-([0-9a-f]{{16}})-\d+")
COPY_NAME = re.compile(r"[0-9a-f]{32}(\.part)?")
SUBDIRECTORIES = "0123456789abcdef"
AS_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
LEDGER, LABEL, LOCK, VOUCHER = "ledger", "label.json", "lock", "voucher"
PUBLIC_HOME, PUBLIC_DIGEST, PUBLIC_LEDGER = "milkweed-public", "0" * 16, "public-ledger"
WAYPOINTS = "waypoints1"  # the digit is the version of its format
# A job that has not rewritten its lock file for this long is taken to be suspended.
SUSPENDED_SECONDS = 2.0
_HOLDING = struct.Struct("<3Q")
# A crash can leave files of these names. Earlier releases used the second.
DRAFTS = (DRAFT_PREFIX, "ledger.new")


class Voucher(NamedTuple):
    size: int | None  # of all the copies; a voucher need not say


class Holding(NamedTuple):
    """What a running job says in its lock file, for the user's other jobs."""

    job: int
    size: int  # of its tier
    used: int


class StoreDirectory:
    def __init__(self, home: int, path: Path) -> None:
        self.path = path
        self._home = home
        named = DIRECTORY_NAME.fullmatch(path.name)
        assert named
        self.format, self.datasets_digest = int(named[1]), named[2]
        self.descriptor = os.open(path.name, AS_DIRECTORY, dir_fd=home)
        self._lock: int | None = None

    @classmethod
    def claim(
        cls, home: int, home_path: Path, datasets_digest: str, datasets: Sequence[str]
    ) -> "StoreDirectory":
        """Takes a free directory that an earlier job used for the same datasets, or else makes one."""
        prefix = f"store{STORE_FORMAT}-{datasets_digest}-"
        earlier = [name for name in directory_names(home) if name.startswith(prefix)]
        for name in itertools.chain(earlier, (f"{prefix}{n}" for n in range(1 << 16))):
            with suppress(FileExistsError):
                os.mkdir(name, 0o700, dir_fd=home)
            try:
                directory = cls(home, home_path / name)
            except (FileNotFoundError, NotADirectoryError):
                continue
            if directory.try_lock():
                directory._set_up(datasets)
                return directory
            directory.close()
        raise BlockingIOError("no directory there can be locked")

    def _set_up(self, datasets: Sequence[str]) -> None:
        self._remove_drafts()
        self.say_holding(None)
        for subdirectory in SUBDIRECTORIES:
            with suppress(FileExistsError):
                os.mkdir(subdirectory, 0o700, dir_fd=self.descriptor)
        with open(self.open(LABEL, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), "w") as label:
            json.dump({"format": STORE_FORMAT, "datasets": list(datasets)}, label)

    def _remove_drafts(self) -> None:
        for name in self._list("."):
            if name.startswith(DRAFTS):
                self.unlink(name)

    def open(self, name: str, flags: int) -> int:
        return os.open(name, flags | os.O_NOFOLLOW, 0o600, dir_fd=self.descriptor)

    def unlink(self, name: str) -> None:
        with suppress(OSError):
            os.unlink(name, dir_fd=self.descriptor)

    def try_lock(self) -> bool:
        try:
            # Root must leave no file of its own in a user's directory, nor wait at a planted pipe.
            is_ours = os.fstat(self.descriptor).st_uid == os.geteuid()
            lock = self.open(
                LOCK, os.O_NONBLOCK | (os.O_RDWR | os.O_CREAT if is_ours else os.O_RDONLY)
            )
        except FileNotFoundError:
            return False
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # Its last owner may have been deleting it.
            if os.fstat(lock).st_nlink:
                self._lock = lock
                return True
        except BlockingIOError:
            pass
        os.close(lock)
        return False

    def unlock(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    @contextmanager
    def if_idle(self) -> Iterator[bool]:
        """Holds the directory meanwhile, if no job has it."""
        try:
            yield self.try_lock()
        finally:
            self.unlock()

    def say_holding(self, holding: Holding | None) -> None:
        with suppress(OSError):
            if self._lock is not None and holding:
                os.pwrite(self._lock, _HOLDING.pack(*holding), 0)
            elif self._lock is not None:
                os.ftruncate(self._lock, 0)

    def holding(self) -> Holding | None:
        """Returns what another job says of itself, if it is running."""
        with suppress(OSError, struct.error):
            with open(self.open(LOCK, os.O_RDONLY | os.O_NONBLOCK), "rb", 0) as file:
                holding = Holding(*_HOLDING.unpack(file.read(_HOLDING.size)))
            with self.if_idle() as is_idle:
                if not is_idle:
                    return holding
                self.say_holding(None)  # it has ended
        return None

    def mark_as_making(self, place: int, is_making: bool) -> bool:
        """Locks the byte of our lock file that stands for a copy. Returns whether that worked."""
        with suppress(OSError):
            if self._lock is not None:
                kind = fcntl.LOCK_EX | fcntl.LOCK_NB if is_making else fcntl.LOCK_UN
                fcntl.lockf(self._lock, kind, 1, place)
                return True
        return False

    def is_making(self, place: int) -> bool:
        """Returns whether the job that has this directory is at work, and has marked that copy."""
        try:
            with open(self.open(LOCK, os.O_RDONLY | os.O_NONBLOCK), "rb", 0) as file:
                if os.fstat(file.fileno()).st_mtime > time.time() - SUSPENDED_SECONDS:
                    fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, place)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def close(self) -> None:
        self.unlock()
        os.close(self.descriptor)

    def is_deleted(self) -> bool:
        return not os.fstat(self.descriptor).st_nlink

    def is_whole(self) -> bool:
        return all(
            os.path.isdir(self.path / subdirectory) for subdirectory in SUBDIRECTORIES
        ) and os.path.samestat(os.stat(self.path), os.fstat(self.descriptor))

    def datasets(self) -> list[str]:
        try:
            with open(self.open(LABEL, os.O_RDONLY | os.O_NONBLOCK), "rb") as label:
                return [str(name) for name in json.loads(label.read(1 << 20))["datasets"]]
        except (OSError, ValueError, KeyError, TypeError, RecursionError):
            return []

    def last_used(self) -> float:
        times = [0.0]
        for name in (LABEL, LEDGER):
            with suppress(OSError):
                times.append(os.stat(name, dir_fd=self.descriptor).st_mtime)
        return max(times)

    def vouch_for_ledger(self, size: int) -> None:
        """Records that the ledger names just the copies, so that the next job need not list them."""
        with suppress(OSError):
            publish(Path(VOUCHER), b"%s\n%d" % (self._state(), size), at=self.descriptor)

    def take_voucher(self) -> Voucher | None:
        """Returns None unless there is one, and nothing has been added or deleted since."""
        try:
            with open(self.open(VOUCHER, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
                state, _, size = file.read(4096).partition(b"\n")
            return (
                Voucher(int(size) if size.isdigit() else None) if state == self._state() else None
            )
        except OSError:
            return None
        finally:
            self.unlink(VOUCHER)

    def _state(self) -> bytes:
        found = (os.stat(name, dir_fd=self.descriptor) for name in (LEDGER, *SUBDIRECTORIES))
        return " ".join(f"{each.st_ctime_ns}:{each.st_size}" for each in found).encode()

    def names_in(self, subdirectory: str) -> list[str]:
        return list(filter(COPY_NAME.fullmatch, self._list(subdirectory)))

    def _list(self, subdirectory: str) -> list[str]:
        try:
            directory = self.open(subdirectory, AS_DIRECTORY)
        except OSError:
            return []
        try:
            return os.listdir(directory)
        finally:
            os.close(directory)

    def copies(self) -> Iterator[tuple[str, int]]:
        """Yields each copy, with its share of the disk, since jobs can have hard links to one file."""
        for subdirectory in SUBDIRECTORIES:
            for name in self.names_in(subdirectory):
                try:
                    status = os.lstat(f"{subdirectory}/{name}", dir_fd=self.descriptor)
                except OSError:
                    continue
                yield f"{subdirectory}/{name}", status.st_blocks * 512 // max(status.st_nlink, 1)

    def is_empty(self) -> bool:
        return not any(map(self._has_a_copy_in, SUBDIRECTORIES))

    def _has_a_copy_in(self, subdirectory: str) -> bool:
        """Returns whether it has a copy, without listing a million of them."""
        try:
            with os.scandir(self.path / subdirectory) as listing:
                return any(COPY_NAME.fullmatch(each.name) for each in listing)
        except OSError:
            return False

    def size(self) -> int:
        return sum(size for _, size in self.copies())

    def _empty(self, subdirectory: str) -> None:
        """Deletes the copies by a descriptor, since the owner could swap in a link meanwhile."""
        directory = self.open(subdirectory, AS_DIRECTORY)
        try:
            for name in filter(COPY_NAME.fullmatch, os.listdir(directory)):
                with suppress(OSError):
                    os.unlink(name, dir_fd=directory)
        finally:
            os.close(directory)

    def remove(self) -> None:
        """Deletes the directory, whose lock we must have. Anything in it that is not ours stays."""
        for subdirectory in SUBDIRECTORIES:
            with suppress(OSError):
                self._empty(subdirectory)
                os.rmdir(subdirectory, dir_fd=self.descriptor)
        self._remove_drafts()
        for name in (LEDGER, PUBLIC_LEDGER, WAYPOINTS, LABEL, VOUCHER, LOCK):
            self.unlink(name)
        with suppress(OSError):
            os.rmdir(self.path.name, dir_fd=self._home)
        withdraw(self.path)


def directory_names(home: int) -> list[str]:
    # A descriptor of its own, since listing moves the offset.
    directory = os.open(".", AS_DIRECTORY, dir_fd=home)
    try:
        return sorted(filter(DIRECTORY_NAME.fullmatch, os.listdir(directory)))
    finally:
        os.close(directory)


def directories_in(home: int, home_path: Path, but: Sequence[str] = ()) -> Iterator[StoreDirectory]:
    for name in directory_names(home):
        if name not in but:
            try:
                yield StoreDirectory(home, home_path / name)
            except OSError:
                continue
