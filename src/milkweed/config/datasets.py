"""Turns DATASET arguments into datasets, or names what is wrong with them."""

import os
import re
import stat
from collections.abc import Sequence
from operator import itemgetter
from pathlib import Path

from milkweed.abi.settings import Dataset
from milkweed.base.files import matching_files
from milkweed.config.options import parse_path
from milkweed.errors import UsageError
from milkweed.sources import KINDS

ANY_URL = re.compile(r"(?:.*?=)?[a-z][a-z0-9]*://.*")


def parse_datasets(words: Sequence[str]) -> tuple[Dataset, ...]:
    datasets = tuple(dict.fromkeys(_parse(word) for word in words))
    by_real_path: dict[Path, Dataset] = {}
    for real, dataset in sorted(
        ((Path(os.path.realpath(d.path)), d) for d in datasets), key=itemgetter(0)
    ):
        if outer := next(filter(None, map(by_real_path.get, (real, *real.parents))), None):
            if dataset.is_archive and outer.is_archive and dataset.path == outer.path:
                raise UsageError(
                    f"to show several archives at {outer.path}, give one glob in quotes"
                )
            raise UsageError(f"the dataset {dataset.path} lies within {outer.path}: give one")
        by_real_path[real] = dataset
    return datasets


def lies_within(inner: Path, outer: Path) -> bool:
    return Path(os.path.realpath(inner)).is_relative_to(os.path.realpath(outer))


def split_dataset(word: str) -> tuple[str, str | None]:
    """The path; and of a virtual dataset, the URL or the absolute pattern of its archives."""
    for kind in KINDS:
        if found := re.fullmatch(f"(?:(.*?)=)?({kind.pattern})", word):
            return found[1] or "", found[2]
    # A directory may have a = in its name, as in year=2020.
    if not ANY_URL.fullmatch(word) and not os.path.lexists(os.path.expanduser(word)):
        for found in re.finditer("=(?=.)", word):
            directory, pattern = word[: found.start()], word[found.end() :]
            path = parse_path(pattern)
            if pattern.startswith(("/", "~")) or os.path.exists(path) or matching_files(str(path)):
                return directory, os.path.realpath(path)
    return word, None


def made_absolute(word: str) -> str:
    """For a process with another working directory. Mistakes are left for that one to name."""
    path, url = split_dataset(word)
    return str(Dataset(parse_path(path), url)) if path and not ANY_URL.fullmatch(path) else word


def _parse(word: str) -> Dataset:
    directory, url = split_dataset(word)
    if url:
        if not directory:
            raise UsageError(f"{word}: name the directory where it is to appear: DIR={url}")
        if re.match(r"\w+://(/|$)", url):
            raise UsageError(f"{word}: the bucket's name is missing")
        return Dataset(parse_path(directory), url, is_archive=url.startswith("/"))
    if ANY_URL.fullmatch(word):
        forms = ", ".join(f"DIR={kind.example}" for kind in KINDS)
        raise UsageError(f"{word}: a dataset is a path, or {forms} or DIR=ARCHIVE")
    path = parse_path(word)
    try:
        mode = path.stat().st_mode
    except OSError as error:
        nor = f", and no archive matches {word.partition('=')[2]!r}" * ("=" in word)
        raise UsageError(f"dataset {word}: {error.strerror}{nor}") from None
    if not stat.S_ISDIR(mode) and not stat.S_ISREG(mode):
        raise UsageError(f"dataset {word}: neither a directory nor a regular file")
    return Dataset(path)
