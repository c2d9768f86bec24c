"""Why one run was faster or slower than another: where the time went, and who served the reads."""

import math
from collections.abc import Iterator

from milkweed.report.analysis import Analysis
from milkweed.report.phases import ENDING, LATER_EPOCHS, START_UP, Phase
from milkweed.report.wording import TIER_TITLES, counted, duration, percent, rate, size

TELLING = 0.02  # of the longer run: a phase that differs by less is passed over
MENTIONED = 0.05  # of a phase's bytes
ALIKE = 1.2


def reasons(before: Analysis, after: Analysis) -> Iterator[str]:
    """The largest difference first."""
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
            return f"its bytes came {_servers(new)}; the other run's {_servers(old)}"
        if new.name != START_UP:
            return calls
        waits = ", or waiting for the cache to start" * any(job.cached for job in jobs)
        return f"{calls}, as in listing the dataset{waits}"
    if new.name == START_UP:
        return "that time lies outside file calls, such as starting programs and agents"
    if any(job.traffic.is_mostly_mapped for job in jobs):
        return "the data is mapped, so calls cannot show whether that was page faults or computing"
    if not new.bytes:
        return "that time lies outside file calls"
    return f"{calls}, so the main cause is not their speed, but computing or how many ran at once"


def _servers(phase: Phase) -> str:
    """Each tier's share, and the pace of one call."""
    return ", ".join(
        f"{percent(served / phase.bytes)} from {TIER_TITLES[tier]}"
        + (f" at {rate(served / seconds)}" if (seconds := phase.call_seconds_by_tier[tier]) else "")
        for tier, served in reversed(phase.bytes_by_tier.items())
        if served >= MENTIONED * phase.bytes
    )
