"""Files that appear whole, and directories that only this user can enter."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from milkweed.base.users import user_number

DRAFT_PREFIX = ".milkweed-"
# Anyone can take a name in /tmp first; that must cost us neither safety nor the cache.
_SUFFIXES = ("", ".1", ".2", ".3")
_NOT_OURS = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EACCES, errno.ENAMETOOLONG)


def publish(
    path: Path,
    content: bytes | memoryview,
    *,
    mode: int = 0o600,
    at: int | None = None,
    replace: bool = True,
) -> bool:
    """Writes a file so that readers see the old one or all of the new. A crash may lose it.

    A relative path starts `at` that directory. Unless told to `replace`, the first of several
    writers wins, on NFS too. Returns whether the file is ours.
    """
    draft = path.with_name(f"{DRAFT_PREFIX}{os.urandom(6).hex()}")
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
    try:
        with open(os.open(draft, flags, mode, dir_fd=at), "wb") as file:
            file.write(content)
        if replace:
            os.rename(draft, path, src_dir_fd=at, dst_dir_fd=at)
            return True
        with suppress(FileExistsError):  # NFS can also say that of a link that it did make.
            os.link(draft, path, src_dir_fd=at, dst_dir_fd=at)
        return os.path.samestat(os.stat(draft, dir_fd=at), os.stat(path, dir_fd=at))
    finally:
        with suppress(OSError):
            os.unlink(draft, dir_fd=at)


def write_fully(descriptor: int, content: bytes | memoryview, offset: int) -> None:
    while content:
        written = os.pwrite(descriptor, content, offset)
        content, offset = memoryview(content)[written:], offset + written


@contextmanager
def open_path(path: bytes) -> Iterator[int]:
    """Yields a descriptor that names the file, and that its server never hears of."""
    descriptor = os.open(path, os.O_PATH | os.O_NOFOLLOW)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def matching_files(pattern: str) -> list[str]:
    """Returns a glob's files, sorted. As much of the pattern as exists is taken literally."""
    from glob import glob

    path = Path(pattern)
    base = next(each for each in (path, *path.parents) if os.path.exists(each))
    found = (
        glob(str(path.relative_to(base)), root_dir=base, recursive=True) if base != path else [""]
    )
    return sorted({str(base / name) for name in found if not os.path.isdir(base / name)})


def private_paths(parent: Path, ending: str = "") -> list[Path]:
    return [parent / f"milkweed-{user_number()}{ending}{suffix}" for suffix in _SUFFIXES]


def open_if_private(path: Path, is_remote: bool = False) -> int | None:
    """Returns a descriptor of a directory that only we can enter, or None. A server may give our
    files another owner, as NFS does to root's."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    except OSError as error:
        if error.errno in _NOT_OURS:
            return None
        raise
    status = os.fstat(descriptor)
    if not stat.S_IMODE(status.st_mode) & 0o077 and (
        status.st_uid == os.geteuid() or (is_remote and status.st_uid == _our_owner_in(descriptor))
    ):
        return descriptor
    os.close(descriptor)
    return None


def existing_private(parent: Path, ending: str) -> Iterator[Path]:
    for path in private_paths(parent, ending):
        with suppress(OSError):
            if (descriptor := open_if_private(path, is_remote=True)) is not None:
                os.close(descriptor)
                yield path


def _our_owner_in(directory: int) -> int | None:
    name = f"{DRAFT_PREFIX}{os.urandom(6).hex()}"
    try:
        os.mkdir(name, 0o700, dir_fd=directory)
        owner = os.stat(name, dir_fd=directory, follow_symlinks=False).st_uid
        os.rmdir(name, dir_fd=directory)
    except OSError:
        return None
    return owner


def make_private(parent: Path, ending: str = "") -> Path:
    path, descriptor = open_private(parent, ending)
    os.close(descriptor)
    return path


def open_private(parent: Path, ending: str = "") -> tuple[Path, int]:
    """Makes a private directory. Returns it, with a descriptor that stays true if somebody moves it.

    One with a `ending` is where nodes meet, and so may be remote.
    """
    _make_like_its_parent(parent)
    for path in private_paths(parent, ending):
        with suppress(FileExistsError):
            path.mkdir(mode=0o700)
        if (descriptor := open_if_private(path, is_remote=bool(ending))) is not None:
            return path, descriptor
    raise PermissionError(errno.EPERM, "no directory there can be made private", str(parent))


def _make_like_its_parent(directory: Path) -> None:
    """Makes a directory that those who could have made it can use, but not empty of others' files."""
    if directory.is_dir():
        return
    _make_like_its_parent(directory.parent)
    above = directory.parent.stat()
    mode = stat.S_IMODE(above.st_mode) | stat.S_IRWXU
    try:
        directory.mkdir(mode=0o700)
    except FileExistsError:
        if not directory.is_dir():
            raise NotADirectoryError(
                errno.ENOTDIR, os.strerror(errno.ENOTDIR), str(directory)
            ) from None
        return
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    with suppress(OSError):
        os.fchown(descriptor, -1, above.st_gid)
    with suppress(OSError):
        os.fchmod(descriptor, mode | (stat.S_ISVTX if mode & 0o022 else 0))
    os.close(descriptor)


def path_below(root: bytes, path: bytes) -> bytes | None:
    """Returns the rest of the path, which is empty for the root itself; or None if it lies outside."""
    prefix = root.rstrip(b"/") + b"/"
    return path[len(prefix) :] if (path + b"/").startswith(prefix) else None
