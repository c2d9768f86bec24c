"""Kinds of dataset: links, single files, huge files, filters, and ones that change."""

import os
import random
import re
import sqlite3
import stat
import zlib
from contextlib import closing

import pytest
from testbed import (
    KIB,
    MIB,
    close_all,
    copies_in,
    make_dataset,
    opens_in,
    pad_tree,
    patching_the_agent,
    python,
    reads_in,
    wait_until,
    workload,
    write_checked,
)

from milkweed.abi.layout import BULK_USES


def test_a_dataset_made_of_links_is_cached(cluster, small_files):
    farm = cluster.folder / "farm"
    (farm / "files").mkdir(parents=True)
    (farm / "folder").symlink_to(small_files / "class-001")
    (farm / "all").symlink_to(cluster.folder)
    for path in (small_files / "class-002").iterdir():
        (farm / "files" / path.name).symlink_to(path)
    with reads_in(small_files) as reads:
        script = f"for epoch in 1 2 3; do cat {farm}/f*/* | wc -c; done"
        assert (
            cluster.node(farm, ["sh", "-c", script]).finish().split() == [str(200 * 16 * KIB)] * 3
        )
    assert reads.total() == 200
    [names] = re.findall(r"listed (\d+) names", (cluster.folder / "log-0").read_text())
    assert int(names) < 400, "it followed the link upwards"


def test_names_of_one_inode_share_a_copy(cluster, shards):
    first = next(shards.rglob("*.bin"))
    os.link(first, shards / "twin")
    cluster.node(shards, ["cksum", first, shards / "twin"]).finish()
    assert len(copies_in(cluster.cache())) == 1


def test_several_datasets_and_a_single_file(cluster, shards, small_files):
    chosen, other = sorted(shards.rglob("*.bin"))[:2]
    paths = [chosen, other, next(small_files.rglob("*.bin"))]
    with reads_in(shards) as reads:
        cluster.node(chosen, ["cksum", *paths, *paths], options=[small_files]).finish()
    assert sorted(reads.values()) == [1, 2]
    assert cluster.stats()["reads_from_node"] == 2


def test_a_dataset_reached_through_somebody_elses_link(cluster, shards):
    (cluster.folder / "scratch").symlink_to(cluster.folder)
    with reads_in(shards) as reads:
        cluster.node(shards, workload(cluster.folder / "scratch/shards", "--epochs", 2)).finish()
    assert reads.total() == 24


@pytest.mark.parametrize(
    ("options", "cached"),
    [
        (["--include", "class-00[12]"], 200),
        (["--exclude", "class-00[12]/"], 400),
        (["--include", "class-001/*", "--include", "**/00003??.*"], 200),
        (["--include", "*.bin", "--exclude", "0000000.*"], 599),
    ],
)
def test_filters_choose_what_is_cached_but_hide_nothing(cluster, small_files, options, cached):
    puppet = cluster.puppet(small_files, options=options)
    assert puppet("epoch()") == 600
    puppet.close().finish()
    assert len(copies_in(cluster.cache())) == cached
    assert cluster.stats()["bypassed_not_in_catalog"] == 600 - cached


def test_listings_and_stats_in_bulk_come_from_the_catalog(cluster, small_files):
    folders = [str(small_files / name) for name in ("class-002", "class-004")]
    command = ["ls", "-lUaR", "--time-style=full-iso", *folders]
    puppet = cluster.puppet(small_files)
    listed = puppet(
        f"import subprocess; await_lease(); subprocess.check_output({command}, text=True)"
    )
    assert listed.strip() == cluster.start(command).finish()
    assert puppet("counters()['listings_from_catalog']") == 2
    assert puppet("counters()['stats_from_catalog']") >= 2 * (100 - BULK_USES)


def test_a_file_that_was_met_alone_has_its_type_in_a_later_listing(cluster, shards):
    slow_to_list = """
        from milkweed.agent.listings.tree_scan import TreeScan
        run = TreeScan.run
        def run_later(*arguments):
            while not os.path.exists(os.environ["FLAG"]):
                time.sleep(0.01)
            return run(*arguments)
        TreeScan.run = run_later
    """
    flag = cluster.folder / "go on"
    puppet = cluster.puppet(shards, env=patching_the_agent(cluster, slow_to_list) | {"FLAG": flag})
    assert puppet(f"len(Path('{min(shards.rglob('*.bin'))}').read_bytes())") == MIB
    flag.touch()
    types = """
        import ctypes
        await_lease()
        libc = ctypes.CDLL(None)
        libc.opendir.restype = libc.readdir.restype = ctypes.c_void_p
        stream = ctypes.c_void_p(libc.opendir(f"{D}/class-000".encode()))
        sorted(ctypes.string_at(at, 19)[18] for at in iter(lambda: libc.readdir(stream), None))
    """
    assert puppet(types) == [stat.S_IFDIR >> 12] * 2 + [stat.S_IFREG >> 12] * 24
    assert puppet("counters()['listings_from_catalog'], counters()['reads_from_source']") == [1, 1]


