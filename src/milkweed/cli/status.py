"""`milkweed status`."""

import json
import os
import time
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from milkweed.base.console import lost_output, say, show, start_page
from milkweed.base.files import private_paths
from milkweed.base.sizes import format_size
from milkweed.cli.options import options
from milkweed.cli.tables import table
from milkweed.config import Given, pool_to_ask, tier_directories
from milkweed.errors import MilkweedError
from milkweed.run.running import RunningJob, running_jobs

if TYPE_CHECKING:
    from milkweed.pool.inquiry import Inquiry, RunningPool
    from milkweed.store.inventory import Holding

WATCH_SECONDS = 2.0


@click.command(short_help="Show your running pools, and this node's cached datasets and jobs.")
@options("cache", "pool", "config")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@click.option("--watch", is_flag=True, help="Print it again every two seconds, until Ctrl-C.")
def status(as_json: bool, watch: bool, **flags: Any) -> None:
    """Show your running pools with their nodes, fill and rates, even from a login node; and your
    cached datasets and running jobs on this node."""
    from milkweed.pool.inquiry import Inquiry

    inquiry = Inquiry()
    while True:
        lines = _report(flags, inquiry, as_json)
        if watch and not as_json:
            start_page()
        show(*lines)
        if not watch or lost_output():
            return
        time.sleep(WATCH_SECONDS)


def _report(flags: dict[str, Any], inquiry: "Inquiry", as_json: bool) -> list[str]:
    from milkweed.cli import pools
    from milkweed.store.inventory import holdings

    jobs = running_jobs()
    tiers = tier_directories(flags, is_root := os.geteuid() == 0)
    if Given(flags).get("cache"):
        jobs = [job for job in jobs if set(job.tiers) & set(map(str, tiers))]
    else:
        tiers += [Path(tier) for job in jobs for tier in job.tiers]
    held = list(holdings(dict.fromkeys(tiers), is_root))
    running, none_running = _running_pools(flags, inquiry)
    if as_json:
        local = {"caches": [*map(asdict, held)], "jobs": [*map(asdict, jobs)]}
        return [json.dumps(local | {"pools": [*map(pools.as_json, running)]})]
    parts = [
        _holdings(held)
        or [f"Nothing is cached in {', '.join(map(str, tiers)) or 'any local disk'}."],
        _jobs(jobs) or ["No job is running on this node."],
        *([*map(pools.as_text, running)] or [[none_running]]),
    ]
    return [line for part in parts for line in ("", *part)][1:]


def _running_pools(flags: dict[str, Any], inquiry: "Inquiry") -> tuple[list["RunningPool"], str]:
    """Returns the pools, and what to say if there is none."""
    place = pool_to_ask(flags)
    try:
        running = inquiry.running_pools(place) if place else []
    except OSError as error:
        if Given(flags).text("pool"):
            raise MilkweedError(f"cannot look for pools at {place}: {error.strerror}") from None
        say(f"cannot look for pools at {place}: {error.strerror}")
        running = []
    return (
        running,
        f"No pool of yours answers at {place}." if place else "No pool of yours answers.",
    )


def _holdings(held: list["Holding"]) -> list[str]:
    rows = [
        [
            ", ".join(holding.datasets) or "unknown",
            format_size(holding.bytes),
            f"{holding.copies:,}",
            "in use" if holding.in_use else _date(holding.last_used),
            "memory" if holding.is_temporary else _place_of(Path(holding.path)),
        ]
        for holding in held
    ]
    return table(["cached dataset", "size", "copies", "last used", "where"], rows) if rows else []


def _place_of(directory: Path) -> str:
    """Returns a job directory's tier; or, for another user's, that user's directory in the tier."""
    is_ours = directory.parent in private_paths(tier := directory.parent.parent)
    return str(tier if is_ours else directory.parent)


def _jobs(jobs: list[RunningJob]) -> list[str]:
    origins = ("bytes_from_node", "bytes_from_peers", "bytes_from_source")
    rows = [
        [
            ", ".join(job.datasets),
            job.state,
            str(job.nodes),
            "-" if job.hit_rate is None else f"{job.hit_rate:.1%}",
            *(format_size(job.counters[origin]) for origin in origins),
        ]
        for job in jobs
    ]
    headings = ["running on", "state", "nodes", "hit rate", "this node", "peers", "source"]
    return table(headings, rows) if rows else []


def _date(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds))
