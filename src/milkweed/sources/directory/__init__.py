"""Datasets on mounted file systems."""

from milkweed.sources.directory.help import scan_part
from milkweed.sources.directory.source import DirectorySource

__all__ = ["DirectorySource", "scan_part"]
