"""Jobs under a Python that lacks what conda-forge's does. `make test-conda` uses the real one."""

import tomllib
import zlib

import pytest
from sources.archive.packing import tar_of
from testbed import HERE, MIB, close_all, finish_all, reads_in

LINT = tomllib.loads((HERE.parent / "pyproject.toml").read_text())["tool"]["ruff"]["lint"]
BANNED = LINT["flake8-tidy-imports"]["banned-api"]
LACKING = [name.split(".") for name, ban in BANNED.items() if "conda-forge" in ban["msg"]]


@pytest.fixture(autouse=True)
def old_python(cluster, monkeypatch):
    assert ["os", "memfd_create"] in LACKING
    code = f"for module, name in {LACKING}: vars(__import__(module)).pop(name, None)"
    (cluster.folder / "sitecustomize.py").write_text(code)
    monkeypatch.setenv("PYTHONPATH", str(cluster.folder))


def test_a_pool_reads_its_dataset_once(cluster, shards):
    with reads_in(shards) as reads:
        finish_all(cluster.job(shards, 2, "16M", "--epochs", 2))
    assert reads.total() == 24


def test_a_member_that_is_larger_than_the_cache_can_be_read(cluster):
    archive = tar_of(cluster.folder / "set.tar", ("huge", content := b"0123456789" * 4 * MIB))
    puppet = cluster.puppet(f"{cluster.folder}/shown={archive}", size="8M")
    read = f"zlib.crc32(Path('{cluster.folder}/shown/huge').read_bytes())"
    assert puppet(read) == zlib.crc32(content)
    close_all([puppet])


def test_bench_times_an_archive_and_a_peer(cluster):
    archive = tar_of(cluster.folder / "set.tar", ("member", bytes(MIB)))
    words = ["--pool", cluster.folder / "pool", "--nodes", 2, "--listen", "127.0.0.1"]
    words += [f"{cluster.folder}/shown={archive}"]
    nodes = [cluster.milkweed("bench", "--cache", f"{cluster.cache(n)}:1G", *words) for n in (0, 1)]
    assert "a peer's memory" in max(finish_all(nodes))
