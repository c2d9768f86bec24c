"""All that milkweed prints goes through here, a line at a time.

No name can move the cursor or forge a line, and a closed or full stream stops nothing halfway.
"""

import errno
import io
import os
import select
import sys
from contextlib import suppress
from typing import Any, TextIO

STDOUT, STDERR = 1, 2
_failures: dict[int, OSError] = {}


def printable(text: str) -> str:
    """Returns the text with control characters, and bytes that are not UTF-8, as escapes."""
    if text.isprintable():
        return text
    return "".join(letter if letter.isprintable() else _escaped(letter) for letter in text)


def _escaped(letter: str) -> str:
    if "\udc80" <= letter <= "\udcff":
        return f"\\x{os.fsencode(letter).hex()}"
    return letter.encode("unicode_escape").decode()


def show(*lines: str) -> None:
    """Prints a command's result on stdout."""
    _write(sys.stdout, "".join(f"{printable(line)}\n" for line in lines))


def say(text: str) -> None:
    """Prints a warning, an error or a summary on stderr."""
    _write(sys.stderr, f"milkweed: {printable(text)}\n")


def start_page() -> None:
    """Clears the terminal, for a result that takes the place of the last."""
    _write(sys.stdout, "\x1b[H\x1b[2J" if sys.stdout.isatty() else "\n")


def redraw(line: str) -> None:
    """Prints over the terminal's last line."""
    _write(sys.stderr, f"\r{printable(line)}")


def _write(stream: TextIO, text: str) -> None:
    with suppress(OSError, ValueError, AttributeError):  # a Ray driver's streams are not guarded
        stream.write(text)
        stream.flush()


def guard_streams() -> None:
    """Makes sure that no write to stdout or stderr raises, not even a library's or one at exit."""
    sys.stdout, sys.stderr = _guarded(sys.stdout, STDOUT), _guarded(sys.stderr, STDERR)


def lost_output() -> OSError | None:
    """Returns why some of stdout could not be written, or None."""
    return _failures.get(STDOUT)


def _guarded(stream: TextIO | None, descriptor: int) -> TextIO:
    raw: Any = _Descriptor(descriptor, is_open=stream is not None)
    encoding = stream.encoding if stream else "utf-8"
    return io.TextIOWrapper(raw, encoding, "backslashreplace", write_through=True)


class _Descriptor(io.RawIOBase):
    def __init__(self, number: int, is_open: bool) -> None:
        """A stream that was closed at the start is never written: its number may be another file's."""
        self._number, self._usable = number, number if is_open else -1

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._usable

    def isatty(self) -> bool:
        return os.isatty(self._usable)

    def write(self, content: Any) -> int:
        left = bytes(content)
        while left:
            try:
                left = left[os.write(self._usable, left) :]
            except OSError as error:
                # A result is worth waiting for. A warning must not hold up the job.
                if error.errno != errno.EAGAIN or self._number != STDOUT:
                    _failures.setdefault(self._number, error)
                    break
                select.select([], [self._usable], [])
        return len(content)