def test_what_appears_from_outside_is_found(cluster, shards):
    puppet = cluster.puppet(shards)
    assert puppet("epoch(), os.path.exists(D + '/new')") == [24, False]
    (shards / "new").write_text("here")
    write_checked(shards / "class-000", "later", b"content")
    assert puppet("read('new'), epoch()") == ["here", 25]


def test_a_file_changed_from_outside_before_its_fill_is_read_new(cluster, shards):
    (shards / "note").write_text("old")
    [puppet] = cluster.puppets(shards, 1)
    (shards / "note").write_text("new and longer")
    assert puppet("read('note'), os.stat(D + '/note').st_size") == ["new and longer", 14]


def test_a_change_made_before_the_catalog_exists_reaches_every_node(cluster):
    data, blob = cluster.folder / "data", cluster.folder / "blob"
    data.mkdir()
    blob.write_text("old")
    (data / "link").symlink_to(blob)
    cluster.node(data, ["cat", data / "link"]).finish()
    early = cluster.puppet(data, 0, 2)
    wait_until(
        lambda: "scanned" in (cluster.folder / "log-0").read_text().rpartition("done")[2],
        "the scan",
    )
    early(f"Path('{blob}').write_text('newer')")
    assert cluster.puppet(data, 1, 2)("read('link')") == early("read('link')") == "newer"


def test_a_log_that_the_shell_opened_in_the_dataset_is_not_frozen(cluster, shards):
    script = f"stat {shards} >/dev/null; echo line; stat -c %s {shards}/log >&2"
    with (shards / "log").open("w") as log:
        node = cluster.node(shards, ["sh", "-c", script], options=["--quiet"], stdout=log)
    node.finish()
    assert node.stderr == "5\n"


def test_mkdir_of_what_exists_and_a_checkpoint_leave_the_neighbours_cached(cluster, shards):
    with reads_in(shards) as reads:
        puppet = cluster.puppet(shards)
        puppet("epoch()")
        assert puppet.errno("os.mkdir(D)") == "EEXIST"
        assert puppet.errno("os.rmdir(D + '/class-000')") == "ENOTEMPTY"
        puppet("os.chmod(D, 0o775)")
        puppet("(new := Path(D, 'class-000/tmp')).write_text('weights'); new.rename(D + '/ckpt')")
        assert puppet("epoch(), read('ckpt')") == [24, "weights"]
    assert reads.total() == 24 + 1


@pytest.mark.parametrize("journal", ["DELETE", "PERSIST", "WAL"])
def test_a_database_shows_what_a_writer_outside_has_committed(cluster, journal):
    (data := cluster.folder / "data").mkdir()
    with closing(sqlite3.connect(data / "db", isolation_level=None)) as writer:
        writer.executescript(
            f"PRAGMA journal_mode = {journal}; CREATE TABLE t (x); INSERT INTO t VALUES (1)"
        )
        puppet = cluster.puppet(data)
        count = """
            import sqlite3
            database = sqlite3.connect(f"file:{D}/db?mode=ro", uri=True)
            database.execute("SELECT count(*) FROM t").fetchone()
        """
        assert puppet(count) == [1]
        writer.execute("INSERT INTO t VALUES (2)")
        assert puppet(count) == [2]


@pytest.fixture
def huge(cluster):
    """Larger than the tiers that the tests give, so it is cut into chunks."""
    content = random.Random(1).randbytes(30 * MIB + 1)
    return write_checked(cluster.folder / "huge", "all", content), content


def test_a_file_larger_than_any_tier_is_spread_over_the_pool(cluster, huge):
    path, content = huge
    puppets = cluster.puppets(path.parent, 3, "13M")
    spots = random.Random(2).sample(range(len(content)), 60)
    for puppet in puppets:
        puppet(f"file = open('{path}', 'rb', buffering=0)")
    assert puppets[0]("len(file.read(10))") == 10
    assert len(copies_in(cluster.cache(0))) == 1, "the first read fetched more than its chunk"
    for puppet in puppets:
        sums = puppet(f"[zlib.crc32(os.pread(file.fileno(), 300_000, at)) for at in {spots}]")
        assert sums == [zlib.crc32(content[at : at + 300_000]) for at in spots]
        assert puppet("epoch()") == 1
    close_all(puppets)
    assert sum(cluster.stats(node)["bytes_from_source"] for node in range(3)) == len(content)


