"""The flags of `milkweed trace`, whose variables apply to `milkweed run --trace` too."""

from milkweed.base.sizes import format_size, parse_size
from milkweed.config.given import Flags, Given
from milkweed.config.options import Option, parse_directory, parse_switch, parse_text
from milkweed.errors import UsageError
from milkweed.tracing.format.layout import SLOT_BYTES
from milkweed.tracing.record.settings import TraceSettings

SMALLEST_LIMIT = 64 << 10
LARGEST_LIMIT = SLOT_BYTES << 31  # records number slots in 32 bits


def _parse_limit(text: str) -> int:
    if not SMALLEST_LIMIT <= (limit := parse_size(text)) <= LARGEST_LIMIT:
        bounds = f"{format_size(SMALLEST_LIMIT)} and {format_size(LARGEST_LIMIT)}"
        raise UsageError(f"{text!r} is not between {bounds}")
    return limit


_ALL = [
    Option("all", None, parse_switch, "Record outside the datasets too."),
    Option("limit", "SIZE", _parse_limit, "The most to record for one command. Default: 4G."),
    Option(
        "buffer",
        "DIR",
        parse_directory,
        "Where records wait until the command ends. Default: the node's fastest disk.",
    ),
    Option("node", "NAME", parse_text, "This node's name in the trace. Default: the host's."),
]
TRACE_OPTIONS = {option.name: option._replace(variable_prefix="MILKWEED_TRACE_") for option in _ALL}


def resolve_trace(flags: Flags) -> TraceSettings:
    given = Given(flags, TRACE_OPTIONS)
    return TraceSettings(
        everywhere=given.get("all", False),
        limit=given.get("limit", TraceSettings.limit),
        buffer=given.get("buffer"),
        node=given.get("node"),
    )
