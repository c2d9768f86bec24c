"""What to record."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class TraceSettings:
    everywhere: bool = False
    limit: int = 4 << 30
    buffer: Path | None = None  # only if the user named it
    node: str | None = None
