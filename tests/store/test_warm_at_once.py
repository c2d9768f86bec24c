"""A later job trusts its copies without reading or listing them, even before the dataset is listed."""

import os
import subprocess
import time
import zlib
from pathlib import Path

import pytest
from source_reads import files_read_in
from testbed import close_all, copies_in, patching_the_agent, python, workload

from milkweed.abi.layout import Session

NO_LISTING = """
    from milkweed.store import directory
    directory.StoreDirectory.names_in = lambda *_: os._exit(1)
"""
LISTING_AHEAD_HELD_UP = """
    from milkweed.agent.listings.tree_scan import TreeScan
    def held_up(*arguments, run=TreeScan.run):
        while not os.path.exists("{gate}"):
            time.sleep(0.01)
        return run(*arguments)
    TreeScan.run = held_up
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
    return Session.from_buffer_copy(bytes.fromhex(session)).setup.seal_ns


def test_no_copy_is_listed_and_none_that_is_sealed_is_checked(cluster, warm):
    env = patching_the_agent(cluster, NO_LISTING)
    puppet = cluster.puppet(warm, options=["--strict"], env=env)
    seal = seal_of(puppet)
    # On a busy machine, a few take too long from the stamp to the rename.
    assert sum(is_sealed(path, seal) for path in copies_in(cluster.cache())) > 500
    agent = puppet.process.agent()
    before = bytes_read_by(agent)
    with files_read_in(warm) as read:
        assert puppet("epoch()") == 600
    assert not read and bytes_read_by(agent) - before < 200 * 16 * 1024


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
    puppet = cluster.puppet(
        link, env=patching_the_agent(cluster, LISTING_AHEAD_HELD_UP.format(gate=gate))
    )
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
    assert puppet(f"Path('{paths[0]}').read_text()") == "changed"
    gate.touch()
    close_all([puppet])


def test_a_file_that_is_replaced_before_it_is_listed_has_two_versions(cluster, warm):
    gate, path = cluster.folder / "gate", next(warm.glob("*/*"))
    puppet = cluster.puppet(
        warm, env=patching_the_agent(cluster, LISTING_AHEAD_HELD_UP.format(gate=gate))
    )
    puppet(f"early = os.open('{path}', 0)")
    (warm / "draft").write_bytes(b"changed")
    (warm / "draft").replace(path)
    gate.touch()
    puppet(f"await_cache(); late = os.open('{path}', 0)")
    assert puppet("[os.fstat(fd).st_size for fd in (early, late)]") == [16 * 1024, 7]
    assert puppet("[len(os.read(fd, 1 << 20)) for fd in (early, late)]") == [16 * 1024, 7]
    close_all([puppet])


def test_a_database_is_rolled_back_by_a_journal_that_has_come_since(cluster):
    (data := cluster.folder / "data").mkdir()
    crash = """
        import os, sqlite3
        database = sqlite3.connect("db")
        database.executescript("pragma cache_size = 1; create table labels (name)")
        database.executemany("insert into labels values (?)", [("x" * 999,)] * 999)
        os._exit(0)
    """
    subprocess.run(python(crash), check=True, cwd=data)
    (data / "db-journal").rename(cluster.folder / "journal")
    time.sleep(0.03)
    cluster.node(data, ["cp", data / "db", os.devnull]).finish()
    assert len(copies_in(cluster.cache())) == 1
    (cluster.folder / "journal").rename(data / "db-journal")
    count = """
        import os, sqlite3
        rows = sqlite3.connect("db").execute("select count(*) from labels")
        print(*rows, len(open("db", "rb").read()))
    """
    output = cluster.node(data, python(count), cwd=data).finish()
    assert output == f"(0,) {(data / 'db').stat().st_size}" and os.listdir(data) == ["db"]
