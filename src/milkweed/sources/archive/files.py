"""Finds the archives that a pattern names, and tells their formats from their first bytes."""

import os
import stat
import tarfile
import time
from base64 import urlsafe_b64encode
from contextlib import suppress
from enum import Enum
from hashlib import blake2b

from milkweed.abi import pump
from milkweed.abi.layout import Status
from milkweed.abi.transfer_errors import SourceError, TransferError
from milkweed.base.files import matching_files
from milkweed.errors import CannotCacheError, UsageError
from milkweed.sources.interface import File, Files
from milkweed.sources.kinds import bucket_module

AT_FDCWD = -100
SECOND = 1_000_000_000
COARSE_TICK, FINE_TICK = 2.0, 0.02  # seconds for which a change may not show in a file's ctime


class Format(bytes, Enum):
    """A kind of archive. The values are stored in indexes and catalogs."""

    TAR = b"t"
    GZIP = b"g"
    ZSTD = b"z"
    BZIP2 = b"b"
    XZ = b"x"
    ZIP = b"p"
    SQUASHFS = b"s"


MAGIC = {
    b"PK\3\4": Format.ZIP,
    b"PK\5\6": Format.ZIP,  # with no member
    b"PK\7\x08": Format.ZIP,  # the first part of a split one
    b"PK00": Format.ZIP,  # one that was to be split, and fitted one part
    b"hsqs": Format.SQUASHFS,
    b"\x1f\x8b": Format.GZIP,
    b"\x28\xb5\x2f\xfd": Format.ZSTD,
    **{b"%c\x2a\x4d\x18" % first: Format.ZSTD for first in range(0x50, 0x60)},  # skippable frames
    b"BZh": Format.BZIP2,
    b"\xfd7zXZ\0": Format.XZ,
}


class ArchiveError(Exception):
    """An archive cannot be read. The text is the rest of a sentence that begins with its name."""


class LocalFiles:
    """The files that an absolute path or a glob matches."""

    def __init__(self, pattern: str) -> None:
        self._pattern = pattern

    def names(self) -> list[str]:
        return matching_files(self._pattern)

    def describe(self, name: str) -> File:
        """Returns the file as it is now, after waiting until a further change would show."""
        pump.refresh_attributes(AT_FDCWD, os.fsencode(name))
        try:
            if not stat.S_ISREG((status := os.stat(name)).st_mode):  # a pipe's open would wait
                raise SourceError("it is not a regular file")
            changed = status.st_ctime_ns
            tick = FINE_TICK if changed % SECOND else COARSE_TICK
            if abs(age := time.time() - changed / SECOND) < tick:
                time.sleep(tick - max(age, 0))
            return _as_file(name, os.stat(name))
        except OSError as error:
            raise SourceError(error.strerror or "") from None

    def read(self, file: File, start: int, size: int) -> bytes:
        timer = pump.begin_source_call(0)
        try:
            with open(file.name, "rb", buffering=0) as opened:
                status = os.fstat(opened.fileno())
                pump.forget_doubtful_pages(opened.fileno(), status.st_dev, start, size)
                pump.end_source_call(timer)
                timer = pump.begin_source_call(pump.patience_for(status.st_size, status.st_blocks))
                os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_RANDOM)  # we read ahead
                content = b""
                while part := os.pread(opened.fileno(), size - len(content), start + len(content)):
                    content += part
                now = _as_file(file.name, os.fstat(opened.fileno()))
        except FileNotFoundError:
            raise TransferError(Status.CHANGED) from None
        except OSError as error:
            raise SourceError(error.strerror or "") from None
        finally:
            pump.end_source_call(timer)
        if not is_same_content(now, file) or len(content) < size:
            raise TransferError(Status.CHANGED)
        return content


def _as_file(name: str, status: os.stat_result) -> File:
    # Some mounts number inodes differently on each node, so they count only beside a coarse time.
    ino = 0 if status.st_ctime_ns % SECOND else status.st_ino
    version, modified = f"{status.st_ctime_ns} {ino}", status.st_mtime_ns
    content_version = f"{status.st_size} {modified} {status.st_ino}"
    return File(name, status.st_size, modified // SECOND, version, content_version)


def is_same_content(one: File, other: File) -> bool:
    return one[:4] == other[:4] or one.content_version == other.content_version


def files_at(url: str) -> Files:
    return LocalFiles(url) if url.startswith("/") else bucket_module(url).open_files(url)


def short_hash(what: object) -> bytes:
    return urlsafe_b64encode(blake2b(ascii(what).encode(), digest_size=6).digest())


def tag_of(file: File) -> bytes:
    """Returns a hash whose first half stands for the name, and whose second for this version."""
    return short_hash(file.name) + short_hash(file[1:4])


def content_tag_of(file: File) -> bytes:
    return short_hash(file.content_version)


def head_of(files: Files, file: File) -> bytes:
    return files.read(file, 0, min(file.size, tarfile.BLOCKSIZE))


def format_in(head: bytes) -> Format | None:
    with suppress(tarfile.HeaderError):  # first, since a member's name may begin like any magic
        if head != bytes(tarfile.BLOCKSIZE):
            tarfile.TarInfo.frombuf(head, "utf-8", "surrogateescape")
        return Format.TAR
    return next((kind for magic, kind in MAGIC.items() if head.startswith(magic)), None)


def format_of(files: Files, file: File) -> Format:
    if kind := format_in(head_of(files, file)):
        return kind
    raise ArchiveError(
        "is neither zip nor tar (plain, gzip, zstd, bzip2 or xz), nor a SquashFS image. "
        "If it is a part of one, give a glob of all the parts"
        if file.size
        else "is empty"
    )


def as_failure(name: str, error: ArchiveError | TransferError) -> CannotCacheError:
    if isinstance(error, SourceError):
        return CannotCacheError(f"{name} cannot be read: {error.cause}")
    what = error if isinstance(error, ArchiveError) else "is changing: wait until it is complete"
    return CannotCacheError(f"{name} {what}")


def check_first_archive(url: str) -> None:
    files = files_at(url)
    if not (names := files.names()):
        lack = "is a directory, not an archive" if os.path.isdir(url) else "matches no file"
        raise UsageError(f"{url} {lack}")
    try:
        format_of(files, files.describe(names[0]))
    except (ArchiveError, TransferError) as error:
        raise as_failure(names[0], error) from None
