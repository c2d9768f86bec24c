"""Datasets on mounted file systems."""

from milkweed.sources.directory.source import DirectorySource

__all__ = ["DirectorySource"]
