"""Doubt and the lease: what lets a node answer for a bulk directory without asking the source."""

from milkweed.coherence.coherence import Coherence, ScanStart
from milkweed.coherence.sweep import Sweep
from milkweed.coherence.writers import Writers

__all__ = ["Coherence", "ScanStart", "Sweep", "Writers"]
