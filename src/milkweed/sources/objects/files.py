"""The objects that a URL names, itself or as a glob: archives in a bucket."""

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
        # The directory above the first wildcard.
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
        return {name: File(name, *each[1:]) for name, each in zip(names, objects, strict=True)}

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
    """As on a file system, ** stands for any number of directories."""
    if not parts or not wanted:
        return not parts and not wanted
    if wanted[0] == "**":
        return len(wanted) == 1 or _fit(parts, wanted[1:]) or _fit(parts[1:], wanted)
    return fnmatchcase(parts[0], wanted[0]) and _fit(parts[1:], wanted[1:])
