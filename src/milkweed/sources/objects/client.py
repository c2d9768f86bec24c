"""Defines what the rest of this package needs of a cloud."""

import os
import re
import resource
from collections.abc import Iterator
from datetime import timedelta
from typing import TYPE_CHECKING, NamedTuple, Protocol

from milkweed.errors import MilkweedError

if TYPE_CHECKING:
    from obstore.store import ClientConfig, ObjectStore

ATTEMPTS = 10
CONNECTIONS = 32
CONNECT_SECONDS, READ_SECONDS = 5, 20
FEW_KEYS = 100
HEX_ETAG = re.compile(r"[0-9a-fA-F]+(-\d+)?")  # an upload in parts adds their number
# Matches a key that obstore cannot ask for: a control character, or a part "", "." or "..".
ODD_KEY = re.compile(rb"[\x00-\x1f\x7f]|(?:^|/)\.{0,2}/|(?:^|/)\.\.?\Z")


class BucketError(MilkweedError):
    """A bucket cannot be used. The text never holds a secret."""


class Object(NamedTuple):
    key: str
    size: int
    modified: int  # whole seconds since the epoch
    etag: str


class Client(Protocol):
    """A client for one prefix of a bucket. Each method raises BucketError."""

    url: str
    prefix: str
    attempts: int

    @property
    def caveat(self) -> str | None:
        """Returns what the user should know of how the bucket is reached."""

    def all_objects(self) -> Iterator[list[Object]]:
        """Yields each object once, in no particular order."""

    def first_objects(self) -> Iterator[list[Object]]:
        """Yields the same, but few at a time, and with no request before it is needed."""

    def find(self, key: str) -> Object | None: ...

    def open_store(self, accepts_gzip: bool) -> "ObjectStore":
        """Returns a store for downloads, which makes one attempt at each."""


def split_url(url: str) -> tuple[str, str]:
    """Returns the bucket, and a prefix that is empty or ends in a slash."""
    bucket, _, prefix = url.partition("://")[2].partition("/")
    prefix = prefix.rstrip("/") + "/" if prefix.strip("/") else ""
    if ODD_KEY.search(os.fsencode(prefix)):
        raise BucketError(f"{url}: a prefix cannot have an empty part, a . or a .. in it")
    return bucket, prefix


def plain_etag(etag: str) -> str:
    """Returns it without the quotes, on which stores differ, or a proxy's mark that it is weak."""
    return etag.removeprefix("W/").strip('"')


def is_same_etag(one: str, other: str) -> bool:
    """Returns whether they are equal. Only a digest is the same in upper and lower case."""
    return one == other or (one.lower() == other.lower() and bool(HEX_ETAG.fullmatch(one)))


def store_options(endpoint: str, accepts_gzip: bool) -> "ClientConfig":
    return {
        "allow_http": endpoint.startswith("http:"),
        "connect_timeout": timedelta(seconds=CONNECT_SECONDS),
        "read_timeout": timedelta(seconds=READ_SECONDS),
        "timeout": timedelta(minutes=10),
        "pool_max_idle_per_host": str(resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 16),
        "default_headers": {"Accept-Encoding": "gzip" if accepts_gzip else "identity"},
    }


def settle_variables(prefixes: tuple[str, ...], naming_files: tuple[str, ...]) -> None:
    """Tidies the cloud's variables, for this process and its agent. The command has its own copy.

    An empty variable counts as unset, where each library would take it for a value. A file's name
    is made absolute, since the agent leaves the working directory.
    """
    for name, value in list(os.environ.items()):
        if name.startswith(prefixes) and not value.strip():
            os.environ.pop(name, None)
        elif name in naming_files and value and not value.startswith(("/", "$")):
            os.environ[name] = os.path.abspath(os.path.expanduser(value))
