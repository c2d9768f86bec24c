"""How users' agents keep a site's ceiling together: each says what it holds, in a file for all to read.

It is a courtesy. Nothing stops a user from deleting such a file, or from writing a false one.
"""

import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from milkweed.abi.session import HOMES, digest
from milkweed.base.files import publish

PREFIX = "milkweed-holds-"
REPEATING_SECONDS = 10  # A running job writes its file again this often.
_CONTENT = re.compile(rb"(\d{1,19}) (/.*)", re.DOTALL)


class Share:
    """What one job's directory holds. It is said in the tier and in /tmp: either may be private."""

    def __init__(self, directory: Path) -> None:
        self._directory, self._name = directory, f"{PREFIX}{digest(str(directory))}"
        self._places = dict.fromkeys([directory.parent.parent, HOMES[-1]])
        self._said: tuple[int, float] | None = None

    def say(self, size: int) -> None:
        if self._said != (said := (size, time.time() // REPEATING_SECONDS)):
            self._said, content = said, b"%d %s" % (size, os.fsencode(self._directory))
            for place in self._places:
                with suppress(OSError):
                    publish(place / self._name, content)
                    (place / self._name).chmod(0o644)

    def of_the_others(self, gives_way: Callable[[Path], bool]) -> int:
        found = {
            directory: size
            for directory, size in self._statements()
            if directory != self._directory
        }
        return sum(size for directory, size in found.items() if not gives_way(directory))

    def _statements(self) -> Iterator[tuple[Path, int]]:
        for path in (path for place in self._places for path in place.glob(f"{PREFIX}*")):
            with suppress(OSError, ValueError):
                with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
                    said = _CONTENT.fullmatch(file.read(8192) or b"")
                    is_fresh = (
                        os.fstat(file.fileno()).st_mtime > time.time() - 2 * REPEATING_SECONDS
                    )
                if said and _may_exist(directory := Path(os.fsdecode(said[2])), is_fresh):
                    yield directory, int(said[1])
                elif said and not is_fresh:
                    path.unlink()


def _may_exist(directory: Path, is_fresh: bool) -> bool:
    """Returns whether a directory may exist. If even its parent is hidden, its job must be running."""
    for path, if_hidden in ((directory.parent, is_fresh), (directory, True)):
        try:
            path.lstat()
        except OSError as error:
            return if_hidden and isinstance(error, PermissionError)
    return True


def withdraw(directory: Path) -> None:
    """Deletes the statements about a directory that has been deleted."""
    for place in (directory.parent.parent, HOMES[-1]):
        with suppress(OSError):
            (place / f"{PREFIX}{digest(str(directory))}").unlink()
