"""Reads sdlprof's logs, as JSON lines or as text.

They have no durations, threads or read offsets, and name files only when these are opened, so the
descriptors are followed here. sdlprof does not escape paths, so a line that is not JSON is matched
by its shape.
"""

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import polars as pl

from milkweed.errors import UsageError
from milkweed.report.model import EVENT_SCHEMA, Trace, name_of
from milkweed.tracing.format.layout import CALLS, NO_RANK, PROTECTION_SHIFT, VERSION
from milkweed.tracing.format.manifest import LATEST, Manifest, as_text

Fields = dict[str, Any]
LOG_NAME = re.compile(r"log_(.+?)_(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun)_.*", re.DOTALL)
ROWS_AT_ONCE = 100_000
LONGEST_ENTRY = 1 << 16  # This many bytes are enough for the two paths that a call may have.
FAILED = -5  # The log has -1 and no errno, so a failure counts as EIO.

# Each call that milkweed traces too has its fields, in order, and its form as text.
TRANSFER = "fd counter result", "{call}({fd}, {counter}, ...,{result})"
PLACED = "fd counter offset result", "{call}({fd}, {counter}, {offset}, ...,{result})"
XATTR = (
    "pathname name value size result",
    "{call}({pathname}, {name},{value}, {size}, ..., {result})",
)
FORMS = {
    "open": ("path result", "{call}({path}) = {result}"),
    "creat": ("path result", "{call}({path}, {result})"),
    "read": TRANSFER,
    "write": TRANSFER,
    "pread": PLACED,
    "pwrite": PLACED,
    "close": ("fd result", "{call}({fd}) = {result}"),
    "mmap": (
        "addr length prot flags fd offset",
        "{call}({addr}, {length}, {prot}, {flags}, {fd}, {offset})",
    ),
    "munmap": ("addr length result", "{call}({addr}, {length}, ...,{result})"),
    "fopen": ("pathname", "{call}({pathname})"),
    "getxattr": XATTR,
    "setxattr": XATTR,
    "listxattr": ("pathname size result", "{call}({pathname}, {size}, ..., {result})"),
}
# Only a path may hold commas: with more such fields in a line, matching it could take hours.
TEXT_FIELDS = {"call": r"\w+", "path": ".*", "pathname": ".*"}
TEXT_FIELDS |= dict.fromkeys(["addr", "name", "value"], "[^,]*")
TEXT_LINE = re.compile(r"\[(\d+)\] ((\w+)\(.*)\. PID= (\d+)", re.DOTALL)
BEGINS_EVENT = re.compile(rb'\[\d+\] \w+\(|\{\s*"sys_call_name"')
UNESCAPED = re.compile(
    r'\A(?>(.*?"path(?:name)?"\s*:\s*)")(.*?)"(?=\s*,\s*"(?:result|pid|name|size)")', re.S
)


def find_logs(directory: Path) -> list[Path]:
    logs = [*directory.glob("log_*.json"), *directory.glob("log_*.txt")]
    return sorted(filter(Path.is_file, logs))


def read_logs(place: Path, logs: list[Path]) -> Trace:
    follower, parts, warnings = _Follower(), [], []
    for log in logs:
        named = LOG_NAME.fullmatch(as_text(os.fsencode(log.name)))
        parts.append(Manifest(VERSION, node=named[1] if named else "unknown", everywhere=True))
        unreadable = 0
        for entry in _entries(log):
            try:
                follower.follow(len(parts) - 1, _parse(entry))
            except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
                unreadable += 1
        if unreadable:
            warnings.append(f"{log} is damaged: {unreadable:,} lines are unreadable")
    events = follower.events()
    if events.is_empty():
        raise UsageError(f"{place} is neither a trace's directory nor a log of sdlprof's")
    paths = pl.Series("path", list(follower.files), pl.String)
    return Trace(name_of(place), events, paths, parts, warnings=warnings, timed=False)


def _entries(log: Path) -> Iterator[str]:
    """Yields the log's lines, rejoined where a name with a newline in it has split one."""
    entry = bytearray()
    with log.open("rb") as file:
        while line := file.readline(LONGEST_ENTRY):
            complete = re.search(rb"(PID= \d+|\d\s*\})\s*$", entry[-40:])
            if entry and (complete or BEGINS_EVENT.match(line) or len(entry) >= LONGEST_ENTRY):
                yield as_text(bytes(entry)).strip()
                entry.clear()
            entry += line if entry else line.lstrip()
    if entry:
        yield as_text(bytes(entry)).strip()


