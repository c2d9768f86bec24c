"""Each parser of ours, as a function of bytes. Any exception, or a crash, is a finding."""

import contextlib
import ctypes
import functools
import os
import socket
import tempfile
import threading
import types
from pathlib import Path

import msgspec
from milkweed.coherence.changes import Changes
from milkweed.coherence.protocol import parse_notes
from milkweed.coherence.ties import Ties

from milkweed.abi import pump
from milkweed.abi.layout import Mark, Op, Record, Reply, Request, Session
from milkweed.abi.settings import Settings
from milkweed.abi.transfer_errors import TransferError
from milkweed.agent.cache import Cache
from milkweed.base.sizes import format_size, parse_size
from milkweed.catalog.build import write_catalog
from milkweed.catalog.mapped import Catalog
from milkweed.config.options import parse_amount
from milkweed.errors import CannotCacheError, UsageError
from milkweed.pool import Address, Member, Membership, News, PeerLostError, Peers, Stage, messages
from milkweed.pool.placement import messages as placement
from milkweed.pool.roster import Roster
from milkweed.sources.combined import Sources
from milkweed.sources.directory.scan import Scanner
from milkweed.sources.filters import Filter
from milkweed.sources.tree import Tree
from milkweed.store.directory import StoreDirectory
from milkweed.store.ledger import LedgerReader

SCRATCH = tempfile.TemporaryDirectory(prefix="milkweed-fuzz-", dir="/dev/shm")
HOME = Path(SCRATCH.name)


@functools.cache
def sample() -> Catalog:
    data = HOME / "data"
    (data / "sub").mkdir(parents=True)
    for name, size in {"a": 10, "sub/b": 2000, "huge": 9 << 20}.items():
        (data / name).write_bytes(bytes(size))
    (data / "link").symlink_to("sub/b")
    os.link(data / "a", data / "hard")
    tree = Tree()
    Scanner(tree, Filter([], []), []).scan([data])
    write_catalog(tree, HOME / "sample", 0)
    catalog = Catalog(HOME / "sample", Session())
    catalog.map_tables(HOME / "tables")
    return catalog


def sizes(data: bytes) -> None:
    text = os.fsdecode(data)
    with contextlib.suppress(UsageError):
        size = parse_size(text)
        assert isinstance(size, int) and 0 <= size < 1 << 63
        assert abs(parse_size(format_size(size)) - size) <= size / 10
    with contextlib.suppress(UsageError):
        assert parse_amount(text).of(lambda: 1 << 40) >= 0


def catalog(data: bytes) -> None:
    """The input is a list of edits to a real catalog, whose checksum is then put right."""
    content = bytearray(sample().content)
    for at in range(0, len(data) - 2, 3):
        content[int.from_bytes(data[at : at + 2]) % len(content)] = data[at + 2]
    rest = bytes(content[8:])
    content[:8] = pump.checksum_of(ctypes.create_string_buffer(rest), len(rest)).to_bytes(
        8, "little"
    )
    for name in ("edited", "edited-tables"):
        (HOME / name).unlink(missing_ok=True)
    (HOME / "edited").write_bytes(content)
    try:
        edited = Catalog(HOME / "edited", Session())
    except CannotCacheError:
        return
    edited.map_tables(HOME / "edited-tables")
    for entry in range(len(edited.entries)):
        edited.find(edited.path_of(entry))
        edited.mark(entry, Mark.GONE)
    for piece in range(len(edited.pieces)):
        assert piece in edited.pieces_of(edited.unit_of(piece))
        assert edited.size_of(piece) <= edited.entries["size"][edited.entry_of(piece)]
    assert len(edited.pooled) == len(edited.units)


@functools.cache
def directory() -> StoreDirectory:
    return StoreDirectory.claim(os.open(HOME, os.O_RDONLY), HOME, "0" * 16, [])


def records(data: bytes) -> None:
    (directory().path / "ledger").write_bytes(data)
    pieces, found = LedgerReader(directory(), sample().view).news()
    assert len(pieces) == len(found) and (pieces < len(sample().pieces)).all()
    (directory().path / "label.json").write_bytes(data)
    assert all(isinstance(name, str) for name in directory().datasets())
    for note in parse_notes(data):
        sample().find(note.path)


OTHERS = [Member(token, 1, 0, Address("", 0), 1 << 30, stage=Stage.PLACING) for token in (2, 3)]


class NoNetwork(Peers):
    def call(self, *_: object) -> None:
        raise PeerLostError

    def check(self, node: int) -> None:
        pass


