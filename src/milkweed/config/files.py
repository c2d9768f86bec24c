"""Configuration files: our TOML, with a key for each option, or Monarch's YAML."""

import codecs
import difflib
import os
import re
import tomllib
from pathlib import Path

from milkweed.config.layer import Layer, Text
from milkweed.config.limits import LARGEST_FILE, check_toml
from milkweed.config.options import OPTIONS
from milkweed.config.site import LIMIT_KEYS
from milkweed.errors import UsageError

KEYS = [name for name in OPTIONS if name not in ("config", "dry_run")]
MONARCH_SECTION = re.compile(r"""^[^#=\n]*\b(data|control)_plane["']?\s*:""", re.MULTILINE)
# Text from a web page has no-break spaces in its indentation, and between keys and values.
PASTED_SPACES = re.compile(r"(?:^|(?<=[:=]))[ \xa0]+", re.MULTILINE)
VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)\})", re.ASCII)


def read_config(file: Path) -> Layer:
    try:
        content = _decode(file)
        if file.suffix.lower() in (".yaml", ".yml") or MONARCH_SECTION.search(content):
            from milkweed.config.monarch import read_monarch

            return read_monarch(content, file)
        return _read_toml(content, file)
    except UsageError as error:
        raise UsageError(f"{file}: {error}") from None


def _decode(file: Path) -> str:
    try:
        with file.open("rb") as stream:
            raw = stream.read(LARGEST_FILE + 1)
    except OSError as error:
        raise UsageError(f"cannot read this configuration file: {error.strerror}") from None
    if len(raw) > LARGEST_FILE:
        raise UsageError(
            f"too large for a configuration file: the limit is {LARGEST_FILE >> 10} KiB"
        )
    wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        content = raw.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise UsageError(f"line {line} is not UTF-8 text: save the file as UTF-8") from None
    content = re.sub(r"\r\n?", "\n", content)
    return PASTED_SPACES.sub(lambda spaces: " " * len(spaces[0]), content)


def _read_toml(content: str, file: Path) -> Layer:
    check_toml(content)
    try:
        table = tomllib.loads(content)
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"not valid TOML: {error}") from None
    except ValueError:
        raise UsageError("not valid TOML: a number is too long") from None
    texts, limits = {}, _read_limits(table.pop("limits", {}))
    limits |= {"public": str(table.pop("public"))} if "public" in table else {}
    for key, value in table.items():
        name = key.replace("-", "_")
        if name not in KEYS:
            close = difflib.get_close_matches(name.lower(), KEYS, 1)
            hint = f"did you mean {close[0]}?" if close else f"the keys are {', '.join(KEYS)}"
            raise UsageError(f"unknown key {key!r}: {hint}")
        if name in texts:
            raise UsageError(f"{key} is given twice")
        values = value if OPTIONS[name].repeats and isinstance(value, list) else [value]
        if not all(isinstance(item, str | int | float) for item in values):
            wanted = "a list of strings" if OPTIONS[name].repeats else "a single value"
            raise UsageError(f"{key} takes {wanted}")
        if OPTIONS[name].metavar and any(isinstance(item, bool) for item in values):
            raise UsageError(f"{key} takes {OPTIONS[name].metavar}, not true or false")
        if any(isinstance(item, int) and item.bit_length() > 64 for item in values):
            raise UsageError(f"{key} has too large a number")
        texts[name] = Text([str(item) for item in values], f"{key} in {file}")
    return _expand_variables(texts)._replace(limits=limits)


def _read_limits(table: object) -> dict[str, str]:
    if not isinstance(table, dict):
        raise UsageError(f"limits is a table: [limits], with {', '.join(LIMIT_KEYS)}")
    for key in table.keys() - LIMIT_KEYS:
        raise UsageError(f"unknown key {key!r} in [limits]: the keys are {', '.join(LIMIT_KEYS)}")
    return {key: str(value) for key, value in table.items()}


def _expand_variables(texts: dict[str, Text]) -> Layer:
    """Expands variables. A key whose variable is not set is skipped, so that a site's `$SLURM_TMPDIR`
    does not break the command outside a job."""
    expanded, notes = {}, []
    for name, (words, origin) in texts.items():
        used = [match[1] or match[2] for word in words for match in VARIABLE.finditer(word)]
        if unset := [variable for variable in used if not os.environ.get(variable)]:
            notes.append(f"ignoring {origin}, since ${unset[0]} is not set")
        else:
            expanded[name] = Text([VARIABLE.sub(_value_of, word) for word in words], origin)
    return Layer(expanded, notes)


def _value_of(variable: re.Match[str]) -> str:
    return os.environ[variable[1] or variable[2]]
