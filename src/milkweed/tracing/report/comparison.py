"""Sets traces beside the first one. Speed-up assumes that each run did the same work."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from milkweed.tracing.report.advice import advise
from milkweed.tracing.report.analysis import Analysis
from milkweed.tracing.report.wording import counted, percent, size

ALIKE = 1.05  # runs whose times differ by less are level


@dataclass
class Run:
    name: str
    nodes: int
    seconds: float
    speedup: float
    reading_speedup: float  # from the first read to the last, so without the start-up
    efficiency: float  # the speed-up over the growth in nodes
    differences: list[str]


@dataclass
class Comparison:
    headline: str
    scaling: bool  # whether the numbers of nodes differ
    runs: list[Run]


def compare(jobs: Sequence[Analysis]) -> Comparison:
    base = jobs[0]
    runs = [
        Run(
            job.name,
            job.nodes,
            job.seconds,
            speedup=base.seconds / job.seconds,
            reading_speedup=base.reading_seconds / job.reading_seconds,
            efficiency=base.seconds / job.seconds * base.nodes / job.nodes,
            differences=list(_differences(base, job)),
        )
        for job in jobs
    ]
    if scaling := len({run.nodes for run in runs}) > 1:
        far = max(runs, key=lambda run: abs(run.nodes - base.nodes))
        headline = (
            f"On {counted(far.nodes, 'node')} the job {_pace(far.speedup)} on {base.nodes}: "
            f"a scaling efficiency of {percent(far.efficiency)}."
        )
    else:
        best = max(runs[1:], key=lambda run: run.speedup)
        headline = f"“{best.name}” {_pace(best.speedup)} “{base.name}”."
    return Comparison(headline, scaling, runs)


def _pace(speedup: float) -> str:
    if speedup >= ALIKE:
        return f"runs {speedup:.2f} times as fast as"
    return (
        f"takes {1 / speedup:.2f} times as long as" if 1 / speedup >= ALIKE else "takes as long as"
    )


def _differences(before: Analysis, after: Analysis) -> Iterator[str]:
    old, new = ({advice.topic: advice.title for advice in advise(job)} for job in (before, after))
    yield from (f"No longer applies: {title}." for topic, title in old.items() if topic not in new)
    yield from (f"Now applies: {title}." for topic, title in new.items() if topic not in old)
    if before.pattern.name != after.pattern.name:
        yield f"The pattern went from “{before.pattern.name}” to “{after.pattern.name}”."
    if before.blocking and after.blocking:
        streams = before.blocking.streams, after.blocking.streams
        if max(streams) >= 1.5 * min(streams):
            yield f"Reads under way at once went from {streams[0]:.1f} to {streams[1]:.1f}."
        yield from _moved("Time blocked in I/O", before.blocking.share, after.blocking.share)
    if before.split and after.split:
        for activity, title in [("input", "Waiting for input"), ("communication", "Communication")]:
            yield from _moved(title, before.split.share(activity), after.split.share(activity))
    served = [job.traffic.bytes_by_tier["source"] for job in (before, after)]
    if max(served) > 1.1 * min(served):
        yield f"Reads served by the source went from {size(served[0])} to {size(served[1])}."


def _moved(title: str, before: float, after: float) -> Iterator[str]:
    if abs(after - before) >= 0.1:
        yield f"{title} went from {percent(before)} to {percent(after)}."