def _family(call: str) -> str:
    if attribute := re.fullmatch(r"[lf]?((?:get|set|list)xattr)", call):
        return attribute[1]
    return "open" if call == "openat" else call.removesuffix("64")


def _text_pattern(form: str) -> re.Pattern[str]:
    def group(field: re.Match[str]) -> str:
        return f"(?P<{field[1]}>{TEXT_FIELDS.get(field[1], '-?[0-9]+')})"

    pattern = re.sub(r"\\\{(\w+)\\\}", group, re.escape(form))
    return re.compile(pattern, re.DOTALL)


TEXT_PATTERNS = {call: _text_pattern(form) for call, (_, form) in FORMS.items()}


def _parse(entry: str) -> Fields:
    if entry.startswith("{"):
        try:
            return dict(json.loads(entry))
        except ValueError:
            return dict(json.loads(UNESCAPED.sub(lambda m: m[1] + json.dumps(m[2]), entry)))
    if not (line := TEXT_LINE.fullmatch(entry)):
        raise ValueError(entry)
    fields: Fields = {"sys_call_name": line[3], "timestamp": line[1], "pid": line[4], "text": True}
    if pattern := TEXT_PATTERNS.get(_family(line[3])):
        if not (body := pattern.fullmatch(line[2])):
            raise ValueError(entry)
        fields |= body.groupdict()
    return fields


class _Opening:
    def __init__(self, file: int, number: int) -> None:
        self.file, self.number, self.position = file, number, 0


class _Follower:
    """Turns a log's calls into events, by keeping track of what each descriptor is open on."""

    def __init__(self) -> None:
        self.files: dict[str, int] = {}
        self._open: dict[tuple[int, int], dict[int, _Opening]] = defaultdict(dict)
        self._openings = 0
        self._rows: list[tuple[int, ...]] = []
        self._frames = [pl.DataFrame(schema=EVENT_SCHEMA)]

    def events(self) -> pl.DataFrame:
        self._flush()
        return pl.concat(self._frames)

    def follow(self, part: int, fields: Fields) -> None:
        name = str(fields["sys_call_name"])
        call = _family(name)
        if call not in FORMS or call == "munmap":  # No munmap can be matched with its mmap.
            return
        if name == "pwrite" and "text" in fields:  # The text format writes pread as pwrite.
            call = "pread"
        process, result = int(fields["pid"]), int(fields.get("result", 0))
        descriptors = self._open[part, process]
        path, descriptor = fields.get("path", fields.get("pathname")), int(fields.get("fd", -1))
        if name.startswith("f") and "xattr" in call and str(path).isdecimal():
            path, descriptor = None, int(str(path))
        opening = descriptors.get(descriptor) if path is None else self._name(str(path))
        if opening is None:  # This is a socket, a pipe, or a file from fopen.
            return
        offset = int(fields.get("offset", -1))
        if call in ("open", "creat"):
            call, descriptor = "open", result
            if result >= 0:
                descriptors[descriptor] = opening
        elif call == "close":
            descriptors.pop(descriptor, None)
        elif call in ("read", "write"):
            offset = opening.position
            opening.position += max(result, 0)
        flags = int(fields.get("flags", 0)) | int(fields.get("prot", 0)) << PROTECTION_SHIFT
        size = int(fields.get("counter") or fields.get("length") or fields.get("size") or 0)
        who = (part, opening.file, opening.number, CALLS[call], 0, NO_RANK, process, process)
        when = (int(fields["timestamp"]) * 1000, 0)
        what = (offset, size, result if result >= 0 else FAILED, descriptor, flags)
        fit_64_bits = max(map(abs, what)) < 1 << 63
        fit_32_bits = max(abs(descriptor), process, flags) < 1 << 31 and min(process, flags) >= 0
        if not (0 < when[0] < LATEST and fit_64_bits and fit_32_bits):
            raise ValueError("a number is out of range")
        self._rows.append((*who, *when, *what))
        if len(self._rows) == ROWS_AT_ONCE:
            self._flush()

    def _name(self, path: str) -> _Opening:
        self._openings += 1
        path = as_text(path.encode(errors="backslashreplace"))
        return _Opening(self.files.setdefault(path, len(self.files)), self._openings - 1)

    def _flush(self) -> None:
        self._frames.append(pl.DataFrame(self._rows, EVENT_SCHEMA, orient="row"))
        self._rows = []
