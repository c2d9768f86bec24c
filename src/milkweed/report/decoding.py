"""Turns the slots of calls.bin files into columns, keeping whatever is sound."""

import ctypes
import errno
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import polars as pl

from milkweed.errors import UsageError
from milkweed.report.model import EVENT_SCHEMA
from milkweed.tracing.format import layout
from milkweed.tracing.format.layout import BLOCK_BYTES, SLOT_BYTES, Header
from milkweed.tracing.format.manifest import LATEST, Manifest, as_text

Array = npt.NDArray[Any]
RECORD = np.dtype(layout.Record)
PIECE_BYTES = 2048 * BLOCK_BYTES
TEXT_BYTES = SLOT_BYTES - 1
LAST_SLOT = (1 << 32) - 1  # A record has 32 bits for the slot of its name.
UNNAMED = b"(name lost)"
SLACK = 3600 * 10**9  # A process may outlive the command, and a clock may be set.
LONGEST_RUN = 365 * 86400 * 10**9


def refuse_newer(version: int, path: Path) -> None:
    if version > layout.VERSION:
        raise UsageError(
            f"{path} has trace format {version}, and this milkweed reads {layout.VERSION}: upgrade"
        )


class Decoder:
    """Collects the parts of one trace into one table, with one list of paths."""

    def __init__(self, files: list[Path]) -> None:
        # Pages that stay untouched cost nothing, so this is cheaper than growing or joining.
        most = sum(size for path in files for _, size in _pieces(path)) // SLOT_BYTES
        empty = pl.DataFrame(schema=EVENT_SCHEMA)
        self._columns = {
            name: np.empty(most, empty[name].to_numpy().dtype) for name in EVENT_SCHEMA
        }
        self._count = self._openings = 0
        self._files: dict[bytes, int] = {}
        self.warnings: list[str] = []

    def add(self, path: Path, part: int, manifest: Manifest) -> None:
        first = self._count
        name_slots: list[Array] = [np.empty(0, np.int64)]
        name_files: list[Array] = [np.empty(0, np.uint32)]
        damaged = 0
        with path.open("rb") as file:
            header = self._checked(_header(path), path, manifest)
            for at, size in _pieces(path):
                # The file may have grown since the columns were sized.
                room = (len(self._columns["call"]) - self._count) * SLOT_BYTES
                piece = os.pread(file.fileno(), min(size, room), at)
                slots = np.frombuffer(piece, np.uint8, len(piece) // SLOT_BYTES * SLOT_BYTES)
                slots = slots.reshape(-1, SLOT_BYTES)
                starts, files = self._read_names(slots)
                name_slots.append(starts + at // SLOT_BYTES)
                name_files.append(files)
                damaged += self._read_records(slots, header.clock_offset, manifest)
        self._columns["part"][first : self._count] = part
        damaged += self._attach_names(first, np.concatenate(name_slots), np.concatenate(name_files))
        if damaged:
            self.warnings.append(f"{path} is damaged: {damaged:,} records are lost or unnamed")

    def finish(self) -> tuple[pl.DataFrame, pl.Series]:
        events = pl.DataFrame({name: data[: self._count] for name, data in self._columns.items()})
        return events, pl.Series("path", (as_text(name) for name in self._files), pl.String)

    def _checked(self, header: Header | None, path: Path, manifest: Manifest) -> Header:
        if header is None:
            self.warnings.append(f"{path} is damaged: its header is unreadable")
            return Header(clock_offset=manifest.clock_offset)
        refuse_newer(header.version, path)
        header.clock_offset = manifest.clock_offset or header.clock_offset
        if path.stat().st_size < min(header.next_block, header.block_limit) * BLOCK_BYTES:
            self.warnings.append(f"{path} is cut short: its last calls are missing")
        for count, reason in [
            (header.dropped_at_limit, "the trace reached its size limit"),
            (header.dropped_for_room, "there was no room for the buffer"),
        ]:
            if count:
                self.warnings.append(f"{count:,} calls on {manifest.node} were dropped: {reason}")
        return header

    def _read_names(self, slots: Array) -> tuple[Array, Array]:
        """Returns the slot at which each name begins, and the number of its file."""
        tags = slots[:, 0]
        rows = np.flatnonzero((tags == layout.TAG_NAME) | (tags == layout.TAG_NAME_GOES_ON))
        text = slots[rows, 1:].tobytes()
        firsts = np.flatnonzero(tags[rows] == layout.TAG_NAME)
        # A name that has lost its NUL ends where the next begins, or when it would fill a block.
        starts = firsts * TEXT_BYTES
        ends = np.minimum(np.append(starts[1:], len(text))[: len(starts)], starts + BLOCK_BYTES)
        known = self._files
        files = [
            known.setdefault(text[start:end].partition(b"\0")[0], len(known))
            for start, end in zip(starts.tolist(), ends.tolist(), strict=True)
        ]
        return rows[firsts], np.array(files, np.uint32)

    def _read_records(self, slots: Array, clock_offset: int, manifest: Manifest) -> int:
        """Adds the sound records to the columns, and returns how many were damaged."""
        tags = slots[:, 0]
        records = slots.view(RECORD)[:, 0][
            ~np.isin(tags, [0, layout.TAG_NAME, layout.TAG_NAME_GOES_ON])
        ]
        records["start"] += clock_offset
        sound = records[_is_sound(records, manifest)]
        rows = slice(self._count, self._count + len(sound))
        for name in RECORD.names or ():
            self._columns["opening" if name == "name" else name][rows] = sound[name]
        self._count += len(sound)
        return len(records) - len(sound)

    def _attach_names(self, first: int, slots: Array, files: Array) -> int:
        """Gives each record its file, and returns how many have lost their name.

        This is done last, because a record may come before its name, in another thread's block.
        """
        rows = slice(first, self._count)
        wanted = self._columns["opening"][rows]
        slots = np.append(slots, LAST_SLOT).astype(np.uint32)
        found = np.searchsorted(slots, wanted)
        lost = (slots[found] != wanted) | (wanted == LAST_SLOT)
        found[lost] = len(files)
        unnamed = self._files.setdefault(UNNAMED, len(self._files)) if lost.any() else 0
        self._columns["file"][rows] = np.append(files, np.uint32(unnamed))[found]
        self._columns["opening"][rows] = found + self._openings
        self._openings += len(slots)
        return int(lost.sum())


def _header(path: Path) -> Header | None:
    header = Header()
    with path.open("rb") as file:
        whole = file.readinto(header) == ctypes.sizeof(Header)
    if not whole or header.magic != layout.MAGIC:
        return None
    ordered = 0 < header.first_block <= min(header.next_block, header.block_limit) < 1 << 32
    return header if ordered or header.version > layout.VERSION else None


def _pieces(path: Path) -> Iterator[tuple[int, int]]:
    """Yields the start and size of each stretch with data. An unmoved buffer is mostly a hole."""
    header, end = _header(path), min(path.stat().st_size, LAST_SLOT * SLOT_BYTES)
    at = (header.first_block if header else 1) * BLOCK_BYTES
    end = min(end, header.next_block * BLOCK_BYTES) if header else end
    with path.open("rb", buffering=0) as file:
        while at < end:
            try:
                at = file.seek(at, os.SEEK_DATA) // BLOCK_BYTES * BLOCK_BYTES
                hole = -(-file.seek(file.tell(), os.SEEK_HOLE) // BLOCK_BYTES) * BLOCK_BYTES
            except OSError as error:
                if error.errno == errno.ENXIO:
                    return
                hole = end  # This file system does not say where its holes are.
            if (size := min(hole, end, at + PIECE_BYTES) - at) <= 0:
                return
            yield at, size
            at += size


def _is_sound(records: Array, manifest: Manifest) -> Array:
    start, duration, result = records["start"], records["duration"], records["result"]
    earliest = manifest.started or (int(np.median(start)) - LONGEST_RUN if len(start) else 0)
    latest = manifest.ended or earliest + 2 * LONGEST_RUN
    earliest, latest = (min(max(time, 0), LATEST) for time in (earliest - SLACK, latest + SLACK))
    moves_bytes = np.isin(records["call"], layout.READS + layout.WRITES)
    sound: Array = (
        np.isin(records["call"], list(layout.CALLS.values()))
        & np.isin(records["origin"], list(layout.ORIGINS.values()))
        & (start > earliest)
        & (start < latest)
        & (duration >= 0)
        & (duration < latest - start)
        & (
            ~moves_bytes
            | (result < 0)
            | (result.view(np.uint64) <= records["size"].view(np.uint64))
        )
    )
    return sound
