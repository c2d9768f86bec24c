"""Turns a bucket's keys into directories. docs/s3.md has the rules for keys that are no paths."""

import os
import stat
from collections.abc import Iterable
from dataclasses import dataclass, field
from hashlib import blake2b

import numpy as np

from milkweed.catalog.filters import Filter, Parts
from milkweed.catalog.soundness import NAME_MAX
from milkweed.catalog.tree import SECOND, Tree
from milkweed.errors import CannotCacheError
from milkweed.layout import BUCKET_DEVICE, PATH_SIZE, Flag
from milkweed.settings import Dataset
from milkweed.sources.folder import Folder
from milkweed.sources.s3_client import NO_PATH, BucketError, Client, Object
from milkweed.sources.s3_listing import list_objects

BLOCK_SIZE = 128 << 10  # stdio and Python read this much at a time
DIRECTORY_SIZE = 4096
DOTS = [b".", b".."]


@dataclass
class Directory:
    files: dict[bytes, tuple[int, int, bytes]] = field(default_factory=dict)  # size, time, ETag
    children: dict[bytes, "Directory"] = field(default_factory=dict)


def list_bucket(tree: Tree, dataset: Dataset, chosen: Filter) -> list[str]:
    """Returns warnings for the user."""
    assert dataset.url
    keys = Keys(tree, os.path.realpath(os.fsencode(dataset.path)))
    try:
        client = Client(dataset.url)
        for objects in list_objects(client):
            keys.add(objects, client.prefix)
    except BucketError as error:
        raise CannotCacheError(str(error)) from None
    keys.make_folders(chosen)
    if not keys.left_out:
        return []
    return [
        f"{dataset.url}: left out {len(keys.left_out):,} of its keys, such as "
        f"{min(keys.left_out)!r}, since no file can have such a name there"
    ]


class Keys:
    def __init__(self, tree: Tree, root: bytes) -> None:
        self._tree, self._root = tree, root
        self._directories = {b"": Directory()}
        self._newest = 0
        self.left_out: list[str] = []

    def add(self, objects: Iterable[Object], prefix: str) -> None:
        known, files = len(self._directories), 0
        for key, size, modified, etag in objects:
            path = key.removeprefix(prefix).encode()
            if NO_PATH.search(path) or self._is_too_long(path) or not key.startswith(prefix):
                self.left_out.append(key.removeprefix(prefix))
                continue
            head, _, name = path.rpartition(b"/")
            directory = self._directory(head)
            self._newest = max(self._newest, modified)
            if name:
                directory.files[name] = size, modified, etag.encode()
                files += 1
            elif size:  # a directory's marker, but with content that has nowhere to go
                self.left_out.append(path.decode())
        self._tree.count_found(names := files + len(self._directories) - known)
        self._tree.count_described(names)

    def _is_too_long(self, path: bytes) -> bool:
        if len(self._root) + 1 + len(path) >= PATH_SIZE:
            return True
        return len(path) > NAME_MAX and max(map(len, path.split(b"/"))) > NAME_MAX

    def _directory(self, path: bytes) -> Directory:
        if not (directory := self._directories.get(path)):
            directory, parts = self._directories[b""], path.split(b"/")
            for depth, name in enumerate(parts, 1):
                directory = directory.children.setdefault(name, Directory())
                self._directories[b"/".join(parts[:depth])] = directory
        return directory

    def make_folders(self, chosen: Filter) -> None:
        while self._directories:
            path, directory = self._directories.popitem()
            for name in directory.files.keys() & directory.children.keys():
                del directory.files[name]
                self.left_out.append(os.path.join(path, name).decode())
            whole = os.path.join(self._root, path) if path else self._root
            folder = self._tree.listed[whole] = self._as_folder(whole, directory)
            if chosen:
                _flag_uncached(folder, tuple(path.decode().split("/")) if path else (), chosen)
            directory.files.clear()

    def _as_folder(self, path: bytes, directory: Directory) -> Folder:
        names = DOTS + sorted([*directory.files, *directory.children])
        folder = Folder.of_names(b"".join(name + b"\0" for name in names))
        entries = folder.entries
        files = [index for index, name in enumerate(names) if name in directory.files]
        listed = [directory.files[names[index]] for index in files]
        sizes, times, etags = zip(*listed, strict=True) if listed else ((), (), ())
        folder.targets = dict(zip(files, etags, strict=True))

        paths = [path, os.path.dirname(path), *(path + b"/" + name for name in names[2:])]
        entries["ino"] = [_number(each) >> 2 | 1 for each in paths]
        entries["device"], entries["blksize"] = BUCKET_DEVICE, BLOCK_SIZE
        entries["uid"], entries["gid"] = os.geteuid(), os.getegid()
        entries["flags"], entries["flags"][: len(DOTS)] = Flag.KNOWN, Flag.DOT
        entries["nlink"] = 1  # for a directory, this tells find not to count on it
        entries["mode"], entries["mode"][files] = stat.S_IFDIR | 0o755, stat.S_IFREG | 0o444
        entries["type"] = entries["mode"] >> 12
        entries["size"], entries["size"][files] = DIRECTORY_SIZE, sizes
        entries["blocks"] = np.minimum((entries["size"] + 511) // 512, 0xFFFF_FFFF)
        entries["mtime"], entries["mtime"][files] = self._newest, times
        entries["mtime"] *= SECOND
        entries["atime"] = entries["ctime"] = entries["mtime"]
        # Copies are named by ctime, so it carries the ETag. Going back keeps it out of the future.
        entries["ctime"][files] -= np.array([_number(etag) % SECOND for etag in etags], np.int64)
        return folder


def _flag_uncached(folder: Folder, parts: Parts, chosen: Filter) -> None:
    names = folder.all_names()
    is_file = folder.entries["type"] == stat.S_IFREG >> 12
    left_out = ~np.array(chosen.choose(parts, names, [False] * len(names)))
    folder.entries["flags"][is_file & left_out] |= Flag.UNCACHED.value


def _number(text: bytes) -> int:
    return int.from_bytes(blake2b(text, digest_size=8).digest())
