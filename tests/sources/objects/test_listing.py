"""MinIO refuses to store the oddest keys that S3 allows, so the proxy makes up some listings."""

import os
import random
import stat
from bisect import bisect_right
from urllib.parse import parse_qsl, quote_plus, urlsplit

import pytest
from sources.objects.proxy import Answer, Cut
from testbed import close_all

from milkweed.abi.settings import Dataset
from milkweed.errors import CannotCacheError
from milkweed.sources.filters import Filter
from milkweed.sources.objects.client import Client
from milkweed.sources.objects.listing import list_objects
from milkweed.sources.objects.source import ObjectSource
from milkweed.sources.tree import Tree


def listing_of(keys):
    keys = sorted(f"set/{key}" for key in keys)

    def answer(request):
        query = dict(parse_qsl(urlsplit(request.head.split()[1].decode()).query))
        prefix, most = query["prefix"], int(query["max-keys"])
        after = query.get("continuation-token") or query.get("start-after", "")
        items, at, more = {}, bisect_right(keys, max(after, prefix[:-1] + ".")), ""
        for key in filter(lambda key: key.startswith(prefix), keys[at:]):
            head, slash, _ = key[len(prefix) :].partition("/")
            if "delimiter" in query and slash:
                item = f"<CommonPrefixes><Prefix>{quote_plus(prefix + head)}/</Prefix></CommonPrefixes>"
            else:
                item = (
                    f"<Contents><Key>{quote_plus(key)}</Key><Size>{int(key[-1] != '/')}</Size>"
                    "<ETag>e</ETag><LastModified>2024-01-01T00:00:00Z</LastModified></Contents>"
                )
            if item not in items and len(items) == most:
                more = f"<IsTruncated>true</IsTruncated><NextContinuationToken>{after}"
                more += "</NextContinuationToken>"
                break
            items[item], after = None, key
        body = f"<EncodingType>url</EncodingType>{more}{''.join(items)}"
        return Answer(200, f"<ListBucketResult>{body}</ListBucketResult>".encode())

    return lambda request: answer(request) if request.is_listing else None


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


@pytest.mark.parametrize("shape", SHAPES)
def test_every_key_is_listed_once_and_pages_come_in_parallel(bucket, proxy, shape):
    keys = SHAPES[shape]
    proxy.fault, proxy.delay = listing_of(keys), 0.03
    listed = [each.key for page in list_objects(Client(bucket.url)) for each in page]
    assert sorted(listed) == sorted(f"set/{key}" for key in keys)
    assert proxy.most_at_once >= 3
    assert len(proxy.requests) < 2 * len(keys) // 1000 + 25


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


def test_keys_that_are_no_paths_follow_the_rules(bucket, proxy):
    left_out = ["a//b", "/top", "../x", "c/./d", "c/..", "line\nbreak", "n" * 256, "both"]
    proxy.fault = listing_of([*left_out, "", "both/file", "empty/", "...", "n" * 255])
    names, [warning] = names_in(bucket)
    assert names == {"both/", "both/file", "empty/", "...", "n" * 255}
    assert f"left out {len(left_out)} of its keys" in warning


def test_the_user_hears_of_keys_left_out_and_none_lands_outside(bucket, proxy, reader):
    proxy.fault = listing_of(["../escaped/x", "../../escaped/x", "kept/x"])
    puppet = reader()
    assert puppet("os.listdir(D)") == ["kept"]
    assert os.listdir(bucket.path.parent) == [bucket.path.name]
    close_all([puppet])
    assert "left out 2 of its keys" in puppet.process.stderr
    assert not list(bucket.path.parent.parent.rglob("escaped"))
