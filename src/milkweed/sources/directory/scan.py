"""Walks directory datasets, many directories at a time, following links wherever they lead."""

import os
import stat
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from milkweed.abi.layout import Flag
from milkweed.base.files import path_below
from milkweed.sources.directory.help import Directory, have_described, have_listed, may_be_helped
from milkweed.sources.directory.listing import Names, as_folder, describe, list_names
from milkweed.sources.directory.threads import OWN_THREADS, HelpFailedError, ScanThreads
from milkweed.sources.filters import Filter, Parts
from milkweed.sources.folder import Folder, known_as
from milkweed.sources.tree import Helper, Tree

FEWEST_IN_A_TASK, MOST_IN_A_TASK = 32, 4096  # names to describe
FEWEST_IF_AWAITED = 4
MAX_LINKS = 40
HURRIED = -1  # as a task's priority
MAY_HOLD_FILES = (0, stat.S_IFDIR >> 12, stat.S_IFLNK >> 12)  # as d_type
# These are large and mostly unused, so they are listed when a program comes to them, and not ahead.
SELDOM_READ = {b"site-packages", b"dist-packages", b"conda-meta", b"node_modules", b".git"}
ENVIRONMENT = (b"pyvenv.cfg", b"conda-meta")  # One of these lies at its top.
NOT_FILES = (Path("/proc"), Path("/sys"))


class PendingPath(NamedTuple):
    """A path still to follow, and what the filters know it as."""

    path: bytes
    parts: Parts


@dataclass
class _Describing:
    """A folder whose entries are being described, a batch in each task."""

    directory: Directory
    folder: Folder
    parts: Parts | None  # None for a loose folder
    waiting: deque[range]
    unfinished: int
    lock: threading.Lock = field(default_factory=threading.Lock)


