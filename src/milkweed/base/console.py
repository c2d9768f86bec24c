"""milkweed speaks on stderr only. A closed or full one is no reason for a job to fail."""

import sys
from contextlib import suppress


def write(text: str) -> None:
    with suppress(OSError, ValueError, AttributeError):
        sys.stderr.write(text)
        sys.stderr.flush()


def say(text: str) -> None:
    write(f"milkweed: {text}\n")
