"""The kinds of source that can be shown at a directory, as in DIR=s3://bucket/prefix.

To add one, write a module beside this one, and give it a line in KINDS. The module has:

    check(url)            called by `run` before the job; raises MilkweedError if it cannot work
    open_source(dataset)  called by the agent; returns a Source, which lists through virtual.py

`check` runs in a thread that blocks every signal, as do the threads that its libraries start: any
other thread in `run` would take the job's signals.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from importlib import import_module
from typing import NamedTuple, Protocol, cast

from milkweed.abi.settings import Dataset
from milkweed.base.signals import signals_blocked
from milkweed.base.threads import Workers
from milkweed.sources.interface import Source


class Kind(NamedTuple):
    module: str
    pattern: str  # of what follows DIR=
    example: str


KINDS = [
    Kind("objects", r"s3://.*", "s3://bucket/prefix"),
]


class KindModule(Protocol):
    def check(self, url: str) -> None: ...
    def open_source(self, dataset: Dataset) -> Source: ...


def module_for(url: str) -> KindModule:
    kind = next(kind for kind in KINDS if re.fullmatch(kind.pattern, url))
    return cast(KindModule, import_module(f"{__package__}.{kind.module}"))


def _check(url: str) -> None:
    """This thread only waits, and so can be interrupted."""
    with closing(Workers(1)) as workers:
        with signals_blocked():
            checked = workers.submit(lambda: module_for(url).check(url))
        checked.result()


@contextmanager
def prepared(datasets: Sequence[Dataset]) -> Iterator[None]:
    """Checks the virtual datasets, and keeps a directory for each while the job runs."""
    with ExitStack() as stack:
        for dataset in datasets:
            if dataset.url:
                from milkweed.sources.mount_point import mount_point

                _check(dataset.url)
                stack.enter_context(mount_point(dataset.path))
        yield
