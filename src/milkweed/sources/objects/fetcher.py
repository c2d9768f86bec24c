"""One attempt at a range of one version of an object.

Two versions are never mixed: no byte is passed on unless its answer shows the version that was
listed. If-Match only helps with that, since some stores ignore it and others refuse a correct one.
"""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from obstore import exceptions

from milkweed.abi.layout import Status
from milkweed.abi.transfer_errors import TransferError
from milkweed.sources.objects.client import (
    BucketError,
    Client,
    is_same_etag,
    plain_etag,
)

if TYPE_CHECKING:
    from obstore import GetOptions, GetResult, ObjectMeta

BLOCK_SIZE = 256 << 10
FAILURES = (exceptions.BaseError, OSError, ValueError)
UNFIT_ANSWER = re.compile(r"Content-(?:Length|Range)|Requested \d+\.\.\d+, got", re.I)
UNFIT_REQUEST = ("NotImplemented", "InvalidArgument")


class Version(NamedTuple):
    """An object as it was listed."""

    name: str  # its key, less the dataset's prefix
    etag: str
    size: int
    modified: int  # whole seconds since the epoch


class Manner(NamedTuple):
    """A way to ask for an object."""

    if_match: bool
    # Without this, some stores unpack an object that was stored with Content-Encoding: gzip. With
    # it, some proxies pack one that was not.
    accepts_gzip: bool


MANNERS = [Manner(True, False), Manner(False, False), Manner(True, True), Manner(False, True)]


class Setback(Exception):
    """An attempt failed. The text is fit for a log, unlike the library's, which quotes requests."""

    def __init__(self, cause: str, is_denial: bool = False) -> None:
        super().__init__(cause)
        self.is_denial = is_denial


class Misfit(Setback):
    """The store answered, but not with what was listed. Asked in another manner, it may."""

    def __init__(self, cause: str, suggests_change: bool) -> None:
        super().__init__(cause, is_denial=True)
        self.suggests_change = suggests_change


class Fetcher:
    def __init__(self, client: Client) -> None:
        self._client, self._usual = client, MANNERS[0]
        self._stores = {False: client.open_store(accepts_gzip=False)}

    def touch(self, version: Version) -> None:
        """Downloads a byte of it, or raises Setback."""
        try:
            list(self.blocks(version, 0, 1))
        except TransferError as error:
            cause = str(error.__cause__ or "the answer is not the object that was listed")
            raise Misfit(cause, suggests_change=True) from None

    def blocks(self, version: Version, start: int, size: int) -> Iterator[memoryview]:
        """Raises TransferError if that version is gone, and Setback if another try may succeed."""
        reply = self._get(version, start, size)
        try:
            for block in [reply.bytes()] if size <= BLOCK_SIZE else reply.stream(BLOCK_SIZE):
                if (size := size - len(block)) < 0:
                    raise TransferError(Status.CHANGED)
                yield memoryview(block)
        except FAILURES as error:
            raise _judge(error) from None
        if size:
            raise Setback("the answer was cut short")

    def _get(self, version: Version, start: int, size: int) -> "GetResult":
        misfits = []
        for manner in dict.fromkeys([self._usual, *MANNERS]):
            try:
                reply = self._get_in(manner, version, start, size)
            except Misfit as misfit:
                misfits.append(misfit)
            else:
                self._usual = manner
                return reply
        if any(misfit.suggests_change for misfit in misfits):
            raise TransferError(Status.CHANGED) from misfits[-1]
        raise misfits[-1]

    def _get_in(self, manner: Manner, version: Version, start: int, size: int) -> "GetResult":
        options: GetOptions = {}
        if manner.if_match and version.etag:
            options["if_match"] = f'"{version.etag}"'
        if size < version.size:
            options["range"] = (start, start + size)
        try:
            if manner.accepts_gzip not in self._stores:
                self._stores[manner.accepts_gzip] = self._client.open_store(manner.accepts_gzip)
            store = self._stores[manner.accepts_gzip]
            reply = store.get(self._client.prefix + version.name, options=options)
        except BucketError as error:
            raise Setback(str(error)) from None
        except FAILURES as error:
            raise _judge(error) from None
        if not _shows(version, reply.meta, "if_match" in options):
            raise Misfit(
                "the answer's ETag, size or date is not the listing's", suggests_change=True
            )
        return reply


def _shows(version: Version, answer: "ObjectMeta", had_if_match: bool) -> bool:
    etag, modified = plain_etag(answer["e_tag"] or ""), int(answer["last_modified"].timestamp())
    if answer["size"] != version.size:
        return False
    if etag and version.etag:
        return is_same_etag(etag, version.etag)
    if version.etag:  # the store has matched it for us, unless it ignores If-Match
        return had_if_match and modified in (version.modified, 0)  # 0 stands for no date
    return modified == version.modified


def _judge(error: Exception) -> Exception:
    """Only the server's own word that the key is gone counts: a gateway's 404 does not."""
    text = str(error)
    code = found[1] if (found := re.search(r"<Code>(\w+)</Code>", text)) else ""
    status = found[1] if (found := re.search(r"status code: (\d{3})", text)) else ""
    said = f"HTTP {status} {code}".strip()
    if code in ("NoSuchKey", "BlobNotFound"):
        return TransferError(Status.CHANGED)
    if isinstance(error, exceptions.PreconditionError) or code == "InvalidRange":
        return Misfit(said, suggests_change=True)
    if status == "501" or code in UNFIT_REQUEST:
        return Misfit(said, suggests_change=False)
    if status:
        return Setback(said, is_denial=status in ("400", "401", "403") and code != "RequestTimeout")
    if renewal := re.search(r"cannot renew the credentials \(\w+\)", text):
        return Setback(renewal[0])
    if "non-partial" in text:
        return Misfit("the store ignores Range", suggests_change=False)
    if UNFIT_ANSWER.search(text):
        return Misfit("the answer lacks its length, or is not the range", suggests_change=False)
    if "InvalidCertificate" in text:
        return Setback("no trusted TLS connection; see AWS_CA_BUNDLE", is_denial=True)
    if "Too many open files" in text:
        return Setback("no descriptor was free; raise `ulimit -n`")
    return Setback("timed out" if "timed out" in text else "the connection failed")
