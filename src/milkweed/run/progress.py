"""Progress on stderr: a bar on a terminal, and an occasional line in a log."""

import os
import sys
import time
from contextlib import suppress

from milkweed.base.console import redraw, say
from milkweed.base.sizes import format_size

QUIET_SECONDS = 1.0  # what ends sooner needs no progress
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
        from tqdm import tqdm

        self._drawn_width = _terminal_width() - 1  # the last column would wrap
        # Only its formatting: a tqdm object starts a thread, which would take the job's signals.
        line = tqdm.format_meter(
            min(done, total),
            total or 1,
            elapsed,
            ncols=self._drawn_width,
            ascii=sys.stderr.encoding.lower() != "utf-8",
            bar_format=f"milkweed: {self._what} |{{bar}}| {count} {{elapsed}}",
        )
        redraw(line)

    def close(self) -> None:
        if self._drawn_width:
            redraw(" " * self._drawn_width)
            redraw("")
        self._drawn_width, self._started = 0, None


def _terminal_width() -> int:
    with suppress(OSError):
        return os.get_terminal_size(sys.stderr.fileno()).columns or USUAL_WIDTH
    return USUAL_WIDTH
