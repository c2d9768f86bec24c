"""The habits of other file systems' clients, each played by a FUSE mirror or a preload."""

import os
import shutil
import subprocess
import time
import zlib
from pathlib import Path

import pytest
from testbed import MIB, close_all, patching_the_agent, preloading_in_the_agent, wait_until

from milkweed.abi.layout import SILENCE_MS, STALL_MS

HERE = Path(__file__).parent
CC = ["cc", "-Wall", "-Werror", "-D_GNU_SOURCE"]


@pytest.fixture(scope="module")
def mirror(tmp_path_factory):
    if not os.access("/dev/fuse", os.W_OK) or not shutil.which("fusermount3"):
        pytest.skip("FUSE is not available")
    found = subprocess.run(["pkg-config", "--cflags", "--libs", "fuse3"], capture_output=True)
    if found.returncode:
        pytest.skip("libfuse3-dev is not installed")
    program = tmp_path_factory.mktemp("mirror") / "quirks"
    subprocess.run([*CC, "-o", program, HERE / "quirks.c", *found.stdout.split()], check=True)
    return program


@pytest.fixture
def backing(cluster):
    (folder := cluster.folder / "backing").mkdir()
    return folder


@pytest.fixture
def mount(cluster, mirror, backing):
    (point := cluster.folder / "mounted").mkdir()

    def with_quirk(quirk):
        cluster.start([mirror, backing, point, quirk])
        wait_until(point.is_mount, "the mount")
        return point

    yield with_quirk
    subprocess.run(["fusermount3", "-uz", point], check=True)


def write(path, content):
    """And lets a clock tick pass, so that its copy may outlive a job."""
    path.write_bytes(content)
    time.sleep(0.03)


@pytest.mark.parametrize("size", [3, 5 * MIB + 1, 20 * MIB + 1], ids=["small", "shard", "chunks"])
def test_old_pages_do_not_become_a_copy(cluster, backing, mount, size):
    write(backing / "a", bytes(size))
    data = mount("old-pages")
    assert (data / "a").read_bytes() == bytes(size)
    write(backing / "a", new := os.urandom(size))
    assert (data / "a").read_bytes() == bytes(size)
    chunked = "import milkweed.catalog.units as units; units.HUGE_FILE = 16 << 20"
    puppet = cluster.puppet(data, env=patching_the_agent(cluster, chunked))
    assert puppet("zlib.crc32(Path(D, 'a').read_bytes())") == zlib.crc32(new)
    assert puppet("counters()['bytes_bypassed']") == 0


@pytest.mark.parametrize("quirk", ["old-pages", "old-times"])
def test_an_archive_is_indexed_as_it_is_now(cluster, backing, mount, quirk):
    def pack(text):
        (cluster.folder / "a").write_text(text)
        subprocess.run(["tar", "-cf", backing / "set.tar", "a"], cwd=cluster.folder, check=True)

    pack("old")
    archive, at = mount(quirk) / "set.tar", cluster.folder / "at"
    assert cluster.node(f"{at}={archive}", ["cat", at / "a"]).finish() == "old"
    pack("new")
    assert cluster.node(f"{at}={archive}", ["cat", at / "a"]).finish() == "new"


def test_old_attributes_do_not_bring_an_old_copy_back(cluster, backing, mount):
    write(backing / "a", b"old")
    file = mount("old-times") / "a"
    assert cluster.node(file.parent, ["cat", file]).finish() == "old"
    believed = file.stat().st_mtime_ns
    write(backing / "a", b"new")
    assert file.stat().st_mtime_ns == believed
    assert cluster.node(file.parent, ["cat", file]).finish() == "new"


def test_an_inode_with_a_new_number_has_not_changed(cluster, backing, mount):
    (backing / "sub").mkdir()
    for name, size in {"sub/small": 5, "huge": 20 * MIB, "replaced": 5}.items():
        write(backing / name, bytes(size))
    puppet = cluster.puppet(data := mount("renumbering"), size="16M")
    puppet("await_cache(), read('sub/small')")
    fetched = puppet("counters()['bytes_from_source']")
    number = (data / "huge").stat().st_ino
    (cluster.folder / "renumbered").touch()
    assert (data / "huge").stat().st_ino != number
    assert puppet("len(read('sub/small')), counters()['bytes_from_source']") == [5, fetched]
    assert puppet("os.listdir(D + '/sub'), len(read('sub/small') + read('huge'))") == [
        ["small"],
        5 + 20 * MIB,
    ]
    assert puppet("counters()['bytes_bypassed']") == 0
    puppet(f"import subprocess; subprocess.run(['cp', D + '/huge', '{backing}.huge'], check=True)")
    write(backing / "replaced", b"other")
    assert puppet("read('replaced')") == "other"


def test_released_files_are_not_holes(cluster, backing, mount):
    for number in range(2):
        with open(backing / str(number), "wb") as file:
            file.truncate(600 << 30)
    data = mount("released")
    node = cluster.node(data, ["dd", f"if={data}/1", "of=/dev/null", "count=1", "status=none"])
    node.finish()
    assert "holes" not in node.stderr and cluster.stats()["bytes_read"] == 512


def test_a_long_restore_is_not_a_hung_mount(cluster, backing, mount):
    for name, size in {"shard": 5 * MIB, "small": 1000}.items():
        write(backing / name, bytes(size))
    data = mount("released")
    holder, reader = cluster.puppet(data, 0, 2), cluster.puppet(data, 1, 2, "0")
    holder("await_cache()"), reader("await_cache()")
    (tape := cluster.folder / "tape").touch()
    reader.send("""
        from concurrent.futures import ThreadPoolExecutor
        sum(map(len, ThreadPoolExecutor().map(read, ["shard", "small"])))
    """)
    time.sleep((STALL_MS + SILENCE_MS) / 1000 + 1.5)
    tape.unlink()
    assert reader.result() == 5 * MIB + 1000
    assert "lost node" not in (cluster.folder / "log-1").read_text()
    close_all([holder, reader])


def test_a_chunk_is_read_without_setting_off_lustre_s_read_ahead(cluster, backing):
    library, reads = cluster.folder / "read_ahead.so", cluster.folder / "reads"
    subprocess.run([*CC, "-shared", "-fPIC", "-o", library, HERE / "read_ahead.c"], check=True)
    write(backing / "a.tokens", content := os.urandom(22 * MIB))
    env = preloading_in_the_agent(cluster, library) | {"READS": str(reads)}
    puppet = cluster.puppet(backing, size="20M", env=env)
    assert puppet("zlib.crc32(Path(D, 'a.tokens').read_bytes())") == zlib.crc32(content)
    sizes, kinds = zip(*map(str.split, reads.read_text().splitlines()), strict=True)
    assert set(kinds) == {"alone"} and sum(map(int, sizes)) >= len(content)
