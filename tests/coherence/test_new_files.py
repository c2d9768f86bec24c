"""What the job writes, or finds changed, is cached like any other file."""

import time

import pytest
from testbed import (
    KIB,
    MIB,
    close_all,
    copies_in,
    make_dataset,
    pad_tree,
    patching_the_agent,
    wait_until,
)

from milkweed.abi import pump

SIZE = 18 * MIB + 5
SAVE = """
    import random
    content = random.Random({seed}).randbytes({size})
    Path(D, "{name}").write_bytes(content)
    zlib.crc32(content)
"""
LOADS = {
    "read": "zlib.crc32(Path(D, '{}').read_bytes())",
    "map": "zlib.crc32(mmap.mmap((f := open(f'{{D}}/{}')).fileno(), 0, mmap.MAP_PRIVATE))",
}


@pytest.fixture
def data(tmp_path):
    (path := tmp_path / "data").mkdir()
    (path / "old.pt").write_bytes(bytes(2 * MIB))
    return path


def save(puppet, name, seed=0):
    return puppet(SAVE.format(name=name, seed=seed, size=SIZE))


def total(puppets, counter):
    return sum(puppet(f"counters()['{counter}']") for puppet in puppets)


@pytest.mark.parametrize(("name", "load"), [("new.pt", "map"), ("old.pt", "read"), ("log", "read")])
def test_each_version_leaves_the_source_once(cluster, data, name, load):
    puppets = cluster.puppets(data, 3, "24M")
    for version in range(1, 3):
        checksum = save(puppets[version], name, version)
        for puppet in puppets:
            puppet.send(LOADS[load].format(name))
        assert [puppet.result() for puppet in puppets] == [checksum] * 3
        assert total(puppets, "bytes_from_source") == version * SIZE
        assert not total(puppets, "bytes_bypassed")
    close_all(puppets)
    assert all(len(copies_in(cluster.cache(node))) <= 1 for node in range(3))


def test_the_next_job_finds_it_warm(cluster, data):
    for from_source in (SIZE, 0):
        [puppet] = cluster.puppets(data, 1)
        if from_source:
            save(puppet, "new.pt")
        puppet(LOADS["read"].format("new.pt"))
        assert total([puppet], "bytes_from_source") == from_source
        close_all([puppet])


def test_a_later_write_through_a_mapping_is_seen(cluster, data):
    writer, reader = cluster.puppets(data, 2)
    save(writer, "new.pt")
    writer("m = mmap.mmap(os.open(f'{D}/new.pt', os.O_RDWR), 0)")
    for word in ["old", "new"]:
        writer(f"m[:3] = b'{word}'")
        assert reader("os.read(os.open(f'{D}/new.pt', 0), 3).decode()") == word


def test_a_file_that_is_open_for_writing_on_another_node_gets_no_copy(cluster, data):
    writer, reader = cluster.puppets(data, 2)
    writer("out = open(f'{D}/log', 'w'); out.write('one'); out.flush()")
    time.sleep(0.1)
    assert reader("read('log'), read('log'), counters()['bytes_from_source']") == ["one", "one", 0]
    writer("out.close()")
    wait_until(lambda: reader("read('log') and counters()['reads_from_node']"), "a copy")


def test_an_open_descriptor_sees_a_later_write(cluster, data):
    writer, reader = cluster.puppets(data, 2)
    assert reader("fd = os.open(f'{D}/old.pt', 0); os.pread(fd, 3, 0) == bytes(3)")
    writer("open(f'{D}/old.pt', 'r+b', buffering=0).write(b'new')")
    assert reader("os.pread(fd, 3, 0).decode()") == "new"
    with open(data / "old.pt", "r+b") as outsider:
        outsider.write(b"out")
    wait_until(lambda: reader("os.pread(fd, 3, 0).decode()") == "out", "the change", 5)


def test_what_is_left_out_is_read_from_the_source(cluster, data):
    puppets = cluster.puppets(data, 2, options=["--exclude", "new.*"])
    checksum = save(puppets[0], "new.pt")
    assert [puppet(LOADS["map"].format("new.pt")) for puppet in puppets] == [checksum] * 2
    assert total(puppets, "bytes_bypassed") == 2 * SIZE
    close_all(puppets)
    assert "check --include and --exclude" in "".join(each.process.stderr for each in puppets)


def test_a_directory_that_appears_is_listed_once_and_read_once(cluster, data):
    puppets = cluster.puppets(data, 3)
    make_dataset(data / "prepared", 200, 10 * KIB)
    time.sleep(0.1)
    assert [puppet("D += '/prepared'; epoch(), epoch()") for puppet in puppets] == [[200, 200]] * 3
    assert total(puppets, "bytes_from_source") + total(puppets, "bytes_bypassed") == 2000 * KIB


