"""`milkweed bench`: what this cluster's source, disks and network can do."""

from milkweed.bench.prediction import survey

__all__ = ["survey"]
