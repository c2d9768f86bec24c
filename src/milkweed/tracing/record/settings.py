"""Holds the options that say what to record, and where."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class TraceSettings:
    everywhere: bool = False
    limit: int = 4 << 30
    buffer: Path | None = None  # This is None unless the user named a place.
    node: str | None = None
