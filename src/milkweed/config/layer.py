"""What one place, such as the command line or a file, says of the options."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Text(NamedTuple):
    """An option's values, not yet parsed, and where they were written."""

    words: Sequence[str]
    origin: str


class Layer(NamedTuple):
    texts: Mapping[str, Text]
    notes: Sequence[str] = ()
    limits: Mapping[str, str] = {}  # with `public`; they count only in the site's file
