"""`milkweed stage` on one node."""

import queue

from milkweed.console import say
from milkweed.control import Event, Kind
from milkweed.errors import CannotCacheError
from milkweed.launch.attachment import Attachment
from milkweed.launch.command import leave_tidily_on_signals
from milkweed.launch.job import finish, refresh_stats
from milkweed.launch.progress import Progress
from milkweed.settings import Settings
from milkweed.sizes import format_size


def stage_datasets(settings: Settings) -> int:
    """What does not fit is only a warning, as it is for a job; what cannot be read is a failure."""
    leave_tidily_on_signals()
    attachment = Attachment(settings)
    attachment.holds_warnings = True
    events: queue.SimpleQueue[Event] = queue.SimpleQueue()
    attachment.listeners.append(events.put)
    refresh_stats(attachment)
    with attachment:
        outcome = _follow(attachment, events)
        finish(attachment, succeeded=True)
        fetched = format_size(attachment.session.counters()["bytes_from_source"])
    if attachment.was_last and not settings.quiet:
        say(f"this node holds {format_size(outcome['done'])}; it read {fetched} from the source")
    if outcome["homeless"]:
        shortfall = (
            f"{format_size(outcome['homeless'])} of this node's share found no room in the pool"
        )
        if settings.strict:
            raise CannotCacheError(shortfall)
        say(shortfall)
    if outcome["failed"]:
        raise CannotCacheError(
            f"{format_size(outcome['failed'])} could not be read, or not be stored"
        )
    return 0


def _follow(attachment: Attachment, events: queue.SimpleQueue[Event]) -> Event:
    progress = Progress("staging", "bytes")
    try:
        while True:
            try:
                event = events.get(timeout=1)
            except queue.Empty:
                if attachment.has_ended():
                    raise CannotCacheError("the agent ended before the staging did") from None
                continue
            if event["kind"] == Kind.WARNING and event["fallback"]:
                raise CannotCacheError(event["text"])
            if event["kind"] == Kind.READY:  # again after a restart
                attachment.send(Kind.STAGE)
            elif event["kind"] == Kind.STAGING and event["finished"]:
                return event
            elif event["kind"] == Kind.STAGING and not attachment.settings.quiet:
                progress.show(event["done"], event["total"])
    finally:
        progress.close()
