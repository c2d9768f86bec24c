"""Sizes as people write and read them. Every prefix is a power of 1024."""

import re

from milkweed.errors import UsageError

PREFIXES = "KMGTP"
MOST_DIGITS = 100  # int() refuses some thousands
SIZE = re.compile(rf"(\d+(?:\.\d*)?|\.\d+)\s*(?:([{PREFIXES}])i?)?B?", re.IGNORECASE | re.ASCII)


def parse_size(text: str) -> int:
    match = SIZE.fullmatch(" ".join(text.split()))
    if not match or ("." in match[1] and not match[2]):
        raise UsageError(f"{text!r} is not a size: write it like 110G, 64M or 1.5TiB")
    if len(match[1]) > MOST_DIGITS:
        raise UsageError(f"{match[1][:20]}... has too many digits for a size")
    whole, _, fraction = match[1].partition(".")
    shift = 10 * (PREFIXES.index(match[2].upper()) + 1) if match[2] else 0
    size: int = (int(whole + fraction) << shift) // 10 ** len(fraction)
    if size >= 1 << 60:
        raise UsageError(f"{text!r} is larger than any disk")
    return size


def format_size(size: int) -> str:
    amount, unit = float(size), "B"
    for prefix in PREFIXES:
        if round(amount, 1) < 1024:
            break
        amount, unit = amount / 1024, f"{prefix}iB"
    return f"{amount:.1f}".removesuffix(".0") + f" {unit}"
