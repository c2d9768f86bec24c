"""`milkweed stage`."""

from typing import Any

import click

from milkweed.cli.options import datasets_argument, options, settle
from milkweed.errors import UsageError


@click.command(short_help="Fill the nodes' caches ahead of a job.")
@datasets_argument("DATASET...")
@options(without=["trace"])
def stage(datasets: tuple[str, ...], **flags: Any) -> int:
    """Copy each DATASET into the caches of the nodes, spread as `run` would spread it.

    The next job on those nodes, with the same --cache, starts warm:

    \b
      srun milkweed stage /lustre/imagenet
    """
    settings = settle(flags, datasets)
    if not settings.datasets:
        raise UsageError("name a dataset: with no job to watch, `stage` cannot know what to copy")

    from milkweed.run.stage import stage_datasets

    return stage_datasets(settings)
