"""Times reads of the source and of a cache's disk, with the page cache kept out of it."""

import itertools
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO

from milkweed.abi import pump
from milkweed.abi.settings import Dataset
from milkweed.errors import MilkweedError
from milkweed.sources import Filter, Identity
from milkweed.sources.combined import Sources
from milkweed.sources.tree import Tree
from milkweed.sources.virtual import virtual_files

BLOCK = 4 << 20
SECONDS_A_SIZE = 0.5
SAMPLE_FILES = 20_000

Timer = Callable[[int], float]  # It reads that many bytes, and returns the seconds that it took.
Read = Callable[[int], int]  # It reads up to that many bytes of one file, and returns how many.
_buffer = memoryview(bytearray(BLOCK))


class TooSlowError(Exception):
    """So many files would have to be read that the size is given up."""


def median_seconds(timer: Timer, size: int) -> float:
    times, deadline = [timer(size)], time.monotonic() + SECONDS_A_SIZE
    while time.monotonic() < deadline and len(times) < 100:
        times.append(timer(size))
    return statistics.median(times)


def forget(descriptor: int) -> None:
    """Drops the file's pages from the page cache."""
    with suppress(OSError):
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


def read_up_to(descriptor: int, size: int) -> int:
    done = 0
    while done < size and (got := os.preadv(descriptor, [_buffer[: size - done]], done)):
        done += got
    return done


def _files_below(root: Path, chosen: Filter) -> Iterator[Path]:
    """Yields the chosen files. Unlike a scan it can stop early, so every node can take a sample."""
    if root.is_file():
        yield root
    for folder, folders, files in os.walk(root, followlinks=True):
        parts = Path(folder).relative_to(root).parts
        for names, may_hold in ((folders, True), (files, False)):
            wanted = chosen.choose(parts, [*map(os.fsencode, names)], [may_hold] * len(names))
            names[:] = itertools.compress(names, wanted)
        yield from (Path(folder, name) for name in files)


def directory_reads(datasets: Sequence[Dataset], chosen: Filter) -> list[Read]:
    def read(path: Path, size: int) -> int:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as file:
            forget(file.fileno())
            return read_up_to(file.fileno(), size)

    paths = (path for dataset in datasets for path in _files_below(dataset.path, chosen))
    return [partial(read, path) for path in itertools.islice(paths, SAMPLE_FILES)]


def virtual_reads(tree: Tree, sources: Sources) -> list[Read]:
    """Returns a read for each file, which fetches it alone, as a program's own client would."""

    def read(file: Identity, size: int) -> int:
        with open(pump.checked(pump.create_nameless()), "wb") as into:
            sources.of(file.path).read(file, 0, size := min(size, file.size), into.fileno())
        return size

    return [partial(read, file) for file in itertools.islice(virtual_files(tree), SAMPLE_FILES)]


def source_timer(sample: list[Read], where: Path, node: int, nodes: int, needed: int) -> Timer:
    """Returns a timer that reads the sample's files in turn.

    A read larger than a file goes on into the next ones, and pays for opening them. If that takes
    seconds, the timer raises TooSlowError, unless the size is the `needed` one.
    """
    start = len(sample) * node // nodes
    reads = itertools.cycle(sample[start:] + sample[:start])

    def timer(size: int) -> float:
        wanted, seconds, useless = size, 0.0, 0
        while size > 0:
            if wanted != needed and seconds > 4 * SECONDS_A_SIZE:
                raise TooSlowError
            if useless >= len(sample):
                raise MilkweedError(f"found no file to read in {where}")
            useless += 1
            with suppress(OSError):
                started = time.perf_counter()
                if got := next(reads)(size):
                    size, useless = size - got, 0
                seconds += time.perf_counter() - started
        return seconds

    return timer


def scratch_file(directory: Path, size: int) -> IO[bytes]:
    """Returns a file of noise. It has no name, so nothing is left behind, even by kill -9."""
    directory = next(path for path in (directory, *directory.parents) if path.exists())
    file = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115
    fill(file, size)
    os.fsync(file.fileno())
    return file


def fill(file: IO[bytes], size: int) -> None:
    noise = os.urandom(BLOCK)
    for start in range(0, size, BLOCK):
        file.write(noise[: size - start])
    file.flush()


def tier_timer(file: IO[bytes]) -> Timer:
    def timer(size: int) -> float:
        forget(file.fileno())
        started = time.perf_counter()
        read_up_to(file.fileno(), size)
        return time.perf_counter() - started

    return timer
