"""How long a job would take if its reads were served otherwise.

The time that it was blocked in file calls is taken to follow the time that those calls take.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from milkweed.report.model import TIERS
from milkweed.report.phases import LATER_EPOCHS, Phase

TIMED_SHARE = 0.01  # of the bytes: a tier that served fewer has shown no pace
# Where the run did not show them: seconds for an open, and bytes a second for one reader.
ASSUMED = {"local": (10e-6, 2e9), "peer": (200e-6, 1e9)}


@dataclass
class RunTime:
    seconds: float
    blocked_seconds: float
    most_saved: float  # less than the blocked time, if a timeline shows that training waited less
    call_seconds: float
    seconds_a_byte: dict[str, float]

    def call_seconds_for(self, bytes_by_tier: Mapping[str, float]) -> float:
        return sum(self.seconds_a_byte[tier] * size for tier, size in bytes_by_tier.items())

    def after(self, added_call_seconds: float) -> float:
        change = self.blocked_seconds * added_call_seconds / self.call_seconds
        return self.seconds + max(change, -self.most_saved)


def model_run_time(
    phases: Sequence[Phase],
    opens: int,
    blocked_share: float,
    waiting_share: float | None,
    is_cached: bool = False,
) -> RunTime | None:
    """None if the source served too little to be timed."""
    reading = [phase for phase in phases if phase.bytes]
    # While a cache fills, a read's time is mostly a wait behind the prefetching.
    timed = [phase for phase in reading if not is_cached or phase.name == LATER_EPOCHS]
    total, paces = sum(phase.bytes for phase in reading), {}
    for tier in TIERS:
        size = sum(phase.bytes_by_tier[tier] for phase in timed)
        seconds = sum(phase.call_seconds_by_tier[tier] for phase in timed)
        if seconds and size > TIMED_SHARE * total:
            paces[tier] = seconds / size
    if "source" not in paces:
        return None
    assumed = {tier: opens * each / total + 1 / rate for tier, (each, rate) in ASSUMED.items()}
    span = sum(phase.seconds for phase in reading)
    return RunTime(
        seconds=sum(phase.seconds for phase in phases),
        blocked_seconds=blocked_share * span,
        most_saved=min(blocked_share, 1 if waiting_share is None else waiting_share) * span,
        call_seconds=sum(phase.call_seconds for phase in reading),
        seconds_a_byte=assumed | paces,
    )
