"""Datasets on mounted file systems."""

from milkweed.sources.directory.help import scan_part
from milkweed.sources.directory.scan import Scanner
from milkweed.sources.directory.source import DirectorySource
from milkweed.sources.directory.sparse import leave_out_vast_holes

__all__ = ["DirectorySource", "Scanner", "leave_out_vast_holes", "scan_part"]
