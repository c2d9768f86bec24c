"""Defines `milkweed trace`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from milkweed.abi.settings import Settings
from milkweed.base.mounts import read_mounts
from milkweed.cli.options import WrappingCommand, complete_path, datasets_argument, options
from milkweed.config import directory_for_catalogs, lies_within, parse_datasets, parse_directory
from milkweed.config.host import default_memory, local_disks, mounts_to_cache
from milkweed.config.trace_options import TRACE_OPTIONS, resolve_trace
from milkweed.errors import UsageError


@click.command(
    cls=WrappingCommand,
    short_help="Run a command, and record its file calls; with no caching.",
    epilog="MILKWEED_TRACE_ALL, _LIMIT, _BUFFER and _NODE set the same, also for `run --trace`.",
)
@datasets_argument()
@click.option(
    "-o",
    "--output",
    required=True,
    envvar="MILKWEED_TRACE",
    metavar="DIR",
    shell_complete=complete_path,
    help="Where the trace goes: a directory that all nodes see.",
)
@options(table=TRACE_OPTIONS)
def trace(datasets: tuple[str, ...], command: list[str], output: str, **flags: Any) -> int:
    """Run COMMAND, and record the node's load, and its calls on each DATASET or else on all shared
    file systems, for `milkweed report`.

    \b
      srun milkweed trace -o before /lustre/imagenet -- python train.py
    """
    from milkweed.run.command import original_environment, run_command
    from milkweed.tracing.record.recording import Recording

    wanted = resolve_trace(flags)
    shared_mounts = () if datasets else mounts_to_cache(read_mounts())[0]
    if not (datasets or shared_mounts or wanted.everywhere):
        raise UsageError("this node has no shared file system: name a dataset, or give --all")
    settings = Settings(parse_datasets(datasets), (), default_memory(), shared_mounts)
    disks = _disks_outside_the_datasets(settings)
    recording = Recording(settings, parse_directory(output), wanted, disks, cached=False)
    if settings.has_virtual_datasets:
        from milkweed.run.job import run_job

        # A bucket or an archive needs an agent. This one has no cache, so each open fetches its file.
        alone = replace(settings, quiet=True, kept_catalogs=directory_for_catalogs(None))
        return run_job(alone, command, recording)
    with recording:
        environment = original_environment()
        return run_command(command, environment | recording.environment(environment))


def _disks_outside_the_datasets(settings: Settings) -> list[Path]:
    return [
        disk.directory
        for disk in local_disks()
        if not any(lies_within(disk.directory, data.path) for data in settings.datasets)
    ]
