"""Prepares a buffer on the node's disk for the tracer, and moves it into the trace afterwards."""

import ctypes
import errno
import fcntl
import os
import resource
import shutil
import sys
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

import msgspec

from milkweed.abi.libraries import library, preloadable, preloaded
from milkweed.abi.settings import Settings
from milkweed.base.clock import monotonic_ns
from milkweed.base.console import say
from milkweed.base.files import publish
from milkweed.base.sizes import format_size
from milkweed.errors import MilkweedError, UsageError
from milkweed.tracing.format.layout import BLOCK_BYTES, MAGIC, VERSION, Header
from milkweed.tracing.format.manifest import (
    CALLS_FILE,
    MANIFEST,
    SAMPLES_FILE,
    AgentReads,
    Manifest,
    Root,
    as_text,
)
from milkweed.tracing.record.sampling import Sampler
from milkweed.tracing.record.settings import TraceSettings

SHARE_OF_ROOM = 0.5  # The job may need the disk too.
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
SET_FLAGS, NO_COPY_ON_WRITE = 0x40086602, 0x00800000  # These are FS_IOC_SETFLAGS and FS_NOCOW_FL.


class _NoPlaceError(Exception):
    """None of the default places takes the buffer."""


class Recording:
    """Records one command. A lack of room costs records and a warning, never the job.

    Unless the user named a place, the buffer goes to the first of `disks` that takes it.
    """

    def __init__(
        self,
        settings: Settings,
        directory: Path,
        wanted: TraceSettings,
        disks: Sequence[Path] = (),
        *,
        cached: bool = True,
    ) -> None:
        self._settings, self._directory = settings, directory
        self._wanted, self._disks = wanted, disks
        self._tracer = library("tracer")
        first_tier = str(settings.tiers[0].path) if settings.tiers else ""
        host, node = os.uname().nodename, wanted.node
        self._manifest = Manifest(
            version=VERSION,
            node=_text(node or host),
            first_tier=_text(first_tier) if cached and not node else "",
            host=host,
            datasets=[Root(_text(root), _text(os.path.realpath(root))) for root in settings.roots],
            everywhere=wanted.everywhere,
            cache_bytes=sum(tier.size for tier in settings.tiers) if cached else None,
            window_bytes=settings.memory,
            started=time.time_ns(),  # The wait for the agent to start is part of the run.
        )
        self._buffer: Path | None = None

    def __enter__(self) -> Self:
        try:
            self._directory.mkdir(parents=True, exist_ok=True)
            self._buffer = self._place_buffer()
            self._start(self._buffer)
        except _NoPlaceError as error:
            self._go_untraced(str(error))
        except OSError as error:
            if self._buffer:
                shutil.rmtree(self._buffer, ignore_errors=True)
                self._buffer = None
            reason = f"{error.filename or self._directory}: {error.strerror}"
            if error.errno not in NO_ROOM:
                raise UsageError(f"cannot record a trace in {reason}") from None
            self._go_untraced(reason)
        return self

    def _go_untraced(self, reason: str) -> None:
        if self._settings.strict:
            raise MilkweedError(f"cannot trace: {reason} (not starting, because of --strict)")
        say(f"the command runs untraced: {reason}")

    def environment(self, base: Mapping[str, str]) -> dict[str, str]:
        if not self._buffer:
            return {}
        others = [entry for entry in preloaded(base) if Path(entry).name != self._tracer.name]
        return {
            "LD_PRELOAD": ":".join([str(self._preload), *others]),
            "MILKWEED_TRACE_FILE": str(self._buffer / CALLS_FILE),
        }

    def __exit__(self, *_: object) -> None:
        if not self._buffer:
            return
        self._sampler.stop()
        try:
            header = self._move(self._buffer)
        except OSError as error:
            where = f"{self._manifest.host}:{self._buffer}"
            say(f"cannot write {self._part}: {error.strerror}; its records remain in {where}")
            return
        shutil.rmtree(self._buffer, ignore_errors=True)
        if header.dropped_at_limit:
            say(
                f"the trace lacks {header.dropped_at_limit:,} calls: it reached its limit of "
                f"{format_size(header.block_limit * BLOCK_BYTES)}"
            )
        if header.dropped_for_room:
            disk = self._buffer.parent
            say(f"the trace lacks {header.dropped_for_room:,} calls: no room in {disk}")
        if header.next_block == header.first_block and not self._settings.quiet:
            say("nothing was traced: the command touched no dataset, or is linked statically")

    def add_agent_reads(self, agent: int, size: int) -> None:
        """Records what the agent has fetched. Call it last: the agent reads on for other nodes."""
        self._manifest.agent_reads = AgentReads(agent, size)
        if self._buffer:
            with suppress(OSError):  # The report will say that the count is missing.
                self._describe()

    def _place_buffer(self) -> Path:
        """Returns the new buffer's directory. Raises OSError only for a place that the user named."""
        if self._wanted.buffer:
            return self._buffer_in(self._wanted.buffer)
        reasons = []
        for disk in dict.fromkeys([*self._disks, *_temporary_directory()]):
            try:
                return self._buffer_in(disk)
            except OSError as error:
                reasons.append(f"{disk}: {error.strerror}")
        raise _NoPlaceError("; ".join(reasons) or "no local directory is writable")

    def _buffer_in(self, disk: Path) -> Path:
        disk.mkdir(parents=True, exist_ok=True)
        buffer = Path(tempfile.mkdtemp(prefix="milkweed-trace-", dir=disk.absolute()))
        self._manifest.buffer = _text(buffer)
        self._manifest.clock_offset = time.time_ns() - monotonic_ns()
        try:
            self._create(buffer / CALLS_FILE)
            self._preload = preloadable(self._tracer, buffer)
        except OSError as error:
            shutil.rmtree(buffer, ignore_errors=True)
            raise OSError(error.errno, error.strerror, str(disk)) from None
        return buffer

    def _start(self, buffer: Path) -> None:
        self._part = self._directory / f"{self._manifest.host}-{os.urandom(6).hex()}"
        self._part.mkdir()
        self._describe()
        self._sampler = Sampler(buffer / SAMPLES_FILE)
        self._sampler.start()

    def _create(self, path: Path) -> None:
        roots = _listed(self._settings.roots)
        roots += _listed(tier.path for tier in self._settings.tiers)
        first_block = (ctypes.sizeof(Header) + len(roots)) // BLOCK_BYTES + 1
        limit = min(self._wanted.limit, int(shutil.disk_usage(path.parent).free * SHARE_OF_ROOM))
        if (allowed := resource.getrlimit(resource.RLIMIT_FSIZE)[0]) != resource.RLIM_INFINITY:
            limit = min(limit, allowed)
        header = Header(
            magic=MAGIC,
            version=VERSION,
            everywhere=self._manifest.everywhere,
            first_block=first_block,
            next_block=first_block,
            block_limit=max(limit // BLOCK_BYTES, first_block),
            clock_offset=self._manifest.clock_offset,
        )
        with path.open("xb") as file:
            # On a full Btrfs, a store to a page that was already written would raise SIGBUS.
            with suppress(OSError):
                fcntl.ioctl(file, SET_FLAGS, NO_COPY_ON_WRITE.to_bytes(8, sys.byteorder))
            file.write((bytes(header) + roots).ljust(first_block * BLOCK_BYTES, b"\0"))
            file.truncate(header.block_limit * BLOCK_BYTES)

    def _describe(self) -> None:
        content = msgspec.json.format(msgspec.json.encode(self._manifest)) + b"\n"
        publish(self._part / MANIFEST, content, mode=0o666)

    def _move(self, buffer: Path) -> Header:
        """Puts the records into the trace, and returns their header.

        They are copied, since a process that outlives the command may still have the buffer mapped.
        """
        with (buffer / CALLS_FILE).open("rb") as old, (self._part / CALLS_FILE).open("wb") as new:
            header = Header()
            old.readinto(header)
            new.write(header)
            left = min(header.next_block, header.block_limit) * BLOCK_BYTES - old.tell()
            while left > 0 and (piece := old.read(min(left, 4 << 20))):
                left -= new.write(piece)
        with suppress(FileNotFoundError):
            shutil.copyfile(buffer / SAMPLES_FILE, self._part / SAMPLES_FILE)
        self._manifest.ended = time.time_ns()
        self._describe()
        return header


def _temporary_directory() -> list[Path]:
    try:
        return [Path(tempfile.gettempdir())]
    except OSError:
        return []


def _listed(paths: Iterable[Path]) -> bytes:
    spellings = {spelling for path in paths for spelling in (path, Path(os.path.realpath(path)))}
    return b"".join(os.fsencode(path) + b"\0" for path in sorted(spellings)) + b"\0"


def _text(name: str | Path) -> str:
    return as_text(os.fsencode(name))
