"""How often an archive is read, by one job and by later ones."""

import hashlib
import json
import os
import zipfile
from pathlib import Path

import pytest
from sources.archive.packing import index_of, noise, noisy_dataset, pack, tar_of
from testbed import KIB, LATE_OUTCOMES, MIB, finish_all, patching_the_agent, wait_until, workloads

from milkweed.base.files import make_private
from milkweed.sources import KEPT_ENDING
from milkweed.sources.archive import shared_indexing
from milkweed.sources.archive.files import LocalFiles
from milkweed.sources.archive.index import HEADER, Index, KeptIndexes, Row
from milkweed.sources.archive.split import JoinedFiles
from milkweed.sources.archive.spool import Spool
from milkweed.sources.interface import File
from milkweed.sources.tree import Tree

FILES = 1500


@pytest.fixture(scope="module")
def loose(tmp_path_factory):
    return noisy_dataset(tmp_path_factory.mktemp("loose"), FILES, 32 * KIB, 300)


def read_all(cluster, shown, archive, first=0):
    """Three nodes, none with room for half. Returns what each took from the source."""
    (barriers := cluster.folder / f"barriers-{first}").mkdir()
    commands = workloads(shown.path, 3, "--epochs", 2, "--barriers", barriers)
    word = f"{shown.path}={archive}"
    finish_all([cluster.node(word, commands[n], first + n, 3, "22M") for n in range(3)])
    return [cluster.stats(first + n)["bytes_from_source"] for n in range(3)]


def kept(cluster):
    return [path for path in (cluster.folder / "pool").glob("*/catalog-index*") if not path.suffix]


@pytest.mark.parametrize("kind", ["gnu", "gzip", "zstd", "deflated", "image"])
def test_the_first_job_reads_it_once_index_included(cluster, shown, loose, kind):
    archive = pack(kind, loose, cluster.folder / "set")
    assert sum(read_all(cluster, shown, archive)) <= 1.1 * archive.stat().st_size
    assert HEADER.unpack_from(kept(cluster)[0].read_bytes())[1] < 150 * FILES


def test_it_is_read_once_though_a_holder_has_the_listing_s_outcome_late(cluster, shown, loose):
    archive, commands = pack("gzip", loose, cluster.folder / "set"), workloads(shown.path, 2)
    word, late = f"{shown.path}={archive}", patching_the_agent(cluster, LATE_OUTCOMES)
    first = cluster.node(word, commands[0], 0, 2)
    wait_until(lambda: (cluster.folder / "log-0").exists(), "the leader")
    finish_all([first, cluster.node(word, commands[1], 1, 2, env=late)])
    taken = sum(cluster.stats(node)["bytes_from_source"] for node in range(2))
    assert taken < 1.05 * archive.stat().st_size


def test_a_later_job_reads_neighbours_together_and_needs_no_pass(cluster, shown, loose):
    archive = pack("gnu", loose, cluster.folder / "set")
    shown.output(archive, "true", 7)
    assert shown.output(archive, 'find "$1" -type f | wc -l', 8) == str(FILES)
    assert cluster.stats(8)["bytes_from_source"] == 0
    assert sum(read_all(cluster, shown, archive)) <= 1.02 * archive.stat().st_size


def test_units_follow_the_archive_s_order_not_the_names(cluster, shown):
    members = [(f"{n % 7}/{n * 37 % 1000}", noise(8 * KIB, n)) for n in range(1000)]
    archive = tar_of(cluster.folder / "set.tar", *members)
    shown.output(archive, "true", 1)
    shown.output(archive, 'cat "$1"/*/* >/dev/null')
    assert 8000 * KIB < cluster.stats()["bytes_from_source"] <= archive.stat().st_size


def test_several_archives_are_indexed_by_several_nodes(cluster, shown, loose):
    for folder in loose.iterdir():
        pack("gzip", folder, cluster.folder / f"{folder.name}.tgz")
    taken = read_all(cluster, shown, cluster.folder / "*.tgz")
    assert sum(size > 5 * MIB for size in taken) > 1


@pytest.mark.parametrize("kind", ["gzip", "pzstd"])
def test_seek_points_bound_a_later_miss(cluster, shown, loose, kind):
    archive = pack(kind, loose, cluster.folder / "set")
    shown.output(archive, "true", 1)
    last = index_of(archive).rows[-1].name.decode()
    shown.output(archive, f'cmp "$1/{last}" {loose}/{last}')
    assert 0 < cluster.stats()["bytes_from_source"] < 24 * MIB


@pytest.mark.parametrize("kind", ["gzip", "zstd"])
def test_a_later_job_on_empty_disks_unpacks_it_once(cluster, shown, loose, kind):
    archive = pack(kind, loose, cluster.folder / "set")
    shown.output(archive, "true", 7)
    # Where two of gzip's groups meet, both readers may unpack what lies between two seek points.
    overlap = 6 * MIB if kind == "gzip" else 0
    assert sum(read_all(cluster, shown, archive)) < 1.05 * archive.stat().st_size + overlap


def test_a_zip_s_huge_member_is_read_once_by_nodes_that_share_its_chunks(cluster, shown):
    with zipfile.ZipFile(archive := cluster.folder / "set.zip", "w") as out:
        out.writestr("huge", content := noise(40 * MIB))
    script = f"""
        tail -c 9 "$1/huge" >/dev/null; cat "$1/huge" | md5sum
        cd {cluster.folder}; touch done.$$; until [ $(ls done.* | wc -l) = 2 ]; do sleep 0.1; done"""
    nodes = [shown.start(archive, script, n, 2, "30M") for n in range(2)]
    assert {each[:32] for each in finish_all(nodes)} == {hashlib.md5(content).hexdigest()}
    assert sum(cluster.stats(n)["bytes_from_source"] for n in range(2)) < 41 * MIB


