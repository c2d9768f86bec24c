"""Failures that have a cause a user can read, and so need no traceback."""

import errno
from collections.abc import Hashable
from typing import Protocol

UNCACHED = "running uncached"
OUT_OF_ROOM = (errno.ENOSPC, errno.EDQUOT)
OUT_OF_DESCRIPTORS = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


def missing_extra(needer: str, extra: str) -> str:
    return (
        f"{needer} needs the {extra} extra: install milkweed again, as in pip install '.[{extra}]'"
    )


class Warn(Protocol):
    def __call__(self, text: str, subject: Hashable = None, fallback: str | None = None) -> None:
        """Tells the user, once for each subject. A `fallback` says how the job goes on without a part
        of its cache, and makes this a failure under --strict."""


def warn_of_fault(warn: Warn, error: OSError) -> None:
    advice = "; raise `ulimit -n`" if error.errno in OUT_OF_DESCRIPTORS else ""
    warn(f"some reads go to the source: {error.strerror}{advice}", error.errno)


class MilkweedError(Exception):
    """A failure that is printed as one line. Its status is the one that `env` and `timeout` use."""

    exit_status = 125


class UsageError(MilkweedError):
    """A mistake on the command line, in a variable or in a configuration file."""

    exit_status = 2


class CannotCacheError(MilkweedError):
    """The job can run, but uncached: a warning, or a failure under --strict."""
