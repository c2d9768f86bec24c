"""A tar or zip file, or a glob of them. docs/archives.md has the rules."""

from milkweed.abi.settings import Dataset
from milkweed.sources.interface import PackedSource, Surroundings

__all__ = ["check", "open_source"]


def check(url: str) -> None:
    from milkweed.sources.archive.files import check_first_archive

    check_first_archive(url)


def open_source(dataset: Dataset, surroundings: Surroundings) -> PackedSource:
    from milkweed.sources.archive.source import ArchiveSource

    return ArchiveSource(dataset, surroundings)
