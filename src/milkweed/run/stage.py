"""`milkweed stage` on one node."""

import queue
from dataclasses import replace

from milkweed.abi import control
from milkweed.abi.control import Event
from milkweed.abi.settings import Settings
from milkweed.base.console import say
from milkweed.base.sizes import format_size
from milkweed.errors import CannotCacheError
from milkweed.run.command import leave_tidily_on_signals
from milkweed.run.job import finish, refresh_stats
from milkweed.run.progress import Progress
from milkweed.run.supervisor import Supervisor


def stage_datasets(settings: Settings) -> int:
    """Returns the exit status. What does not fit is a warning; what cannot be read is a failure."""
    leave_tidily_on_signals()
    settings = _with_lasting_tiers(settings)
    supervisor = Supervisor(settings)
    supervisor.holds_warnings = True
    events: queue.SimpleQueue[Event] = queue.SimpleQueue()
    supervisor.listeners.append(events.put)
    refresh_stats(supervisor)
    with supervisor:
        outcome = _follow(supervisor, events)
        finish(supervisor, succeeded=True)
        fetched = format_size(supervisor.session.counters()["bytes_from_source"])
    if supervisor.was_last and not settings.quiet:
        say(f"this node holds {format_size(outcome.done)}; it read {fetched} from the source")
    if outcome.not_public:
        say(
            f"left {outcome.not_public:,} copies out of the public cache, since not all may read them"
        )
    if outcome.without_room:
        shortfall = (
            f"{format_size(outcome.without_room)} of this node's share found no room in the pool"
        )
        if settings.strict:
            raise CannotCacheError(shortfall)
        say(shortfall)
    if outcome.failed:
        raise CannotCacheError(f"{format_size(outcome.failed)} could not be read, or not be stored")
    return 0


def _with_lasting_tiers(settings: Settings) -> Settings:
    """Leaves out temporary tiers, so that this node's share goes to nodes that can keep it."""
    lasting = tuple(tier for tier in settings.tiers if not tier.is_temporary)
    if lasting != settings.tiers:
        lack = (
            "this node stages nothing, since it has no disk and its copies in memory would end with "
            "this command: to keep them, give --cache /dev/shm here and to the job"
        )
        if settings.strict:
            raise CannotCacheError(lack)
        say(lack)
    lasting = tuple(replace(tier, is_public=tier.path == settings.site.public) for tier in lasting)
    return replace(settings, tiers=lasting, is_staging=True)


def _follow(supervisor: Supervisor, events: queue.SimpleQueue[Event]) -> control.Staging:
    progress = Progress("staging", "bytes")
    try:
        while True:
            try:
                event = events.get(timeout=1)
            except queue.Empty:
                if supervisor.has_ended():
                    raise CannotCacheError("the agent ended before the staging did") from None
                continue
            match event:
                case control.Problem(text, fallback) if fallback:
                    raise CannotCacheError(text)
                case control.Ready():  # A restarted agent says it again.
                    supervisor.send(control.StartStaging())
                case control.Staging(finished=True):
                    return event
                case control.Staging(total, done) if not supervisor.settings.quiet:
                    progress.show(done, total)
    finally:
        progress.close()
