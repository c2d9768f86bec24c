"""Failures that have a cause a user can read, and so need no traceback."""

from collections.abc import Hashable
from typing import Protocol

from milkweed.layout import Status

UNCACHED = "running uncached"


def missing_extra(needer: str, extra: str) -> str:
    return (
        f"{needer} needs the {extra} extra: install milkweed again, as in pip install '.[{extra}]'"
    )


class Warn(Protocol):
    def __call__(self, text: str, topic: Hashable = None, fallback: str | None = None) -> None:
        """Tell the user, once for each topic. A `fallback` says how the job goes on without a part
        of its cache, and makes this a failure under --strict."""


class MilkweedError(Exception):
    """Printed as one line. The status is the one `env` and `timeout` use for their own failures."""

    exit_status = 125


class UsageError(MilkweedError):
    """A mistake on the command line, in a variable or in a configuration file."""

    exit_status = 2


class CannotCacheError(MilkweedError):
    """The job can run, but uncached: a warning, or a failure under --strict."""


class TransferError(Exception):
    """A piece could not be had. The status tells the shim, or the peer, what to do instead."""

    def __init__(self, status: int) -> None:
        super().__init__(status)
        self.status = status


class SourceError(TransferError):
    """The source itself failed, and has had its retries."""

    def __init__(self, cause: str) -> None:
        super().__init__(Status.REFUSED)
        self.cause = cause
