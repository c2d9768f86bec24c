"""Copies, on a node's disks and in its memory. docs/architecture.md gives the format."""

from milkweed.store.copies import Copies, Copy, TierFailedError, Writer
from milkweed.store.stand_ins import stand_in
from milkweed.store.tier import OpenTier, open_tiers
from milkweed.store.window import MOST_COPIES, Window, nameless_copy

__all__ = [
    "MOST_COPIES",
    "Copies",
    "Copy",
    "OpenTier",
    "TierFailedError",
    "Window",
    "Writer",
    "inventory",
    "nameless_copy",
    "open_tiers",
    "stand_in",
]
