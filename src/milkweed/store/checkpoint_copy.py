"""The copy of a file that the job itself has written. It has no record, and ends with the job."""

import ctypes
import errno
import os
import threading
from collections.abc import Callable

from milkweed.abi import pump
from milkweed.abi.layout import CHUNK_SIZE, COPY_NAME_SIZE, Entry
from milkweed.base.threads import KeyedLock
from milkweed.catalog import cost_of
from milkweed.sources import Identity
from milkweed.store.tier import OpenTier


class CheckpointCopy:
    """Shims find it by name, once it is whole: see native/shim/checkpoints.c."""

    def __init__(self, file: Identity, tier: OpenTier) -> None:
        self.file, self._tier, self.cost = file, tier, int(cost_of(file.size))
        self.chunks = range(-(-file.size // CHUNK_SIZE))
        version = Entry(ino=file.ino, size=file.size, mtime=file.mtime, ctime=file.ctime)
        buffer = ctypes.create_string_buffer(COPY_NAME_SIZE)
        self._final_name: str = pump.name_of_checkpoint(version, buffer).decode()
        self._name = f"{self._final_name}.part"
        self._checksums: dict[int, int] = {}  # of the chunks that are here
        self._is_deleted = False
        self._writing, self._lock = KeyedLock(), threading.Lock()
        if not tier.reserve(self.cost):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        try:
            os.close(tier.directory.open(self._name, os.O_RDWR | os.O_CREAT | os.O_TRUNC))
        except OSError:
            tier.release(self.cost)
            raise

    def has(self, chunk: int) -> bool:
        return chunk in self._checksums

    def size_of(self, chunk: int) -> int:
        return min(CHUNK_SIZE, self.file.size - chunk * CHUNK_SIZE)

    def fill(self, chunk: int, write: Callable[[int, int], int]) -> None:
        with self._writing(chunk):
            if not self.has(chunk):
                with open(self._open(os.O_RDWR), "r+b", buffering=0) as file:
                    self._checksums[chunk] = write(file.fileno(), chunk * CHUNK_SIZE)

    def read(self, chunk: int) -> tuple[bytes, int]:
        """With the checksum that it came with."""
        with open(self._open(os.O_RDONLY), "rb", buffering=0) as file:
            content = os.pread(file.fileno(), self.size_of(chunk), chunk * CHUNK_SIZE)
        return content, self._checksums[chunk]

    def _open(self, flags: int) -> int:
        with self._lock:
            self._check_that_it_exists()
            return self._tier.directory.open(self._name, flags)

    def _check_that_it_exists(self) -> None:
        """A new copy of the same version has the same name, but not the same chunks."""
        if self._is_deleted:
            raise OSError(errno.ENOENT, os.strerror(errno.ENOENT))

    def publish(self) -> None:
        """Once all chunks are here. Any later write to it would spoil its mtime of 0."""
        at = self._tier.directory.descriptor
        with self._lock:
            self._check_that_it_exists()
            if self._name != self._final_name:
                os.utime(self._name, ns=(0, 0), dir_fd=at)
                os.rename(self._name, self._final_name, src_dir_fd=at, dst_dir_fd=at)
                self._name = self._final_name

    def delete(self) -> None:
        with self._lock:
            self._is_deleted = True
            self._tier.directory.unlink(self._name)
            self._tier.release(self.cost)
