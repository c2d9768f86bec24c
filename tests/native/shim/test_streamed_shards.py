"""A shard with no room here is the source's own descriptor, which others may share."""

import fcntl
import random
import zlib

import pytest
from testbed import MIB, close_all, write_checked

CONTENT = random.Random(3).randbytes(3 * MIB)
ESCAPES = {
    "mmap": "kept = mmap.mmap(fd, 0, prot=mmap.PROT_READ); zlib.crc32(kept[:100])",
    "sendfile": "os.sendfile(out, fd, 0, 100); zlib.crc32(os.pread(out, 100, 0))",
    "fdopen": """
        import ctypes
        assert ctypes.CDLL(None).fdopen(fd, b"r")
        zlib.crc32(os.pread(fd, 100, 0))
    """,
}


@pytest.fixture
def shard(cluster):
    return write_checked(cluster.folder / "data", "shard", CONTENT)


@pytest.fixture
def reader(cluster, shard):
    for index in range(22):
        write_checked(shard.parent, f"other-{index}", CONTENT)
    holder, reader = cluster.puppet(shard.parent, 0, 2), cluster.puppet(shard.parent, 1, 2, "0")
    # So many whole shards use up the agent's trust, and the next one is streamed.
    reader("epoch(slice(22))")
    reader(f"fd = os.open('{shard}', os.O_RDONLY); out = os.memfd_create('out')")
    yield reader
    close_all([holder, reader])


@pytest.mark.parametrize("escape", ESCAPES)
def test_duplicates_keep_sharing_their_offset(reader, escape):
    reader("twin = os.dup(fd)")
    assert reader(ESCAPES[escape]) == zlib.crc32(CONTENT[:100])
    assert reader("(os.read(fd, 4) + os.read(twin, 4)).hex()") == CONTENT[:8].hex()


@pytest.mark.parametrize("escape", ESCAPES)
def test_a_lock_stays(reader, shard, escape):
    reader("import fcntl; fcntl.lockf(fd, fcntl.LOCK_SH)")
    reader(ESCAPES[escape])
    with shard.open("r+b") as file, pytest.raises(BlockingIOError):
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def test_sendfile_moves_the_shared_offset(reader):
    reader("twin = os.dup(fd); os.lseek(fd, 10, os.SEEK_SET)")
    assert reader("[os.sendfile(out, fd, None, 5), os.sendfile(out, twin, None, 5)]") == [5, 5]
    assert reader("(os.pread(out, 99, 0) + os.read(fd, 5)).hex()") == CONTENT[10:25].hex()


def test_commands_in_a_row_share_standard_input(cluster, shard):
    script = "head -c 5 > first; cat > second; cat > third"
    with shard.open("rb") as file:
        more = {"options": ["--strict"], "stdin": file, "cwd": cluster.folder}
        cluster.node(shard.parent, ["sh", "-c", script], **more).finish()
    parts = [(cluster.folder / name).read_bytes() for name in ("first", "second", "third")]
    assert list(map(zlib.crc32, parts)) == list(map(zlib.crc32, [CONTENT[:5], CONTENT[5:], b""]))


def test_fdopen_fetches_nothing_that_it_will_not_use(reader):
    before = reader("counters()['bytes_from_peers']")
    reader(ESCAPES["fdopen"].replace("100", "0"))
    assert reader("counters()['bytes_from_peers']") == before


def test_a_shard_that_the_window_does_not_keep_is_not_fetched_at_each_call(reader):
    reader("os.sendfile(out, fd, None, 100)")
    fetched = []
    for _ in range(3):
        reader("epoch(slice(8))")  # more than the window holds
        before = reader("counters()['bytes_from_peers']")
        reader("os.sendfile(out, fd, None, 100)")
        fetched.append(reader("counters()['bytes_from_peers']") - before)
    assert fetched == [len(CONTENT), 0, 0]
    assert reader("os.pread(out, 999, 0).hex()") == CONTENT[:400].hex()
