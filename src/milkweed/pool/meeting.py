"""How an agent finds its first contact: in a directory, where each member has a file with its address.

The files make a binary tree. A node follows the bits of its id down from `contact.` until it finds a
free name, and greets the owner of the last file that it passed. So it reads about log N files, and is
greeted by about two nodes. Only a node that finds nobody on its way lists the directory.

Every file has the pool's key. A file counts only if its agent proves that key, so what a crashed job
has left is harmless. That of a silent agent is put aside, for its key: the agent may wake, and must
then be able to meet those who came meanwhile. Each release has a tree of its own, and a contact's
fields must stay as they are, so that releases can notice each other.
"""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Protocol

import msgspec

from milkweed.abi.layout import LAYOUT_VERSION
from milkweed.base.files import publish
from milkweed.pool.roster import Address, NodeId

CONTACT, SILENT, RELEASE = "contact.", "silent.", "release."
# A node that looks around stops after so many answers, or so long.
ENOUGH_CONTACTS, LOOKING_SECONDS = 4, 3.0
ATTEMPTS = 5  # the last members may be tidying up


class Contact(msgspec.Struct, frozen=True, rename={"node_id": "token", "pool_key": "key"}):
    node_id: NodeId
    address: Address
    pool_key: bytes


class HasPoolKey(Protocol):
    pool_key: bytes


class Meeting:
    def __init__(
        self,
        directory: Path,
        node_id: int,
        address: Address,
        key_owner: HasPoolKey,
        greet: Callable[[Contact, bool], bool],
    ) -> None:
        """`greet` is told whether the contact is to be this node's parent. It returns whether that
        lives, or raises TimeoutError."""
        self.directory = directory / f"{RELEASE}{LAYOUT_VERSION}"
        self._node_id, self._address, self._key_owner, self._greet = (
            node_id,
            address,
            key_owner,
            greet,
        )
        self._ours: Path | None = None
        self.unanswered: Address | None = None  # the last contact that did not

    def attend(self, may_take_key: bool) -> None:
        """Leaves our address, and greets a contact. Raises OSError. A node that has met others
        elsewhere must keep its key."""
        passed = self._claim_a_name(may_take_key)
        for path, contact in reversed(passed):
            if self._meet(path, contact, as_parent=True):
                return
        self._look_around()

    def revisit(self) -> None:
        """Joins up a pool that has split in two. The oldest member calls it now and then."""
        ours = self._ours and _read(self._ours)
        if not ours or ours.node_id != self._node_id:
            self._claim_a_name(may_take_key=False)
        os.utime(self.directory.parent)  # An old directory is taken for a dead pool's.
        self._look_around()

    def other_releases(self) -> Iterator[Address]:
        for name in os.listdir(self.directory.parent):
            if name.startswith(RELEASE) and name != self.directory.name:
                for _, contact in islice(
                    _contacts_in(self.directory.parent / name), ENOUGH_CONTACTS
                ):
                    yield contact.address

    def leave(self, is_gone: Callable[[int], bool] | None) -> None:
        """Removes our file. The last member also removes the files of those that are gone."""
        with suppress(OSError):
            if self._ours and (ours := _read(self._ours)) and ours.node_id == self._node_id:
                self._ours.unlink()
            (self.directory / f"{SILENT}{self._node_id}").unlink(missing_ok=True)
            for path, contact in _contacts_in(self.directory) if is_gone else ():
                if is_gone and is_gone(contact.node_id):
                    path.unlink(missing_ok=True)
            self.directory.rmdir()

    def _claim_a_name(self, may_take_key: bool) -> list[tuple[Path, Contact]]:
        """Takes a free name in the tree. Returns the files on the way to it."""
        for attempts_left in reversed(range(ATTEMPTS)):
            try:
                for directory in (self.directory.parent, self.directory):
                    directory.mkdir(mode=0o700, exist_ok=True)
                passed = self._descend(may_take_key)
            except FileNotFoundError:
                if not attempts_left:
                    raise
                continue
            # If the top has changed hands meanwhile, its new owner may have made a new key.
            top = _read(self.directory / CONTACT) if passed and may_take_key else self._key_owner
            if (top and top.pool_key == self._key_owner.pool_key) or not attempts_left:
                break
            self.leave(None)
        return passed

    def _descend(self, may_take_key: bool) -> list[tuple[Path, Contact]]:
        passed: list[tuple[Path, Contact]] = []
        bits = f"{self._node_id:063b}"
        while True:
            self._ours = path = self.directory / f"{CONTACT}{bits[: len(passed)]}"
            contact = _read(path)
            if may_take_key and not passed:
                listed = (each for _, each in _contacts_in(self.directory, (CONTACT, SILENT)))
                self._key_owner.pool_key = (contact or next(listed, self._key_owner)).pool_key
            if contact and contact.node_id != self._node_id and len(passed) < len(bits):
                passed.append((path, contact))
                continue
            ours = msgspec.json.encode(
                Contact(self._node_id, self._address, self._key_owner.pool_key)
            )
            if publish(path, ours, replace=bool(contact)):
                return passed

    def _meet(self, path: Path, contact: Contact, as_parent: bool) -> bool:
        try:
            if self._greet(contact, as_parent):
                return True
            path.unlink(missing_ok=True)
        except TimeoutError:
            with suppress(FileNotFoundError):
                path.rename(self.directory / f"{SILENT}{contact.node_id}")
        self.unanswered = contact.address
        return False

    def _look_around(self) -> None:
        met, deadline = 0, time.monotonic() + LOOKING_SECONDS
        for path, contact in _contacts_in(self.directory):
            if contact.node_id == self._node_id:
                continue
            met += self._meet(path, contact, as_parent=False)
            if met >= ENOUGH_CONTACTS or time.monotonic() > deadline:
                return


def contacts_of(directory: Path) -> list[Contact]:
    """Returns the top of this release's tree, for `milkweed status`."""
    with suppress(FileNotFoundError):
        contacts = _contacts_in(directory / f"{RELEASE}{LAYOUT_VERSION}", (CONTACT, SILENT))
        return [contact for _, contact in islice(contacts, 8 * ENOUGH_CONTACTS)]
    return []


def _contacts_in(
    directory: Path, kinds: tuple[str, ...] = (CONTACT,)
) -> Iterator[tuple[Path, Contact]]:
    """Yields the contacts, from the top of the tree."""
    names = [name for name in os.listdir(directory) if name.startswith(kinds)]
    for name in sorted(names, key=len):
        if contact := _read(directory / name):
            yield directory / name, contact


def _read(path: Path) -> Contact | None:
    try:
        with open(path, "rb") as file:
            return msgspec.json.decode(file.read(4096), type=Contact)
    except FileNotFoundError:
        return None
    except (msgspec.DecodeError, ValueError):  # a crash can leave one empty
        path.unlink(missing_ok=True)
        return None
