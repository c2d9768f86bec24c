"""Writes the report for a terminal, and for programs."""

import json
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any

from milkweed.base.console import printable
from milkweed.report.analysis import Analysis
from milkweed.report.comparison import compare, left_the_source
from milkweed.report.verdict import judge
from milkweed.report.wording import counted, duration, percent, size

WIDTH = 100
ONLY_DRAWN = {"throughput_by_reader", "by_node"}


def as_text(jobs: Sequence[Analysis]) -> str:
    blocks = [_one(job) for job in jobs] + ([_compared(jobs)] if len(jobs) > 1 else [])
    return "\n\n".join("\n".join(block) for block in blocks)


def as_json(jobs: Sequence[Analysis]) -> str:
    comparison = asdict(compare(jobs)) if jobs[1:] else None
    return json.dumps({"traces": [_findings(job) for job in jobs], "comparison": comparison})


def _findings(job: Analysis) -> dict[str, Any]:
    """Returns a run's findings. Programs count on the fields, so none that was there is removed."""

    def shown(fields: list[tuple[str, Any]]) -> dict[str, Any]:
        found = {name: value for name, value in fields if name not in ONLY_DRAWN}
        return found | {"seconds": None} if "saved" in found else found  # No time is predicted.

    found = asdict(judge(job)) | asdict(replace(job, points=[]), dict_factory=shown)
    for fields, epoch in zip(found["pattern"]["epochs"], job.pattern.epochs, strict=True):
        from_source = epoch.bytes_by_tier["source"] / (epoch.bytes or 1)
        fields |= {"end": epoch.end, "bytes": epoch.bytes, "from_source": from_source}
    return found


def _wrapped(text: str, first: str = "") -> str:
    wrapper = textwrap.TextWrapper(WIDTH, first, " " * len(first), break_on_hyphens=False)
    return wrapper.fill(printable(text))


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
    for run, job in zip(comparison.runs, jobs, strict=True):
        scale = counted(run.scale, comparison.unit)
        figures = f"{scale}, {duration(run.seconds)}, speed-up {run.speedup:.2f}"
        efficiency = f", efficiency {percent(run.efficiency)}" if comparison.scaling else ""
        served = job.traffic.bytes_by_tier
        yield _wrapped(f"{run.name}: {figures}{efficiency}; {job.cache_in_words}", "  ")
        yield _wrapped(", ".join(f"{p.name} {duration(p.seconds)}" for p in job.phases), "    ")
        yield _wrapped(
            f"{size(served['local'])} from this node, {size(served['peer'])} from peers; "
            f"{left_the_source(job)} left the source",
            "    ",
        )
        yield from (_wrapped(text, "    * ") for text in run.reasons + run.differences)
