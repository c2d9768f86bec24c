"""A Ray node's own meeting directory, kept as if the nodes shared it."""

import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import msgspec

from milkweed.abi.layout import LAYOUT_VERSION
from milkweed.base.files import publish
from milkweed.coherence.fences import EARLY
from milkweed.pool import CONTACT, RELEASE, Contact


class RelayedDirectory:
    def __init__(self, path: Path) -> None:
        self._path, self._contacts = path, path / f"{RELEASE}{LAYOUT_VERSION}"

    def own_contact(self, token: int) -> bytes | None:
        with suppress(OSError, msgspec.DecodeError):
            for path in self._contacts.glob(f"{CONTACT}*"):
                if msgspec.json.decode(content := path.read_bytes(), type=Contact).token == token:
                    return content
        return None

    def add_contacts(self, contacts: Iterable[bytes]) -> None:
        """The agent removes those that do not answer. Putting them back lets a split pool heal."""
        with suppress(OSError):
            self._contacts.mkdir(mode=0o700, exist_ok=True)
            for content in contacts:
                path = self._contacts / f"{CONTACT}{hashlib.sha256(content).hexdigest()}"
                if not path.exists():
                    publish(path, content)

    def exchange_fences(self, relayed: frozenset[str], token: int) -> set[str]:
        """Puts the other nodes' fences here, and returns this node's own. Raises OSError."""
        here = {name for name in os.listdir(self._path) if name.startswith("fence.")}
        ours = {name for name in here | relayed if name.startswith(f"fence.{token}.")}
        for name in relayed - ours - here:
            (self._path / name).touch(mode=0o600)
        # Last, since what was made in an early fence's place must be here first.
        for name in here - ours - relayed:
            if name.endswith(EARLY):
                (self._path / name).unlink(missing_ok=True)
        return ours & here