def test_a_small_private_file_gets_no_copy(cluster, data):
    (data / "token").write_text("secret")
    (data / "token").chmod(0o600)
    [puppet] = cluster.puppets(data, 1)
    assert puppet("read('token'), read('token')") == ["secret"] * 2
    assert not copies_in(cluster.cache())


def test_a_file_that_is_renamed_while_it_is_mapped_for_writing_gets_no_copy(cluster, data):
    [puppet] = cluster.puppets(data, 1)
    puppet("Path(D, 'part').write_text('old'); m = mmap.mmap(os.open(f'{D}/part', os.O_RDWR), 0)")
    puppet("m[:3] = b'old'; time.sleep(1.1); Path(D, 'other').write_text('x'); time.sleep(1.1)")
    puppet("read('other'); os.rename(f'{D}/part', f'{D}/final'); time.sleep(0.1); read('final')")
    assert puppet("m[:3] = b'new'; m.close(); read('final')") == "new"


MAPPED = "f = open(f'{D}/old.pt', 'rb'); m = mmap.mmap(f.fileno(), 0, prot=mmap.PROT_READ)"


def test_a_mapping_follows_its_file_under_a_posix_lock(cluster, data):
    writer, reader = cluster.puppets(data, 2)
    reader(f"import fcntl; {MAPPED}; fcntl.lockf(f, fcntl.LOCK_SH)")
    writer("open(f'{D}/old.pt', 'r+b', buffering=0).write(b'new')")
    assert reader("m[:3].decode()") == "new"


def test_a_mapping_shows_a_write_through_another(cluster, data):
    [puppet] = cluster.puppets(data, 1)
    puppet(f"{MAPPED}; writable = mmap.mmap(os.open(f'{{D}}/old.pt', os.O_RDWR), 0)")
    assert puppet("writable[:3] = b'new'; m[:3].decode()") == "new"


def test_stdio_shows_a_write_after_a_seek(cluster, data):
    [puppet] = cluster.puppets(data, 1)
    code = """
        from ctypes import *
        libc, got = CDLL(None), create_string_buffer(3)
        libc.fopen.restype = c_void_p
        stream = c_void_p(libc.fopen(f"{D}/old.pt".encode(), b"r"))
        open(f"{D}/old.pt", "r+b", buffering=0).write(b"new")
        libc.fseek(stream, c_long(0), 0), libc.fread(got, 1, 3, stream)
        got.raw.decode()
    """
    assert puppet(code) == "new"


def test_a_descriptor_follows_a_file_that_its_process_renames(cluster, data):
    [puppet] = cluster.puppets(data, 1)
    puppet("fd = os.open(f'{D}/old.pt', 0); os.rename(f'{D}/old.pt', f'{D}/moved')")
    puppet("open(f'{D}/moved', 'r+b', buffering=0).write(b'new')")
    assert puppet("os.pread(fd, 3, 0).decode()") == "new"


def test_a_hidden_secret_gets_no_copy_though_all_around_it_is_bulk(cluster, data):
    (key := pad_tree(data) / ".ssh/key").parent.mkdir()
    key.write_text("a secret")
    key.chmod(0o600)
    [puppet] = cluster.puppets(data, 1)
    puppet("use_in_bulk(); use_in_bulk()")
    assert not any(copy.read_bytes() == b"a secret" for copy in copies_in(cluster.cache()))


@pytest.fixture
def linked(data):
    """One file with two names: the one whose path has the lower hash, which owns it, and its link."""
    paths = [data / "a/file", data / "b/file"]
    for path in paths:
        path.parent.mkdir()
    paths[0].write_bytes(bytes(2 * MIB))
    paths[1].hardlink_to(paths[0])
    return sorted(paths, key=lambda path: pump.hash_of_path(bytes(path.resolve())))


def test_a_node_that_missed_a_listing_s_outcome_caches_a_hard_link(cluster, data, linked):
    missing = """
        from milkweed.agent.listings.intake import Intake
        take = Intake._take_outcome
        def miss_the_first(self, outcome):
            take(self, outcome) if self._catalog.status.is_listed else self._forget(outcome.survey)
        Intake._take_outcome = miss_the_first
    """
    [puppet] = cluster.puppets(data, 1, env=patching_the_agent(cluster, missing))
    puppet(LOADS["read"].format(linked[1].relative_to(data)))
    assert total([puppet], "bytes_from_source") == 2 * MIB
    assert not total([puppet], "bytes_bypassed")


def test_a_hard_link_is_cached_when_its_owner_has_moved_away(cluster, data, linked):
    [puppet] = cluster.puppets(data, 1)
    linked[0].parent.rename(cluster.folder / "away")
    for _ in range(4):
        puppet(LOADS["read"].format(linked[1].relative_to(data)))
    assert total([puppet], "reads_from_node") >= 2