@pytest.mark.parametrize("options", [[], ["--immutable"]])
def test_a_changed_archive_and_a_new_one_are_noticed(cluster, shown, options):
    def everything():
        return shown.output(cluster.folder / "*.tar", 'cat "$1"/*', options=options)

    times = tar_of(archive := cluster.folder / "1.tar", ("a", b"old")).stat()
    assert everything() == "old"
    os.utime(tar_of(archive, ("a", b"new")), ns=(times.st_atime_ns, times.st_mtime_ns))
    assert everything() == "new"
    tar_of(cluster.folder / "2.tar", ("b", b"more"))
    assert everything() == "newmore" and len(kept(cluster)) == 2


def test_a_damaged_index_is_made_again_and_clean_forgets_it(cluster, shown):
    archive = tar_of(cluster.folder / "set.tar", ("a", b"alpha"))
    shown.output(archive, "true")
    [index] = kept(cluster)
    for damaged in (b"", (whole := index.read_bytes())[:30], whole[:40] + b"?" + whole[41:]):
        index.write_bytes(damaged)
        assert shown.output(archive, 'cat "$1/a"') == "alpha" and index.read_bytes() == whole
    places = "--cache", cluster.cache(), "--pool", cluster.folder / "pool"
    cluster.milkweed("clean", *places, f"{shown.path}={archive}").finish()
    assert not kept(cluster)


def test_an_index_that_an_earlier_release_kept_is_found_and_read(tmp_path):
    """The name and the tag are those that commit 29c2036 gives."""
    encoded = Path(__file__).with_name("index-1.bin").read_bytes()
    head = bytes.fromhex("6664656d6942796d635a6a7070447466") + len(encoded).to_bytes(8, "little")
    (make_private(tmp_path, KEPT_ENDING) / "catalog-index1-bcc78df59578d6b9").write_bytes(
        head + encoded
    )
    rows = [Row(b"a", 0o100644, 7, 5, 512, 5), Row(b"link", 0o120777, 7, detail=b"a")]
    found = KeptIndexes(tmp_path, "/data/set.tar").load(File("/data/set.tar", 10240, 7, "v1", ""))
    assert found == Index(b"t", rows, [])


@pytest.mark.parametrize(("kind", "detail"), [(b"t", b"sparse"), (b"p", b"0,5,1")])
def test_an_earlier_index_that_may_be_wrong_is_made_again(tmp_path, monkeypatch, kind, detail):
    kept, file = KeptIndexes(tmp_path, "/set"), File("/set", 10240, 7, "v1", "")
    encoded = Index(kind, [Row(b"a", 0o100644, 7, 5, 512, 5, detail)], []).encode()
    with monkeypatch.context() as earlier:
        earlier.setattr("milkweed.sources.archive.index.INDEX_FORMAT", 1)
        assert kept.save(file, encoded, b"") is None
    assert kept.load(file) is None
    kept.save(file, encoded, b"")
    assert kept.load(file) == Index.decode(encoded)


def test_a_warm_node_reads_nothing(cluster, shown, loose):
    archive = pack("zstd", loose, cluster.folder / "set")
    options = [*cluster.options(), "--pool", cluster.folder / "pool", "--listen", "127.0.0.1"]
    cluster.milkweed("stage", *options, f"{shown.path}={archive}").finish()
    status = json.loads(cluster.milkweed("status", "--json", "--cache", cluster.cache()).finish())
    assert [(c["datasets"], c["copies"]) for c in status["caches"]] == [([str(archive)], FILES)]
    shown.output(archive, 'cat "$1"/*/* >/dev/null')
    assert cluster.stats()["bytes_from_source"] == 0


def test_trace_and_bench(cluster, shown, loose):
    word, home = f"{shown.path}={pack('stored', loose, cluster.folder / 'set')}", cluster.folder
    env, trace = {"HOME": str(home)}, cluster.folder / "trace"
    script = f"cat {shown.path}/*/00000[01]* | wc -c"
    traced = cluster.milkweed("trace", "-o", trace, word, "--", "sh", "-c", script, env=env)
    assert int(traced.finish()) == 20 * 32 * KIB
    assert "640 KiB" in cluster.milkweed("report", trace, cwd=home).finish()
    bench = cluster.milkweed("bench", "--cache", cluster.cache(), word, env=env).finish()
    assert bench.startswith("1,500 files, 46.9 MiB") and "source" in bench


def test_nodes_share_out_archives_whose_names_are_not_utf_8(cluster, shown):
    for name in "abcd":
        tar_of(cluster.folder / f"\udcff{name}.tar", (name, name.encode()))
    nodes = [shown.start(cluster.folder / "*.tar", 'cat "$1"/*', n, 2) for n in range(2)]
    assert [node.finish() for node in nodes] == ["abcd", "abcd"]


def test_progress_is_not_summed_up_anew_for_each_archive(tmp_path, monkeypatch):
    for number in range(200):
        tar_of(tmp_path / f"{number}.tar", ("a", b""))
    files, sums = JoinedFiles(LocalFiles(str(tmp_path / "*.tar"))), []
    monkeypatch.setattr(shared_indexing, "LOOK_SECONDS", 60)
    monkeypatch.setattr(
        shared_indexing, "sum", lambda terms: sums.append(None) or sum(terms), raising=False
    )
    makers = shared_indexing.SharedIndexing(files, KeptIndexes(None, ""), Spool(lambda: None), b"")
    assert len(makers.indexes([*map(files.describe, files.names())], Tree())) == 200
    assert len(sums) < 10
