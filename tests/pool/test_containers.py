"""Nodes with no directory in common, or with one whose server squashes root."""

import json
import os
import signal
import socket
import subprocess
import threading
from contextlib import suppress

import pytest
from testbed import (
    close_all,
    finish_all,
    free_port,
    pad_to_bulk,
    patching_the_agent,
    pause,
    python,
    reads_in,
    wait_until,
)

from milkweed.abi.layout import LEASE_MS
from milkweed.abi.settings import Endpoint
from milkweed.config.options import parse_pool
from milkweed.errors import UsageError
from milkweed.pool import key_from_secret

SECRET = "correct horse battery staple"
IMPATIENT = "from milkweed.agent import meetings; meetings.HOST_SECONDS = 0.3"


@pytest.fixture
def pod(cluster):
    """Starts a node with a home of its own, which no launcher names."""
    url = f"tcp://127.0.0.1:{free_port()}"

    def start(dataset, node, nodes=1, size="1G", env=(), pool=url, **more):
        variables = {"HOME": str(cluster.folder / f"home-{node}"), "MILKWEED_SECRET": SECRET}
        options = ["--pool", pool, "--listen", "127.0.0.1"]
        return cluster.puppet(
            dataset, node, nodes, size, options, env=variables | dict(env), **more
        )

    start.url = url
    return start


def ready(*puppets):
    for puppet in puppets:
        puppet("await_cache()")
    return puppets


def is_listening(url):
    with suppress(OSError), socket.create_connection(("127.0.0.1", parse_pool(url).port)):
        return True


def believing(*puppets):
    for puppet in puppets:
        wait_until(lambda: puppet("use_in_bulk(); is_believed('note')"), "trust")  # noqa: B023
    return puppets


@pytest.fixture
def data(tmp_path):
    (pad_to_bulk(folder := tmp_path / "data") / "note").write_text("old")
    return folder


def test_nodes_meet_at_an_address_and_make_one_job(cluster, shards, pod):
    pods = ready(*(pod(shards, n, size="9M") for n in range(3)))
    with reads_in(shards) as reads:
        assert [each("epoch() + epoch()") for each in pods] == [48] * 3
    assert reads.total() == 24
    status = cluster.milkweed(
        "status", "--json", "--pool", pod.url, env={"MILKWEED_SECRET": SECRET}
    )
    assert [len(pool["nodes"]) for pool in json.loads(status.finish())["pools"]] == [3]
    close_all(pods)
    [summary] = [each.process.stderr for each in pods if each.process.stderr]
    assert "on 3 nodes" in summary and not list(cluster.folder.glob("home-*"))


def test_a_write_is_seen_at_once_and_the_rest_is_still_believed(data, pod):
    writer, reader = believing(*[pod(data, n, 2) for n in range(2)])
    writer("Path(D, 'note').write_text('new')")
    assert reader("read('note')") == "new"
    assert reader(f"is_believed({next(data.glob('*.bin')).name!r})")


def test_a_node_that_missed_a_write_reads_it_after_the_writer_has_gone(data, pod):
    writer, reader = believing(*[pod(data, n, 2) for n in range(2)])
    pause(*reader.process.pids())
    writer("Path(D, 'note').write_text('new')")
    writer.process.signal_all()
    reader.process.signal_all(signal.SIGCONT)
    assert reader("read('note')") == "new"
    assert reader("time.sleep(2), read('note')")[1] == "new"


def test_the_loss_of_a_node_that_cannot_write_costs_only_its_share(data, pod, unshared):
    script = f'mount --bind -o ro "{data}" "{data}" && exec "$@"'
    before = [*unshared, "sh", "-c", script, "-"]
    first, second = believing(*[pod(data, n, 2, before=before) for n in (0, 1)])
    second.process.signal_all()
    assert first(f"time.sleep({LEASE_MS / 1000 + 1}); epoch()") == 40
    wait_until(lambda: first("is_believed('note')"), "the lease")


def test_another_secret_keeps_a_node_out_and_it_says_so(cluster, shards, pod):
    ready(pod(shards, 0))[0]("epoch()")
    stranger = pod(shards, 1, env=patching_the_agent(cluster, IMPATIENT) | {"MILKWEED_SECRET": "x"})
    wait_until(lambda: "has another MILKWEED_SECRET" in stranger.process.stderr, "the cause")
    stranger.close().finish(20)
    assert cluster.stats(1)["bytes_from_peers"] == 0


def test_a_node_that_comes_before_the_host_joins_when_it_is_there(cluster, shards, pod):
    elsewhere = "\nfrom milkweed.pool import TcpMeeting; TcpMeeting._try_to_listen = lambda *_: ''"
    early = pod(shards, 0, env=patching_the_agent(cluster, IMPATIENT + elsewhere))
    wait_until(lambda: "no agent answers there" in early.process.stderr, "the cause")
    host, _ = ready(pod(shards, 1), early)
    status = "status", "--json", "--pool", pod.url

    def nodes_in_the_pool():
        pools = json.loads(cluster.milkweed(*status, env={"MILKWEED_SECRET": SECRET}).finish())
        return [len(pool["nodes"]) for pool in pools["pools"]]

    wait_until(lambda: nodes_in_the_pool() == [2], "the two to meet")
    host("epoch()")
    with reads_in(shards) as reads:
        early("epoch()")
    assert reads.total() == 0


