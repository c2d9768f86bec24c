"""Makes the directory where a virtual dataset appears, and puts it back after the job.

Ranks, nodes and jobs may share it, on a file system whose locks reach no other node. So each signs
a guest book inside it, and the last to leave clears up.

Meanwhile its owner may read neither it nor the directories in it. They are empty, and a program
that the shim cannot reach must get an error rather than take the dataset for empty.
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
# mkdir itself sets this mode, so that even after a crash it tells our directories from the user's.
MADE_BY_US = stat.S_ISVTX | stat.S_IRWXU
UNREADABLE = 0o311
OUR_LINK = b"/./."  # ends the target of each link that we make
OUR_COPY = (
    b".milkweed-copy-"  # begins the name of a program's copy: native/shim/virtual/real_copies.c
)
NOTE_FOR_ROOT = b"only-a-milkweed-job-sees-the-files-here"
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
        _set_readable(directory, False)
        _leave_note_for_root(os.fsencode(directory))
        yield
    finally:
        _leave(signature, lock)


def make_directory(path: bytes) -> None:
    """Makes one of a virtual dataset's directories, unless another node has."""
    with suppress(FileExistsError):
        os.mkdir(path, UNREADABLE)
        _leave_note_for_root(path)


def make_link(target: bytes, path: bytes) -> None:
    """Makes a link to a directory, in a form that tells it from a link of the user's."""
    os.symlink(target + OUR_LINK, path)


def _leave_note_for_root(directory: bytes) -> None:
    """Leaves a link that leads in a circle, since root can read any directory."""
    if os.geteuid() == 0:
        with suppress(OSError):
            make_link(NOTE_FOR_ROOT, os.path.join(directory, NOTE_FOR_ROOT))


def _set_readable(directory: Path | bytes, is_readable: bool) -> None:
    with suppress(OSError):  # it may be another user's
        mode = stat.S_IMODE(os.stat(directory).st_mode)
        if bool(mode & stat.S_IRUSR) != is_readable:
            os.chmod(directory, mode ^ stat.S_IRUSR)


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
    with suppress(PermissionError):
        if not os.listdir(directory):
            return True
    return (directory / GUEST_BOOK).is_dir()


def _sign(book: Path) -> tuple[Path, int]:
    signature = book / f"{socket.gethostname()}@{os.urandom(8).hex()}"
    lock = os.open(signature, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        with suppress(OSError):  # without locks, nobody takes us for dead either
            fcntl.flock(lock, fcntl.LOCK_EX)
        signature.stat()  # it is gone if somebody looked before we had the lock
    except BaseException:
        os.close(lock)
        raise
    return signature, lock


def _guests(book: Path) -> list[str]:
    """Returns the signatures, after striking out this host's dead. Of other hosts we cannot tell."""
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
    """Announces this before it looks, so that of any two who come or go, one sees the other."""
    book, leaving = signature.parent, signature.with_name(signature.name + LEAVING)
    with suppress(OSError):
        signature.rename(leaving)
        if all(name.endswith(LEAVING) for name in _guests(book)):
            _clear(os.fsencode(book.parent))
    os.close(lock)
    with suppress(OSError):
        leaving.unlink(missing_ok=True)
        book.rmdir()
        _remove_what_we_made(book.parent)


def _clear(top: bytes) -> None:
    """Removes our links, our copies and all empty directories. They may be too deep to recurse."""
    directories = [top]
    for directory in directories:
        _set_readable(directory, True)
        with suppress(OSError), os.scandir(directory) as listing:
            entries = list(listing)
            copies = {entry.inode() for entry in entries if entry.name.startswith(OUR_COPY)}
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    directories.append(entry.path)
                elif entry.inode() in copies or _is_our_link(entry.path):
                    with suppress(OSError):  # another node may be clearing up too
                        os.unlink(entry.path)
    for directory in reversed(directories[1:]):
        with suppress(OSError):
            os.rmdir(directory)


def _is_our_link(path: bytes) -> bool:
    with suppress(OSError):
        return os.readlink(path).endswith(OUR_LINK)
    return False


def _remove_what_we_made(directory: Path) -> None:
    with suppress(OSError):
        for each in (directory, *directory.parents):
            if each.stat().st_mode & (stat.S_ISVTX | 0o777) != MADE_BY_US:
                return
            each.rmdir()
