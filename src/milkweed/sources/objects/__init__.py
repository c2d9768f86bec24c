"""A prefix of an S3 bucket. docs/s3.md has the rules."""

from importlib.util import find_spec

from milkweed.abi.settings import Dataset
from milkweed.errors import MilkweedError, missing_extra
from milkweed.sources.interface import Source

__all__ = ["check", "open_source"]


def check(url: str) -> None:
    if not (find_spec("botocore") and find_spec("obstore")):
        raise MilkweedError(missing_extra(url, "s3"))
    from milkweed.sources.objects.access import check_access

    check_access(url)


def open_source(dataset: Dataset) -> Source:
    from milkweed.sources.objects.source import ObjectSource

    return ObjectSource(dataset)
