"""Joins the nodes of a benchmark as a job's are joined, and has each read from the next."""

import os
import stat
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO

from milkweed.abi import pump
from milkweed.abi.layout import Flag, Request, Session, Status
from milkweed.abi.session import job_meeting_name
from milkweed.abi.settings import Endpoint, Settings
from milkweed.base.console import say
from milkweed.base.files import make_private
from milkweed.bench.timers import Timer, forget
from milkweed.catalog import Catalog, make_survey
from milkweed.errors import MilkweedError
from milkweed.pool import (
    Gossip,
    Listener,
    Meeting,
    Member,
    Membership,
    Milestone,
    News,
    Peers,
    Served,
    Server,
    TcpMeeting,
    key_from_secret,
    require_encryption,
)
from milkweed.pool.messages import Answer, Message
from milkweed.sources.folder import Folder
from milkweed.sources.tree import Tree
from milkweed.store import nameless_copy

DISK, MEMORY = "disk", "memory"
TIDYING_TRIES = 50


class Ring:
    """Serves the first bytes of each of its files as pieces of the given sizes."""

    def __init__(
        self, settings: Settings, files: Mapping[str, IO[bytes]], sizes: Sequence[int]
    ) -> None:
        self._settings, self._sizes = settings, sizes
        self._catalog = _made_up_catalog(
            {f"{kind}-{n}": n for kind in (DISK, MEMORY) for n in sizes}
        )
        self._pieces = {
            self._piece(kind, size): (file, pump.checksum_of_file(file.fileno(), size))
            for kind, file in files.items()
            for size in sizes
        }
        if settings.encrypt:
            require_encryption()
        Server(
            None, self._catalog, on_read=self._serve, on_message=self._answer, warn=_print_warning
        )
        self._listener = Listener.on_any(settings.listen, settings.ports, 1024, pump.admit_peer)
        node_id, limits = int.from_bytes(os.urandom(7)) + 1, [tier.size for tier in settings.tiers]
        address = self._listener.address
        self._membership = Membership(Member(node_id, 1, time.time_ns(), address, sum(limits)))
        self._peers = Peers(self._membership, self._listener)
        self._gossip = Gossip(self._membership, self._peers)
        self._meeting: Meeting | None = None
        self._made: list[Path] = []

    def _attend(self, deadline: float) -> None:
        pool, listener, gossip = self._settings.pool, self._listener, self._gossip
        if isinstance(pool, Endpoint):
            listener.pool_key = key_from_secret(b"bench")
            meeting = TcpMeeting(pool, listener.pool_key, gossip.greet_whoever_is_at)
            while not meeting.attend():
                if time.monotonic() > deadline:
                    raise MilkweedError(f"cannot meet the other nodes at {pool}: {meeting.trouble}")
                time.sleep(0.2)
        elif pool:
            missing = [path for path in (pool, *pool.parents) if not path.exists()]
            directory = make_private(pool, job_meeting_name(self._settings) + "-bench")
            self._made = [directory, *missing]
            self._meeting = Meeting(
                directory, self._peers.me, listener.address, listener, gossip.greet
            )
            self._meeting.attend(may_take_key=True)

    def meet(self) -> list[Member]:
        """Returns the nodes that came in time, in the ring's order."""
        membership, settings = self._membership, self._settings
        self._listener.open()
        self._gossip.start()
        self._attend(time.monotonic() + settings.join_timeout)
        if any(member.milestone >= Milestone.READY for member in membership.reachable()):
            raise MilkweedError("the other nodes went on without this one: raise --join-timeout")

        def have_come() -> bool:
            members = membership.reachable()
            return len(members) >= settings.nodes or any(
                m.milestone > Milestone.JOINED for m in members
            )

        membership.wait_for(have_come, settings.join_timeout)
        self.wait_for_all(Milestone.PLACING)
        membership.change(milestone=Milestone.READY)
        self._members = sorted(membership.reachable(), key=lambda member: member.node_id)
        self.me = [member.node_id for member in self._members].index(self._peers.me)
        return self._members

    def timer(self, kind: str) -> Timer:
        next_node = self._members[(self.me + 1) % len(self._members)].node_id

        def timer(size: int) -> float:
            piece = self._piece(kind, min(each for each in self._sizes if each >= size))
            request = Request(piece=piece, length=size)
            write = partial(self._peers.fetch, next_node, self._catalog.view, request)
            started = time.perf_counter()
            os.close(nameless_copy(self._catalog, piece, size, write).descriptor)
            return time.perf_counter() - started

        return timer

    def wait_for_all(self, milestone: Milestone) -> None:
        self._membership.change(milestone=milestone)
        self._membership.await_milestone(milestone, None)

    def tidy(self) -> None:
        self._membership.change(milestone=Milestone.LEFT)
        self._gossip.flush()
        if self._meeting:
            self._meeting.leave(None)
        for _ in range(TIDYING_TRIES):  # The other nodes may be a moment behind.
            for directory in self._made:
                with suppress(OSError):
                    directory.rmdir()
            if not any(map(Path.exists, self._made)):
                return
            time.sleep(0.02)

    def _piece(self, kind: str, size: int) -> int:
        entry = self._catalog.find(f"/{kind}-{size}".encode())
        return int(self._catalog.entries["link"][entry])

    def _serve(self, request: Request, _silent_peer: int | None) -> Served:
        if request.piece not in self._pieces:
            return Served(Status.REFUSED)
        file, checksum = self._pieces[request.piece]
        forget(file.fileno())
        return Served(Status.OK, os.dup(file.fileno()), checksum=checksum)

    def _answer(self, message: Message) -> Answer:
        return self._gossip.answer(message) if isinstance(message, News) else None


def _made_up_catalog(sizes: Mapping[str, int]) -> Catalog:
    tree = Tree()
    tree.listed[b"/"] = folder = Folder.of_names("".join(f"{name}\0" for name in sizes).encode())
    folder.entries["size"] = list(sizes.values())
    folder.entries["mode"], folder.entries["flags"] = stat.S_IFREG, Flag.KNOWN
    with tempfile.TemporaryDirectory() as scratch:
        catalog = Catalog(Path(scratch, "catalog"), Session())
    catalog.add(make_survey(tree, max(sizes.values())), tree.started_ns)
    return catalog


def _print_warning(text: str, subject: object = None, fallback: str | None = None) -> None:
    say(text)
