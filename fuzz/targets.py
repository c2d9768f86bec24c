"""Each parser of ours, as a function of bytes. Any exception, or a crash, is a finding."""

import contextlib
import functools
import os
import socket
import stat
import subprocess
import tempfile
import threading
import time
from pathlib import Path

import msgspec
import numpy as np

from milkweed.abi import pump
from milkweed.abi.layout import NO_ENTRY, Op, Record, Reply, Request, Scope, Session
from milkweed.abi.session import now_ms
from milkweed.abi.settings import Dataset, Settings
from milkweed.abi.transfer_errors import TransferError
from milkweed.agent.cache import Cache
from milkweed.agent.listings import Intake
from milkweed.base.sizes import format_size, parse_size
from milkweed.catalog import Catalog, LocalView, Survey, make_survey
from milkweed.catalog.survey import checksum_of_survey
from milkweed.coherence import Coherence, Writers
from milkweed.config.options import parse_amount
from milkweed.errors import CannotCacheError, UsageError
from milkweed.pool import (
    Address,
    Job,
    Member,
    Membership,
    Milestone,
    News,
    PeerLostError,
    Peers,
    messages,
)
from milkweed.pool.placement import messages as placement
from milkweed.pool.roster import Roster
from milkweed.sources import Filter
from milkweed.sources.archive.files import ArchiveError, content_tag_of, tag_of
from milkweed.sources.archive.index import KeptIndexes
from milkweed.sources.archive.indexer import Indexer
from milkweed.sources.archive.members import Members, Place
from milkweed.sources.archive.split import JoinedFiles
from milkweed.sources.archive.spool import Spool
from milkweed.sources.combined import Sources
from milkweed.sources.interface import File
from milkweed.sources.tree import Tree
from milkweed.store.directory import StoreDirectory
from milkweed.store.ledger import LedgerReader

SCRATCH = tempfile.TemporaryDirectory(prefix="milkweed-fuzz-", dir="/dev/shm")
HOME = Path(SCRATCH.name)


@functools.cache
def survey() -> Survey:
    data = HOME / "data"
    (data / "sub").mkdir(parents=True)
    for name, size in {"a": 10, "sub/b": 2000, "huge": 9 << 20}.items():
        (data / name).write_bytes(bytes(size))
    (data / "link").symlink_to("sub/b")
    os.link(data / "a", data / "hard")
    tree = Tree()
    Sources([Dataset(data)]).scanner(tree, Filter([], [])).scan([os.fsencode(data)])
    return make_survey(tree, 0)


def catalog_with(name: str, *surveys: Survey) -> Catalog:
    (HOME / name).unlink(missing_ok=True)
    made = Catalog(HOME / name, Session())
    for each in surveys:
        made.add(each, each.scanned_at)
        made.index_growth()
        made.retire_displaced()
    return made


@functools.cache
def sample() -> Catalog:
    return catalog_with("sample", survey())


def sizes(data: bytes) -> None:
    text = os.fsdecode(data)
    with contextlib.suppress(UsageError):
        size = parse_size(text)
        assert isinstance(size, int) and 0 <= size < 1 << 63
        assert abs(parse_size(format_size(size)) - size) <= size / 10
    with contextlib.suppress(UsageError):
        assert parse_amount(text).of(lambda: 1 << 40) >= 0


def catalog(data: bytes) -> None:
    """The input is a list of edits to a real survey, whose checksum is then put right."""
    content = bytearray(survey().content)
    for at in range(0, len(data) - 2, 3):
        content[int.from_bytes(data[at : at + 2]) % len(content)] = data[at + 2]
    content[:8] = checksum_of_survey(memoryview(content)).to_bytes(8, "little")
    try:
        edited = Survey(memoryview(content))
    except CannotCacheError:
        return
    for surveys in ([edited], [survey(), edited], [edited, survey()]):
        merged = catalog_with("edited", *surveys)
        for entry in range(len(merged.entries)):
            merged.find(merged.path_of(entry))
            merged.mark_as_outdated(entry)
        for piece in range(len(merged.pieces)):
            assert piece in merged.pieces_of(merged.unit_of(piece))
            assert merged.size_of(piece) <= merged.entries["size"][merged.entry_of(piece)]
        assert len(merged.pooled) == len(merged.units)


@functools.cache
def directory() -> StoreDirectory:
    return StoreDirectory.claim(os.open(HOME, os.O_RDONLY), HOME, "0" * 16, [])


def records(data: bytes) -> None:
    (directory().path / "ledger").write_bytes(data)
    found = LedgerReader(directory()).news()
    pieces = np.empty(len(found), np.uint32)
    pump.match_records(
        sample().view, directory().format, found.ctypes.data, len(found), pieces.ctypes.data
    )
    assert ((pieces < len(sample().pieces)) | (pieces == NO_ENTRY)).all()
    (directory().path / "label.json").write_bytes(data)
    assert all(isinstance(name, str) for name in directory().datasets())


OTHERS = [
    Member(node_id, 1, 0, Address("", 0), 1 << 30, milestone=Milestone.PLACING)
    for node_id in (2, 3)
]


