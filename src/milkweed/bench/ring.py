"""The nodes of a benchmark meet and serve as a job's do, and each reads from the next."""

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
from milkweed.abi.session import meeting_topic
from milkweed.abi.settings import Settings
from milkweed.base.console import say
from milkweed.base.files import make_private
from milkweed.bench.timers import Timer, forget
from milkweed.catalog import Catalog, write_catalog
from milkweed.errors import MilkweedError
from milkweed.pool import Barrier, Listener, Meeting, Peers, Served, Server
from milkweed.pool.messages import Answer, Join, Member, Message, Milestone, Reach, Roster
from milkweed.sources.folder import Folder
from milkweed.sources.tree import Tree
from milkweed.store import nameless_copy

DISK, MEMORY = "disk", "memory"


class Ring:
    """Serves the first bytes of each of its files as pieces of the given sizes."""

    def __init__(
        self, settings: Settings, files: Mapping[str, IO[bytes]], sizes: Sequence[int]
    ) -> None:
        assert settings.pool
        self._barrier, self._sizes = Barrier(), sizes
        self._catalog = _made_up_catalog(
            {f"{kind}-{n}": n for kind in (DISK, MEMORY) for n in sizes}
        )
        self._pieces = {
            self._piece(kind, size): (file, pump.checksum_of_file(file.fileno(), size))
            for kind, file in files.items()
            for size in sizes
        }
        self._made = [path for path in (settings.pool, *settings.pool.parents) if not path.exists()]
        directory = make_private(settings.pool, meeting_topic(settings) + "-bench")
        server = Server(None, on_read=self._serve, on_message=self._answer, warn=_print_warning)
        server.serve_from(self._catalog)
        self._listener = Listener(settings.listen, 0, 1024, pump.admit_peer)
        token, limits = os.urandom(8).hex(), [tier.size for tier in settings.tiers]
        self._me = Member(token, token, self._listener.address, sum(limits), max(limits, default=0))
        self._meeting = Meeting(
            directory, settings.nodes, settings.join_timeout, self._listener, self._me
        )

    def meet(self) -> Roster:
        self._listener.open()
        roster = self._meeting.attend(lambda: None, unique=False)
        if not isinstance(roster, Roster):
            raise MilkweedError("the other nodes went on without this one: raise --join-timeout")
        self.me = roster.members.index(self._me)
        self._peers = Peers(roster, self.me, self._listener.key)
        return roster

    def timer(self, kind: str) -> Timer:
        next_node = (self.me + 1) % self._peers.count

        def timer(size: int) -> float:
            piece = self._piece(kind, min(each for each in self._sizes if each >= size))
            request = Request(piece=piece, length=size)
            write = partial(self._peers.fetch, next_node, self._catalog.view, request)
            started = time.perf_counter()
            os.close(nameless_copy(self._catalog, piece, write).descriptor)
            return time.perf_counter() - started

        return timer

    def wait_for_all(self, milestone: Milestone) -> None:
        self._barrier.wait(self._peers, milestone)

    def tidy(self) -> None:
        self._meeting.tidy()
        for directory in (self._meeting.directory, *self._made):
            with suppress(OSError):
                directory.rmdir()

    def _piece(self, kind: str, size: int) -> int:
        entry, _ = self._catalog.find(f"/{kind}-{size}".encode())
        return int(self._catalog.entries["link"][entry])

    def _serve(self, request: Request, _silent_peer: int | None) -> Served:
        if request.piece not in self._pieces:
            return Served(Status.REFUSED)
        file, checksum = self._pieces[request.piece]
        forget(file.fileno())
        return Served(Status.OK, os.dup(file.fileno()), checksum=checksum)

    def _answer(self, message: Message) -> Answer:
        if isinstance(message, Join):
            return self._meeting.welcome(message.member)
        return self._barrier.answer(message.milestone) if isinstance(message, Reach) else None


def _made_up_catalog(sizes: Mapping[str, int]) -> Catalog:
    tree = Tree()
    tree.listed[b"/"] = folder = Folder.of_names("".join(f"{name}\0" for name in sizes).encode())
    folder.entries["size"] = list(sizes.values())
    folder.entries["mode"], folder.entries["flags"] = stat.S_IFREG, Flag.KNOWN
    with tempfile.TemporaryDirectory() as scratch:
        write_catalog(tree, Path(scratch, "catalog"), max(sizes.values()))
        catalog = Catalog(Path(scratch, "catalog"), Session())
        catalog.map_tables(Path(scratch, "tables"))
    return catalog


def _print_warning(text: str, topic: object = None, fallback: str | None = None) -> None:
    say(text)
