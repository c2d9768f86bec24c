"""A dataset that is a tar, a zip or a SquashFS image, or a glob of them.

docs/archives.md has the rules.
"""

from milkweed.abi.settings import Dataset
from milkweed.sources.interface import PackedSource, Surroundings

__all__ = ["check", "open_source"]


def check(url: str) -> None:
    """Raises a MilkweedError unless the first file that matches is an archive."""
    from milkweed.sources.archive.files import check_first_archive

    check_first_archive(url)


def open_source(dataset: Dataset, surroundings: Surroundings) -> PackedSource:
    from milkweed.sources.archive.source import ArchiveSource

    return ArchiveSource(dataset, surroundings)
