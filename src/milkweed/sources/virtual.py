"""Turns a flat list of files, a bucket's or an archive's, into the folders of a virtual dataset."""

import os
import re
import stat
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import Any, NamedTuple

import numpy as np

from milkweed.abi.layout import LONGEST_NAME, PATH_SIZE, VIRTUAL_DEVICE, Flag
from milkweed.sources.filters import Filter, Parts
from milkweed.sources.folder import Folder
from milkweed.sources.interface import Identity
from milkweed.sources.tree import SECOND, Tree

BLOCK_SIZE = 128 << 10  # stdio and Python read this much at a time
DIRECTORY_SIZE = 4096
FILE_MODE = stat.S_IFREG | 0o444
DOTS = [b".", b".."]
LATEST = 2**63 // SECOND - 1  # of the times that an entry can hold
# Matches a relative path that cannot be shown as it is: it has a NUL, or a part "", "." or "..".
NO_PATH = re.compile(rb"\0|(?:^|/)\.{0,2}/|(?:^|/)\.\.?\Z")


class Member(NamedTuple):
    name: bytes  # from the dataset's root; a directory's ends in a slash
    size: int
    modified: int  # whole seconds since the epoch
    # A file's version differs whenever its content does, and has no NUL. What follows a line break
    # only helps to find the content, and may differ between nodes. A link has its target here.
    version: bytes
    mode: int = FILE_MODE
    order: int = 0  # see Folder
    names: int = 1  # that the file has


@dataclass
class Directory:
    files: dict[bytes, tuple[Any, ...]] = field(default_factory=dict)  # a Member, less its name
    children: set[bytes] = field(default_factory=set)


def plain_name(name: bytes) -> bytes:
    """Returns a member's name as tar would unpack it: with no leading slash, and no part "" or "."."""
    return b"/".join(part for part in name.split(b"/") if part not in (b"", b"."))


def identity_of(root: bytes, url: str, member: Member) -> Identity:
    """Returns the identity that the catalog will have for a member."""
    path, mtime = root + b"/" + member.name, member.modified * SECOND
    ctime = mtime - _ctime_offset(member.version)
    ino = _ino_of(os.path.join(os.fsencode(url), member.name))
    return Identity(path, member.size, FILE_MODE, ino, mtime, ctime, member.version)


def virtual_files(tree: Tree) -> Iterator[Identity]:
    for path, folder in tree.listed.items():
        for index, version in folder.targets.items():
            entry = folder.entries[index]
            if entry["device"] == VIRTUAL_DEVICE and stat.S_ISREG(int(entry["mode"])):
                size, mode, ino, mtime, ctime = (int(entry[name]) for name in Identity._fields[1:6])
                name = os.path.join(path, folder.name(index))
                yield Identity(name, size, mode, ino, mtime, ctime, version)


