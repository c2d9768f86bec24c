"""Defines `milkweed report`."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import click

from milkweed.base.console import say, show
from milkweed.base.sizes import parse_size
from milkweed.errors import MilkweedError, UsageError, missing_extra

if TYPE_CHECKING:
    from milkweed.report.analysis import ReportOptions

EXTRA = ["jinja2", "plotly", "polars"]
# Each format gets this name inside the trace's directory, unless -o names another place.
FORMATS = {
    "html": "report.html",
    "json": "report.json",
    "parquet": "calls.parquet",
    "perfetto": "perfetto.json",
    "sdlprof-json": "sdlprof-json",
    "sdlprof-text": "sdlprof-text",
}
EXISTING = click.Path(exists=True, path_type=Path)


@click.command(short_help="Say where a traced job's time went, and what to change.")
@click.argument("traces", nargs=-1, required=True, type=EXISTING, metavar="TRACE...")
@click.option(
    "-o",
    "--output",
    type=click.Path(path_type=Path),
    metavar="PATH",
    help="Where to write. Default: inside the last trace.",
)
@click.option(
    "--format",
    "form",
    type=click.Choice(list(FORMATS)),
    default="html",
    metavar="FORMAT",
    help="The findings as html (the default) or json; or the calls themselves as parquet, "
    "perfetto, sdlprof-json or sdlprof-text.",
)
@click.option(
    "--timeline",
    "timelines",
    multiple=True,
    type=EXISTING,
    metavar="PATH",
    help="A PyTorch profiler or Horovod timeline, or a directory of them; repeatable. "
    "Default: TRACE/timelines.",
)
@click.option(
    "--cache-size",
    "cache_sizes",
    multiple=True,
    metavar="SIZE",
    help="Also predict the saving with this much cache on each node; repeatable.",
)
@click.option("--memory", metavar="SIZE", help="The `run --memory` to assume in predicted savings.")
@click.option(
    "--under",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="Judge only the calls below DIR.",
)
def report(
    traces: tuple[Path, ...],
    output: Path | None,
    form: str,
    timelines: tuple[Path, ...],
    cache_sizes: tuple[str, ...],
    memory: str | None,
    under: Path | None,
) -> None:
    """Print a summary of each TRACE, and write one HTML page that works offline.

    A TRACE is a directory from `milkweed trace` or `milkweed run --trace`, or sdlprof's logs.
    Several are compared with the first.

    \b
      milkweed report before after
    """
    if missing := [name for name in EXTRA if not find_spec(name)]:
        raise MilkweedError(f"{missing_extra('a report', 'report')} (for {', '.join(missing)})")
    from milkweed.report.analysis import ReportOptions

    options = ReportOptions(
        timelines,
        tuple(parse_size(text) for text in cache_sizes),
        parse_size(memory) if memory else None,
        Path(os.path.abspath(under)) if under else None,
    )
    output = output or (traces[-1] if traces[-1].is_dir() else Path()) / FORMATS[form]
    is_export = form not in ("html", "json")
    if is_export and (len(traces) > 1 or options != ReportOptions()):
        raise UsageError(f"--format {form} exports one whole trace, and takes no option but -o")
    if timelines and len(traces) > 1:
        raise UsageError("with several traces, put each one's timelines in TRACE/timelines")
    try:
        if is_export:
            _export(traces[0], output, form)
        else:
            _report(traces, options, output, form)
    except MemoryError:
        raise MilkweedError("there is not enough memory here for so large a trace") from None
    show(f"Wrote {output}")


def _report(traces: Sequence[Path], options: "ReportOptions", output: Path, form: str) -> None:
    from milkweed.report import page, summary
    from milkweed.report.analysis import analyse

    jobs = [analyse(trace, options) for trace in traces]
    if len({job.name for job in jobs}) < len(jobs):
        for job, trace in zip(jobs, traces, strict=True):
            job.name = click.format_filename(trace)
    _warn([warning for job in jobs for warning in job.warnings])
    show(*summary.as_text(jobs).splitlines(), "")
    text = page.render(jobs) if form == "html" else summary.as_json(jobs)
    with _writing(output):
        output.write_text(text, encoding="utf-8")


def _export(directory: Path, output: Path, form: str) -> None:
    from milkweed.report.exports import WRITERS
    from milkweed.report.reading import read_trace

    trace = read_trace(directory)
    _warn(trace.warnings)
    with _writing(output):
        WRITERS[form](trace, output)


def _warn(warnings: Sequence[str]) -> None:
    for warning in warnings:
        say(warning)


@contextmanager
def _writing(output: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"cannot write {output}: {error.strerror or error}") from None
