"""Doubt and the lease: what lets a node answer for a bulk directory without asking the source."""

from milkweed.coherence.coherence import Coherence, Vetting
from milkweed.coherence.sweep import Sweep
from milkweed.coherence.writers import Writers

__all__ = ["Coherence", "Sweep", "Vetting", "Writers"]