class VirtualListing:
    def __init__(self, tree: Tree, root: bytes, url: str) -> None:
        self._tree, self._root, self._url = tree, root, os.fsencode(url)
        self._directories = {b"": Directory()}
        self._newest = 0
        self._left_out: list[bytes] = []
        self.replaced: list[str] = []  # names that have come more than once
        self.outward_links: list[str] = []

    def add(self, members: Iterable[Member]) -> None:
        known, files = len(self._directories), 0
        for member in members:
            path, size, modified = member[:3]
            if NO_PATH.search(path) or self._is_too_long(path) or not _can_be_shown(member):
                self._left_out.append(path)
                continue
            head, _, name = path.rpartition(b"/")
            directory = self._directory(head)
            self._newest = max(self._newest, min(modified, LATEST))
            if name:
                if name in directory.files:
                    self.replaced.append(os.fsdecode(path))
                directory.files[name] = member[1:]
                files += 1
                if stat.S_ISLNK(member.mode) and self._leads_outside(head, member.version):
                    self.outward_links.append(os.fsdecode(path))
            elif size:  # a directory's content has nowhere to go
                self._left_out.append(path)
        self._tree.count_found(names := files + len(self._directories) - known)
        self._tree.count_described(names)

    def _is_too_long(self, path: bytes) -> bool:
        if len(self._root) + 1 + len(path) >= PATH_SIZE:
            return True
        return len(path) > LONGEST_NAME and max(map(len, path.split(b"/"))) > LONGEST_NAME

    def _leads_outside(self, directory: bytes, target: bytes) -> bool:
        path = os.path.normpath(os.path.join(self._root, directory, target))
        return not (path + b"/").startswith(self._root + b"/")

    def _directory(self, path: bytes) -> Directory:
        """Returns the directory, after adding it and those above it if they are new."""
        if not (directory := self._directories.get(path)):
            directory, is_new = self._directories.setdefault(path, Directory()), True
            while is_new:
                path, _, name = path.rpartition(b"/")
                is_new = path not in self._directories
                self._directories.setdefault(path, Directory()).children.add(name)
        return directory

    def finish(self, chosen: Filter) -> list[str]:
        """Puts the folders in the tree. Returns the names that no file can have."""
        while self._directories:
            path, directory = self._directories.popitem()
            for name in directory.files.keys() & directory.children:
                if directory.files.pop(name)[0]:  # some tools mark a directory by an empty object
                    self._left_out.append(os.path.join(path, name))
            whole = os.path.join(self._root, path) if path else self._root
            folder = self._tree.listed[whole] = self._as_folder(path, directory)
            if chosen:
                _flag_uncached(folder, tuple(os.fsdecode(path).split("/")) if path else (), chosen)
            directory.files.clear()
            self._tree.finish(whole)
        return [name.decode(errors="replace") for name in self._left_out]

    def _as_folder(self, path: bytes, directory: Directory) -> Folder:
        names = DOTS + sorted([*directory.files, *directory.children])
        folder = Folder.of_names(b"".join(name + b"\0" for name in names))
        entries = folder.entries
        files = [index for index, name in enumerate(names) if name in directory.files]
        listed = [directory.files[names[index]] for index in files]
        columns = zip(*listed, strict=True) if listed else [()] * (len(Member._fields) - 1)
        sizes, times, versions, modes, orders, counts = columns
        folder.targets = dict(zip(files, versions, strict=True))

        url = os.path.join(self._url, path).rstrip(b"/")
        urls = [url, url.rpartition(b"/")[0], *(url + b"/" + name for name in names[2:])]
        for index, count in zip(files, counts, strict=True):
            if count > 1:  # its names will not do, since a later member may have taken one
                urls[index] = self._url + b"\0" + folder.targets[index].partition(b"\n")[0]
        entries["ino"] = [_ino_of(each) for each in urls]
        entries["device"], entries["blksize"] = VIRTUAL_DEVICE, BLOCK_SIZE
        entries["uid"], entries["gid"] = os.geteuid(), os.getegid()
        entries["flags"], entries["flags"][: len(DOTS)] = Flag.KNOWN, Flag.DOT
        entries["nlink"] = 1  # for a directory, this tells find not to count on it
        entries["nlink"][files] = counts
        entries["mode"], entries["mode"][files] = stat.S_IFDIR | 0o755, modes
        entries["type"] = entries["mode"] >> 12
        entries["size"], entries["size"][files] = DIRECTORY_SIZE, sizes
        entries["blocks"] = np.minimum((entries["size"] + 511) // 512, 0xFFFF_FFFF)
        entries["mtime"], entries["mtime"][files] = (
            self._newest,
            [min(max(time, 1 - LATEST), LATEST) for time in times],
        )
        entries["mtime"] *= SECOND
        entries["atime"] = entries["ctime"] = entries["mtime"]
        entries["ctime"][files] -= np.array(list(map(_ctime_offset, versions)), np.int64)
        if any(orders):
            folder.order = np.zeros(len(names), np.int64)
            folder.order[files] = orders
        return folder


def _can_be_shown(member: Member) -> bool:
    if stat.S_ISLNK(member.mode):
        return 0 < len(member.version) < PATH_SIZE and b"\0" not in member.version
    return stat.S_ISREG(member.mode)


def _flag_uncached(folder: Folder, parts: Parts, chosen: Filter) -> None:
    names = folder.all_names()
    is_file = folder.entries["type"] == stat.S_IFREG >> 12
    left_out = ~np.array(chosen.choose(parts, names, [False] * len(names)))
    folder.entries["flags"][is_file & left_out] |= Flag.UNCACHED.value


def _ino_of(url: bytes) -> int:
    """Returns an inode number that is the same wherever the dataset is shown, since peers go by it."""
    return _number(url) >> 2 | 1


def _ctime_offset(version: bytes) -> int:
    """Returns how far a file's ctime lies before its mtime.

    Copies are named by ctime, so that carries the version. Going back keeps it out of the future.
    """
    return _number(version.partition(b"\n")[0]) % SECOND


def _number(text: bytes) -> int:
    return int.from_bytes(blake2b(text, digest_size=8).digest())