def test_a_write_to_a_huge_file_shows_through_open_descriptors_on_other_nodes(cluster, huge):
    writer, reader = cluster.puppets(huge[0].parent, 2, "20M")
    reader(f"fd = os.open('{huge[0]}', os.O_RDONLY); len(os.pread(fd, 4, 0))")
    writer(f"os.pwrite(os.open('{huge[0]}', os.O_WRONLY), b'NEW!', 0)")
    assert reader("os.pread(fd, 4, 0).decode()") == "NEW!"


def test_a_staged_huge_file_is_mapped_with_one_open_at_the_source(cluster):
    path = cluster.folder / "data" / "data.mdb"
    path.parent.mkdir()
    with path.open("wb") as file:
        file.truncate(257 * MIB)
        file.write(b"first")
    code = """
        import mmap, sys
        with open(sys.argv[1], "rb") as file:
            print(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)[:5], flush=True)
    """
    cluster.milkweed("stage", *cluster.options(size="300M"), path.parent).finish()
    with opens_in(path.parent) as opens:
        assert cluster.node(path.parent, python(code, path), size="300M").finish() == "b'first'"
    assert opens.total() == 1
    assert cluster.stats()["bytes_from_source"] == cluster.stats()["bytes_bypassed"] == 0


def test_moving_a_file_into_the_dataset_leaves_it_cached(cluster, shards):
    script = (
        f"cksum {shards}/*/*; echo new >{shards}.new; mv {shards}.new {shards}/; cksum {shards}/*/*"
    )
    cluster.node(shards, ["sh", "-c", script]).finish()
    assert cluster.stats()["reads_from_node"] == 24


def test_a_descriptor_never_changes_the_file_that_took_its_name(cluster, shards):
    (shards / "note").write_text("old")
    puppet = cluster.puppet(shards)
    puppet("fd = os.open(D + '/note', os.O_RDONLY); os.rename(D + '/note', D + '/old')")
    puppet("Path(D, 'note').write_text('new')")
    puppet("os.fchmod(fd, 0o600); Path(f'/proc/self/fd/{fd}').write_text('changed')")
    assert (shards / "old").read_text() == "changed" and (shards / "old").stat().st_mode & 0o77 == 0
    assert (shards / "note").stat().st_mode & 0o77
    assert puppet("read('note')") == "new"


def test_a_change_by_a_program_with_no_descriptor_left_is_heard(cluster, shards):
    (pad_tree(shards) / "note").write_text("old")
    writer, reader = cluster.puppets(shards, 2)
    assert reader("use_padding(); read('note'), epoch()") == ["old", 24]
    wait_until(lambda: reader("use_padding(); is_believed('note')"), "the listing")
    writer("import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))")
    writer("os.unlink(D + '/note')")
    assert reader.errno("read('note')") == "ENOENT"
    assert reader("is_believed('padding-0/file')")


def test_replacing_a_single_file_dataset_leaves_the_others_cached(cluster, shards):
    (note := cluster.folder / "note").write_text("old")
    script = f"sed -i s/old/new/ {note}; cat {note}; cat {shards}/*/* {shards}/*/* >/dev/null"
    assert cluster.node(note, ["sh", "-c", script], options=[shards]).finish() == "new"
    assert cluster.stats()["reads_from_node"] == 24


def test_stat_follows_an_outside_change_that_a_full_pool_let_through(cluster, small_files):
    (small_files / "note").write_text("old")
    [puppet] = cluster.puppets(small_files, 1, "0")
    (small_files / "note").write_text("longer")
    assert puppet("read('note'), os.stat(D + '/note').st_size") == ["longer", 6]


def test_opening_a_shard_for_each_sample_does_not_fetch_it_each_time(cluster):
    data = make_dataset(cluster.folder / "data", 8, 8 * MIB)
    [puppet] = cluster.puppets(data, 1, "8M")
    puppet("paths = sorted(Path(D).rglob('*.bin'))")
    puppet("for path in paths * 30: open(path, 'rb').read(4096)")
    assert puppet("epoch()") == 8
    puppet.close().finish()
    assert cluster.stats()["bytes_from_source"] < (8 + 64 + 64 + 8) * MIB


def test_a_stranger_beside_a_link_s_target_does_not_hide_it(cluster):
    data, elsewhere = cluster.folder / "data", cluster.folder / "elsewhere"
    data.mkdir(), elsewhere.mkdir()
    for name in ("target", "stranger"):
        (elsewhere / name).write_text(name)
    (data / "link").symlink_to(elsewhere / "target")
    [puppet] = cluster.puppets(data, 1)
    puppet(f"[Path('{elsewhere}/stranger').read_text() for _ in range(100)], read('link')")
    with reads_in(elsewhere) as reads:
        assert puppet(f"Path('{elsewhere}/target').read_text()") == "target"
    assert not reads
