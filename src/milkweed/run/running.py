"""This user's jobs on this node, as their sessions show them."""

import os
from dataclasses import dataclass
from pathlib import Path

from milkweed.abi.node_stats import reads_in
from milkweed.abi.session import SessionDirectory, running_sessions


@dataclass(frozen=True)
class RunningJob:
    datasets: list[str]
    tiers: list[str]
    nodes: int
    state: str  # starting, serving or uncached
    hit_rate: float | None  # of the reads so far, the share that this node or a peer served
    counters: dict[str, int]


def running_jobs() -> list[RunningJob]:
    return [_describe(session) for session in running_sessions()]


def _tier_directories(session: SessionDirectory) -> list[str]:
    """Returns the job's tiers. Only the agent knows where it has put a temporary one."""
    tiers, store = session.settings.tiers, os.fsdecode(session.places.tiers[0].value)
    if store and any(tier.is_temporary for tier in tiers):
        return [str(Path(store).parent.parent)]
    return [str(tier.path) for tier in tiers]


def _describe(session: SessionDirectory) -> RunningJob:
    settings, counters = session.settings, session.counters()
    reads = reads_in(counters)
    hits = counters["reads_from_node"] + counters["reads_from_peers"]
    return RunningJob(
        datasets=settings.dataset_names,
        tiers=_tier_directories(session),
        nodes=settings.nodes,
        state=session.condition(),
        hit_rate=hits / reads if reads else None,
        counters=counters,
    )
