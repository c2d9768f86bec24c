"""`milkweed run` on one node, from settings to exit status."""

import os
import time
from contextlib import ExitStack, nullcontext
from typing import TYPE_CHECKING

from milkweed.abi.control import Event
from milkweed.abi.node_stats import NodeStats, Outcome
from milkweed.abi.session import SessionDirectory
from milkweed.abi.settings import Settings
from milkweed.base.console import say
from milkweed.errors import UNCACHED, CannotCacheError
from milkweed.run.command import (
    leave_tidily_on_signals,
    original_environment,
    run_command,
)
from milkweed.run.stats import is_prometheus, refresh_file, write_stats
from milkweed.run.summary import summary
from milkweed.run.supervisor import Supervisor

if TYPE_CHECKING:
    from milkweed.tracing.record.recording import Recording

STATS_SECONDS = 1.0


def run_job(settings: Settings, command: list[str], recording: "Recording | None" = None) -> int:
    environment = original_environment()
    recording = recording or _recording(settings)
    leave_tidily_on_signals()
    if os.path.isdir(environment.get("MILKWEED_SESSION", "")):
        say("this runs inside another `milkweed run`, to which its changes come from outside")
    with ExitStack() as stack:
        supervisor = _start_supervisor(settings, stack)
        if supervisor:
            environment |= supervisor.environment(environment)
        with recording or nullcontext():
            if recording:
                environment |= recording.environment(environment)
            status = run_command(_through_the_shim(command, settings), environment)
        if supervisor:
            outcome = finish(supervisor, succeeded=status == 0)
            if recording:
                _record_agent_reads(supervisor.session, recording)
            if not settings.quiet:
                for line in summary(outcome, expects_reads=status == 0 and not supervisor.trouble):
                    say(line)
        elif recording:
            recording.add_agent_reads(agent=0, size=0)
    return status


def _through_the_shim(command: list[str], settings: Settings) -> list[str]:
    """Returns words that can start a program of a virtual dataset, which only the shim can find."""
    if not settings.has_virtual_datasets:
        return command
    # env would take such a name for a variable.
    return ["/usr/bin/env", "--", *(["nice", "-n0", "--"] if "=" in command[0] else []), *command]


def _recording(settings: Settings) -> "Recording | None":
    if not settings.trace:
        return None
    from milkweed.config.trace_options import resolve_trace
    from milkweed.tracing.record.recording import Recording

    disks = [tier.path for tier in settings.tiers if not tier.is_temporary]
    return Recording(settings, settings.trace, resolve_trace({}), disks)


def _record_agent_reads(session: SessionDirectory, recording: "Recording") -> None:
    left = session.stats.bytes_left_to_programs  # first, since it is counted last
    recording.add_agent_reads(session.setup.node_id, session.counters()["bytes_from_source"] - left)


def _start_supervisor(settings: Settings, stack: ExitStack) -> Supervisor | None:
    supervisor = Supervisor(settings)
    supervisor.holds_warnings = settings.strict
    refresh_stats(supervisor)
    try:
        stack.enter_context(supervisor)
        if settings.strict:
            supervisor.wait_until_ready()
        if supervisor.awaits_index:
            supervisor.wait_for_index()
    except CannotCacheError as error:
        if settings.strict:
            raise CannotCacheError(f"{error} (not starting, because of --strict)") from None
        if settings.has_virtual_datasets:
            raise  # these cannot be read without the agent
        say(f"{error}; {UNCACHED}")
        return None
    supervisor.holds_warnings = False
    return supervisor


def refresh_stats(supervisor: Supervisor) -> None:
    written_at = 0.0

    def refresh(event: Event) -> None:
        nonlocal written_at
        if not supervisor.is_finishing and time.monotonic() - written_at >= STATS_SECONDS:
            written_at = time.monotonic()
            refresh_file(supervisor.settings, NodeStats.of(supervisor.session))

    if is_prometheus(supervisor.settings):
        supervisor.listeners.append(refresh)


def finish(supervisor: Supervisor, succeeded: bool) -> Outcome:
    """Ends this rank, and writes --stats. Only the job's last rank to leave gets any statistics."""
    settings, session = supervisor.settings, supervisor.session
    refresh_file(
        settings, NodeStats.of(session)
    )  # in case the job is killed while this node lingers
    supervisor.finish(succeeded)
    if not supervisor.was_last:
        return Outcome()
    outcome, own = Outcome.found_in(session), NodeStats.of(session)
    for stats in outcome.all_stats:
        if stats.node_id == own.node_id:
            stats.counters = own.counters  # the agent may have read on since it counted
            stats.left_to_programs = own.left_to_programs
    try:
        write_stats(settings, own, outcome)
    except OSError as error:
        say(f"cannot write {settings.stats}: {error.strerror}")
    return outcome
