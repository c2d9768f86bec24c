"""Which node keeps which unit. Pure: no I/O, clock or thread."""

from milkweed.pool.placement.lineup import Lineup
from milkweed.pool.placement.machine import Placement, Units
from milkweed.pool.placement.messages import NOBODY, Message, Outbox, Released, nodes_named_in
from milkweed.pool.placement.reservations import Reservations

__all__ = [
    "NOBODY",
    "Lineup",
    "Message",
    "Outbox",
    "Placement",
    "Released",
    "Reservations",
    "Units",
    "nodes_named_in",
]