def test_neither_the_secret_nor_its_key_crosses_the_wire(cluster, shards, pod, monkeypatch):
    ready(pod(shards, 0))
    tap, seen = socket.create_server(("127.0.0.1", 0)), []

    def pass_on(source, to):
        while data := source.recv(1 << 16):
            seen.append(data)
            to.sendall(data)

    late = pod(shards, 1, pool=f"tcp://127.0.0.1:{tap.getsockname()[1]}")
    tap.settimeout(60)
    host = "127.0.0.1", parse_pool(pod.url).port
    with tap, tap.accept()[0] as caller, socket.create_connection(host) as callee:
        threading.Thread(target=pass_on, args=(callee, caller), daemon=True).start()
        pass_on(caller, callee)
        ready(late)
    monkeypatch.setenv("MILKWEED_SECRET", SECRET)
    wire = b"".join(seen)
    assert len(wire) > 400, "the handshake, and news each way"
    assert not any(each in wire for each in (SECRET.encode(), key_from_secret(), b"127.0.0.1"))


@pytest.mark.parametrize("secret", ["", " "])
def test_without_a_secret_it_refuses(cluster, shards, pod, secret):
    words = ["run", "--pool", pod.url, shards, "--", "echo", "ran"]
    node = cluster.milkweed(*words, env={"MILKWEED_SECRET": secret})
    assert node.popen.wait(30) == 2 and not node.stdout and "needs MILKWEED_SECRET" in node.stderr


def test_addresses_as_people_type_them():
    assert parse_pool(" TCP://Node-1:29777/ ") == Endpoint("node-1", 29777)
    assert str(parse_pool("tcp://[fd00::1]:5")) == "tcp://[fd00::1]:5"
    for text in ["tcp://h", "tcp://:1", "tcp://h:0", "tcp://h:70000", "udp://h:1", "tcp://a..b:1"]:
        with pytest.raises(UsageError, match="tcp://HOST:PORT"):
            parse_pool(text)


def test_a_secret_is_enough_where_the_launcher_names_a_first_node(cluster, shards):
    env = {"MILKWEED_SECRET": SECRET, "HOME": str(cluster.folder)}
    torchrun = ["torchrun", "--nnodes", "2", "--rdzv-endpoint", "127.0.0.1:29400", "train.py"]
    words = ["run", "--dry-run", "--listen", "127.0.0.1", shards, "--", *torchrun]
    assert "tcp://127.0.0.1:21400" in cluster.milkweed(*words, env=env).finish()


def test_a_first_node_that_calls_itself_localhost_listens_where_the_others_look(cluster, shards):
    env = {"MILKWEED_SECRET": SECRET, "HOME": str(cluster.folder)}
    torchrun = ["torchrun", "--nnodes", "2", "--master-addr", "localhost", "train.py"]
    words = ["run", "--dry-run", "--listen", "lo", shards, "--", *torchrun]
    assert f"tcp://{os.uname().nodename}:21500" in cluster.milkweed(*words, env=env).finish()


def test_a_node_that_stays_alone_says_why(cluster, shards):
    options = [["--pool", cluster.folder / f"local-{n}"] for n in range(2)]
    finish_all(job := [cluster.node(shards, ["true"], n, 2, options=options[n]) for n in range(2)])
    for node in job:
        assert "only 1 of the 2 nodes" in node.stderr and "on no network file system" in node.stderr


@pytest.mark.skipif(os.geteuid(), reason="needs root")
def test_a_meeting_directory_is_ours_if_the_server_gives_our_files_its_owner(tmp_path):
    """With another file system uid, root's files belong to nobody, as on NFS."""
    code = """
        import ctypes, os, pathlib
        from milkweed.base.files import make_private
        os.mkdir("milkweed-0-other", 0o700), os.chown("milkweed-0-other", 1234, 1234)
        print(make_private(pathlib.Path("."), "-other"))
        ctypes.CDLL(None).setfsuid(65534)
        print(path := make_private(pathlib.Path("."), "-job"), path.stat().st_uid, os.listdir(path))
    """
    tmp_path.chmod(0o777)
    output = subprocess.check_output(python(code), cwd=tmp_path, text=True)
    assert output == "milkweed-0-other.1\nmilkweed-0-job 65534 []\n"


def test_a_write_by_a_host_that_has_started_again_is_seen(data, pod):
    host = pod(data, 0, 2)
    wait_until(lambda: is_listening(pod.url), "the host")
    _, reader = believing(host, pod(data, 1, 2))
    host.process.signal_all()
    host.process.popen.wait()
    pod(data, 0, 2)("Path(D, 'note').write_text('new')")
    assert reader("read('note')") == "new"
