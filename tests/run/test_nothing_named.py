"""With no dataset, a job caches what it reads from shared mounts, and pays only for what it touches."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from testbed import KIB, MIB, copies_in, finish_all, make_dataset, python, workload

from milkweed.base.mounts import Mount
from milkweed.config.host import mounts_to_cache

sys.path.insert(0, str(Path(__file__).parents[2] / "benchmarks"))


@contextmanager
def shared(backing):
    """Gives a FUSE mirror's path, and a function that returns its bytes and its metadata calls."""
    if not (shutil.which("fusermount3") and os.access("/dev/fuse", os.R_OK | os.W_OK)):
        pytest.skip("FUSE is not available")
    import rig

    def load():
        counts = count()
        return counts.bytes, counts.opens + counts.file_stats + counts.listings

    time.sleep(0.05)
    with rig.slow_source(backing, 0, 0, paged=True) as (path, count):
        yield path, load


def start(cluster, command, node=0, nodes=1, options=()):
    return cluster.milkweed("run", *cluster.options(node, nodes), *options, "--", *command)


def test_nodes_read_once_and_list_only_what_they_touch(cluster):
    make_dataset(cluster.folder / "project/data", 300, 20 * KIB)
    make_dataset(cluster.folder / "project/old-runs", 3000, 16)
    with shared(cluster.folder / "project") as (path, load):
        command = workload(path / "data", "--epochs", 2)
        finish_all([start(cluster, command, node, 2) for node in range(2)])
        size, calls = load()
        assert sum(cluster.stats(node)["bytes_from_source"] for node in range(2)) == 300 * 20 * KIB
        # A checked open has FUSE drop the file's pages, even while the agent is reading them.
        assert 300 * 20 * KIB <= size <= 330 * 20 * KIB and calls < 2000
        # A later job is warm, though it names the directory.
        finish_all([start(cluster, command, node, 2, [path / "data"]) for node in range(2)])
        assert load()[0] == size


def test_a_few_files_of_a_large_directory_cost_few_calls(cluster):
    make_dataset(cluster.folder / "project", 3000, 5 * KIB, per_folder=3000)
    names = sorted(os.listdir(cluster.folder / "project/class-000"))[::1000]
    with shared(cluster.folder / "project") as (path, load):
        start(cluster, ["cat", *(path / "class-000" / name for name in names)]).finish()
        assert load()[1] < 50 and len(copies_in(cluster.cache())) == 3


def test_a_folder_for_each_sample_is_bulk_too(cluster):
    for sample in range(1000):
        (folder := cluster.folder / f"samples/{sample:04}").mkdir(parents=True)
        (folder / "image").write_bytes(bytes(5 * KIB))
        (folder / "label").write_text("cat")
    code = """
        import sys, time
        for epoch in range(4):
            time.sleep(1.1)  # the client forgets names after a second
            for sample in range(1000):
                for name in ("image", "label"):
                    open(f"{sys.argv[1]}/{sample:04}/{name}", "rb").read()
    """
    with shared(cluster.folder / "samples") as (path, load):
        finish_all([cluster.start(python(code, path))])
        alone = load()[1]
        finish_all([start(cluster, python(code, path), node, 2) for node in range(2)])
        calls, without = load()[1] - alone, 2 * alone
    assert calls <= without / 3


def test_tiny_files_and_secrets_get_no_copy(cluster):
    (home := cluster.folder / "shared").mkdir()
    for name, size in {"config": 100, "token": 10 * KIB, "model": MIB}.items():
        (home / name).write_bytes(b"x" * size)
    (home / "token").chmod(0o600)
    with shared(home) as (path, _):
        start(cluster, ["sh", "-c", f"cat {path}/* {path}/* > /dev/null"]).finish()
    assert [copy.stat().st_size for copy in copies_in(cluster.cache())] == [MIB]


def test_local_files_are_left_alone(cluster, shards):
    start(cluster, workload(shards)).finish()
    assert not cluster.stats()["bytes_from_source"] and not copies_in(cluster.cache())


