"""Measures what this cluster's source, disks and network can do, for `milkweed bench`."""

from milkweed.bench.prediction import survey

__all__ = ["survey"]
