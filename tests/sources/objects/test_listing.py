"""No key is ever lost. Real servers refuse the oddest keys, and are slow to take very many."""

import os
import random
import re
import stat
from functools import partial
from hashlib import md5

import pytest
from sources.objects.proxy import Answer, Cut
from testbed import close_all

from milkweed.abi.settings import Dataset
from milkweed.errors import CannotCacheError
from milkweed.sources.filters import Filter
from milkweed.sources.objects import listing
from milkweed.sources.objects.s3 import S3Client
from milkweed.sources.objects.source import ObjectSource
from milkweed.sources.tree import Tree


def keys_in(bucket, page_size=1000):
    client = S3Client(bucket.url)
    client.page = partial(client.page, size=page_size)
    pages = listing.list_objects(client)
    return sorted(each.key.removeprefix("set/") for page in pages for each in page)


def names_in(bucket):
    tree = Tree()
    warnings = ObjectSource(Dataset(bucket.path, bucket.url)).list(tree, Filter([], []), [])
    names = {
        os.path.relpath(os.fsdecode(os.path.join(path, name)), bucket.path)
        + "/" * stat.S_ISDIR(int(mode))
        for path, folder in tree.listed.items()
        for name, mode in list(zip(folder.all_names(), folder.entries["mode"], strict=True))[2:]
    }
    return names, warnings


noise = random.Random(0)
SHAPES = {
    "numbered": [f"img_{index:07}.jpg" for index in range(40_000)],
    "hashed": [noise.randbytes(8).hex() for _ in range(40_000)],
    "classes": [f"train/n{index % 20:04}/{index}.jpg" for index in range(30_000)],
    "a folder each": [f"{index:05}/é {part}" for index in range(1100) for part in "ab"],
}


@pytest.mark.simple_server
@pytest.mark.parametrize("shape", SHAPES)
def test_every_key_is_listed_once_and_pages_come_in_parallel(bucket, proxy, shape):
    keys = bucket.put(dict.fromkeys(SHAPES[shape], b""))
    proxy.delay = 0.03
    assert keys_in(bucket) == sorted(keys)
    assert proxy.most_at_once >= 3
    assert len(proxy.requests) < 2 * len(keys) // 1000 + 25


def tangled_keys(seed, count):
    """Names that begin with one another, and go on with what sorts before and after a slash."""
    chance = random.Random(seed)

    def name():
        return chance.choice("abc") + "".join(chance.choices("-.01a", k=chance.randrange(3)))

    folders = ["".join(f"{name()}/" for _ in range(chance.randint(1, 2))) for _ in range(40)]
    return {f"{chance.choice(folders + [''] * 20)}{name()}.x" for _ in range(count)}


ORDERS = {
    "by bytes": str.encode,
    "a folder at a time": lambda key: key.split("/"),
    "files first": lambda key: [(part.endswith("/"), part) for part in re.split("(?<=/)", key)],
    "slashes last": lambda key: key.replace("/", "~"),
    "backwards": lambda key: [-byte for byte in key.encode()],
    "by hash": lambda key: md5(key.encode()).digest(),
}


@pytest.mark.simple_server
@pytest.mark.parametrize("order", ORDERS)
def test_no_order_of_keys_loses_one(bucket, server, monkeypatch, order):
    server.order = ORDERS[order]
    monkeypatch.setattr(listing, "MOST_CUTS", 2)
    for seed, (page_size, most_directories) in enumerate([(3, 64), (7, 2), (20, 2), (20, 64)]):
        monkeypatch.setattr(listing, "MOST_DIRECTORIES", most_directories)
        server.buckets[bucket.name].clear()
        keys = bucket.put(dict.fromkeys(tangled_keys(seed, 250), b""))
        assert keys_in(bucket, page_size) == sorted(keys)


@pytest.mark.parametrize(("page_size", "most_directories"), [(1000, 2), (4, 64), (12, 2)])
def test_a_real_servers_order_loses_no_key(bucket, monkeypatch, page_size, most_directories):
    monkeypatch.setattr(listing, "MOST_CUTS", 2)
    monkeypatch.setattr(listing, "MOST_DIRECTORIES", most_directories)
    keys = bucket.put(dict.fromkeys(tangled_keys(page_size, 200), b"x"))
    assert keys_in(bucket, page_size) == sorted(keys)


@pytest.mark.simple_server
def test_an_object_is_identified_wherever_it_sorts(bucket, server):
    bucket.put({f"a{suffix}": b"x" for suffix in range(150)} | {"a": b"four"})
    server.order = lambda key: (-len(key), key)
    source = ObjectSource(Dataset(bucket.path, bucket.url))
    assert source.identify(bytes(bucket.path / "a")).size == 4


def test_a_listing_that_goes_in_a_circle_is_an_error(bucket, proxy):
    again = b"<IsTruncated>true</IsTruncated><NextContinuationToken>t</NextContinuationToken>"
    proxy.fault = lambda _: Answer(200, b"<ListBucketResult>%s</ListBucketResult>" % again)
    with pytest.raises(CannotCacheError, match="the same page"):
        names_in(bucket)


def test_a_real_listing_of_several_pages_survives_throttling_and_resets(bucket, proxy):
    objects = bucket.put({f"{index:04}": b"" for index in range(1100)})
    faults = [Answer.error(503, "SlowDown"), Cut(), None, Cut(2000)]
    proxy.fault = lambda _: faults.pop(0) if faults else None
    assert names_in(bucket) == (set(objects), [])
    assert not faults


def test_a_listing_that_fails_is_an_error_and_not_a_smaller_dataset(bucket, proxy):
    bucket.put({"a/1": b"1", "b/2": b"2"})
    proxy.fault = lambda r: Answer.error(403, "AccessDenied") if "set/b/" in r.target else None
    with pytest.raises(CannotCacheError, match="AccessDenied"):
        names_in(bucket)


@pytest.mark.simple_server
def test_keys_that_are_no_paths_follow_the_rules(bucket):
    left_out = ["a//b", "/top", "../x", "c/./d", "c/..", "line\nbreak", "n" * 256, "both"]
    bucket.put(dict.fromkeys([*left_out, "both/file", "...", "n" * 255], b"x"))
    bucket.put({"": b"", "empty/": b""})
    names, [warning] = names_in(bucket)
    assert names == {"both/", "both/file", "empty/", "...", "n" * 255}
    assert f"left out {len(left_out)} of its keys" in warning


@pytest.mark.simple_server
def test_the_user_hears_of_keys_left_out_and_none_lands_outside(bucket, reader):
    bucket.put(dict.fromkeys(["../escaped/x", "../../escaped/x", "kept/x"], b"x"))
    puppet = reader()
    assert puppet("os.listdir(D)") == ["kept"]
    assert os.listdir(bucket.path.parent) == [bucket.path.name]
    close_all([puppet])
    assert "left out 2 of its keys" in puppet.process.stderr
    assert not list(bucket.path.parent.parent.rglob("escaped"))
