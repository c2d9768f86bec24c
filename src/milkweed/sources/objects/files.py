"""Finds and reads the archives in a bucket that a URL names, itself or as a glob."""

import re
from fnmatch import fnmatchcase
from functools import cached_property

from milkweed.abi.layout import Status
from milkweed.abi.transfer_errors import TransferError
from milkweed.errors import CannotCacheError
from milkweed.sources.interface import File
from milkweed.sources.objects.client import BucketError, Object
from milkweed.sources.objects.clouds import connect
from milkweed.sources.objects.download import Downloader
from milkweed.sources.objects.fetcher import Version


class ObjectFiles:
    def __init__(self, url: str) -> None:
        # The base is the directory above the first wildcard.
        self._base = re.split(r"[*?[]", url := url.rstrip("/"))[0].rpartition("/")[0]
        self._pattern = url.removeprefix(self._base + "/")
        self._downloader = Downloader(self._base)

    @cached_property
    def _files(self) -> dict[str, File]:
        try:
            client = connect(self._base)
            if only := client.find(client.prefix + self._pattern):
                objects = [only]
            elif re.search(r"[*?[]", self._pattern):
                everything = (each for page in client.all_objects() for each in page)
                objects = [each for each in everything if self._matches(each, client.prefix)]
            else:
                objects = []
        except BucketError as error:
            raise CannotCacheError(str(error)) from None
        names = [f"{self._base}/{each.key.removeprefix(client.prefix)}" for each in objects]
        return {
            name: File(name, *each[1:], f"{each.size} {each.etag or each.modified}")
            for name, each in zip(names, objects, strict=True)
        }

    def _matches(self, listed: Object, prefix: str) -> bool:
        parts, wanted = listed.key.removeprefix(prefix).split("/"), self._pattern.split("/")
        return all(parts) and _fit(parts, wanted)

    def names(self) -> list[str]:
        return sorted(self._files)

    def describe(self, name: str) -> File:
        if name not in self._files:
            raise TransferError(Status.CHANGED)
        return self._files[name]

    def read(self, file: File, start: int, size: int) -> bytes:
        name = file.name.removeprefix(self._base + "/")
        version = Version(name, file.version, file.size, file.modified)
        return b"".join(self._downloader.blocks(version, start, size))


def _fit(parts: list[str], wanted: list[str]) -> bool:
    """Returns whether a key fits a glob. As on a file system, ** is any number of directories."""
    reached = {0}  # how many of the parts the glob may have matched so far
    for pattern in [*wanted, "*"] if wanted[-1] == "**" else wanted:
        if pattern == "**":
            reached = set(range(min(reached, default=len(parts)), len(parts)))
        else:
            reached = {
                at + 1 for at in reached if at < len(parts) and fnmatchcase(parts[at], pattern)
            }
    return len(parts) in reached