@functools.cache
def cache() -> Cache:
    """Of one node of three."""
    membership = Membership(msgspec.structs.replace(OTHERS[0], token=1))
    membership.merge(OTHERS)
    peers = NoNetwork(membership, None)
    changes = Changes(sample(), membership, peers, Ties(HOME / "ties"), None)
    joining = types.SimpleNamespace(membership=membership, peers=peers)
    made = Cache(Settings((), (), 0), sample(), Sources([]), [], joining, changes, print)
    made.placer.start()
    return made


def message(data: bytes) -> None:
    refusals = (msgspec.DecodeError, UnicodeError, RecursionError, TransferError)
    with contextlib.suppress(*refusals):
        messages.decode_answer(data)
    with contextlib.suppress(*refusals):
        decoded = messages.decode_message(data)
        if isinstance(decoded, messages.AboutCatalog):
            cache().hear(msgspec.structs.replace(decoded, catalog=sample().id))
        elif isinstance(decoded, messages.Placing | messages.TakeOver):
            cache().hear(decoded)
        elif isinstance(decoded, News):
            roster = Roster(OTHERS[0])
            roster.hear(decoded)
            for neighbour in roster.neighbours():
                roster.news_for(neighbour)


@functools.cache
def server() -> socket.socket:
    def serve() -> None:
        exchange = pump.new_exchange()
        while True:
            pump.next_request(exchange)
            request = exchange.contents.request
            if request.op == Op.FETCH:
                assert request.offset + request.length <= sample().size_of(request.piece)
            pump.finish_request(exchange)

    listener = socket.socket(socket.AF_UNIX)
    listener.bind(str(HOME / "agent"))
    listener.listen()
    pump.start_serving(listener.fileno())
    pump.serve_from(sample().view)
    threading.Thread(target=serve, daemon=True).start()
    return listener


def frames(data: bytes) -> None:
    """The same bytes as a peer's requests, as a shim's, and as the reply to a fetch."""
    address = server().getsockname()
    peer, served = socket.socketpair()
    pump.admit_peer(served.detach())
    for connection in (peer, socket.socket(socket.AF_UNIX)):
        with connection, contextlib.suppress(ConnectionError):
            if connection is not peer:
                connection.connect(address)
            connection.sendall(data)
            connection.shutdown(socket.SHUT_WR)
            while connection.recv(1 << 16):
                pass
    asker, answerer = socket.socketpair()
    with asker, answerer, open(pump.create_nameless(), "rb") as copy:
        answerer.sendall(data)
        answerer.shutdown(socket.SHUT_WR)
        pump.fetch(sample().view, asker.fileno(), Request(length=10), copy.fileno(), 0, Reply())
        assert os.fstat(copy.fileno()).st_size <= 10


def named_fetch() -> Request:
    """As the pump sends it, with the piece's identity."""
    asker, answerer = socket.socketpair()
    with asker, answerer:
        answerer.shutdown(socket.SHUT_WR)
        pump.fetch(sample().view, asker.fileno(), Request(length=10), -1, 0, Reply())
        return Request.from_buffer_copy(answerer.recv(1 << 10))


def seeds(target: str) -> list[bytes]:
    """Well-formed inputs to start from."""
    if target == "sizes":
        return [b"110G", b"1.5 TiB", b"80%", b"64m"]
    if target == "records":
        record = Record()
        pump.make_record(sample().view, 1, 5, record)
        return [bytes(record) * 2, b'{"datasets": ["/data"]}']
    if target == "frames":
        return [
            bytes(named_fetch()),
            bytes(Request(op=Op.MESSAGE, length=1)) + b"x",
            bytes(Reply(length=10)) + bytes(10),
        ]
    if target == "message":
        key, refusals = int(sample().units["key"][0]), placement.Refusals(0, b"\xff" * 3)
        placing = [
            placement.Ask(key, 2, 0, 40, True, False, False, 0),
            placement.Offer(key, (3,), refusals),
            placement.Refuse(key, refusals),
            placement.Tell(key, 2),
            placement.Yield(key, 3),
            *(kind(key) for kind in (placement.Holds, placement.Released, placement.HasSpare)),
            placement.Remind(),
        ]
        each = [
            messages.Placing(2, OTHERS, [3], placing),
            messages.TakeOver(2, [key]),
            messages.Changed(0, [(3, 2)], {"fence.2.0": [3]}),
            messages.Admit(0, OTHERS[1]),
            News(3, OTHERS, 0, 2, 0, True),
        ]
        return list(map(messages.encode, each))
    return [b"\0\x40\x01"]


TARGETS = {target.__name__: target for target in (sizes, catalog, records, message, frames)}
