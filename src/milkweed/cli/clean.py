"""`milkweed clean`."""

import math
import os
import time
from typing import Any

import click

from milkweed.abi.session import sweep_dead_sessions
from milkweed.base.console import lost_output, printable, say, show
from milkweed.base.sizes import format_size
from milkweed.cli.options import datasets_argument, options
from milkweed.config import (
    Given,
    directory_for_catalogs,
    is_in_a_job,
    parse_age,
    split_dataset,
    tier_directories,
)
from milkweed.errors import UsageError


@click.command(short_help="Delete this node's copies, except those in use.")
@datasets_argument()
@options("cache", "pool", "config")
@options("dry_run", help="Say what would go, and delete nothing.")
@click.option("--all-users", is_flag=True, help="Delete every user's copies; for root.")
@click.option("--older-than", metavar="AGE", help="Only those unused for so long, as in 7d or 12h.")
def clean(datasets: tuple[str, ...], all_users: bool, older_than: str | None, **flags: Any) -> None:
    """Delete your copies of each DATASET on this node, or of all. Those in use stay.

    Listings that --immutable has kept of them are forgotten, for all nodes.

    Only files that milkweed made are deleted. To clean several nodes: srun milkweed clean
    """
    from milkweed.catalog import forget_catalogs
    from milkweed.store.inventory import Doomed, remove

    if all_users and os.geteuid() != 0:
        raise UsageError("--all-users needs root")
    try:
        before = time.time() - parse_age(older_than) if older_than else math.inf
    except UsageError as error:
        raise UsageError(f"--older-than: {error}") from None

    names = [
        split_dataset(name)[1] or os.path.realpath(split_dataset(name)[0]) for name in datasets
    ]
    pretend, freed = Given(flags).get("dry_run", False), 0
    uncached = set(names)
    doomed = Doomed(names, before, time.time() - Given(flags).site.kept_seconds, all_users)
    for holding in remove(tier_directories(flags, all_users), doomed, pretend):
        uncached = {name for name in uncached if printable(name) not in holding.datasets}
        verb = "in use, kept" if holding.in_use else "would delete" if pretend else "deleted"
        what = f"{format_size(holding.bytes)} of {', '.join(holding.datasets) or 'unknown data'}"
        show(f"{verb}: {what} in {holding.path}")
        freed += 0 if holding.in_use else holding.bytes
    homes = [directory_for_catalogs(pool) for pool in (Given(flags).get("pool"), None)]
    for its in () if older_than or all_users else forget_catalogs(homes, names, pretend):
        uncached -= set(its)
        show(f"{'would forget' if pretend else 'forgot'}: the listing of {', '.join(its)}")
    for name in () if older_than else sorted(uncached):
        say(f"nothing of {name} is cached on this node")
    if not pretend:
        sweep_dead_sessions()
    show(f"{'would free' if pretend else 'freed'} {format_size(freed)}")
    if not (freed or lost_output() or is_in_a_job()):
        say(
            "this cleans only the node that it runs on. To reach the others, run it there, as in "
            "`srun -w NODES milkweed clean` or `mpiexec -ppn 1 milkweed clean`"
        )
