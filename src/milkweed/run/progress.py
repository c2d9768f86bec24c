"""Progress on stderr: a bar on a terminal, and an occasional line in a log."""

import os
import sys
import time
from contextlib import suppress

from milkweed.base.console import redraw, say
from milkweed.base.sizes import format_size

QUIET_SECONDS = 1.0  # Work that ends sooner shows no progress.
FIRST_LINE_SECONDS, LINE_SECONDS = 4.0, 30.0
USUAL_WIDTH = 80  # for a terminal that does not know its own


class Progress:
    def __init__(self, what: str, unit: str) -> None:
        self._what, self._unit = what, unit
        self._started: float | None = None
        self._next_line = FIRST_LINE_SECONDS
        self._drawn_width = 0

    def show(self, done: int, total: int) -> None:
        self._started = self._started or time.monotonic()
        elapsed = time.monotonic() - self._started
        if self._unit == "bytes":
            count = f"{format_size(done)} of {format_size(total)}"
        else:
            count = f"{done:,} of {total:,} {self._unit} found so far"
        if sys.stderr and sys.stderr.isatty():
            if elapsed >= QUIET_SECONDS:
                self._draw(done, total, count, elapsed)
        elif elapsed >= self._next_line:
            self._next_line = elapsed + LINE_SECONDS
            say(f"{self._what}: {count}")

    def _draw(self, done: int, total: int, count: str, elapsed: float) -> None:
        self._drawn_width = _terminal_width() - 1  # The last column would wrap.
        minutes, seconds = divmod(int(elapsed), 60)
        head, tail = f"milkweed: {self._what} |", f"| {count} {minutes:02}:{seconds:02}"
        room = max(self._drawn_width - len(head) - len(tail), 0)
        block = "█" if sys.stderr.encoding.lower() == "utf-8" else "#"
        bar = block * (room * min(done, total) // (total or 1))
        redraw(f"{head}{bar:<{room}}{tail}"[: self._drawn_width])

    def close(self) -> None:
        if self._drawn_width:
            redraw(" " * self._drawn_width)
            redraw("")
        self._drawn_width, self._started = 0, None


def _terminal_width() -> int:
    with suppress(OSError):
        return os.get_terminal_size(sys.stderr.fileno()).columns or USUAL_WIDTH
    return USUAL_WIDTH
