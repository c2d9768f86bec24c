"""Other users and strangers, played by the tests against their own job."""

import json
import os
import random
import socket
import stat
from contextlib import suppress
from pathlib import Path

import msgspec
import pytest
from testbed import MIB, close_all, copies_in, workload

from milkweed.abi.layout import Op, Reply, Request, Status
from milkweed.pool.meeting import Contact
from milkweed.pool.wire import CALL_SIZE, GREETING_SIZE, dial


@pytest.fixture
def pool(cluster, shards):
    puppets = cluster.puppets(shards, 2, "12M")
    [path] = cluster.folder.glob("pool/*/*/contact.")
    yield puppets, msgspec.json.decode(path.read_bytes(), type=Contact)
    assert [puppet("epoch()") for puppet in puppets] == [24, 24]
    close_all(puppets)
    assert cluster.stats(0)["bytes_from_source"] + cluster.stats(1)["bytes_from_source"] == 24 * MIB


def is_dropped(connection):
    connection.settimeout(30)
    received = b""
    with suppress(ConnectionError):
        while more := connection.recv(4096):
            received += more
    return len(received) <= GREETING_SIZE


def test_nothing_of_ours_is_open_to_others(cluster, pool):
    puppet = pool[0][0]
    puppet("epoch()")
    for root in (cluster.cache(), cluster.folder / "pool", puppet.process.session().parent):
        tops = [root] if root.name.startswith("milkweed-") else list(root.iterdir())
        assert tops and all(stat.S_IMODE(top.stat().st_mode) == 0o700 for top in tops)
    contacts = list(cluster.folder.glob("pool/*/*/contact.*"))
    assert [stat.S_IMODE(contact.stat().st_mode) for contact in contacts] == [0o600] * 2
    pool_key = json.loads(contacts[0].read_text())["key"]
    assert pool_key not in (cluster.folder / "log-0").read_text()


@pytest.mark.parametrize("says", [b"", b"GET / HTTP/1.1\r\n\r\n", bytes(CALL_SIZE), b"x" * 100_000])
def test_a_stranger_is_dropped(pool, says):
    address = pool[1].address
    with socket.create_connection((address.host, address.port)) as stranger:
        with suppress(ConnectionError):
            stranger.sendall(says)
        assert is_dropped(stranger)


def test_a_crowd_of_silent_strangers_does_not_stop_the_job(pool):
    puppets, address = pool[0], pool[1].address
    crowd = [socket.create_connection((address.host, address.port)) for _ in range(300)]
    assert [puppet("epoch()") for puppet in puppets] == [24, 24]
    assert all(map(is_dropped, crowd))


@pytest.mark.parametrize(
    "frame",
    [
        Request(op=Op.MESSAGE, length=1 << 60),
        Request(op=Op.OPEN),
        Request(op=999),
    ],
)
def test_a_malformed_request_ends_the_connection(pool, frame):
    with socket.socket(fileno=dial(pool[1].address, pool[1].pool_key)) as peer:
        peer.sendall(bytes(frame))
        assert is_dropped(peer)


def status_of_reply(peer):
    size = len(bytes(Reply()))
    while (
        reply := Reply.from_buffer_copy(peer.recv(size, socket.MSG_WAITALL))
    ).status == Status.WAIT:
        pass
    return reply.status


@pytest.mark.parametrize(
    "frame",
    [
        Request(op=Op.FETCH, piece=1 << 31),
        Request(op=Op.FETCH, piece=0, length=10, identity=1),
        Request(op=Op.FETCH, piece=0, offset=(1 << 64) - 1, length=2),
    ],
)
def test_a_peer_that_has_no_such_piece_says_so(pool, frame):
    with socket.socket(fileno=dial(pool[1].address, pool[1].pool_key)) as peer:
        peer.sendall(bytes(frame))
        assert status_of_reply(peer) == Status.STRANGER


@pytest.mark.parametrize(
    "payload", [b"", random.Random(0).randbytes(99), b"\x91" * 100_000, b"\xdd\xff\xff\xff\xff"]
)
def test_a_malformed_message_is_refused(pool, payload):
    with socket.socket(fileno=dial(pool[1].address, pool[1].pool_key)) as peer:
        peer.sendall(bytes(Request(op=Op.MESSAGE, length=len(payload))) + payload)
        assert status_of_reply(peer) == Status.REFUSED


@pytest.mark.parametrize("planted", ["link", "open directory", "file", "another user's directory"])
def test_what_is_planted_where_we_would_write_is_left_alone(cluster, shards, planted):
    bait, ours = cluster.folder / "bait", cluster.cache() / f"milkweed-{os.geteuid()}"
    cluster.cache().mkdir()
    bait.mkdir(mode=0o700)
    if planted == "link":
        ours.symlink_to(bait)
    elif planted == "file":
        ours.touch()
    else:
        bait = bait.rename(ours)
        if planted == "open directory":
            ours.chmod(0o777)
        elif os.geteuid() == 0:
            os.chown(ours, 12345, 12345)
        else:
            pytest.skip("only root can make another user's directory")
    cluster.node(shards, workload(shards)).finish()
    assert not list(Path(bait).iterdir())
    assert len(copies_in(cluster.cache())) == 24
