"""Lists, identifies and reads files."""

import ctypes
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from milkweed.abi import pump
from milkweed.abi.layout import CHUNK_SIZE, Entry
from milkweed.abi.settings import Dataset
from milkweed.abi.transfer_errors import TransferError
from milkweed.base.threads import Workers
from milkweed.sources.directory.scan import Scanner
from milkweed.sources.filters import Filter
from milkweed.sources.interface import END_SIZE, Identity
from milkweed.sources.tree import Tree

PARALLEL_RANGES, SMALLEST_RANGE = 16, 1 << 20


class DirectorySource:
    """The source of all of the job's directories, since links may lead from one into another."""

    is_virtual = False

    def __init__(self, datasets: Sequence[Dataset], mounts: Sequence[Path] = ()) -> None:
        self._datasets, self._mounts = datasets, mounts
        self._workers = Workers(PARALLEL_RANGES)

    def scanner(self, tree: Tree, chosen: Filter, off_limits: Sequence[Path]) -> Scanner:
        roots = [dataset.path for dataset in self._datasets if not dataset.is_virtual]
        mount_points = [dataset.path for dataset in self._datasets if dataset.is_virtual]
        return Scanner(tree, chosen, off_limits, [*roots, *self._mounts], mount_points)

    def list(self, tree: Tree, chosen: Filter, off_limits: Sequence[Path]) -> Sequence[str]:
        """Lists only the way to each virtual dataset. The others are left to `scanner`."""
        points = [os.fsencode(dataset.path) for dataset in self._datasets if dataset.is_virtual]
        self.scanner(tree, chosen, off_limits).scan(points)
        return ()

    def identify(self, path: bytes) -> Identity | None:
        pump.count_own_calls(1)
        timer = pump.begin_source_call(0)
        try:
            now = os.lstat(path)
        except OSError:
            return None
        finally:
            pump.end_source_call(timer)
        return Identity(
            path, now.st_size, now.st_mode, now.st_ino, now.st_mtime_ns, now.st_ctime_ns
        )

    def read(
        self,
        file: Identity,
        start: int,
        size: int,
        to: int,
        at: int = 0,
        on_ends: Callable[[], None] | None = None,
    ) -> int:
        expected = Entry(
            size=file.size, mode=file.mode, ino=file.ino, mtime=file.mtime, ctime=file.ctime
        )
        expected.uid = os.geteuid()  # it may be ours, so the pump tries to keep its access time
        if size > CHUNK_SIZE:
            return self._read_in_parallel(file.path, expected, start, size, to, at, on_ends)
        checksum = ctypes.c_uint64()
        pump.raise_for(
            pump.copy_from_source(file.path, expected, start, size, to, at, ctypes.byref(checksum))
        )
        return checksum.value

    def _read_in_parallel(
        self,
        path: bytes,
        expected: Entry,
        start: int,
        size: int,
        to: int,
        at: int,
        on_ends: Callable[[], None] | None,
    ) -> int:
        source = pump.open_source(path, expected, start, size)
        if source < 0:
            raise TransferError(-source)

        # Small ranges keep all threads on one shard, so that its reader gets it sooner.
        stride = SMALLEST_RANGE if size < PARALLEL_RANGES * CHUNK_SIZE else CHUNK_SIZE

        def copy(part: range) -> None:
            places = start + part.start, len(part), to, at + part.start
            pump.raise_for(pump.copy_source_range(source, *places, patience))

        try:
            patience = pump.patience_for(expected.size, os.fstat(source).st_blocks)
            rest = range(size)
            if on_ends:
                # The rest stays aligned, as the source's own blocks are.
                tail = (size - END_SIZE) // SMALLEST_RANGE * SMALLEST_RANGE
                self._workers.map(copy, [rest[:END_SIZE], rest[tail:]], priority=-1)
                pump.raise_for(pump.check_source(expected, source))
                on_ends()
                rest = rest[END_SIZE:tail]
            strides = (
                range(max(cut, rest.start), min(cut + stride, rest.stop))
                for cut in range(0, size, stride)
            )
            self._workers.map(copy, filter(None, strides))
            pump.raise_for(pump.check_source(expected, source))
        finally:
            os.close(source)
        return pump.checksum_of_file(to, size, at)
