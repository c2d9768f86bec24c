"""Writes a trace in other tools' formats."""

import json
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

import polars as pl
from polars import col

from milkweed.base.console import printable
from milkweed.report import sdlprof
from milkweed.report.model import TIER_OF_ORIGIN, TIERS, Trace
from milkweed.tracing.format.layout import (
    CALL_NAMES,
    CALLS,
    NO_RANK,
    ORIGINS,
    PROTECTION_SHIFT,
    VERSION,
)

ROWS_AT_ONCE = 250_000
LONGEST_HOST = 200  # The host's name must fit into a file's name.
TIER_NAMES = {code: TIER_OF_ORIGIN[name] for name, code in ORIGINS.items()}

# sdlprof's own lines for fopen have no descriptor, and it has none for fread. So that the reads can
# be followed, stdio is written as the plain calls. Its text has pread under the name pread64 only.
AS_SDLPROF = {
    "open": "open",
    "fopen": "open",
    "close": "close",
    "fclose": "close",
    "read": "read",
    "fread": "read",
    "sendfile": "read",
    "pread": "pread64",
    "write": "write",
    "fwrite": "write",
    "pwrite": "pwrite64",
    "mmap": "mmap",
    "munmap": "munmap",
    "getxattr": "getxattr",
    "setxattr": "setxattr",
    "listxattr": "listxattr",
}


def _named(trace: Trace, events: pl.DataFrame) -> pl.LazyFrame:
    node = pl.Series(trace.nodes, dtype=pl.String).gather(trace.node_of_part)
    return events.lazy().with_columns(
        node=pl.lit(node).gather(col("part")),
        path=pl.lit(trace.paths).gather(col("file")),
        call=col("call").replace_strict(CALL_NAMES, return_dtype=pl.Enum(list(CALLS))),
        tier=col("origin").replace_strict(TIER_NAMES, return_dtype=pl.Enum(TIERS)),
        rank=pl.when(col("rank") != NO_RANK).then("rank"),
    )


def _in_order(trace: Trace, rows: pl.Series | None = None) -> Iterator[pl.DataFrame]:
    """Yields the given rows, or all, with their names and in time order, a piece at a time."""
    if rows is None:
        rows = pl.int_range(trace.events.height, dtype=pl.UInt32, eager=True)
    rows = rows.gather(trace.events["start"].gather(rows).arg_sort())
    for first in range(0, len(rows), ROWS_AT_ONCE):
        events = trace.events[rows.slice(first, ROWS_AT_ONCE)]
        yield _named(trace, events).collect()


def write_parquet(trace: Trace, path: Path) -> None:
    columns = ["node", "rank", "process", "thread", "call", "path", "offset", "size", "result"]
    table = _named(trace, trace.events).select(
        col("start").cast(pl.Datetime("ns", "UTC")),
        pl.when(trace.timed).then("duration").cast(pl.Duration("ns")).alias("duration"),
        *columns,
        "tier",
        "descriptor",
        "flags",
    )
    with path.open("wb") as file:  # Polars itself opens only names that are UTF-8.
        table.sink_parquet(file, metadata={"milkweed_trace_version": str(VERSION)})


def write_perfetto(trace: Trace, path: Path) -> None:
    """Writes Chrome's JSON format. Process ids repeat across nodes, so they are numbered afresh."""
    origin = trace.events.select(col("start").min()).item() or 0
    processes = trace.events.select("part", "process").unique().sort("part", "process")
    processes = processes.with_row_index("pid", offset=len(trace.parts) + 1)
    titles = {index + 1: trace.nodes[trace.node_of_part[index]] for index in trace.samples}
    titles |= {
        pid: f"{trace.nodes[trace.node_of_part[part]]} {process}"
        for pid, part, process in processes.iter_rows()
    }
    with path.open("wb") as file:
        file.write(b'{"displayTimeUnit": "ns", "traceEvents": [\n')
        first = {"ph": "M", "pid": 0, "name": "process_name", "args": {"name": "milkweed"}}
        file.write(json.dumps(first).encode())
        for pid, title in titles.items():
            file.write(b",\n" + json.dumps(first | {"pid": pid, "args": {"name": title}}).encode())
        for events in _in_order(trace):
            slices = events.join(processes, on=["part", "process"], maintain_order="left").select(
                "pid",
                ph=pl.lit("X"),
                name="call",
                cat="tier",
                tid="thread",
                ts=(col("start") - origin) / 1000,
                dur=col("duration") / 1000,
                args=pl.struct("path", "offset", "size", "result"),
            )
            _append_json(slices, file)
        for part, samples in trace.samples.items():
            samples = samples.with_columns(
                col("gpu_busy").list.mean(), col("gpu_memory").list.sum().replace(0, None)
            )
            counters = samples.unpivot(index="time", variable_name="name").drop_nulls()
            moment = ((col("time") - origin) / 1000).clip(lower_bound=0)
            shown = {"ph": pl.lit("C"), "pid": pl.lit(part + 1), "args": pl.struct("value")}
            _append_json(counters.select("name", ts=moment, **shown), file)
        file.write(b"\n]}\n")


