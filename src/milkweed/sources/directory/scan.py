"""Walks directory datasets, many directories at a time, following links wherever they lead."""

import os
import queue
import stat
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from milkweed.abi.layout import Flag
from milkweed.base.threads import Workers
from milkweed.sources.directory.listing import Names, as_folder, describe, list_names
from milkweed.sources.filters import Filter, Parts
from milkweed.sources.folder import Folder, known_as
from milkweed.sources.tree import Tree

THREADS = 64
MAX_LINKS = 40
MAY_HOLD_FILES = (0, stat.S_IFDIR >> 12, stat.S_IFLNK >> 12)  # as d_type
NOT_FILES = (Path("/proc"), Path("/sys"))


class PendingPath(NamedTuple):
    """A path still to follow, and what the filters know it as."""

    path: bytes
    parts: Parts


class Scanner:
    def __init__(self, tree: Tree, chosen: Filter, off_limits: Iterable[Path]) -> None:
        self._tree, self._filter = tree, chosen
        self._off_limits: defaultdict[bytes, set[bytes]] = defaultdict(set)
        for path in (*NOT_FILES, *off_limits):
            parent = os.path.realpath(os.fsencode(path.parent))
            self._off_limits[parent].add(os.fsencode(path.name))
        self._workers = Workers(THREADS)
        self._tasks: queue.SimpleQueue[Future[None]] = queue.SimpleQueue()
        self._failure: Exception | None = None
        self._roots: list[bytes] = []
        self._entered: dict[bytes, object] = {}
        self._pending: list[PendingPath] = []
        self._followed: set[bytes] = set()
        self._resolved: dict[bytes, bytes | None] = {b"/": b"/"}
        self._wanted: defaultdict[bytes, dict[bytes, Parts | None]] = defaultdict(dict)

    def scan(self, roots: Sequence[Path], mount_points: Sequence[Path] = ()) -> None:
        """Of the directories where virtual datasets appear, only the way there is scanned."""
        self._entered = dict.fromkeys(os.path.realpath(os.fsencode(path)) for path in mount_points)
        roots = [*roots, *mount_points]
        self._roots = [os.path.realpath(os.fsencode(root)) for root in roots]
        self._pending = [PendingPath(os.fsencode(root), ()) for root in roots]
        try:
            while self._pending:
                self._follow_pending()
        finally:
            self._workers.close()

    def _follow_pending(self) -> None:
        """Links are followed in rounds, when the listings have told us what we already have."""
        this_round, self._pending = self._pending, []
        for pending in this_round:
            self._want(pending)
        wanted, self._wanted = self._wanted, defaultdict(dict)
        for path, names in wanted.items():
            self._describe_missing(path, names)
        self._await_tasks()
        for path, names in wanted.items():
            for folder in self._folders_at(path):
                self._go_on_from(path, folder, names)
        self._await_tasks()

    def _want(self, pending: PendingPath) -> None:
        head, name = os.path.split(pending.path)
        if name in (b"", b".", b".."):
            head, name = os.path.split(self._resolve(pending.path) or b"")
        if name and (directory := self._resolve(head)):
            names = self._wanted[directory]
            if names.get(name) is None:
                names[name] = pending.parts

    def _resolve(self, path: bytes, links: int = 0) -> bytes | None:
        """A directory's real path. Every name on the way is wanted, so that the shim can follow."""
        path = path.rstrip(b"/") or b"/"
        if path not in self._resolved and links < MAX_LINKS:
            head, name = os.path.split(path)
            parent = self._resolve(head, links)
            self._resolved[path] = parent and self._step(parent, name, links)
        return self._resolved.get(path)

    def _step(self, parent: bytes, name: bytes, links: int) -> bytes | None:
        if name in (b".", b".."):
            return parent if name == b"." else os.path.dirname(parent)
        if name in self._off_limits.get(parent, ()):
            return None
        self._wanted[parent].setdefault(name, None)
        path = os.path.join(parent, name)
        with suppress(OSError):
            return self._resolve(os.path.join(parent, os.readlink(path)), links + 1)
        return path if os.path.isdir(path) else None

    def _folders_at(self, path: bytes) -> list[Folder]:
        listed = self._tree.listed.get(path)
        return [*([listed] if listed else []), *self._tree.loose.get(path, ())]

    def _describe_missing(self, path: bytes, names: Iterable[bytes]) -> None:
        missing = set(names) - self._off_limits.get(path, set())
        for folder in self._folders_at(path):
            tried = folder is not self._tree.listed.get(path)
            known = (folder.entries["flags"] & Flag.KNOWN).tolist()
            missing -= {n for n, k in zip(folder.all_names(), known, strict=True) if k or tried}
        if missing:
            folder = Folder.of_names(b"".join(name + b"\0" for name in sorted(missing)))
            folder.entries["flags"] = Flag.KNOWN
            self._tree.count_found(len(missing))
            self._tree.loose[path].append(folder)
            self._describe_all(path, folder, None)

    def _go_on_from(self, path: bytes, folder: Folder, names: dict[bytes, Parts | None]) -> None:
        for index in np.flatnonzero(known_as(folder.entries, stat.S_IFDIR)).tolist():
            if (parts := names.get(name := folder.name(index))) is not None:
                self._enter(os.path.join(path, name), parts)
        for index, target in list(folder.targets.items()):
            link = os.path.join(path, name := folder.name(index))
            if (parts := names.get(name)) is not None and link not in self._followed:
                self._followed.add(link)
                self._pending.append(PendingPath(os.path.join(path, target), parts))

    def _enter(self, path: bytes, parts: Parts) -> None:
        # A link to ".." or to a home directory would otherwise pull in all that lies around it.
        above_a_root = any(root.startswith(path + b"/") for root in self._roots)
        if above_a_root and not any((path + b"/").startswith(root + b"/") for root in self._roots):
            return
        token = object()
        if self._entered.setdefault(path, token) is token:
            self._submit(0, self._list, path, parts)

    def _list(self, path: bytes, parts: Parts) -> None:
        stretches, chosen = [], []
        try:
            directory = os.open(path + b"/.", os.O_RDONLY | os.O_DIRECTORY)
        except OSError:
            return
        try:
            for names in list_names(directory):
                stretches.append(names)
                chosen.append(self._choose(path, parts, names))
                self._tree.count_found(int(np.count_nonzero(chosen[-1])))
        except OSError:
            return
        finally:
            os.close(directory)
        if stretches:
            self._submit(1, self._unpack, path, parts, stretches, np.concatenate(chosen))

    def _choose(self, path: bytes, parts: Parts, names: Names) -> NDArray[np.bool_]:
        chosen = np.ones(len(names.types), bool)
        if self._filter or path in self._off_limits:
            each = names.text.split(b"\0")[:-1]
            may_hold = np.isin(names.types, MAY_HOLD_FILES).tolist()
            chosen &= self._filter.choose(parts, each, may_hold)
            chosen &= [name not in self._off_limits.get(path, ()) for name in each]
        return chosen

    def _unpack(
        self, path: bytes, parts: Parts, names: list[Names], chosen: NDArray[np.bool_]
    ) -> None:
        folder = as_folder(names)
        flags = folder.entries["flags"]
        self._tree.count_found(-int(np.count_nonzero(chosen & (flags == Flag.DOT))))
        flags[chosen & (flags == 0)] = Flag.KNOWN
        self._tree.listed[path] = folder
        self._describe_all(path, folder, parts)

    def _describe_all(self, path: bytes, folder: Folder, parts: Parts | None) -> None:
        """Some file systems serve one lookup at a time in a directory, so directories take turns."""
        size = min(max(len(folder.entries) // THREADS, 64), 4096)
        for turn, start in enumerate(range(0, len(folder.entries), size)):
            self._submit(2 + turn, self._describe, path, folder, start, start + size, parts)

    def _describe(
        self, path: bytes, folder: Folder, start: int, stop: int, parts: Parts | None
    ) -> None:
        entries = folder.entries[start:stop]
        self._tree.count_described(int(np.count_nonzero(entries["flags"] == Flag.KNOWN)))
        try:
            directory = os.open(path, os.O_PATH | os.O_DIRECTORY)
        except OSError:
            entries["flags"] &= Flag.DOT.value
            return
        try:
            devices = describe(directory, folder, start, stop)
        finally:
            os.close(directory)
        for device in set(devices[entries["flags"] == Flag.KNOWN].tolist()):
            entries["device"][devices == device] = self._tree.index_of_device(device)
        if parts is None:
            return
        for index in (start + np.flatnonzero(known_as(entries, stat.S_IFDIR))).tolist():
            name = folder.name(index)
            self._enter(os.path.join(path, name), self._below(parts, name))
        for index in (start + np.flatnonzero(known_as(entries, stat.S_IFLNK))).tolist():
            target = os.path.join(path, folder.targets[index])
            self._pending.append(PendingPath(target, self._below(parts, folder.name(index))))

    def _below(self, parts: Parts, name: bytes) -> Parts:
        return (*parts, os.fsdecode(name)) if self._filter else ()

    def _submit(self, priority: int, work: Callable[..., None], *arguments: object) -> None:
        self._tasks.put(self._workers.submit(self._attempt, work, arguments, priority=priority))

    def _attempt(self, work: Callable[..., None], arguments: tuple[object, ...]) -> None:
        if not self._failure:
            try:
                work(*arguments)
            except Exception as error:
                self._failure = error

    def _await_tasks(self) -> None:
        while not self._tasks.empty():
            self._tasks.get().result()
            if self._failure:
                raise self._failure
