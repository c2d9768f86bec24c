"""What passes between agents, as a relay sees it."""

import ctypes
import json
import socket
from contextlib import closing

import pytest
from tap import Tap
from testbed import KIB, MIB, close_all, free_port, named_job, patching_the_agent, write_checked

from milkweed.abi import pump
from milkweed.abi.layout import Reply, Request, Status
from milkweed.pool.encryption import KeyPair, begin_link

CONTENT, NAME = b"confidential ", "a-telling-name"
# Empty, tiny ones that come in a batch, each side of a record's end, and several huge pages.
SIZES = [0, *range(1, 41), 256 * KIB - 1, 256 * KIB, 256 * KIB + 1, 5 * MIB + 3]


@pytest.fixture
def tap():
    with closing(Tap()) as tap:
        yield tap


@pytest.fixture
def data(tmp_path):
    for size in SIZES:
        write_checked(tmp_path / "data" / "set", f"{NAME}-{size}", (CONTENT * size)[:size])
    return tmp_path / "data"


def start(cluster, data, env, *options_by_node):
    puppets = [
        cluster.puppet(data, node, len(options_by_node), options=["--strict", *options], env=env)
        for node, options in enumerate(options_by_node)
    ]
    for puppet in puppets:
        puppet("await_lease()")
    return puppets


def read_everywhere(puppets):
    assert [puppet("epoch()") for puppet in puppets] == [len(SIZES)] * len(puppets)


def close_and_check_that_they_shared(cluster, puppets):
    close_all(puppets)
    stats = [cluster.stats(node) for node in range(len(puppets))]
    assert sum(each["bytes_from_source"] for each in stats) == sum(SIZES)
    assert sum(each["bytes_from_peers"] for each in stats) == sum(SIZES) * (len(puppets) - 1)


@pytest.mark.parametrize("options", [[], ["--encrypt"]])
def test_content_and_names_show_only_without_the_option(cluster, data, tap, options):
    read_everywhere(puppets := start(cluster, data, tap.environment(cluster), options, options))
    close_and_check_that_they_shared(cluster, puppets)
    assert tap.bytes_seen() > sum(SIZES)
    assert tap.has_seen(CONTENT) == tap.has_seen(NAME.encode()) == (not options)


def test_a_pool_at_an_address_needs_no_option(cluster, data, tap):
    env = tap.environment(cluster) | {"MILKWEED_SECRET": "for this test"}
    pool = ["--pool", f"tcp://127.0.0.1:{free_port()}"]
    read_everywhere(puppets := start(cluster, data, env, pool, pool))
    close_and_check_that_they_shared(cluster, puppets)
    assert tap.bytes_seen() > sum(SIZES)
    assert not tap.has_seen(CONTENT) and not tap.has_seen(NAME.encode())


@pytest.mark.parametrize("asking", [0, 2])
def test_one_node_that_asks_for_it_makes_all_encrypt(cluster, data, tap, asking):
    options = [["--encrypt"] * (node == asking) for node in range(3)]
    read_everywhere(puppets := start(cluster, data, tap.environment(cluster), *options))
    close_and_check_that_they_shared(cluster, puppets)
    assert tap.bytes_seen() > 2 * sum(SIZES) and not tap.has_seen(CONTENT)


def test_a_link_to_an_encrypted_mount_is_enough(cluster, data, tap, unshared):
    """The mount's table says that it is sshfs; the dataset itself is an ordinary directory."""
    farm, vault = cluster.folder / "farm", cluster.folder / "vault"
    farm.mkdir(), vault.mkdir(), (farm / "set").symlink_to(vault / "set")
    script = f"""
        mount -t tmpfs vault {vault} && cp -r {data}/set {vault} &&
        sed 's/ - tmpfs vault / - fuse.sshfs vault /' /proc/self/mountinfo > {cluster.folder}/table &&
        echo && exec sleep 600"""
    holder = cluster.start([*unshared, "sh", "-c", script], stdout=-1)
    assert holder.popen.stdout.readline(), holder.stderr
    env = tap.environment(cluster)
    with open(cluster.folder / "sitecustomize.py", "a") as file:
        file.write("import pathlib, milkweed.base.mounts as mounts\n")
        file.write(f"mounts.MOUNT_TABLE = pathlib.Path('{cluster.folder}/table')\n")
    inside = ["nsenter", "--target", holder.popen.pid, "-U", "-m", "--preserve-credentials"]
    puppets = cluster.puppets(farm, 2, options=["--strict"], env=env, before=inside)
    read = "sum(len(path.read_bytes()) for path in Path(D, 'set').iterdir())"
    assert [puppet(read) for puppet in puppets] == [sum(SIZES)] * 2
    close_all(puppets)
    assert tap.bytes_seen() > sum(SIZES) and not tap.has_seen(CONTENT)


