"""Asks a user's running pools how they are, from a machine that need not be one of their nodes."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from milkweed.abi.layout import Status
from milkweed.abi.settings import Endpoint
from milkweed.abi.transfer_errors import TransferError
from milkweed.base.threads import Workers
from milkweed.pool.leftovers import meetings_in
from milkweed.pool.meeting import ENOUGH_CONTACTS, contacts_of
from milkweed.pool.messages import Describe, Description
from milkweed.pool.roster import Address
from milkweed.pool.tcp_meeting import addresses_of, key_from_secret
from milkweed.pool.wire import dial, exchange

PATIENCE_SECONDS = 2.0

Way = tuple[Address, bytes]  # to an agent, with its pool's key


@dataclass
class RunningPool:
    nodes: list[Description] = field(default_factory=list)
    silent: list[Address] = field(default_factory=list)  # nodes that do not answer from here


class Inquiry:
    def __init__(self) -> None:
        self._workers = Workers(64)

    def running_pools(self, place: Path | Endpoint) -> list[RunningPool]:
        """Returns the pools that meet there. Raises OSError."""
        pools, known = [], set[Address]()
        meetings = list(_ways_in(place))
        for ways, first in zip(meetings, self._workers.map(_ask_any, meetings), strict=True):
            if isinstance(first, Description):
                addresses = [member.address for member in first.members]
            else:
                addresses = [address for address, _ in ways] if first == Status.SILENT else []
            if addresses and known.isdisjoint(addresses):  # a pool has a directory for each job too
                known.update(addresses)
                pools.append(self._ask_all(addresses, ways[0][1]))
        return pools

    def _ask_all(self, addresses: list[Address], pool_key: bytes) -> RunningPool:
        pool = RunningPool()
        answers = self._workers.map(lambda address: _ask(address, pool_key, False), addresses)
        for address, answer in zip(addresses, answers, strict=True):
            if isinstance(answer, Description):
                pool.nodes.append(answer)
            else:
                pool.silent.append(address)
        pool.nodes.sort(key=lambda node: (node.job, node.host))
        return pool


def _ways_in(place: Path | Endpoint) -> Iterator[list[Way]]:
    if isinstance(place, Endpoint):
        pool_key = key_from_secret()
        yield [(address, pool_key) for address in addresses_of(place)]
        return
    with suppress(FileNotFoundError):
        for directory in meetings_in(place):
            yield [(contact.address, contact.pool_key) for contact in contacts_of(directory)]


def _ask_any(ways: list[Way]) -> Description | Status:
    """Returns the first answer. It gives up after a few silences, since each is slow to tell."""
    silences = 0
    for address, pool_key in ways:
        if isinstance(answer := _ask(address, pool_key, True), Description):
            return answer
        silences += answer == Status.SILENT
        if silences == ENOUGH_CONTACTS:
            break
    return Status.SILENT if silences else Status.CLOSED


def _ask(address: Address, pool_key: bytes, with_members: bool) -> Description | Status:
    try:
        connection = dial(address, pool_key, PATIENCE_SECONDS, is_visitor=True)
        try:
            answer = exchange(connection, Describe(with_members))
        finally:
            os.close(connection)
    except TransferError as error:
        return Status(error.status)
    return answer if isinstance(answer, Description) else Status.CLOSED
