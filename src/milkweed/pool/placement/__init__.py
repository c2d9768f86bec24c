"""Which node keeps which unit. Pure: no I/O, clock or thread."""

from milkweed.pool.placement.machine import (
    Message,
    Outbox,
    Placement,
    Released,
    Remind,
    Tell,
    Yield,
)
from milkweed.pool.placement.reservations import Reservations

__all__ = [
    "Message",
    "Outbox",
    "Placement",
    "Released",
    "Remind",
    "Reservations",
    "Tell",
    "Yield",
    "simulation",
]
