"""Sources are where datasets live. interface.py says what a source does, and kinds.py how to add one.

The modules that need numpy, which `run` does without, are imported by their own names.
"""

from milkweed.sources.filters import Filter
from milkweed.sources.interface import (
    END_SIZE,
    KEPT_ENDING,
    Identity,
    PackedSource,
    Source,
    Surroundings,
)
from milkweed.sources.kept_files import keep_within_budget, note_use
from milkweed.sources.kinds import KINDS, prepared

__all__ = [
    "END_SIZE",
    "KEPT_ENDING",
    "KINDS",
    "Filter",
    "Identity",
    "PackedSource",
    "Source",
    "Surroundings",
    "combined",
    "folder",
    "keep_within_budget",
    "mount_point",
    "note_use",
    "prepared",
    "tree",
    "virtual",
]
