"""`milkweed run` on one node, from settings to exit status."""

import fcntl
import os
import stat
import time
from contextlib import ExitStack, nullcontext, suppress
from typing import TYPE_CHECKING

from milkweed.console import say
from milkweed.control import Event, Kind
from milkweed.errors import UNCACHED, CannotCacheError
from milkweed.launch.attachment import Attachment
from milkweed.launch.command import (
    leave_tidily_on_signals,
    original_environment,
    run_command,
)
from milkweed.launch.stats import is_prometheus, refresh_file, write_stats
from milkweed.launch.summary import summary
from milkweed.session import SessionDirectory
from milkweed.settings import Settings

if TYPE_CHECKING:
    from milkweed.trace.recording import Recording

STATS_SECONDS = 1.0


def run_job(settings: Settings, command: list[str]) -> int:
    environment = original_environment()
    recording = _recording(settings)
    leave_tidily_on_signals()
    if os.path.isdir(environment.get("MILKWEED_SESSION", "")):
        say("this runs inside another `milkweed run`, which will not see what this command changes")
    with ExitStack() as stack:
        attachment = _attach(settings, stack)
        if attachment:
            environment |= attachment.environment(environment)
        with recording or nullcontext():
            if recording:
                environment |= recording.environment(environment)
            status = run_command(command, environment)
        if attachment:
            finish(attachment, succeeded=status == 0)
            if attachment.was_last and not settings.quiet:
                expects_reads = status == 0 and not attachment.trouble
                for line in summary(attachment.session, expects_reads):
                    say(line)
    return status


def _recording(settings: Settings) -> "Recording | None":
    if not settings.trace:
        return None
    from milkweed.launch.trace_options import resolve_trace
    from milkweed.trace.recording import Recording

    disks = [tier.path for tier in settings.tiers]
    return Recording(settings, settings.trace, resolve_trace({}), disks)


def _attach(settings: Settings, stack: ExitStack) -> Attachment | None:
    attachment = Attachment(settings)
    attachment.holds_warnings = settings.strict
    refresh_stats(attachment)
    try:
        stack.enter_context(attachment)
        _note_inherited_outputs(attachment.session)
        if settings.strict:
            attachment.wait_until_ready()
    except CannotCacheError as error:
        if settings.strict:
            raise CannotCacheError(f"{error} (not starting, because of --strict)") from None
        if settings.has_buckets:
            raise  # a bucket cannot be read uncached
        say(f"{error}; {UNCACHED}")
        return None
    attachment.holds_warnings = False
    return attachment


def refresh_stats(attachment: Attachment) -> None:
    written_at = 0.0

    def refresh(event: Event) -> None:
        nonlocal written_at
        if event["kind"] != Kind.GOODBYE and time.monotonic() - written_at >= STATS_SECONDS:
            written_at = time.monotonic()
            refresh_file(attachment.settings, attachment.session.counters())

    if is_prometheus(attachment.settings):
        attachment.listeners.append(refresh)


def finish(attachment: Attachment, succeeded: bool) -> None:
    """Of a node's ranks, the last to leave writes last, and so leaves the whole job's counters."""
    settings = attachment.settings
    refresh_file(settings, attachment.session.counters())
    counters = attachment.finish(succeeded)
    try:
        if attachment.was_last:
            write_stats(settings, counters)
    except OSError as error:
        say(f"cannot write {settings.stats}: {error.strerror}")


def _note_inherited_outputs(session: SessionDirectory) -> None:
    """A log that the shell or the scheduler opened inside the dataset grows without any `open`."""
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):
            writable = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY
            if (
                writable
                and os.get_inheritable(descriptor)
                and stat.S_ISREG(os.fstat(descriptor).st_mode)
            ):
                session.announce_change(os.readlink(b"/proc/self/fd/%d" % descriptor))