def test_a_flipped_bit_costs_one_more_transfer(cluster, data, tap):
    puppets = start(cluster, data, tap.environment(cluster), ["--encrypt"], ["--encrypt"])
    flips = [1]

    def flip_one(block):
        if len(block) < 20 * KIB or not flips:
            return block
        return block[:-100] + bytes([block[-100] ^ flips.pop()]) + block[-99:]

    tap.alter = flip_one
    read_everywhere(puppets)
    close_and_check_that_they_shared(cluster, puppets)
    assert not flips and "came damaged" not in (cluster.folder / "log-1").read_text()


def test_a_slow_holder_keeps_its_peer_waiting(cluster, data):
    """Its wait frames are records too, and come from another thread."""
    slow = """
        from milkweed.reading import Requests
        serve = Requests.serve
        def serve_slowly(self, request, *rest):
            time.sleep(4 * (request.identity and request.length > 1 << 20))
            return serve(self, request, *rest)
        Requests.serve = serve_slowly
    """
    env = patching_the_agent(cluster, slow)
    puppets = [
        cluster.puppet(data, node, 2, size, ["--strict", "--encrypt"], env=env)
        for node, size in enumerate(["1G", "1M"])
    ]
    for puppet in puppets:
        puppet("await_cache()")
    assert puppets[1]("epoch()") == len(SIZES)
    close_all(puppets)
    assert cluster.stats(1)["bytes_from_peers"] >= max(SIZES)
    assert "lost node" not in (cluster.folder / "log-1").read_text()


def test_status_reads_an_encrypted_pool_and_leaves_another_in_the_clear(cluster, data, shards, tap):
    env = tap.environment(cluster)
    puppets = start(cluster, data, env, [], [])
    others = [
        cluster.puppet(shards, node, 2, options=["--encrypt"], env=named_job(node))
        for node in (2, 3)
    ]
    for puppet in others:
        puppet("await_cache()")
    status = cluster.milkweed("status", "--json", "--pool", cluster.folder / "pool").finish()
    assert [len(pool["nodes"]) for pool in json.loads(status)["pools"]] == [2, 2]
    read_everywhere(puppets)
    close_all(puppets + others)
    assert tap.has_seen(CONTENT)


@pytest.fixture
def sealed():
    """Two records as the pump sends them, and a function that has the other end receive some."""
    caller, callee = KeyPair.new(), KeyPair.new()
    near, far = socket.socketpair()
    with near, far:
        begin_link(near.fileno(), caller.keys_with(callee.public, is_caller=True))
        far.shutdown(socket.SHUT_WR)
        records = []
        for _ in range(2):
            pump.call(near.fileno(), Request(piece=7), None, Reply())
            records.append(far.recv(4096))
        begin_link(near.fileno(), None)

    def receive(*records, is_reflected=False):
        near, far = socket.socketpair()
        with near, far:
            ours, theirs = (caller, callee) if is_reflected else (callee, caller)
            begin_link(near.fileno(), ours.keys_with(theirs.public, is_caller=is_reflected))
            far.sendall(b"".join(records))
            request = Request()
            size, into = len(bytes(request)), ctypes.byref(request)
            statuses = [pump.receive_fully(near.fileno(), into, size) for _ in records]
            begin_link(near.fileno(), None)
        return statuses, request.piece

    return records, receive


def test_a_record_counts_only_once_in_its_place_and_its_direction(sealed):
    (first, second), receive = sealed
    assert first != second
    assert receive(first, second) == ([Status.OK, Status.OK], 7)
    assert receive(first, first) == ([Status.OK, Status.CLOSED], 0)
    assert receive(second) == receive(first, is_reflected=True) == ([Status.CLOSED], 0)
