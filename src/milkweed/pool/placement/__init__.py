"""Which node keeps which unit. Pure: no I/O, clock or thread."""

from milkweed.pool.placement.machine import Placement, Units
from milkweed.pool.placement.messages import (
    NOBODY,
    HasSpare,
    Message,
    Offer,
    Outbox,
    Released,
    nodes_named_in,
)
from milkweed.pool.placement.participants import Participants

__all__ = [
    "NOBODY",
    "HasSpare",
    "Message",
    "Offer",
    "Outbox",
    "Participants",
    "Placement",
    "Released",
    "Units",
    "nodes_named_in",
]
