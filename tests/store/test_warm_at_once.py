"""A later job trusts its copies without reading or listing them, even before it has a catalog."""

import os
import sqlite3
import time
import zlib
from contextlib import closing
from pathlib import Path

import pytest
from testbed import close_all, copies_in, opens_in, patching_the_agent, workload

from milkweed.abi.layout import Session

NO_LISTING = """
    from milkweed.store import directory
    directory.StoreDirectory.names_in = lambda *_: os._exit(1)
"""
SCAN_HELD_UP = """
    from milkweed.sources.combined import Sources
    def held_up(*arguments, scan=Sources.list):
        while not os.path.exists("{gate}"):
            time.sleep(0.01)
        return scan(*arguments)
    Sources.list = held_up
"""


@pytest.fixture
def warm(cluster, small_files):
    time.sleep(0.03)
    cluster.node(small_files, workload(small_files)).finish()
    return small_files


def is_sealed(path, seal_ns):
    status = path.stat()
    return 0 <= status.st_ctime_ns + seal_ns - status.st_atime_ns < 20_000_000


def bytes_read_by(pid):
    return int(Path(f"/proc/{pid}/io").read_text().split()[1])


def seal_of(puppet):
    session = puppet("Path(os.environ['MILKWEED_SESSION'], 'session').read_bytes().hex()")
    return Session.from_buffer_copy(bytes.fromhex(session)).seal_ns


def test_no_copy_is_listed_and_none_that_is_sealed_is_checked(cluster, warm):
    env = patching_the_agent(cluster, NO_LISTING)
    puppet = cluster.puppet(warm, options=["--strict"], env=env)
    seal = seal_of(puppet)
    # On a busy machine, a few take too long from the stamp to the rename.
    assert sum(is_sealed(path, seal) for path in copies_in(cluster.cache())) > 500
    agent = puppet.process.agent()
    before = bytes_read_by(agent)
    with opens_in(warm) as opens:
        assert puppet("epoch()") == 600
    assert not opens and bytes_read_by(agent) - before < 200 * 16 * 1024


def test_a_copy_that_was_touched_is_checked_and_sealed_again(cluster, warm):
    time.sleep(0.03)
    for path in (copies := copies_in(cluster.cache())):
        status = path.stat()
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    puppet = cluster.puppet(warm, options=["--strict"])
    seal = seal_of(puppet)
    assert not any(is_sealed(path, seal) for path in copies)
    puppet("epoch()")
    assert sum(is_sealed(path, seal) for path in copies) > 500


def test_copies_serve_while_the_scan_is_under_way(cluster, warm):
    gate, link = cluster.folder / "gate", cluster.folder / "link"
    link.symlink_to(warm)
    puppet = cluster.puppet(link, env=patching_the_agent(cluster, SCAN_HELD_UP.format(gate=gate)))
    seal = seal_of(puppet)
    sealed = {zlib.crc32(p.read_bytes()) for p in copies_in(cluster.cache()) if is_sealed(p, seal)}
    paths = [p for p in link.glob("*/*") if int(p.suffixes[0][1:], 16) in sealed][:20]
    paths[0].write_bytes(b"changed")
    look = """
        with open("{}", "rb") as file:
            same = os.fstat(file.fileno())[:7] == os.stat(file.name)[:7]
            found = same, os.readlink(f"/proc/self/fd/{{file.fileno()}}"), zlib.crc32(file.read())
        found
    """
    for path in paths[1:]:
        assert puppet(look.format(path)) == [
            True,
            str(path.resolve()),
            int(path.suffixes[0][1:], 16),
        ]
    assert puppet("counters()['reads_from_node']") == 19
    puppet.send(f"Path('{paths[0]}').read_text()")
    gate.touch()
    assert puppet.result() == "changed"
    close_all([puppet])


def test_what_an_early_open_saw_is_not_said_of_a_later_version(cluster, warm):
    gate = cluster.folder / "gate"
    puppet = cluster.puppet(warm, env=patching_the_agent(cluster, SCAN_HELD_UP.format(gate=gate)))
    seal = seal_of(puppet)
    sealed = {zlib.crc32(p.read_bytes()) for p in copies_in(cluster.cache()) if is_sealed(p, seal)}
    path = next(p for p in warm.glob("*/*") if int(p.suffixes[0][1:], 16) in sealed)
    puppet(f"early = os.open('{path}', 0)")
    path.write_bytes(b"changed")
    gate.touch()
    puppet(f"await_cache(); late = os.open('{path}', 0)")
    assert puppet("[os.fstat(fd).st_size for fd in (early, late)]") == [16 * 1024, 7]
    close_all([puppet])


def test_a_database_that_has_gained_a_journal_is_not_served_before_the_scan(cluster):
    (data := cluster.folder / "data").mkdir()
    with closing(sqlite3.connect(data / "db")) as database:
        database.execute("create table labels (name)")
    time.sleep(0.03)
    cluster.node(data, ["cp", data / "db", os.devnull]).finish()
    assert len(copies_in(cluster.cache())) == 1
    (data / "db-journal").touch()
    env = patching_the_agent(cluster, SCAN_HELD_UP.format(gate=(gate := cluster.folder / "gate")))
    puppet = cluster.puppet(data, env=env)
    puppet.send("Path(D, 'db').read_bytes()[:6].decode()")
    time.sleep(1)
    gate.touch()
    assert puppet.result() == "SQLite"
    assert puppet("counters()['reads_from_node']") == 0
