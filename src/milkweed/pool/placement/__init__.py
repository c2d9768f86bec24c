"""Which node keeps which unit. Pure: no I/O, clock or thread."""

from milkweed.pool.placement.lineup import Lineup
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

__all__ = [
    "NOBODY",
    "HasSpare",
    "Lineup",
    "Message",
    "Offer",
    "Outbox",
    "Placement",
    "Released",
    "Units",
    "nodes_named_in",
]
