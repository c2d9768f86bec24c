"""On stores that are not quite S3, an unchanged object is read, and a changed one never is."""

import gzip
import random
import tempfile
from functools import partial

import pytest
from sources.objects.simple_server import Reply
from testbed import close_all

from milkweed.abi.layout import Status
from milkweed.abi.settings import Dataset
from milkweed.abi.transfer_errors import SourceError, TransferError
from milkweed.sources.objects import check
from milkweed.sources.objects.client import BucketError
from milkweed.sources.objects.s3 import S3Client
from milkweed.sources.objects.source import ObjectSource

pytestmark = pytest.mark.simple_server
OLD, NEW = (gzip.compress(random.Random(seed).randbytes(9000), mtime=0) for seed in (0, 1))


def weakens_etags(stored, asked, reply):
    return reply.with_headers(ETag=f'W/"{stored.etag}"')


def refuses_if_match(status, code):
    return lambda stored, asked, reply: Reply.error(status, code) if asked["If-Match"] else reply


def ignores_if_match(stored, asked, reply):
    if reply.status != 412:
        return reply
    return Reply(200, {"ETag": f'"{stored.etag}"'}, stored.content)


def sends_gzip_as_it_is(stored, asked, reply):
    return reply.with_headers(Content_Encoding="gzip")


def unpacks_gzip(stored, asked, reply, **headers):
    """As Google's does, which then ignores the range too."""
    if "gzip" in asked["Accept-Encoding"] or reply.status >= 400:
        return reply.with_headers(Content_Encoding="gzip")
    whole = Reply(200, reply.headers, gzip.decompress(stored.content))
    return whole.with_headers(Content_Range=None, **headers)


def packs_and_refuses_if_match(stored, asked, reply):
    if asked["If-Match"]:
        return Reply.error(412, "PreconditionFailed")
    if "gzip" not in asked["Accept-Encoding"]:
        return reply
    packed = Reply(200, reply.headers, gzip.compress(stored.content))
    return packed.with_headers(Content_Range=None, Content_Encoding="gzip")


QUIRKS = {
    "weak ETags": weakens_etags,
    "ETags in capitals": lambda stored, asked, reply: reply.with_headers(ETag=stored.etag.upper()),
    "no ETags": lambda stored, asked, reply: reply.with_headers(ETag=None),
    "If-Match fails": refuses_if_match(412, "PreconditionFailed"),
    "If-Match is unknown": refuses_if_match(501, "NotImplemented"),
    "If-Match is invalid": refuses_if_match(400, "InvalidArgument"),
    "If-Match is ignored": ignores_if_match,
    "gzip is sent as it is": sends_gzip_as_it_is,
    "gzip is unpacked": unpacks_gzip,
    "gzip is unpacked as a stream": partial(unpacks_gzip, Transfer_Encoding="chunked"),
    "all is packed": packs_and_refuses_if_match,
}


@pytest.fixture
def give(bucket, server):
    def give(quirk):
        objects = server.buckets[bucket.name]
        server.edit = lambda asked, reply: quirk(objects["set/a"], asked, reply)

    bucket.put({"a": OLD})
    return give


def opened(bucket):
    """A function that reads a range of the object as it is now."""
    check(bucket.url)
    source = ObjectSource(Dataset(bucket.path, bucket.url))
    listed = source.identify(bytes(bucket.path / "a"))

    def read(start, size):
        with tempfile.TemporaryFile() as file:
            source.read(listed, start, size, file.fileno())
            return file.read()

    return read


def assert_is_stale(read):
    for start, size in [(0, len(OLD)), (100, 50)]:
        with pytest.raises(TransferError) as failure:
            read(start, size)
        assert failure.value.status == Status.CHANGED


@pytest.mark.parametrize("quirk", QUIRKS)
def test_only_the_listed_version_is_read(bucket, proxy, give, quirk):
    give(QUIRKS[quirk])
    read = opened(bucket)
    assert read(100, 50) == OLD[100:150]
    before = len(proxy.requests)
    assert read(0, len(OLD)) == OLD
    assert len(proxy.requests) == before + 1, "the manner that worked is kept"
    bucket.put({"a": NEW})
    assert len(NEW) == len(OLD)
    assert_is_stale(read)


def test_without_any_etag_the_date_tells_versions_apart(bucket, server, give):
    objects = server.buckets[bucket.name]
    objects["set/a"] = objects["set/a"]._replace(etag="", modified=1000)
    read = opened(bucket)
    assert read(100, 50) == OLD[100:150]
    objects["set/a"] = objects["set/a"]._replace(content=NEW, modified=1001)
    assert_is_stale(read)


def test_a_store_that_refuses_every_manner_gives_its_own_word(bucket, give, monkeypatch, caplog):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    read = opened(bucket)
    give(lambda *_: Reply.error(501, "NotImplemented"))
    with pytest.raises(SourceError):
        read(0, 10)
    assert "HTTP 501 NotImplemented" in caplog.text


def test_a_job_reads_an_object_as_it_is_stored(give, reader):
    give(unpacks_gzip)
    puppet = reader()
    assert puppet("Path(D, 'a').read_bytes().hex()") == OLD.hex()
    close_all([puppet])


@pytest.mark.parametrize(
    ("quirk", "cause"),
    [
        (lambda stored, _, reply: Reply(200, reply.headers, stored.content), "ignores Range"),
        (lambda stored, _, reply: reply.with_headers(ETag='"other"'), "ETag, size or date"),
        (lambda *_: Reply.error(501, "NotImplemented"), "HTTP 501"),
        (lambda *_: Reply.error(404, "NoSuchKey"), "not the object that was listed"),
    ],
)
def test_a_store_that_no_manner_fits_is_refused_at_the_start(bucket, give, quirk, cause):
    give(quirk)
    with pytest.raises(BucketError, match=f"listed, but not read: .*{cause}"):
        check(bucket.url)


def test_an_object_that_is_replaced_during_the_check_bars_nothing(bucket, give):
    give(lambda *_: bucket.put({"a": NEW}) and Reply.error(412, "PreconditionFailed"))
    check(bucket.url)


def test_a_truncated_page_without_a_token_is_explained(bucket, server, monkeypatch):
    bucket.put({"a": OLD, "b": NEW})
    proper = server._list
    monkeypatch.setattr(
        server, "_list", lambda *query: proper(*query).replace("ContinuationToken", "Marker")
    )
    with pytest.raises(BucketError, match="does not page as ListObjectsV2 does"):
        S3Client(bucket.url).page("set/", size=1)


def test_closing_the_directory_above_hides_no_object(give, reader):
    puppet = reader()
    assert puppet("os.listdir(D)") == ["a"]
    assert puppet("os.chmod(D + '/..', 0o755), os.chmod(D + '/..', 0o700)") == [None, None]
    assert puppet("Path(D, 'a').read_bytes().hex()") == OLD.hex()
    close_all([puppet])
