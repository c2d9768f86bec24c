"""How much a configuration file may hold. Past these, the parsers could take hours."""

import re

from milkweed.errors import UsageError

LARGEST_FILE = 256 << 10
MOST_VALUES = 10_000
DEEPEST = 32

# Strings and comments are matched only to be passed over. An open one runs to its end, as it would
# for the parser, so that nothing is scanned twice.
_TOML_TOKEN = re.compile(
    r'''"""(?:[^"\\]|\\.?|"(?!""))*+"{0,5}|"(?:[^"\\\n]|\\.?)*+"?'''
    r"""|'''(?:[^']|'(?!''))*+'{0,5}|'[^'\n]*+'?|#[^\n]*|[][{}.,=\n]""",
    re.DOTALL,
)


def refuse_excess(line: int, *, depth: int = 0, values: int = 0, size: int = 0) -> None:
    if depth > DEEPEST:
        raise UsageError(f"line {line} is nested too deeply: the limit is {DEEPEST} levels")
    if values > MOST_VALUES:
        raise UsageError(f"line {line}: too many values: the limit is {MOST_VALUES:,}")
    if size > LARGEST_FILE:
        raise UsageError(f"line {line}: the aliases stand for more than {LARGEST_FILE >> 10} KiB")


def check_toml(content: str) -> None:
    """Refuses TOML that is too deep or too long. Each dot of a key is a level, as is each bracket."""
    line, brackets, dots, values = 1, 0, 0, 0
    for token in _TOML_TOKEN.findall(content):
        line += token.count("\n")
        brackets += (token in "[{") - (token in "]}")
        dots = 0 if token in ",=\n" else dots + (token == ".")
        values += token in ",=[{"
        refuse_excess(line, depth=brackets + dots, values=values)
