"""What the user asked for: flags, over variables, over configuration files."""

import os
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from milkweed.abi.settings import SECRET_VARIABLE, Site
from milkweed.config.layer import Layer, Text
from milkweed.config.options import OPTIONS, Option
from milkweed.config.site import site_of
from milkweed.errors import UsageError

SITE_FILE = Path("/etc/milkweed/config.toml")

# By option name. None, and an empty sequence, mean that the flag was not given.
Flags = Mapping[str, str | bool | Sequence[str] | None]


class Given:
    """The options as given. Each comes whole from the highest layer, so lists are never merged."""

    def __init__(self, flags: Flags, options: Mapping[str, Option] = OPTIONS) -> None:
        self._options = options
        self.limits: Mapping[str, str] = {}  # the site's
        self._layers = [_from_flags(flags, options), _from_variables(options)]
        if "config" in options and (files := _files(self.get("config"))):
            from milkweed.config.files import read_config

            for file, layer in zip(files, map(read_config, files), strict=True):
                if file == SITE_FILE:
                    self.limits = layer.limits
                elif layer.limits:
                    raise UsageError(f"{file}: [limits] and public belong in {SITE_FILE}")
                self._layers.append(layer)
        self.notes = [note for layer in self._layers for note in layer.notes]

    @cached_property
    def site(self) -> Site:
        return site_of(self.limits, str(SITE_FILE))

    def text(self, name: str) -> Text | None:
        return next((layer.texts[name] for layer in self._layers if name in layer.texts), None)

    def origin(self, name: str) -> str:
        text = self.text(name)
        return text.origin if text else "default"

    def get(self, name: str, default: Any = None) -> Any:
        text, option = self.text(name), self._options[name]
        if text is None:
            return default
        try:
            values = tuple(option.parse(word) for word in text.words)
        except UsageError as error:
            raise UsageError(f"{text.origin}: {error}") from None
        return values if option.repeats else values[0]


def _from_flags(flags: Flags, options: Mapping[str, Option]) -> Layer:
    texts = {}
    for name, value in flags.items():
        words = [str(value)] if isinstance(value, str | bool) else value
        if words:
            texts[name] = Text(words, options[name].flag)
    return Layer(texts)


def _from_variables(options: Mapping[str, Option]) -> Layer:
    texts = {}
    for name, option in options.items():
        if value := os.environ.get(option.variable):
            words = [word.strip() for word in value.split(",")] if option.repeats else [value]
            texts[name] = Text(words, option.variable)
    return Layer(texts, list(_misspelt_variables()) if options is OPTIONS else ())


def _misspelt_variables() -> Iterator[str]:
    """Yields notes on near misses only, since a site may have its own variables under our prefix."""
    known = {option.name.upper(): option.variable for option in OPTIONS.values()}
    known["SECRET"] = SECRET_VARIABLE
    for variable in os.environ:
        name = variable.removeprefix("MILKWEED_")
        if name != variable and name not in (*known, "SESSION") and not name.startswith("TRACE_"):
            from difflib import get_close_matches

            for meant in get_close_matches(name.upper(), known, 1, 0.75):
                yield f"{variable} is ignored; did you mean {known[meant]}?"


def _files(named: Path | None) -> list[Path]:
    monarch = os.environ.get("MONARCH_CONFIGS_PATH")
    chosen = named or (Path(monarch) if monarch else None)
    config_home = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    usual = [Path(config_home, "milkweed", "config.toml"), SITE_FILE]
    return ([chosen] if chosen else []) + [file for file in usual if os.path.exists(file)]
