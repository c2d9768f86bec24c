"""A Ray node's own meeting directory, kept as if the nodes shared it."""

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import msgspec

from milkweed.abi.layout import LAYOUT_VERSION
from milkweed.base.files import publish
from milkweed.pool import CONTACT, RELEASE, Contact


class RelayedDirectory:
    def __init__(self, path: Path) -> None:
        self._contacts = path / f"{RELEASE}{LAYOUT_VERSION}"

    def own_contact(self, node_id: int) -> bytes | None:
        with suppress(OSError, msgspec.DecodeError):
            for path in self._contacts.glob(f"{CONTACT}*"):
                if (
                    msgspec.json.decode(content := path.read_bytes(), type=Contact).node_id
                    == node_id
                ):
                    return content
        return None

    def add_contacts(self, contacts: Iterable[bytes]) -> None:
        """Writes contacts, again if the agent has removed them, so that a split pool can heal."""
        with suppress(OSError):
            self._contacts.mkdir(mode=0o700, exist_ok=True)
            for content in contacts:
                path = self._contacts / f"{CONTACT}{hashlib.sha256(content).hexdigest()}"
                if not path.exists():
                    publish(path, content)
