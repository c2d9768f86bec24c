"""Copies, on a node's disks and in its memory. docs/internals/formats.md gives the format."""

from milkweed.store.copies import Copies, Copy, TierFailedError, Writer
from milkweed.store.public import PublicTier, open_public_tier
from milkweed.store.room import Book
from milkweed.store.stand_ins import stand_in
from milkweed.store.tier import OpenTier, open_tiers
from milkweed.store.window import Window, nameless_copy

__all__ = [
    "Book",
    "Copies",
    "Copy",
    "OpenTier",
    "PublicTier",
    "TierFailedError",
    "Window",
    "Writer",
    "inventory",
    "nameless_copy",
    "open_public_tier",
    "open_tiers",
    "stand_in",
]