def test_a_library_is_cached_wherever_it_lies(cluster):
    (folder := cluster.folder / "project/deep/down").mkdir(parents=True)
    code = b"char table[1 << 20] = {7}; int first(void) { return table[0]; }"
    subprocess.run(
        ["cc", "-xc", "-shared", "-fPIC", "-o", folder / "it", "-"], input=code, check=True
    )
    with shared(cluster.folder / "project") as (path, load):
        command = python(
            "import ctypes, sys; print(ctypes.CDLL(sys.argv[1]).first())", path / "deep/down/it"
        )
        assert start(cluster, command).finish() == "7"
        before = load()[0]
        assert start(cluster, command).finish() == "7"
        assert load()[0] == before


def test_which_mounts_are_cached():
    kinds = {
        "/": "ext4",
        "/proc/sys/fs/binfmt_misc": "autofs",
        "/home": "autofs",
        "/home/ann": "nfs4",
        "/home/ann/vault": "fuse.gocryptfs",
        "/lustre": "lustre",
        "/lustre/local": "tmpfs",
        "/lustre/local/bucket": "fuse.gcsfuse",
    }
    cached, local = mounts_to_cache([Mount(Path(at), kind, "", True) for at, kind in kinds.items()])
    assert list(map(str, cached)) == ["/home", "/lustre", "/lustre/local/bucket"]
    assert list(map(str, local)) == ["/home/ann/vault", "/lustre/local"]


def test_the_other_commands_make_sense(cluster):
    make_dataset(cluster.folder / "project", 4, MIB)
    cache = ["--cache", cluster.cache()]
    with shared(cluster.folder / "project") as (path, _):
        assert str(path) in cluster.milkweed("run", "--dry-run").finish()
        start(cluster, workload(path)).finish()
        cluster.milkweed("trace", "-o", cluster.folder / "trace", "--", *workload(path)).finish()
    [part] = cluster.folder.glob("trace/*/part.json")
    assert str(path) in part.read_text()
    [held] = json.loads(cluster.milkweed("status", "--json", *cache).finish())["caches"]
    assert (held["datasets"], held["copies"]) == (["shared file systems"], 4)
    assert "freed 4 MiB" in cluster.milkweed("clean", *cache).finish()
    assert "Name a dataset" in cluster.milkweed("bench", *cache).finish()
    for words in (["stage"], ["run", "--immutable", "--", "true"]):
        refused = cluster.milkweed(*words)
        assert refused.popen.wait(30) == 2 and "name" in refused.stderr


def test_datasets_may_nest_and_hold_an_archive(cluster, shards):
    with tarfile.open(cluster.folder / "set.tar", "w") as archive:
        archive.add(next(shards.glob("*/*")), "member")
    inner = [shards / "class-000", f"{shards}/unpacked={cluster.folder}/set.tar"]
    script = f"cat {shards}/*/* | wc -c"
    assert cluster.node(shards, ["sh", "-c", script], options=inner).finish() == str(25 * MIB)
    assert len(copies_in(cluster.cache())) == 25


def test_nodes_of_a_job_pool_though_they_name_different_datasets(cluster, shards):
    step = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_NODES": "2"}
    command = workload(shards, "--epochs", 2)
    nodes = [
        cluster.node(dataset, command, node, 2, options=["--strict"], env=step)
        for node, dataset in enumerate([shards, shards / "class-000"])
    ]
    finish_all(nodes)
    assert not any("were expected" in node.stderr for node in nodes)
    assert sum(cluster.stats(node)["bytes_from_source"] for node in range(2)) < 30 * MIB


def test_a_filter_may_be_an_absolute_path_and_says_if_it_matches_nothing(cluster, small_files):
    globs = ["--exclude", small_files / "class-000", "--exclude", "*.png", "--exclude", "/nowhere"]
    node = cluster.node(small_files, workload(small_files), options=globs)
    node.finish()
    assert len(copies_in(cluster.cache())) == 500
    warnings = [line for line in node.stderr.splitlines() if "matches nothing" in line]
    assert warnings == [
        f"milkweed: --exclude '{glob}' matches nothing" for glob in ("*.png", "/nowhere")
    ]


def test_an_archive_that_is_named_as_a_file_gets_a_hint(cluster):
    (archive := cluster.folder / "data.tar").write_bytes(bytes(1024))
    node = cluster.node(archive, ["true"])
    node.finish()
    assert f"give DIR={archive}" in node.stderr
