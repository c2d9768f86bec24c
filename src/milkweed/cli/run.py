"""`milkweed run`."""

from typing import Any

import click

from milkweed.cli.options import WrappingCommand, datasets_argument, options, settle


@click.command(
    cls=WrappingCommand,
    short_help="Run a command, with what it reads cached on the job's nodes.",
    epilog="Each option also has a variable, such as MILKWEED_JOIN_TIMEOUT for --join-timeout.",
)
@datasets_argument()
@options()
def run(datasets: tuple[str, ...], command: list[str], **flags: Any) -> int:
    """Run COMMAND, and serve what it reads from shared file systems from the disks of the job's nodes.

    The command keeps its paths, input, output, signals and exit status. Put milkweed inside the
    launcher, so that each node runs it:

    \b
      srun milkweed run -- python train.py

    With a DATASET, only that is cached. It is a directory, a file, DIR=ARCHIVE (a tar or zip file, or
    a glob of them), or DIR=URL (s3://, gs:// or az://, with a bucket and a prefix). Add :immutable to
    promise that it does not change.
    """
    settings = settle(flags, datasets, command)

    from milkweed.run.job import run_job

    return run_job(settings, command)
