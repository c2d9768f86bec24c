"""Weights that the job writes, and then loads on every node."""

import os

import pytest
from testbed import MIB, close_all, copies_in, patching_the_agent

from milkweed.abi.settings import Tier
from milkweed.sources import Identity
from milkweed.store import CheckpointCopy, OpenTier

SIZE = 18 * MIB + 5
SAVE = """
    import random
    content = {head!r} + random.Random({seed}).randbytes({size} - len({head!r}))
    Path(D, "{name}").write_bytes(content)
    zlib.crc32(content)
"""
LOADS = {
    "read": "zlib.crc32(Path(D, '{}').read_bytes())",
    "map": "zlib.crc32(mmap.mmap((f := open(f'{{D}}/{}')).fileno(), 0, mmap.MAP_PRIVATE))",
}
# No node gathers a checkpoint until two have set room aside for one, nor ends before both could.
BOTH_BEGIN = """
import glob
from milkweed.agent.checkpoints import Checkpoints
def meet(stage):
    open(f"{folder}/{{stage}}-{{os.getpid()}}", "w").close()
    while len(glob.glob(f"{folder}/{{stage}}-*")) < 2:
        time.sleep(0.01)
def together(*arguments, gather=Checkpoints._gather):
    meet("begun")
    try:
        gather(*arguments)
    finally:
        meet("ended")
Checkpoints._gather = together
"""


@pytest.fixture
def data(tmp_path):
    (path := tmp_path / "data").mkdir()
    (path / "old.pt").write_bytes(bytes(2 * MIB))
    return path


def save(puppet, name, seed=0, head=b""):
    return puppet(SAVE.format(name=name, seed=seed, head=head, size=SIZE))


def total(puppets, counter):
    return sum(puppet(f"counters()['{counter}']") for puppet in puppets)


@pytest.mark.parametrize("name", ["new.pt", "old.pt"])
@pytest.mark.parametrize("load", LOADS)
def test_each_version_leaves_the_source_once(cluster, data, name, load):
    puppets = cluster.puppets(data, 3, "24M")
    for version in range(1, 3):
        checksum = save(puppets[version], name, version)
        for puppet in puppets:
            puppet.send(LOADS[load].format(name))
        assert [puppet.result() for puppet in puppets] == [checksum] * 3
        assert total(puppets, "bytes_from_source") == version * SIZE
        assert total(puppets, "bytes_read") == 3 * version * SIZE
    close_all(puppets)
    assert not any(copies_in(cluster.cache(node)) for node in range(3))


def test_an_open_descriptor_sees_a_later_write(cluster, data):
    writer, reader = cluster.puppets(data, 2)
    save(writer, "last", head=b"GGUF")
    assert reader("fd = os.open(f'{D}/last', 0); os.pread(fd, 4, 0).decode()") == "GGUF"
    assert reader("counters()['bytes_read']") == 4
    with open(data / "last", "r+b") as outsider:
        outsider.write(b"news")
    assert reader("os.pread(fd, 4, 0).decode()") == "news"


def test_a_later_write_through_a_mapping_is_seen(cluster, data):
    writer, reader = cluster.puppets(data, 2)
    save(writer, "new.pt")
    writer("m = mmap.mmap(os.open(f'{D}/new.pt', os.O_RDWR), 0)")
    for word in ["old", "new"]:
        writer(f"m[:3] = b'{word}'")
        assert reader("os.read(os.open(f'{D}/new.pt', 0), 3).decode()") == word


def test_older_checkpoints_give_way(cluster, data):
    puppets = cluster.puppets(data, 2, "40M")
    for step in range(4):
        checksum = save(puppets[0], f"{step}.pt", step)
        assert [p(LOADS["read"].format(f"{step}.pt")) for p in puppets] == [checksum] * 2
    assert total(puppets, "bytes_from_source") == 4 * SIZE
    assert len(copies_in(cluster.cache())) == 2


@pytest.mark.parametrize(
    ("name", "size", "options", "cure"),
    [
        ("log.txt", "1G", [], "the next job caches new files"),
        ("new.pt", "1G", ["--exclude", "new.*"], "check --include and --exclude"),
        ("new.pt", "8M", [], "2 nodes had no room for a whole copy of 18 MiB"),
    ],
)
def test_what_gets_no_copy_is_read_from_the_source(cluster, data, name, size, options, cure):
    puppets = cluster.puppets(data, 2, size, options=options)
    checksum = save(puppets[0], name)
    assert [puppet(LOADS["map"].format(name)) for puppet in puppets] == [checksum] * 2
    assert total(puppets, "bytes_bypassed") == 2 * SIZE
    close_all(puppets)
    assert cure in "".join(puppet.process.stderr for puppet in puppets)


def test_a_lost_nodes_chunks_come_from_the_source(cluster, data):
    writer, lost = cluster.puppets(data, 2)
    checksum = save(writer, "new.pt")
    lost.process.signal_all()
    assert writer(LOADS["read"].format("new.pt")) == checksum


def test_a_deleted_copy_cannot_publish_the_one_that_has_taken_its_name(tmp_path):
    tier = OpenTier(Tier(tmp_path / "tier", 64 * MIB), "0" * 16, ["/data"])
    file = Identity(b"/data/new.pt", 1, 0o100644, 1, 1, 1)
    (evicted := CheckpointCopy(file, tier)).fill(0, lambda to, at: os.pwrite(to, b"x", at))
    evicted.delete()
    CheckpointCopy(file, tier)
    with pytest.raises(FileNotFoundError):
        evicted.publish()


def test_nothing_gives_way_to_a_checkpoint_that_cannot_fit(cluster, data):
    puppets = cluster.puppets(data, 2, "24M")
    save(puppets[0], "model.pt")
    puppets[0](f"Path(D, 'optimizer.pt').write_bytes(bytes({2 * SIZE}))")
    for name in ["model.pt", "optimizer.pt", "model.pt"]:
        puppets[0](LOADS["read"].format(name))
    assert total(puppets, "bytes_from_source") == SIZE


def test_a_checkpoint_that_is_being_loaded_does_not_give_way_to_a_peers(cluster, data):
    env = patching_the_agent(cluster, BOTH_BEGIN.format(folder=cluster.folder))
    puppets = cluster.puppets(data, 2, "24M", env=env)
    checksums = [save(puppet, f"rank{rank}.pt", rank) for rank, puppet in enumerate(puppets)]
    for rank, puppet in enumerate(puppets):
        puppet.send(LOADS["read"].format(f"rank{rank}.pt"))
    assert [puppet.result() for puppet in puppets] == checksums
    assert total(puppets, "bytes_bypassed") == 0
