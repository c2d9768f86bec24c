"""Applies --include and --exclude, which follow .gitignore's way with slashes and stars."""

import os
import re
from collections.abc import Sequence
from fnmatch import translate

Parts = tuple[str, ...]  # a path from the dataset's root
Pattern = tuple[re.Pattern[str] | None, ...]  # None stands for **


def _parse(glob: str) -> Pattern:
    parts = [part for part in glob.split("/") if part not in ("", ".")]
    if "/" not in glob.rstrip("/"):
        parts.insert(0, "**")
    return tuple(None if part == "**" else re.compile(translate(part)) for part in parts)


def _patterns_at(glob: str, root: bytes) -> list[Pattern]:
    patterns = [_parse(glob)]
    if root and glob.startswith("/"):
        absolute = [_parse(each) for each in (glob, os.path.realpath(glob))]
        patterns += _remaining(absolute, tuple(filter(None, os.fsdecode(root).split("/"))))
    return patterns


class Filter:
    """A filter that matches a name at a time, so that no directory is matched for each file."""

    def __init__(self, include: Sequence[str], exclude: Sequence[str], root: bytes = b"") -> None:
        """A glob that starts with a slash is tried from the dataset's `root`, and from "/" too."""
        self._globs = include, exclude
        self._patterns = {glob: _patterns_at(glob, root) for glob in (*include, *exclude)}
        self._include = [pattern for glob in include for pattern in self._patterns[glob]]
        self._exclude = [pattern for glob in exclude for pattern in self._patterns[glob]]
        self._by_root: dict[bytes, Filter] = {}
        self.unmatched = set(self._patterns)  # globs that no name has matched, at any root

    def __bool__(self) -> bool:
        return bool(self._patterns)

    def at(self, root: bytes) -> "Filter":
        """Returns the filter for the dataset that has this real path."""
        if root not in self._by_root:
            (its := Filter(*self._globs, root)).unmatched = self.unmatched
            self._by_root[root] = its
        return self._by_root[root]

    def admits(self, path: bytes, is_directory: bool = False) -> bool:
        """Returns whether one name passes, given its path from the dataset's root."""
        *directory, name = path.split(b"/")
        return self.choose(tuple(map(os.fsdecode, directory)), [name], [is_directory])[0]

    def choose(self, directory: Parts, names: list[bytes], may_hold: list[bool]) -> list[bool]:
        """Returns which names to scan. One that may hold files passes if any of those could."""
        includes, excludes = (
            _remaining(self._include, directory),
            _remaining(self._exclude, directory),
        )
        everything = not self._include or () in includes
        for glob in list(self.unmatched):
            left = _remaining(self._patterns[glob], directory)
            if left and any(() in _step(left, os.fsdecode(name)) for name in names):
                self.unmatched.discard(glob)
        chosen = []
        for name, is_container in zip(map(os.fsdecode, names), may_hold, strict=True):
            left = set() if everything else _step(includes, name)
            wanted = everything or () in left or (is_container and bool(left))
            chosen.append(wanted and () not in _step(excludes, name))
        return chosen


def _remaining(patterns: list[Pattern], directory: Parts) -> set[Pattern]:
    """Returns what is left of the patterns below a directory; () is one that has matched."""
    left = _skip_stars(set(patterns))
    for name in directory:
        left = _step(left, name)
    return left


def _step(patterns: set[Pattern], name: str) -> set[Pattern]:
    left = set()
    for pattern in patterns:
        if not pattern or pattern[0] is None:
            left.add(pattern)
        elif pattern[0].match(name):
            left.add(pattern[1:])
    return _skip_stars(left)


def _skip_stars(patterns: set[Pattern]) -> set[Pattern]:
    for pattern in list(patterns):
        while pattern and pattern[0] is None:
            pattern = pattern[1:]
            patterns.add(pattern)
    return patterns
