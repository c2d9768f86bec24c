"""A dataset that is a prefix of a bucket, in S3, Google Cloud Storage or Azure.

docs/s3.md has the rules.
"""

from importlib.util import find_spec

from milkweed.abi.settings import Dataset
from milkweed.errors import MilkweedError, missing_extra
from milkweed.sources.interface import Files, Source

__all__ = ["check", "open_files", "open_source"]

EXTRAS = {"s3": "s3", "gs": "gcs", "az": "azure"}


def check(url: str) -> bool:
    if not find_spec("obstore") or (url.startswith("s3") and not find_spec("botocore")):
        raise MilkweedError(missing_extra(url, EXTRAS[url[:2]]))
    from milkweed.sources.objects.access import check_access

    return check_access(url)


def open_files(url: str) -> Files:
    from milkweed.sources.objects.files import ObjectFiles

    return ObjectFiles(url)


def open_source(dataset: Dataset) -> Source:
    from milkweed.sources.objects.source import ObjectSource

    return ObjectSource(dataset)
