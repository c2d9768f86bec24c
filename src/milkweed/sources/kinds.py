"""Knows the kinds of source that can be shown at a directory: archives, and those with a URL.

To add one, write a module beside this one, and give it a line in KINDS. The module has:

    check(url)            called by `run` before the job; raises MilkweedError if it cannot work,
                          and returns whether the URL names archives rather than a prefix
    open_source(dataset)  called by the agent; returns a Source, which lists through virtual.py
    open_files(url)       returns those archives, as Files

`check` runs in a thread that blocks every signal, as do the threads that its libraries start: any
other thread in `run` would take the job's signals.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from importlib import import_module
from typing import Any, NamedTuple, Protocol, cast

from milkweed.abi.settings import Dataset
from milkweed.base.signals import signals_blocked
from milkweed.base.threads import Workers
from milkweed.sources.interface import Files, PackedSource, Source, Surroundings


class Kind(NamedTuple):
    module: str
    pattern: str  # of what follows DIR=
    example: str


KINDS = [
    Kind("objects", r"s3://.*", "s3://bucket/prefix"),
    Kind("objects", r"gs://.*", "gs://bucket/prefix"),
    Kind("objects", r"az://.*", "az://container/prefix"),
]


class KindModule(Protocol):
    def check(self, url: str) -> bool: ...
    def open_source(self, dataset: Dataset) -> Source: ...
    def open_files(self, url: str) -> Files: ...


def bucket_module(url: str) -> KindModule:
    kind = next(kind for kind in KINDS if re.fullmatch(kind.pattern, url))
    return cast(KindModule, import_module(f"{__package__}.{kind.module}"))


def _archive_module() -> Any:
    return import_module(f"{__package__}.archive")


def open_packed(dataset: Dataset, surroundings: Surroundings) -> PackedSource:
    return cast(PackedSource, _archive_module().open_source(dataset, surroundings))


def _check(dataset: Dataset) -> Dataset:
    if not dataset.is_archive and not bucket_module(dataset.name).check(dataset.name):
        return dataset
    _archive_module().check(dataset.name)
    return replace(dataset, is_archive=True)


def _checked(dataset: Dataset) -> Dataset:
    """Returns the dataset, marked if its URL turns out to name archives.

    This thread only waits, and so can be interrupted.
    """
    if not dataset.is_virtual:
        return dataset
    with closing(Workers(1)) as workers:
        with signals_blocked():
            outcome = workers.submit(_check, dataset)
        return outcome.result()


@contextmanager
def prepared(datasets: Sequence[Dataset]) -> Iterator[tuple[Dataset, ...]]:
    """Checks the virtual datasets, and keeps a directory for each while the job runs."""
    datasets = tuple(map(_checked, datasets))
    with ExitStack() as stack:
        for dataset in datasets:
            if dataset.is_virtual:
                from milkweed.sources.mount_point import mount_point

                stack.enter_context(mount_point(dataset.path))
        yield datasets
