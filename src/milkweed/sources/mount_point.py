"""The directory where a virtual dataset appears: made before the job, and put back after it.

Ranks, nodes and jobs may share it, on a file system whose locks reach no other node. So each signs
a guest book inside it, and the last to leave clears up.
"""

import fcntl
import os
import socket
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from milkweed.errors import UsageError

GUEST_BOOK = ".milkweed-guests"
LEAVING = ".leaving"
# Set by mkdir itself, so that even after a crash it tells our directories from the user's.
MADE_BY_US = stat.S_ISVTX | stat.S_IRWXU
CLEARING_SECONDS = 60
RACES = 20


@contextmanager
def mount_point(given: Path) -> Iterator[None]:
    directory = Path(os.path.realpath(given))
    try:
        signature, lock = _enter(directory)
    except OSError as error:
        _remove_what_we_made(directory)
        raise UsageError(f"a dataset cannot appear at {given}: {error.strerror}") from None
    try:
        # Whoever began to leave before we signed may still be removing directories.
        deadline = time.monotonic() + CLEARING_SECONDS
        while any(name.endswith(LEAVING) for name in _guests(signature.parent)):
            if time.monotonic() > deadline:
                _strike_out_leavers(signature.parent)
            time.sleep(0.02)
        yield
    finally:
        _leave(signature, lock)


def _enter(directory: Path) -> tuple[Path, int]:
    for races_left in reversed(range(RACES)):
        try:
            for each in (*reversed(directory.parents), directory):
                if not each.exists():
                    with suppress(FileExistsError):
                        each.mkdir(MADE_BY_US)
            if _is_free(directory):
                with suppress(FileExistsError):
                    (directory / GUEST_BOOK).mkdir()
                return _sign(directory / GUEST_BOOK)
        except FileNotFoundError:  # the last guest has just removed it
            if not races_left:
                raise
        time.sleep(0.01)
    raise UsageError(f"{directory} is not empty: DIR= needs an absent or empty directory")


def _is_free(directory: Path) -> bool:
    with os.scandir(directory) as listing:
        kinds = {entry.name: entry.is_symlink() or entry.is_dir() for entry in listing}
    return not kinds or (GUEST_BOOK in kinds and all(kinds.values()))


def _sign(book: Path) -> tuple[Path, int]:
    signature = book / f"{socket.gethostname()}@{os.urandom(8).hex()}"
    lock = os.open(signature, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        with suppress(OSError):  # without locks, nobody takes us for dead either
            fcntl.flock(lock, fcntl.LOCK_EX)
        signature.stat()  # struck out, if somebody looked before we had the lock
    except BaseException:
        os.close(lock)
        raise
    return signature, lock


def _guests(book: Path) -> list[str]:
    """Strikes out this host's dead on the way. Of other hosts' guests we cannot tell."""
    for name in _names_in(book):
        if name.rpartition("@")[0] == socket.gethostname():
            with suppress(OSError), open(book / name, "r+b") as signature:
                fcntl.flock(signature, fcntl.LOCK_EX | fcntl.LOCK_NB)
                os.unlink(book / name)
    return _names_in(book)


def _names_in(book: Path) -> list[str]:
    with suppress(OSError):
        return [name for name in os.listdir(book) if "@" in name]
    return []


def _strike_out_leavers(book: Path) -> None:
    for name in _names_in(book):
        if name.endswith(LEAVING):
            (book / name).unlink(missing_ok=True)


def _leave(signature: Path, lock: int) -> None:
    """Says so before looking, so that of any two who come or go at once, one sees the other."""
    book, leaving = signature.parent, signature.with_name(signature.name + LEAVING)
    with suppress(OSError):
        signature.rename(leaving)
        if all(name.endswith(LEAVING) for name in _guests(book)):
            _remove_empty_directories(book.parent)
    os.close(lock)
    with suppress(OSError):
        leaving.unlink(missing_ok=True)
        book.rmdir()
        _remove_what_we_made(book.parent)


def _remove_empty_directories(directory: Path) -> None:
    """And the links to them, which an archive may have."""
    for parent, directories, others in os.walk(directory, topdown=False):
        for path in (Path(parent, name) for name in [*directories, *others]):
            with suppress(OSError):
                path.unlink() if path.is_symlink() else path.rmdir()


def _remove_what_we_made(directory: Path) -> None:
    with suppress(OSError):
        for each in (directory, *directory.parents):
            if each.stat().st_mode & (stat.S_ISVTX | 0o777) != MADE_BY_US:
                return
            each.rmdir()
