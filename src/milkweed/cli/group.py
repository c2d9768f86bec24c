"""Chooses the subcommand, and turns its end into an exit status."""

import importlib
import resource
import signal
import sys
from typing import NoReturn

import click

from milkweed import __version__
from milkweed.base.console import guard_streams, lost_output, say, show
from milkweed.base.start_up import end_start_up
from milkweed.errors import MilkweedError

COMMANDS = ["run", "stage", "status", "clean", "trace", "report", "bench"]


class LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return COMMANDS

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = getattr(
            importlib.import_module(f"{__package__}.{cmd_name}"), cmd_name
        )
        end_start_up()
        return command


@click.group(
    cls=LazyGroup,
    invoke_without_command=True,
    subcommand_metavar="COMMAND [ARGS]...",
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, message="milkweed %(version)s")
@click.pass_context
def milkweed(context: click.Context) -> None:
    """Join the disks of a job's nodes into one cache for its dataset.

    \b
      srun milkweed run /lustre/imagenet -- python train.py
    """
    if context.invoked_subcommand is None:
        show(*context.get_help().splitlines())


def _exit_like(status: int) -> NoReturn:
    """Exits as the command did, by the same signal if any, since shells and schedulers can tell."""
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
        signal.raise_signal(-status)
    sys.exit(status if status >= 0 else 128 - status)


def _run() -> int:
    try:
        return milkweed.main(prog_name="milkweed", standalone_mode=False) or 0
    except click.ClickException as error:
        message, status = error.format_message(), error.exit_code
    except MilkweedError as error:
        message, status = str(error), error.exit_status
    except click.Abort:
        message, status = "interrupted", 130
    say(message)
    return status


def main() -> None:
    guard_streams()
    status = _run()
    if not status and (error := lost_output()):
        if isinstance(error, BrokenPipeError):  # its reader has had enough, as `head` does
            _exit_like(-signal.SIGPIPE)
        say(f"cannot write to stdout: {error.strerror}")
        status = MilkweedError.exit_status
    _exit_like(status)
