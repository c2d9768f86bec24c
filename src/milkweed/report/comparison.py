"""Sets traces beside the first one. Speed-up assumes that each run did the same work."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from milkweed.report.advice import advise
from milkweed.report.analysis import Analysis
from milkweed.report.reasons import reasons
from milkweed.report.wording import counted, percent, size

ALIKE = 1.05  # Runs whose times differ by a smaller factor count as equally fast.


@dataclass
class Run:
    name: str
    nodes: int
    scale: int  # This counts ranks or nodes, as the comparison's unit says.
    seconds: float
    speedup: float
    reading_speedup: float  # This counts only from the first read to the last.
    efficiency: float  # This is the speed-up over the growth in scale.
    reasons: list[str]
    differences: list[str]


@dataclass
class Comparison:
    headline: str
    scaling: bool  # This says whether the scales differ.
    unit: str  # This is "rank", or "node" if no run's ranks are known.
    runs: list[Run]


def compare(jobs: Sequence[Analysis]) -> Comparison:
    base = jobs[0]
    unit = "rank" if any(job.ranks for job in jobs) else "node"
    # A node that was told no rank runs one, as plain `python train.py` does.
    scales = [max(job.ranks or 0, job.nodes) for job in jobs]
    runs = [
        Run(
            job.name,
            job.nodes,
            scale,
            job.seconds,
            speedup=base.seconds / job.seconds,
            reading_speedup=base.reading_seconds / job.reading_seconds,
            efficiency=base.seconds / job.seconds * scales[0] / scale,
            reasons=list(reasons(base, job)),
            differences=list(_differences(base, job)),
        )
        for job, scale in zip(jobs, scales, strict=True)
    ]
    if scaling := len(set(scales)) > 1:
        far = max(runs, key=lambda run: abs(run.scale - scales[0]))
        assumed = ", with a GPU for each" if unit == "rank" else ""
        headline = (
            f"On {counted(far.scale, unit)} the job {_pace(far.speedup)} on {scales[0]}: a scaling "
            f"efficiency of {percent(far.efficiency)}{assumed}."
        )
    else:
        best = max(runs[1:], key=lambda run: run.speedup)
        headline = f"“{best.name}” {_pace(best.speedup)} “{base.name}”."
    return Comparison(headline, scaling, unit, runs)


def left_the_source(job: Analysis) -> str:
    amount = size(job.bytes_from_source)
    return amount if job.bytes_from_source_is_complete else f"at least {amount}"


def spared(job: Analysis) -> str:
    share = percent(job.spared if job.traffic.bytes else None)
    return share if job.bytes_from_source_is_complete else f"at most {share}"


def _pace(speedup: float) -> str:
    if speedup >= ALIKE:
        return f"runs {speedup:.2f} times as fast as"
    return (
        f"takes {1 / speedup:.2f} times as long as" if 1 / speedup >= ALIKE else "takes as long as"
    )


def _differences(before: Analysis, after: Analysis) -> Iterator[str]:
    old, new = ({advice.topic: advice.title for advice in advise(job)} for job in (before, after))
    # Advice can be compared only if both traces have the same kinds of evidence for it.
    if _evidence(before) == _evidence(after):
        # A title is a finding, a colon and a cure. The cure is no longer needed.
        gone = (title.rpartition(":")[0] for topic, title in old.items() if topic not in new)
        yield from (f"No longer a concern: “{finding}”." for finding in gone)
        yield from (f"New: {title}." for title in new.values() if title not in old.values())
    if before.cache_in_words != after.cache_in_words:
        yield f"It ran with {after.cache_in_words}, against {before.cache_in_words}."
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
    left = [job.bytes_from_source for job in (before, after)]
    if max(left) > 1.1 * min(left):
        yield f"What left the source went from {left_the_source(before)} to {left_the_source(after)}."


def _evidence(job: Analysis) -> tuple[bool, ...]:
    return bool(job.blocking), bool(job.split), bool(job.traffic.bytes)


def _moved(title: str, before: float, after: float) -> Iterator[str]:
    if abs(after - before) >= 0.1:
        yield f"{title} went from {percent(before)} to {percent(after)}."
