"""`milkweed bench`."""

from typing import Any

import click

from milkweed.base.console import show
from milkweed.base.sizes import format_size
from milkweed.cli.options import datasets_argument, options, settle


@click.command(short_help="Measure the source, the disks and the peers, and predict an epoch.")
@datasets_argument()
@options(
    *("cache", "pool", "nodes", "join_timeout", "listen", "encrypt"),
    *("include", "exclude", "config", "dry_run"),
)
def bench(datasets: tuple[str, ...], **flags: Any) -> None:
    """Time reads of DATASET, of each cache, and of a peer's disk and memory. Leaves nothing behind.

    \b
      srun milkweed bench /lustre/imagenet
    """
    settings = settle(flags, datasets)

    from milkweed.bench import survey

    if not (found := survey(settings)):
        return
    nodes, pooled = len(found.capacities), format_size(sum(found.capacities))
    pool = f"{nodes} {'nodes' if nodes > 1 else 'node'} with {pooled} of cache"
    show(f"{found.files:,} files, {format_size(found.bytes)}; {pool}" if found.files else pool)
    for origin, times in found.seconds.items():
        show("", f"{origin}")
        for size, seconds in times.items():
            rate = format_size(int(size / seconds))
            note = "  (a typical file)" if size == found.typical else ""
            show(f"{format_size(size):>12}{seconds * 1000:10.2f} ms{rate:>13}/s{note}")
    if not found.files:
        return show("", "Name a dataset to have its source timed too, and an epoch predicted.")
    without, cached = found.epoch_seconds(cached=False), found.epoch_seconds(cached=True)
    show(
        "",
        f"At these speeds, one reader a node reads an epoch in {without:,.2f} s without milkweed,",
        f"and in {cached:,.2f} s with it from the second epoch on ({without / cached:.1f}x).",
        "A real job can be quicker, with more readers or the page cache, or slower, as it computes.",
    )