class Scanner:
    def __init__(
        self,
        tree: Tree,
        chosen: Filter,
        off_limits: Iterable[Path],
        roots: Sequence[Path],
        mount_points: Sequence[Path],
    ) -> None:
        """It scans the way to each of the `mount_points` of virtual datasets, but never inside."""
        self._tree, self._filter = tree, chosen
        self._off_limits: defaultdict[bytes, set[bytes]] = defaultdict(set)
        for path in (*NOT_FILES, *off_limits):
            parent = os.path.realpath(os.fsencode(path.parent))
            self._off_limits[parent].add(os.fsencode(path.name))
        self._threads = ScanThreads(tree.helpers)
        self._mount_points = [os.path.realpath(os.fsencode(path)) for path in mount_points]
        self._roots = sorted(
            [*(os.path.realpath(os.fsencode(root)) for root in roots), *self._mount_points]
        )
        self._entered: dict[bytes, object] = dict.fromkeys(self._mount_points)
        self.passes_over: Callable[[bytes], bool] = lambda _: False  # a directory
        self.skips_seldom_read = False
        self.keeps_files = True  # in the tree, once they are there for `take_finished`
        self.passed_over: set[bytes] = set()
        self._environments: set[bytes] = set()
        self._only: Collection[bytes] | None = None
        self._unlisted: dict[bytes, tuple[Directory, Parts]] = {}
        self._describing: dict[bytes, _Describing] = {}
        self._hurried: set[bytes] = set()
        self._pending: list[PendingPath] = []
        self._followed: set[bytes] = set()
        self._resolved: dict[bytes, bytes | None] = {b"/": b"/"}
        self._wanted: defaultdict[bytes, dict[bytes, Parts | None]] = defaultdict(dict)

    def scan(self, paths: Iterable[bytes], only: Collection[bytes] | None = None) -> None:
        """Describes these names, and lists all that lies below them; or else `only` those."""
        self._only = only
        self._pending = [PendingPath(path, self._parts_of(path)) for path in paths]
        try:
            while self._pending:
                self._follow_pending()
        finally:
            self._threads.close()

    def hurry(self, path: bytes) -> None:
        """Puts a directory first, and those on the way to it."""
        while path not in self._hurried and path != b"/":
            self._hurried.add(path)
            if path in self._unlisted:
                self._threads.submit(HURRIED, self._list, path)
            if describing := self._describing.get(path):
                for _ in range(len(describing.waiting)):
                    self._threads.submit(HURRIED, self._describe, describing)
            path = os.path.dirname(path)

    def will_reach(self, root: bytes, path: bytes) -> bool:
        """Returns whether a scan of that root lists the directory, as far as is known yet."""
        while path_below(root, path) is not None:
            if path in self.passed_over or self._is_seldom_read(path):
                return False
            if path == root:
                return True
            path = os.path.dirname(path)
        return False

    def _is_seldom_read(self, path: bytes) -> bool:
        parent, name = os.path.split(path)
        return self.skips_seldom_read and (name in SELDOM_READ or parent in self._environments)

    @property
    def _fewest_in_a_task(self) -> int:
        return FEWEST_IN_A_TASK if self._only is None else FEWEST_IF_AWAITED

    def _priority(self, path: bytes, usual: int) -> int:
        return HURRIED if path in self._hurried else usual

    def _parts_of(self, path: bytes) -> Parts:
        """Returns the outermost root that has the path, and then the names below that."""
        if not self._filter:
            return ()
        for spelled in (path, os.path.realpath(path)):
            for root in self._roots:
                if (below := path_below(root, spelled)) is not None:
                    return tuple(map(os.fsdecode, [root, *filter(None, below.split(b"/"))]))
        return ("",)

    def _follow_pending(self) -> None:
        """Follows one round of links, once the listings have shown what is already known."""
        this_round, self._pending = self._pending, []
        for pending in this_round:
            self._want(pending)
        wanted, self._wanted = self._wanted, defaultdict(dict)
        loose = {path: self._describe_missing(path, names) for path, names in wanted.items()}
        self._threads.wait()
        for path in sorted(loose):  # so that the way to each is finished first
            if folder := loose[path]:
                self._tree.finish(path, folder)
        for path, names in wanted.items():
            for folder in self._folders_at(path):
                self._go_on_from(path, folder, names)
        self._threads.wait()

    def _want(self, pending: PendingPath) -> None:
        head, name = os.path.split(pending.path)
        if name in (b"", b".", b".."):
            head, name = os.path.split(self._resolve(pending.path) or b"")
        if name and (directory := self._resolve(head)):
            names = self._wanted[directory]
            if names.get(name) is None:
                names[name] = pending.parts

    def _resolve(self, path: bytes, links: int = 0) -> bytes | None:
        """Returns a directory's real path, and asks for every name on the way, for the shim's sake."""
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

    def _describe_missing(self, path: bytes, names: Iterable[bytes]) -> Folder | None:
        if any((path + b"/").startswith(point + b"/") for point in self._mount_points):
            return None
        missing = set(names) - self._off_limits.get(path, set())
        if listed := self._tree.listed.get(path):
            left_out = np.flatnonzero(listed.entries["flags"] & Flag.KNOWN == 0)
            missing &= set(map(listed.name, left_out.tolist()))
        for folder in self._tree.loose.get(path, ()):
            missing -= set(folder.all_names())
        if not missing:
            return None
        folder = Folder.of_names(b"".join(name + b"\0" for name in sorted(missing)))
        folder.entries["flags"] = Flag.KNOWN
        self._tree.count_found(len(missing))
        self._tree.loose[path].append(folder)
        self._describe_all(Directory(path, 0, 0, 0), folder, None)
        return folder

    def _go_on_from(self, path: bytes, folder: Folder, names: dict[bytes, Parts | None]) -> None:
        for index in np.flatnonzero(known_as(folder.entries, stat.S_IFDIR)).tolist():
            if (parts := names.get(name := folder.name(index))) is not None:
                self._enter(os.path.join(path, name), folder.entries[index], parts)
        for index, target in list(folder.targets.items()):
            link = os.path.join(path, name := folder.name(index))
            if (parts := names.get(name)) is not None and link not in self._followed:
                self._followed.add(link)
                self._pending.append(PendingPath(os.path.join(path, target), parts))

    def _enter(self, path: bytes, entry: np.void, parts: Parts) -> None:
        self._tree.add_directory(path, entry)
        if self._only is not None and path not in self._only:
            return
        if path not in self._entered and (self._is_seldom_read(path) or self.passes_over(path)):
            return self.passed_over.add(path)
        # A link to ".." or to a home directory would otherwise pull in all that lies around it.
        above_a_root = any(root.startswith(path + b"/") for root in self._roots)
        if above_a_root and all(path_below(root, path) is None for root in self._roots):
            return
        token = object()
        if self._entered.setdefault(path, token) is token:
            directory = Directory(
                path, int(entry["ino"]), int(entry["ctime"]), int(entry["device"])
            )
            self._unlisted[path] = directory, parts
            self._threads.submit(self._priority(path, 0), self._list, path)

    def _list(self, helper: Helper | None, path: bytes) -> None:
        """Lists a directory, unless that is done: one that is hurried has two tasks."""
        if (taken := self._unlisted.pop(path, None)) and self._tree.has_room_for(path):
            try:
                self._list_directory(helper, *taken)
            except HelpFailedError:
                self._unlisted[path] = taken
                raise

    def _list_directory(self, helper: Helper | None, directory: Directory, parts: Parts) -> None:
        """Lists a directory, and describes its entries or has other tasks do so.

        Lustre reads attributes ahead for a thread that lists a directory and then asks for them in
        order. So one thread does all of a directory, unless that would leave others idle.
        """
        is_busy = len(self._unlisted) > 2 * self._threads.count
        most = MOST_IN_A_TASK if is_busy else self._fewest_in_a_task
        if (
            helper
            and may_be_helped(directory.path)
            and self._have_listed(helper, directory, parts, most)
        ):
            return
        batches, chosen, count = [], [], 0
        try:
            descriptor = os.open(directory.path + b"/.", os.O_RDONLY | os.O_DIRECTORY)
        except OSError:
            return
        try:
            for names in list_names(descriptor):
                batches.append(names)
                chosen.append(self._choose(directory.path, parts, names))
                self._tree.count_found(new := int(np.count_nonzero(chosen[-1])))
                if not self._tree.has_room_for(directory.path, count := count + new):
                    return
            if sum(map(len, chosen)) > most:
                folder = self._add(directory, as_folder(batches), np.concatenate(chosen))
                self._describe_all(directory, folder, parts)
            elif batches:
                folder = self._add(directory, as_folder(batches), np.concatenate(chosen))
                self._describe_here(
                    descriptor, directory, folder, range(len(folder.entries)), parts
                )
                self._finish(directory.path)
        except OSError:
            return
        finally:
            os.close(descriptor)

    def _have_listed(self, helper: Helper, directory: Directory, parts: Parts, most: int) -> bool:
        if self._is_choosy(directory.path):
            most = 0
        if not (folder := have_listed(helper, directory, most)):
            return False
        entries = folder.entries
        chosen = self._choose(
            directory.path, parts, Names(folder.names, entries["type"], entries["ino"])
        )
        self._tree.count_found(int(np.count_nonzero(chosen)))
        if len(entries) > most:
            self._describe_all(directory, self._add(directory, folder, chosen), parts)
        else:
            self._tree.count_found(-int(np.count_nonzero(entries["flags"] == Flag.DOT)))
            self._note_listing(directory.path, folder)
            self._tree.count_described(int(np.count_nonzero(entries["flags"] != Flag.DOT)))
            self._go_deeper(directory, folder, range(len(entries)), directory.device, parts)
            self._finish(directory.path)
        return True

    def _finish(self, path: bytes) -> None:
        rest = self._tree.listed[path]
        rest = rest if self.keeps_files else rest.without_files()
        self._tree.finish(path)
        self._tree.listed[path] = rest

    def _is_choosy(self, path: bytes) -> bool:
        return bool(self._filter) or path in self._off_limits

    def _choose(self, path: bytes, parts: Parts, names: Names) -> NDArray[np.bool_]:
        chosen = np.ones(len(names.types), bool)
        if self._is_choosy(path):
            each = names.text.split(b"\0")[:-1]
            may_hold = np.isin(names.types, MAY_HOLD_FILES).tolist()
            if self._filter:
                chosen &= self._filter.at(os.fsencode(parts[0])).choose(parts[1:], each, may_hold)
            chosen &= [name not in self._off_limits.get(path, ()) for name in each]
        return chosen

    def _add(self, directory: Directory, folder: Folder, chosen: NDArray[np.bool_]) -> Folder:
        flags = folder.entries["flags"]
        self._tree.count_found(-int(np.count_nonzero(chosen & (flags == Flag.DOT))))
        flags[~chosen & (flags == 0)] = Flag.UNCACHED
        flags[flags == 0] = Flag.KNOWN
        self._note_listing(directory.path, folder)
        return folder

    def _note_listing(self, path: bytes, folder: Folder) -> None:
        self._tree.listed[path] = folder
        names = b"\0" + folder.names if len(folder.entries) < MOST_IN_A_TASK else b""
        if any(b"\0%s\0" % name in names for name in ENVIRONMENT):
            self._environments.add(path)

    def _describe_all(self, directory: Directory, folder: Folder, parts: Parts | None) -> None:
        """Queues the batches. Directories take turns, since some serve one lookup at a time."""
        every = range(len(folder.entries))
        size = min(max(len(every) // (4 * OWN_THREADS), self._fewest_in_a_task), MOST_IN_A_TASK)
        batches = deque(every[start : start + size] for start in every[::size])
        describing = _Describing(directory, folder, parts, batches, len(batches))
        if parts is not None:
            self._describing[directory.path] = describing
        # Subdirectories come first: once many are known, each can be left to one thread.
        is_a_fork = 2 * np.count_nonzero(folder.entries["type"] == stat.S_IFDIR >> 12) > len(every)
        for turn in range(describing.unfinished):
            priority = self._priority(directory.path, 0 if is_a_fork else 1 + turn)
            self._threads.submit(priority, self._describe, describing)

    def _describe(self, helper: Helper | None, work: _Describing) -> None:
        try:
            some = work.waiting.popleft()
        except IndexError:  # it was hurried
            return
        try:
            self._describe_some(helper, work.directory, work.folder, some, work.parts)
        except HelpFailedError:
            work.waiting.append(some)
            raise
        with work.lock:
            work.unfinished -= 1
            if not work.unfinished and work.parts is not None:
                self._finish(work.directory.path)
                del self._describing[work.directory.path]

    def _describe_some(
        self,
        helper: Helper | None,
        directory: Directory,
        folder: Folder,
        some: range,
        parts: Parts | None,
    ) -> None:
        flags = folder.entries["flags"][some.start : some.stop]
        if helper and parts is not None and may_be_helped(directory.path):
            count = int(np.count_nonzero(flags == Flag.KNOWN))
            have_described(helper, directory, folder, some.start, some.stop)
            self._tree.count_described(count)
            return self._go_deeper(directory, folder, some, directory.device, parts)
        try:
            descriptor = os.open(directory.path, os.O_PATH | os.O_DIRECTORY)
        except OSError:
            flags &= Flag.DOT | Flag.UNCACHED
            return
        try:
            self._describe_here(descriptor, directory, folder, some, parts)
        finally:
            os.close(descriptor)

    def _describe_here(
        self,
        descriptor: int,
        directory: Directory,
        folder: Folder,
        some: range,
        parts: Parts | None,
    ) -> None:
        flags = folder.entries["flags"][some.start : some.stop]
        self._tree.count_described(int(np.count_nonzero(flags == Flag.KNOWN)))
        devices = describe(descriptor, folder, some.start, some.stop)
        indices = np.zeros(len(some), np.uint16)
        for device in set(devices[flags == Flag.KNOWN].tolist()):
            indices[devices == device] = self._tree.index_of_device(device)
        self._go_deeper(directory, folder, some, indices, parts)

    def _go_deeper(
        self,
        directory: Directory,
        folder: Folder,
        some: range,
        devices: NDArray[np.uint16] | int,
        parts: Parts | None,
    ) -> None:
        """Gives newly described entries their devices, and follows their directories and links."""
        entries, path = folder.entries[some.start : some.stop], directory.path
        entries["device"] = devices
        entries["permissions"] ^= entries["device"].astype(np.uint64) << np.uint64(1)
        if parts is None:
            return
        for index in (some.start + np.flatnonzero(known_as(entries, stat.S_IFDIR))).tolist():
            name = folder.name(index)
            self._enter(os.path.join(path, name), folder.entries[index], self._below(parts, name))
        for index in (some.start + np.flatnonzero(known_as(entries, stat.S_IFLNK))).tolist():
            target = os.path.join(path, folder.targets[index])
            self._pending.append(PendingPath(target, self._below(parts, folder.name(index))))

    def _below(self, parts: Parts, name: bytes) -> Parts:
        return (*parts, os.fsdecode(name)) if self._filter else ()