class NoNetwork(Peers):
    def call(self, *_: object) -> None:
        raise PeerLostError

    def check(self, node: int) -> None:
        pass


@functools.cache
def node() -> tuple[Cache, Coherence, Intake]:
    """The parts that hear messages, on one node of three."""
    membership = Membership(msgspec.structs.replace(OTHERS[0], node_id=1))
    membership.merge(OTHERS)
    peers, catalog = NoNetwork(membership, None), catalog_with("node")
    job = Job(membership, peers)
    cache = Cache(Settings((), (), 0), catalog, Sources([]), [], membership, peers, print)
    coherence = Coherence(catalog, job, Writers(HOME, catalog.trust), 3, now_ms, time.sleep)
    intake = Intake(catalog, LocalView(catalog, lambda _: None), cache, coherence, job, print)
    catalog.add(survey(), survey().scanned_at)
    cache.adopt(catalog.index_growth())
    cache.placer.start()
    intake.open()
    return cache, coherence, intake


def message(data: bytes) -> None:
    refusals = (msgspec.DecodeError, UnicodeError, RecursionError, TransferError)
    with contextlib.suppress(*refusals):
        messages.decode_answer(data)
    with contextlib.suppress(*refusals):
        decoded = messages.decode_message(data)
        cache, coherence, intake = node()
        if isinstance(decoded, messages.Spread):
            (coherence if isinstance(decoded.word, messages.CoherenceWord) else intake).hear(
                decoded.word
            )
        elif isinstance(decoded, messages.GetSnapshot):
            intake.give_snapshot(decoded)
        elif isinstance(decoded, messages.Placing | messages.TakeOver):
            cache.hear(decoded)
        elif isinstance(decoded, News):
            roster = Roster(OTHERS[0])
            roster.hear(decoded)
            for partner in roster.partners():
                roster.news_for(partner)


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


class OneFile:
    """Shows bytes as the only file that a pattern matches."""

    def __init__(self, content: bytes) -> None:
        self._content = content

    def names(self) -> list[str]:
        return ["archive"]

    def describe(self, name: str) -> File:
        return File(name, len(self._content), 0, "", "")

    def read(self, file: File, start: int, size: int) -> bytes:
        assert 0 <= start <= start + size <= file.size
        return self._content[start : start + size]


def archive(data: bytes) -> None:
    """Lists it, and reads the start and the end of each file."""
    file = (files := JoinedFiles(OneFile(data))).describe("archive")
    members = Members(files, KeptIndexes(None, ""), Spool(lambda: None))
    with contextlib.suppress(ArchiveError):
        index, _ = Indexer(files, file, list).run()
        index.encode()
        for row in (row for row in index.rows if stat.S_ISREG(row.mode)):
            where = index.kind, row.start, row.length, row.detail
            place, size = Place(tag_of(file), *where, content_tag_of(file)), min(row.size, 9000)
            for start in (0, row.size - size):
                assert len(b"".join(members.blocks(place, row.size, start, size))) == size


# Each script writes an archive to ../out. An image's tables stay unpacked, to be fuzzed.
PACK = {
    "image": [
        f"mksquashfs . ../out -b 4k -noI -nopad -mem 64M -comp {options}"
        for options in ("gzip", "lz4 -always-use-fragments", "zstd -no-fragments")
    ],
    "tar": [f"tar -cSb 1 -f ../out --format={form} sparse link" for form in ("gnu", "pax")],
    "zip": [
        f"zip -ry {options} ../out.zip .; mv ../out.zip ../out" for options in ("", "-fz -Z bzip2")
    ],
}


def packed(script: str) -> bytes:
    plant = "mkdir -p in/d; cd in; echo a >d/a; ln d/a b; ln -s b link"
    plant += "; truncate -s 9k sparse; echo z >>sparse"
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(
            ["sh", "-ec", f"{plant}; {script}"], cwd=folder, check=True, capture_output=True
        )
        return Path(folder, "out").read_bytes()


def seeds(target: str) -> list[bytes]:
    """Well-formed inputs to start from."""
    if target in PACK:
        return list(map(packed, PACK[target]))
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
        doubts = [(int(sample().entries["hash"][-1]), Scope.ENTRY)]
        words = [
            messages.Doubted(doubts),
            messages.Round(2, 1, 0, True),
            messages.WhoChanged((1, 2, 3)),
            messages.Begin(1, False),
            messages.SurveyPart(1, survey().id, 0, bytes(survey().content), True, False),
            messages.SurveyOutcome(survey().id, doubts, [], True),
            messages.End(1),
        ]
        each = [
            messages.Placing(2, OTHERS, [3], placing),
            messages.TakeOver(2, [key]),
            *(messages.Spread(word, [3]) for word in words),
            messages.GetSnapshot(2, 0),
            News(3, OTHERS, 0, 2, 0, True),
        ]
        return list(map(messages.encode, each))
    return [b"\0\x40\x01"]


TARGETS = {target.__name__: target for target in (sizes, catalog, records, message, frames)}
TARGETS |= dict.fromkeys(PACK, archive)
