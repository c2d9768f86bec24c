"""Turns DATASET arguments into datasets, or names what is wrong with them."""

import os
import re
import stat
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from milkweed.abi.layout import MOST_IMMUTABLE
from milkweed.abi.settings import Dataset
from milkweed.base.files import matching_files
from milkweed.config.options import parse_path
from milkweed.errors import UsageError
from milkweed.sources import KINDS

ANY_URL = re.compile(r"(?:.*?=)?[a-z][a-z0-9]*://.*")


IMMUTABLE = ":immutable"
ARCHIVE_NAME = re.compile(r".*\.(zip|sqsh|sqfs|squashfs|tgz|tar(\.\w+)?)", re.IGNORECASE)


def parse_datasets(words: Sequence[str], all_immutable: bool = False) -> tuple[Dataset, ...]:
    """Returns the datasets. They may nest, but not inside a bucket or an archive."""
    promises: dict[Dataset, bool] = {}
    for word in words:
        dataset = _parse(word)
        promises[dataset] = promises.get(dataset, all_immutable) or _without_promise(word) != word
    if not all_immutable and sum(promises.values()) >= MOST_IMMUTABLE:
        raise UsageError(f"over {MOST_IMMUTABLE - 1} datasets are immutable: give --immutable")
    places = [(Path(os.path.realpath(dataset.path)), dataset) for dataset in promises]
    virtual = {real: dataset for real, dataset in places if dataset.is_virtual}
    for real, dataset in places:
        for outer in filter(None, map(virtual.get, (real, *real.parents))):
            if outer != dataset and outer.path == dataset.path and outer.is_archive:
                raise UsageError(
                    f"to show several archives at {outer.path}, give one glob in quotes"
                )
            if outer != dataset:
                raise UsageError(f"the dataset {dataset.path} lies within {outer}: give one")
    return tuple(replace(dataset, is_immutable=is_so) for dataset, is_so in promises.items())


def hints_for(datasets: Sequence[Dataset]) -> list[str]:
    return [
        f"{each.path} is cached as one file; to read what is in it as a directory, give DIR={each.path}"
        for each in datasets[:1]
        if not each.is_virtual and ARCHIVE_NAME.fullmatch(each.path.name) and each.path.is_file()
    ]


def _without_promise(word: str) -> str:
    has_one = word.lower().endswith(IMMUTABLE) and not os.path.lexists(os.path.expanduser(word))
    return word[: -len(IMMUTABLE)] if has_one else word


def lies_within(inner: Path, outer: Path) -> bool:
    return Path(os.path.realpath(inner)).is_relative_to(os.path.realpath(outer))


def split_dataset(word: str) -> tuple[str, str | None]:
    """Returns the path, and for a virtual dataset its URL or the absolute pattern of its archives."""
    word = _without_promise(word)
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
    """Returns the word for a process with another working directory, which names any mistake."""
    path, url = split_dataset(word)
    if not path or ANY_URL.fullmatch(path):
        return word
    return str(Dataset(parse_path(path), url)) + word[len(_without_promise(word)) :]


def _parse(word: str) -> Dataset:
    directory, url = split_dataset(word := _without_promise(word))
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
        nor = f", and no archive matches {word.partition('=')[2]!r}" if "=" in word else ""
        raise UsageError(f"dataset {word}: {error.strerror}{nor}") from None
    if not stat.S_ISDIR(mode) and not stat.S_ISREG(mode):
        raise UsageError(f"dataset {word}: neither a directory nor a regular file")
    return Dataset(path)
