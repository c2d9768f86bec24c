"""A URL that names an object, or a glob of them, names archives."""

import pytest
from sources.archive.packing import noisy_dataset, pack, tar_of
from testbed import KIB, MIB, finish_all, workloads

from milkweed.abi.transfer_errors import SourceError
from milkweed.sources.archive.index import KeptIndexes
from milkweed.sources.archive.members import Members, Place
from milkweed.sources.archive.spool import Spool
from milkweed.sources.objects import files
from milkweed.sources.objects.client import BucketError


@pytest.mark.parametrize("kind", ["gnu", "gzip", "deflated"])
def test_two_nodes_download_it_once_in_few_requests(bucket, proxy, cluster, kind):
    loose = noisy_dataset(cluster.folder / "loose", 600, 16 * KIB)
    bucket.put({"all": (content := pack(kind, loose, cluster.folder / "set").read_bytes())})
    commands = workloads(bucket.path, 2, "--epochs", 2)
    finish_all([cluster.node(f"{bucket.word}/all", commands[n], n, 2) for n in range(2)])
    # Now and then a unit is read again, which for gzip costs all between two seek points.
    most = 1.1 * len(content) + (6 * MIB if kind == "gzip" else 0)
    assert sum(cluster.stats(n)["bytes_from_source"] for n in range(2)) < most
    assert len(proxy.downloads()) < 40


def test_a_glob_and_a_replaced_object(bucket, cluster):
    def put(key, name, content):
        bucket.put({key: tar_of(cluster.folder / "one", (name, content)).read_bytes()})

    put("part-1.tar", "a", b"old"), put("part-2.tar", "b", b"+"), put("part-3/x.tar", "c", b"no")
    word, command = f"{bucket.word}/part-*.tar", ["sh", "-c", f"cat {bucket.path}/*"]
    options = ["--pool", cluster.folder / "pool", "--listen", "127.0.0.1"]
    assert cluster.node(word, command, options=options).finish() == "old+"
    put("part-1.tar", "a", b"new")
    assert cluster.node(word, command, options=options).finish() == "new+"


def test_two_stars_are_any_number_of_directories(bucket, cluster):
    for name, key in {"a": "0.tar", "b": "x/1.tar", "c": "x/y/2.tar", "d": "x/3.bak"}.items():
        bucket.put({key: tar_of(cluster.folder / "one", (name, name.encode())).read_bytes()})
    command = ["sh", "-c", f"cat {bucket.path}/*"]
    assert cluster.node(f"{bucket.word}/**/*.tar", command).finish() == "abc"


def test_a_listing_that_fails_at_the_first_read_fails_only_that_read(monkeypatch):
    """A restarted agent has the catalog, and looks for the archives only then."""

    def connect(url):
        raise BucketError(f"{url}: no answer from the server")

    monkeypatch.setattr(files, "connect", connect)
    archives = files.ObjectFiles("s3://bucket/*.tar")
    with pytest.raises(SourceError) as failure:
        Members(archives, KeptIndexes(None, ""), Spool(lambda: None)).archive(
            Place(b"tag", b"t", 0, 0, b"", b"")
        )
    assert "no answer" in failure.value.cause
