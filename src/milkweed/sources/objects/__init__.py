"""A prefix of an S3 bucket. docs/s3.md has the rules."""

from importlib.util import find_spec

from milkweed.abi.settings import Dataset
from milkweed.errors import MilkweedError, UsageError, missing_extra
from milkweed.sources.interface import Source

__all__ = ["check", "open_source"]

CHECK_ATTEMPTS = 4


def check(url: str) -> None:
    if not (find_spec("botocore") and find_spec("obstore")):
        raise MilkweedError(missing_extra(url, "s3"))
    from milkweed.sources.objects.client import Client

    client = Client(url, CHECK_ATTEMPTS)
    page = client.page(client.prefix, size=1)
    if not (page.objects or page.token):
        name = client.prefix.removesuffix("/")
        if name and any(each.key == name for each in client.page(name, size=1).objects):
            raise UsageError(f"{url} is one object: give the prefix that holds it")
        raise UsageError(f"{url}: there are no objects there")


def open_source(dataset: Dataset) -> Source:
    from milkweed.sources.objects.source import ObjectSource

    return ObjectSource(dataset)
