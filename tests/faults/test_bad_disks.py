"""Full disks, wiped caches and low limits give one warning, and the reads go on."""

import os
import shutil

import pytest
from testbed import MIB, close_all, copies_in, make_dataset, patching_the_agent, reads_in, workload


def on_tmpfs(unshared, path, options):
    path.mkdir(exist_ok=True)
    return [*unshared, "sh", "-c", f'mount -t tmpfs -o {options} none {path} && exec "$@"', "-"]


def warnings(process):
    summary = "spared", "cannot tell", "answered", "uncached:"
    lines = process.stderr.splitlines()
    return [line for line in lines if not line.removeprefix("milkweed: ").startswith(summary)]


@pytest.mark.parametrize(("options", "kept"), [("size=9m", 8), ("nr_inodes=31", 8)])
def test_a_disk_smaller_than_promised(cluster, shards, unshared, options, kept):
    with reads_in(shards) as reads:
        before = on_tmpfs(unshared, cluster.cache(), options)
        node = cluster.node(
            shards, workload(shards, "--epochs", 3), before=before, options=["--memory", "0"]
        )
        node.finish()
    assert reads.total() == kept + 3 * (24 - kept)
    assert len(warnings(node)) == 1 and str(cluster.cache()) in warnings(node)[0]


def test_a_disk_that_fills_up_hands_its_units_to_a_peer(cluster, shards, unshared):
    filling = cluster.puppet(
        shards, 0, 2, before=on_tmpfs(unshared, cluster.cache(), "size=2g"), size="30M"
    )
    roomy = cluster.puppet(shards, 1, 2, "200M", before=unshared)
    filling("epoch(slice(2))")
    filling(f"os.system('mount --options-mode ignore -o remount,size=2100k {cluster.cache()}')")
    assert filling("epoch()") == 24
    with reads_in(shards) as reads:
        assert filling("epoch()") == roomy("epoch()") == 24
    close_all([filling, roomy])
    assert not reads
    assert warnings(filling.process) == [
        f"milkweed: cannot write to {cluster.cache()} (No space left on device): keeping what is there"
    ]


@pytest.mark.parametrize(
    ("limit", "warning"), [(MIB // 2, "leaves no room to list files"), (47 * MIB, "File too large")]
)
def test_a_limit_on_file_size(cluster, limit, warning):
    data = make_dataset(cluster.folder / "data", 1, 48 * MIB)
    node = cluster.node(data, workload(data, "--epochs", 2), before=["prlimit", f"--fsize={limit}"])
    node.finish()
    assert warning in node.stderr


@pytest.mark.parametrize("shm", ["size=4k", "size=128k", "ro"])
def test_no_room_for_the_tables_is_no_sigbus(cluster, small_files, unshared, shm):
    before = [*unshared, "sh", "-c", f'mount -t tmpfs -o {shm} none /dev/shm && exec "$@"', "-"]
    cluster.node(small_files, workload(small_files, "--epochs", 2), before=before).finish()
    assert cluster.stats()["reads_from_node"] >= 600


@pytest.mark.parametrize("damage", ["wiped", "emptied", "cut short"])
def test_the_cache_is_damaged_during_the_job(cluster, shards, damage):
    puppets = cluster.puppets(shards, 2, "12M")
    assert [puppet("epoch()") for puppet in puppets] == [24, 24]
    for path in copies_in(cluster.cache()):
        path.chmod(0o600)
        os.truncate(path, 100) if damage == "cut short" else path.unlink()
    if damage == "wiped":
        shutil.rmtree(cluster.cache())
    with reads_in(shards) as reads:
        assert [puppet("epoch() + epoch()") for puppet in puppets] == [48, 48]
    close_all(puppets)
    assert reads.total() == 12
    assert len(warnings(puppets[0].process)) == 1


def test_a_copy_that_rots_on_a_peer_is_not_believed(cluster, shards):
    holder, reader = cluster.puppet(shards, 0, 2), cluster.puppet(shards, 1, 2, "0")
    holder("epoch()")
    for path in copies_in(cluster.cache())[:3]:
        before = path.stat()
        path.chmod(0o600)
        path.write_bytes(bytes(MIB))
        path.chmod(before.st_mode)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with reads_in(shards) as reads:
        assert reader("epoch()") == holder("epoch()") == 24
    assert reads.total() == 3


@pytest.mark.parametrize("limit", [12, 20, 32, 64])
def test_a_low_descriptor_limit(cluster, small_files, limit):
    command, before = workload(small_files, "--epochs", 2), ["prlimit", f"--nofile={limit}"]
    nodes = [
        cluster.node(small_files, command, n, 2, "6M", ["--join-timeout", 5], before)
        for n in range(2)
    ]
    for node in nodes:
        node.finish()
        assert len(warnings(node)) <= 2, node.stderr


def test_a_program_with_one_descriptor_left_can_use_it(cluster, shards):
    [puppet] = cluster.puppets(shards, 1)
    assert puppet("""
        import resource
        path = next(Path(D).rglob("*.bin"))
        os.stat(path)
        last = os.dup(0)
        os.close(last)
        resource.setrlimit(resource.RLIMIT_NOFILE, (last + 1, last + 1))
        os.open(path, os.O_RDONLY) == last, f"{zlib.crc32(os.read(last, 1 << 21)):08x}" in path.name
    """) == [True, True]


def test_an_unusable_cache_warns_or_under_strict_fails(cluster, shards):
    cluster.cache().write_text("a file")
    lenient = cluster.node(shards, workload(shards))
    lenient.finish()
    cause = f"cannot cache in {cluster.cache()}: Not a directory"
    assert warnings(lenient) == [f"milkweed: {cause}; going on without a disk on this node"]
    strict = cluster.node(shards, ["echo", "ran"], options=["--strict"])
    assert (strict.popen.wait(30), strict.stdout, strict.stderr.count("\n")) == (125, "", 1)
    assert cluster.cache().read_text() == "a file"


def test_an_unusable_pool_directory_means_caching_alone(cluster, shards):
    options = ["--pool", "/proc/no/such/place"]
    node = cluster.node(shards, workload(shards, "--epochs", 2), 0, 2, options=options)
    node.finish()
    assert "/proc/no/such/place" in warnings(node)[0] and cluster.stats()["reads_from_node"] == 24


def test_a_draft_that_is_deleted_under_its_writer_is_written_again(cluster, shards):
    code = f"""
        import pathlib
        from milkweed.reading import SourceReader
        read_piece, once = SourceReader.read_piece, [pathlib.Path("{cluster.cache()}")]
        def delete_and_read(*arguments):
            for draft in once.pop().glob("milkweed-*/store*/?/*") if once else ():
                draft.unlink()
            return read_piece(*arguments)
        SourceReader.read_piece = delete_and_read
    """
    node = cluster.node(shards, workload(shards), env=patching_the_agent(cluster, code))
    node.finish()
    assert "were deleted" in node.stderr and "too small" not in node.stderr
    assert len(copies_in(cluster.cache())) == 24
