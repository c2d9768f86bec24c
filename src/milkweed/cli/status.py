"""`milkweed status`."""

import json
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from milkweed.base.console import printable, show
from milkweed.base.sizes import format_size
from milkweed.cli.options import options
from milkweed.config import Given, tier_directories
from milkweed.run.running import running_jobs


@click.command(short_help="Show this node's cached datasets and running jobs.")
@options("cache", "config")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def status(as_json: bool, **flags: Any) -> None:
    """Show your cached datasets on this node, and your running jobs with their hit rates."""
    from milkweed.store.inventory import holdings

    jobs = running_jobs()
    tiers = tier_directories(flags)
    if Given(flags).get("cache"):
        jobs = [job for job in jobs if set(job.tiers) & set(map(str, tiers))]
    else:
        tiers += [Path(tier) for job in jobs for tier in job.tiers]
    held = list(holdings(dict.fromkeys(tiers)))
    if as_json:
        show(json.dumps({"caches": [*map(asdict, held)], "jobs": [*map(asdict, jobs)]}))
        return
    _table(
        f"Nothing is cached in {', '.join(map(str, tiers)) or 'any local disk'}.",
        ["cached dataset", "size", "copies", "last used", "where"],
        [
            [
                ", ".join(holding.datasets) or "unknown",
                format_size(holding.bytes),
                f"{holding.copies:,}",
                "in use" if holding.in_use else _date(holding.last_used),
                "memory" if holding.is_temporary else str(Path(holding.path).parent.parent),
            ]
            for holding in held
        ],
    )
    show("")
    _table(
        "No job is running.",
        ["running on", "state", "nodes", "hit rate", "this node", "peers", "source"],
        [
            [
                ", ".join(job.datasets),
                job.state,
                str(job.nodes),
                "-" if job.hit_rate is None else f"{job.hit_rate:.1%}",
                *(
                    format_size(job.counters[f"bytes_from_{origin}"])
                    for origin in ("node", "peers", "source")
                ),
            ]
            for job in jobs
        ],
    )


def _date(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds))


def _table(if_empty: str, headings: list[str], rows: list[list[str]]) -> None:
    if not rows:
        show(if_empty)
        return
    rows = [[heading.upper() for heading in headings], *([*map(printable, row)] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        line = "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True))
        show(line.rstrip())
