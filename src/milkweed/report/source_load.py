"""Counts all that left the source: what the job's calls read there, and what the agents fetched."""

from dataclasses import dataclass

from polars import col

from milkweed.report.job import BYTES, Job
from milkweed.tracing.format.layout import ORIGINS


@dataclass
class SourceLoad:
    bytes: int
    is_complete: bool  # If not, some agent's count is missing, and more may have left.


def measure_source_load(job: Job) -> SourceLoad:
    """Returns the bytes that left the source.

    A part has its agent's count, unless `milkweed` was killed or is of an early release.
    """
    parts = list(zip(job.trace.parts, job.trace.node_of_part, strict=True))
    by_agent: dict[int, int] = {}
    for part, _ in parts:
        if reads := part.agent_reads:
            by_agent[reads.agent] = max(by_agent.get(reads.agent, 0), reads.bytes)
    counted = {node for part, node in parts if part.agent_reads}
    # Where there is no count, the reads that waited for the agent are the least that it fetched.
    waited = (col("origin") == ORIGINS["agent"]) & ~col("node").is_in(list(counted))
    seen = job.calls.filter((col("origin") == ORIGINS["direct"]) | waited)
    # Any rank may have been its node's last. If its manifest is damaged, only calls show a cache.
    served = job.calls.filter(col("origin") != ORIGINS["direct"]).select(col("part").unique())
    cached = {number for number, (part, _) in enumerate(parts) if part.cache_bytes is not None}
    cached |= set(served.collect()["part"])
    return SourceLoad(
        seen.select(BYTES.sum()).collect().item() + sum(by_agent.values()),
        is_complete=all(job.trace.parts[number].agent_reads for number in cached),
    )
