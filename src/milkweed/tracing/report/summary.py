"""The report for a terminal, and for programs."""

import json
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace

from milkweed.base.console import printable
from milkweed.tracing.report.analysis import Analysis
from milkweed.tracing.report.comparison import compare
from milkweed.tracing.report.verdict import judge
from milkweed.tracing.report.wording import counted, duration, percent

WIDTH = 100


def as_text(jobs: Sequence[Analysis]) -> str:
    blocks = [_one(job) for job in jobs] + ([_compared(jobs)] if len(jobs) > 1 else [])
    return "\n\n".join("\n".join(block) for block in blocks)


def as_json(jobs: Sequence[Analysis]) -> str:
    traces = [asdict(judge(job)) | asdict(replace(job, points=[])) for job in jobs]
    for trace in traces:
        del trace["points"]
    return json.dumps({"traces": traces, "comparison": asdict(compare(jobs)) if jobs[1:] else None})


def _wrapped(text: str, first: str = "") -> str:
    rest = " " * len(first)
    return textwrap.fill(printable(text), WIDTH, initial_indent=first, subsequent_indent=rest)


def _one(job: Analysis) -> Iterator[str]:
    verdict = judge(job)
    yield _wrapped(f"{job.name}: {verdict.headline}")
    yield _wrapped(" ".join(verdict.sentences), "  ")
    for advice in verdict.advice:
        yield ""
        yield _wrapped(f"{advice.title}.", "  * ")
        yield _wrapped(advice.evidence, "    ")


def _compared(jobs: Sequence[Analysis]) -> Iterator[str]:
    comparison = compare(jobs)
    yield _wrapped(comparison.headline)
    for run in comparison.runs:
        figures = (
            f"{counted(run.nodes, 'node')}, {duration(run.seconds)}, speed-up {run.speedup:.2f}"
        )
        efficiency = f", efficiency {percent(run.efficiency)}" if comparison.scaling else ""
        yield _wrapped(f"{run.name}: {figures}{efficiency}", "  ")
        yield from (_wrapped(difference, "    * ") for difference in run.differences)
