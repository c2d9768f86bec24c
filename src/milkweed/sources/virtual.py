"""Turns a flat list of files, such as a bucket's keys, into the folders of a virtual dataset."""

import os
import stat
from collections.abc import Iterable
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import NamedTuple

import numpy as np

from milkweed.abi.layout import LONGEST_NAME, PATH_SIZE, VIRTUAL_DEVICE, Flag
from milkweed.sources.filters import Filter, Parts
from milkweed.sources.folder import Folder
from milkweed.sources.interface import NO_PATH, Identity
from milkweed.sources.tree import SECOND, Tree

BLOCK_SIZE = 128 << 10  # stdio and Python read this much at a time
DIRECTORY_SIZE = 4096
FILE_MODE = stat.S_IFREG | 0o444
DOTS = [b".", b".."]


class Member(NamedTuple):
    name: bytes  # from the dataset's root; a directory's ends in a slash
    size: int
    modified: int  # whole seconds since the epoch
    version: bytes  # differs whenever the content does, and has no NUL


@dataclass
class Directory:
    files: dict[bytes, tuple[int, int, bytes]] = field(default_factory=dict)  # as in Member
    children: dict[bytes, "Directory"] = field(default_factory=dict)


def identity_of(root: bytes, url: str, member: Member) -> Identity:
    """As the catalog will have it."""
    path, mtime = root + b"/" + member.name, member.modified * SECOND
    ctime = mtime - _ctime_offset(member.version)
    ino = _ino_of(os.path.join(os.fsencode(url), member.name))
    return Identity(path, member.size, FILE_MODE, ino, mtime, ctime, member.version)


class VirtualListing:
    def __init__(self, tree: Tree, root: bytes, url: str) -> None:
        self._tree, self._root, self._url = tree, root, os.fsencode(url)
        self._directories = {b"": Directory()}
        self._newest = 0
        self._left_out: list[bytes] = []

    def add(self, members: Iterable[Member]) -> None:
        known, files = len(self._directories), 0
        for path, size, modified, version in members:
            if NO_PATH.search(path) or self._is_too_long(path):
                self._left_out.append(path)
                continue
            head, _, name = path.rpartition(b"/")
            directory = self._directory(head)
            self._newest = max(self._newest, modified)
            if name:
                directory.files[name] = size, modified, version
                files += 1
            elif size:  # a directory, but with content that has nowhere to go
                self._left_out.append(path)
        self._tree.count_found(names := files + len(self._directories) - known)
        self._tree.count_described(names)

    def _is_too_long(self, path: bytes) -> bool:
        if len(self._root) + 1 + len(path) >= PATH_SIZE:
            return True
        return len(path) > LONGEST_NAME and max(map(len, path.split(b"/"))) > LONGEST_NAME

    def _directory(self, path: bytes) -> Directory:
        if not (directory := self._directories.get(path)):
            directory, parts = self._directories[b""], path.split(b"/")
            for depth, name in enumerate(parts, 1):
                directory = directory.children.setdefault(name, Directory())
                self._directories[b"/".join(parts[:depth])] = directory
        return directory

    def finish(self, chosen: Filter) -> list[str]:
        """Puts the folders in the tree. Returns the names that no file can have."""
        while self._directories:
            path, directory = self._directories.popitem()
            for name in directory.files.keys() & directory.children.keys():
                del directory.files[name]
                self._left_out.append(os.path.join(path, name))
            whole = os.path.join(self._root, path) if path else self._root
            folder = self._tree.listed[whole] = self._as_folder(path, directory)
            if chosen:
                _flag_uncached(folder, tuple(path.decode().split("/")) if path else (), chosen)
            directory.files.clear()
        return [name.decode(errors="replace") for name in self._left_out]

    def _as_folder(self, path: bytes, directory: Directory) -> Folder:
        names = DOTS + sorted([*directory.files, *directory.children])
        folder = Folder.of_names(b"".join(name + b"\0" for name in names))
        entries = folder.entries
        files = [index for index, name in enumerate(names) if name in directory.files]
        listed = [directory.files[names[index]] for index in files]
        sizes, times, versions = zip(*listed, strict=True) if listed else ((), (), ())
        folder.targets = dict(zip(files, versions, strict=True))

        url = os.path.join(self._url, path).rstrip(b"/")
        urls = [url, url.rpartition(b"/")[0], *(url + b"/" + name for name in names[2:])]
        entries["ino"] = [_ino_of(each) for each in urls]
        entries["device"], entries["blksize"] = VIRTUAL_DEVICE, BLOCK_SIZE
        entries["uid"], entries["gid"] = os.geteuid(), os.getegid()
        entries["flags"], entries["flags"][: len(DOTS)] = Flag.KNOWN, Flag.DOT
        entries["nlink"] = 1  # for a directory, this tells find not to count on it
        entries["mode"], entries["mode"][files] = stat.S_IFDIR | 0o755, FILE_MODE
        entries["type"] = entries["mode"] >> 12
        entries["size"], entries["size"][files] = DIRECTORY_SIZE, sizes
        entries["blocks"] = np.minimum((entries["size"] + 511) // 512, 0xFFFF_FFFF)
        entries["mtime"], entries["mtime"][files] = self._newest, times
        entries["mtime"] *= SECOND
        entries["atime"] = entries["ctime"] = entries["mtime"]
        entries["ctime"][files] -= np.array(list(map(_ctime_offset, versions)), np.int64)
        return folder


def _flag_uncached(folder: Folder, parts: Parts, chosen: Filter) -> None:
    names = folder.all_names()
    is_file = folder.entries["type"] == stat.S_IFREG >> 12
    left_out = ~np.array(chosen.choose(parts, names, [False] * len(names)))
    folder.entries["flags"][is_file & left_out] |= Flag.UNCACHED.value


def _ino_of(url: bytes) -> int:
    """The same wherever the dataset is shown: peers know a virtual file by it."""
    return _number(url) >> 2 | 1


def _ctime_offset(version: bytes) -> int:
    """Copies are named by ctime, so it carries the version. Going back keeps it out of the future."""
    return _number(version) % SECOND


def _number(text: bytes) -> int:
    return int.from_bytes(blake2b(text, digest_size=8).digest())