def _append_json(rows: pl.DataFrame, file: BinaryIO) -> None:
    if rows.height:
        file.write(b",\n" + rows.write_ndjson().rstrip().replace("\n", ",\n").encode())


def write_sdlprof_json(trace: Trace, directory: Path) -> None:
    def line(call: str, fields: str, _: str) -> pl.Expr:
        name = pl.lit(call).alias("sys_call_name")
        return pl.struct(name, "timestamp", *fields.split(), "pid").struct.json_encode()

    _write_logs(trace, directory, "json", line)


def write_sdlprof_text(trace: Trace, directory: Path) -> None:
    def line(call: str, _: str, form: str) -> pl.Expr:
        form = form.replace("{call}", call)
        fields = re.findall(r"\{(\w+)\}", form)
        return pl.format(
            f"[{{}}] {re.sub(r'{[a-z]+}', '{}', form)}. PID= {{}}", "timestamp", *fields, "pid"
        )

    paths = pl.Series("path", map(printable, trace.paths), pl.String)
    _write_logs(Trace(trace.name, trace.events, paths, trace.parts), directory, "txt", line)


def _write_logs(
    trace: Trace, directory: Path, suffix: str, line: Callable[[str, str, str], pl.Expr]
) -> None:
    """Writes a log for each part, since a log's name is all that tells its node."""
    text = pl.coalesce(
        pl.when(col("call") == call).then(line(call, *sdlprof.FORMS[call.removesuffix("64")]))
        for call in dict.fromkeys(AS_SDLPROF.values())
    )
    address = pl.when(col("call") == "munmap").then("offset").otherwise(0)
    directory.mkdir(parents=True, exist_ok=True)
    numbered = trace.events.select("part").with_row_index("row")
    for (part,), own in numbered.group_by("part"):
        rows, node = own["row"], trace.node_of_part[part]
        first = trace.events.row(rows[0], named=True)
        date = time.asctime(time.gmtime(first["start"] // 10**9)).replace(" ", "_")
        host = re.sub(r"[^\w.:-]", "-", trace.nodes[node])[:LONGEST_HOST]
        with (directory / f"log_{host}_{date}_{first['process']}.{suffix}").open("wb") as file:
            for events in _in_order(trace, rows):
                call = col("call").cast(pl.String).replace_strict(AS_SDLPROF, default=None)
                fields = events.with_columns(call).with_columns(
                    timestamp=col("start") // 1000,
                    pid="process",
                    fd="descriptor",
                    pathname="path",
                    counter="size",
                    length="size",
                    result=col("result").clip(lower_bound=-1),
                    prot=col("flags") // (1 << PROTECTION_SHIFT),
                    flags=col("flags") % (1 << PROTECTION_SHIFT),
                    name=pl.lit(""),
                    value=pl.lit("(nil)"),
                    addr=address.replace(0, None).map_elements(hex, pl.String).fill_null("(nil)"),
                )
                lines = fields.select(line=text).drop_nulls()
                lines.write_csv(file, include_header=False, quote_style="never")


WRITERS = {
    "parquet": write_parquet,
    "perfetto": write_perfetto,
    "sdlprof-json": write_sdlprof_json,
    "sdlprof-text": write_sdlprof_text,
}
