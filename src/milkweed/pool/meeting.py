"""How a job's agents find each other: one wins the lead in a shared directory, and the rest join it.

A lead's file counts only if its agent answers with the key, so what a crashed job left is harmless.
"""

import logging
import os
import re
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec

from milkweed.abi.layout import Status
from milkweed.abi.transfer_errors import TransferError
from milkweed.base.files import publish
from milkweed.pool.messages import Address, Join, Member, Roster, TooLate
from milkweed.pool.wire import Listener, dial, exchange

LEAD_NAME = re.compile(r"lead\.(\d+)")
JOIN_ATTEMPTS = 3
log = logging.getLogger(__name__)


class Lead(msgspec.Struct):
    address: Address
    key: bytes


class Meeting:
    def __init__(
        self, directory: Path, nodes: int, timeout: float, listener: Listener, me: Member
    ) -> None:
        self.directory = directory
        self.pool = os.urandom(8).hex()  # its name, should this node lead
        self._nodes, self._timeout, self._listener, self._me = nodes, timeout, listener, me
        self._members = {me.token: me}
        self._roster: Roster | None = None
        self._leading = False
        self._files_to_remove: list[Path] = []
        self._arrival = threading.Condition()

    def attend(self, on_leading: Callable[[], None], unique: bool) -> Roster | TooLate:
        """Unless the pool's name is `unique` to this job, a pool that is complete is another job's."""
        tried: set[int] = set()
        dead: list[Path] = []
        while True:
            self.directory.mkdir(mode=0o700, exist_ok=True)
            matches = map(LEAD_NAME.fullmatch, os.listdir(self.directory))
            untried = {int(match[1]) for match in matches if match} - tried
            generation = min(untried) if untried else max(tried, default=-1) + 1
            path = self.directory / f"lead.{generation}"
            if not untried and self._try_to_lead(path):
                self._files_to_remove = [*dead, path]
                on_leading()
                return self._close_roster()
            tried.add(generation)
            answer = self._join(path)
            if answer is None:
                log.info("%s is left from an agent that is gone", path)
                dead.append(path)
            elif isinstance(answer, Roster) or not (
                answer.again or (answer.complete and not unique)
            ):
                return answer

    def _try_to_lead(self, path: Path) -> bool:
        self._listener.key = os.urandom(32)
        lead = msgspec.json.encode(Lead(self._me.address, self._listener.key))
        self._leading = True  # others may call as soon as the file is there
        try:
            self._leading = publish(path, lead, replace=False)
        except FileNotFoundError:  # the last job is tidying up
            self._leading = False
        return self._leading

    def _join(self, path: Path) -> Roster | TooLate | None:
        for attempt in range(JOIN_ATTEMPTS):
            time.sleep(0.02 * attempt)
            try:
                with open(path, "rb") as file:
                    lead = msgspec.json.decode(file.read(4096), type=Lead)
                self._listener.key = lead.key
                connection = dial(lead.address, lead.key)
                try:
                    answer = exchange(connection, Join(self._me))
                finally:
                    os.close(connection)
            except (FileNotFoundError, ValueError, msgspec.DecodeError):
                continue
            except TransferError as error:
                if error.status == Status.SILENT:
                    break
                continue
            if isinstance(answer, Roster | TooLate):
                return answer
        return None

    def _close_roster(self) -> Roster:
        with self._arrival:
            complete = self._arrival.wait_for(
                lambda: len(self._members) >= self._nodes, self._timeout
            )
            self._roster = Roster(self.pool, list(self._members.values()), complete)
            self._arrival.notify_all()
            return self._roster

    def welcome(self, member: Member) -> Roster | TooLate:
        """The leader's answer to a Join, given when the roster is closed."""
        if not self._leading:
            raise TransferError(Status.REFUSED)
        with self._arrival:
            if not self._roster and (
                member.token in self._members or len(self._members) < self._nodes
            ):
                self._members[member.token] = member
                self._arrival.notify_all()
            while not self._roster:
                self._arrival.wait()
        if member in self._roster.members:
            return self._roster
        again = any(member.machine == earlier.machine for earlier in self._roster.members)
        return TooLate(self._roster.pool, self._roster.complete, again)

    def tidy(self) -> None:
        for path in self._files_to_remove:
            with suppress(OSError):
                path.unlink()
