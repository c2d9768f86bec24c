"""Spells numbers and names as they appear in sentences and tables."""

from milkweed.base.sizes import format_size

TIER_TITLES = {"source": "the source", "peer": "a peer", "local": "this node"}
ACTIVITY_TITLES = {
    "compute": "computing",
    "communication": "communicating",
    "input": "waiting for input",
    "other": "other",
}


def size(amount: float) -> str:
    return format_size(round(amount))


def rate(bytes_per_second: float) -> str:
    return f"{size(bytes_per_second)}/s"


def percent(share: float | None) -> str:
    if share is None:
        return "n/a"
    if 0 < share < 0.001:
        return "<0.1%"
    return f"{share:.1%}" if 0 < abs(share) < 0.01 or 0.99 < share < 0.9995 else f"{share:.0%}"


def duration(seconds: float) -> str:
    for least, length, unit in [
        (7200, 3600, "h"),
        (600, 60, "min"),
        (1, 1, "s"),
        (1e-3, 1e-3, "ms"),
    ]:
        if seconds >= 0.9995 * least:  # Otherwise 999.9 ms would be rounded to "1000 ms".
            return f"{float(f'{seconds / length:.3g}'):g} {unit}"
    return f"{float(f'{seconds * 1e6:.3g}'):g} µs" if seconds else "0 s"


def counted(count: int, noun: str) -> str:
    plural = f"{noun}es" if noun.endswith("s") else f"{noun}s"
    return f"{count:,} {noun if count == 1 else plural}"
