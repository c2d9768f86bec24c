"""Says why one run was faster or slower than another: where the time went, and who was waited for."""

import math
from collections.abc import Iterator

from milkweed.report.analysis import Analysis
from milkweed.report.phases import ENDING, LATER_EPOCHS, START_UP, Phase
from milkweed.report.wording import TIER_TITLES, counted, duration, percent, size

TELLING = 0.02  # A phase that differs by less than this share of the longer run is passed over.
MENTIONED = 0.05  # Whoever took this share of a phase's time, or gave it of its bytes, is named.
ALIKE = 1.2


def reasons(before: Analysis, after: Analysis) -> Iterator[str]:
    """Yields a sentence for each phase whose length differs, the largest difference first."""
    least = TELLING * max(before.seconds, after.seconds)
    pairs = list(zip(before.phases, after.phases, strict=True))
    for old, new in sorted(pairs, key=lambda pair: -abs(pair[1].seconds - pair[0].seconds)):
        if abs(change := new.seconds - old.seconds) >= least:
            yield (
                f"It {'lost' if change > 0 else 'gained'} {duration(abs(change))} {_during(new)} "
                f"({duration(new.seconds)} against {duration(old.seconds)}): "
                f"{_cause(old, new, (before, after))}."
            )
    epochs = [len(job.pattern.epochs) for job in (before, after)]
    if epochs[0] != epochs[1]:
        yield f"It made {counted(epochs[1], 'epoch')} against {epochs[0]}, so its work may differ."
    elif (lost := after.seconds - before.seconds) >= least:
        gained = next(old.seconds - new.seconds for old, new in pairs if new.name == LATER_EPOCHS)
        if gained >= least:
            more = math.ceil(lost * (epochs[1] - 1) / gained)
            yield f"At that pace it would be ahead after {counted(more, 'more epoch')}."


def _during(phase: Phase) -> str:
    return {START_UP: "in start-up", ENDING: ENDING}.get(phase.name, f"in the {phase.name}")


def _cause(old: Phase, new: Phase, jobs: tuple[Analysis, Analysis]) -> str:
    if max(old.bytes, new.bytes) > ALIKE * min(old.bytes, new.bytes):
        return f"it read {size(new.bytes)} against {size(old.bytes)}"
    if not all(job.blocking for job in jobs):
        return "a log without durations cannot show why"
    more, less = (new, old) if new.seconds > old.seconds else (old, new)
    # The readers wait side by side, so each must have had its share of the delay.
    delay = (more.call_seconds - less.call_seconds) / max(len(job.readers) for job in jobs)
    calls = (
        f"all file calls together took {duration(new.call_seconds)} against "
        f"{duration(old.call_seconds)}"
    )
    if delay >= (more.seconds - less.seconds) / 2:
        if new.bytes:
            return (
                f"{calls}. Of that time, it spent {_servers(new)}; the other run spent "
                f"{_servers(old)}"
            )
        if new.name != START_UP:
            return calls
        waits = ", or waiting for the cache to start" if any(job.cached for job in jobs) else ""
        return f"{calls}, as in listing the dataset{waits}"
    if new.name == START_UP:
        return "that time lies outside file calls, such as starting the program or the cache"
    if any(job.traffic.is_mostly_mapped for job in jobs):
        return "the data is mapped, so calls cannot show whether that was page faults or computing"
    if not new.bytes:
        return "that time lies outside file calls"
    return f"{calls}, so the main cause is not their speed, but computing or how many ran at once"


def _servers(phase: Phase) -> str:
    """Returns who the calls waited for, longest first, with the share of the bytes that each gave."""
    shares = [
        (seconds / (phase.call_seconds or 1), phase.bytes_by_tier[tier] / phase.bytes, tier)
        for tier, seconds in phase.call_seconds_by_tier.items()
    ]
    return ", ".join(
        f"{percent(time)} on {TIER_TITLES[tier]} (for {percent(served)} of the bytes)"
        for time, served, tier in sorted(shares, reverse=True)
        if max(time, served) >= MENTIONED
    )
