"""Rows of text as aligned lines."""

from milkweed.base.console import printable


def table(headings: list[str], rows: list[list[str]]) -> list[str]:
    rows = [[heading.upper() for heading in headings], *([*map(printable, row)] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
