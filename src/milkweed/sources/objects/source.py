"""Lists, identifies and reads the objects below a prefix."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from milkweed.abi import pump
from milkweed.abi.layout import CHUNK_SIZE
from milkweed.abi.settings import Dataset
from milkweed.base.files import write_fully
from milkweed.base.threads import Workers
from milkweed.errors import CannotCacheError
from milkweed.sources.filters import Filter
from milkweed.sources.interface import Identity
from milkweed.sources.objects.client import ODD_KEY, BucketError, Object
from milkweed.sources.objects.clouds import connect
from milkweed.sources.objects.download import Downloader
from milkweed.sources.objects.fetcher import Version
from milkweed.sources.tree import SECOND, Tree
from milkweed.sources.virtual import Member, VirtualListing, identity_of

PARALLEL_RANGES = 16


class ObjectSource:
    is_virtual = True

    def __init__(self, dataset: Dataset) -> None:
        self._url, self._root = dataset.name, os.path.realpath(os.fsencode(dataset.path))
        self._downloader = Downloader(self._url)
        self._workers = Workers(PARALLEL_RANGES)

    def list(self, tree: Tree, chosen: Filter, off_limits: Sequence[Path]) -> Sequence[str]:
        listing = VirtualListing(tree, self._root, self._url)
        try:
            client = connect(self._url)
            for objects in client.all_objects():
                listing.add(_as_member(each, client.prefix) for each in objects)
        except BucketError as error:
            raise CannotCacheError(str(error)) from None
        if not (left_out := listing.finish(chosen)):
            return []
        return [
            f"{self._url}: left out {len(left_out):,} of its keys, such as {min(left_out)!r}, "
            "since no file can have such a name there"
        ]

    def identify(self, path: bytes) -> Identity | None:
        try:
            client = connect(self._url)
            found = client.find(client.prefix + self._name_of(path))
        except BucketError:
            return None
        return found and identity_of(self._root, self._url, _as_member(found, client.prefix))

    def read(
        self,
        file: Identity,
        start: int,
        size: int,
        to: int,
        at: int = 0,
        on_ends: Callable[[], None] | None = None,
    ) -> int:
        name, etag = self._name_of(file.path), file.version.decode()
        version = Version(name, etag, file.size, file.mtime // SECOND)
        failures: list[Exception] = []

        def copy(done: int) -> None:
            try:
                if not failures:  # or else each range would wait out its own retries
                    length = min(CHUNK_SIZE, size - done)
                    for block in self._downloader.blocks(version, start + done, length):
                        write_fully(to, block, at + done)
                        done += len(block)
            except Exception as error:
                failures.append(error)

        if size <= CHUNK_SIZE:
            copy(0)
        else:
            self._workers.map(copy, range(0, size, CHUNK_SIZE))
        if failures:
            raise failures[0]
        return pump.checksum_of_file(to, size, at)

    def _name_of(self, path: bytes) -> str:
        return path[len(self._root) + 1 :].decode()


def _as_member(listed: Object, prefix: str) -> Member:
    name = listed.key.removeprefix(prefix)
    if not listed.key.startswith(prefix) or ODD_KEY.search(name.encode()):
        name = f"/{name.lstrip('/')}"  # which leaves it out
    return Member(name.encode(), listed.size, listed.modified, listed.etag.encode())
