"""Makes one attempt at a range of one version of an object.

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
UNFIT_REQUEST = ("NotImplemented", "InvalidArgument", "InvalidRange")
KEY_IS_GONE = ("NoSuchKey", "BlobNotFound")


class Version(NamedTuple):
    """An object as it was listed."""

    name: str  # its key, less the dataset's prefix
    etag: str
    size: int
    modified: int  # whole seconds since the epoch


class RequestStyle(NamedTuple):
    """A way to ask for an object."""

    if_match: bool
    # Without this, some stores unpack an object that was stored with Content-Encoding: gzip. With
    # it, some proxies pack one that was not.
    accepts_gzip: bool


REQUEST_STYLES = [
    RequestStyle(True, False),
    RequestStyle(False, False),
    RequestStyle(True, True),
    RequestStyle(False, True),
]


class AttemptError(Exception):
    """An attempt failed. The text is fit for a log, unlike the library's, which quotes requests."""

    def __init__(self, cause: str, is_denial: bool = False) -> None:
        super().__init__(cause)
        self.is_denial = is_denial


class UnfitAnswerError(AttemptError):
    """The store answered, but not with what was listed. Asked in another style, it may."""

    def __init__(self, cause: str, suggests_change: bool) -> None:
        super().__init__(cause, is_denial=True)
        self.suggests_change = suggests_change


class Fetcher:
    def __init__(self, client: Client) -> None:
        self._client, self._usual = client, REQUEST_STYLES[0]
        self._stores = {False: client.open_store(accepts_gzip=False)}

    def touch(self, version: Version) -> None:
        """Downloads a byte of it, or raises AttemptError."""
        try:
            list(self.blocks(version, 0, 1))
        except TransferError as error:
            cause = str(error.__cause__ or "the answer is not the object that was listed")
            raise UnfitAnswerError(cause, suggests_change=True) from None

    def blocks(self, version: Version, start: int, size: int) -> Iterator[memoryview]:
        """Yields a range. Raises TransferError if that version is gone, and otherwise AttemptError."""
        reply = self._get(version, start, size)
        try:
            for block in [reply.bytes()] if size <= BLOCK_SIZE else reply.stream(BLOCK_SIZE):
                if (size := size - len(block)) < 0:
                    raise TransferError(Status.CHANGED)
                yield memoryview(block)
        except FAILURES as error:
            raise _judge(error) from None
        if size:
            raise AttemptError("the answer was cut short")

    def _get(self, version: Version, start: int, size: int) -> "GetResult":
        unfit = []
        for style in dict.fromkeys([self._usual, *REQUEST_STYLES]):
            try:
                reply = self._get_in(style, version, start, size)
            except UnfitAnswerError as error:
                unfit.append(error)
            else:
                self._usual = style
                return reply
        if any(error.suggests_change for error in unfit):
            raise TransferError(Status.CHANGED) from unfit[-1]
        raise unfit[-1]

    def _get_in(self, style: RequestStyle, version: Version, start: int, size: int) -> "GetResult":
        options: GetOptions = {}
        if style.if_match and version.etag:
            options["if_match"] = f'"{version.etag}"'
        if size < version.size:
            options["range"] = (start, start + size)
        try:
            if style.accepts_gzip not in self._stores:
                self._stores[style.accepts_gzip] = self._client.open_store(style.accepts_gzip)
            store = self._stores[style.accepts_gzip]
            reply = store.get(self._client.prefix + version.name, options=options)
        except BucketError as error:
            raise AttemptError(str(error)) from None
        except FAILURES as error:
            raise _judge(error) from None
        if not _shows(version, reply.meta, "if_match" in options):
            raise UnfitAnswerError(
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
    """Returns what one of obstore's errors means for the download.

    Its type decides where obstore has one. All else is a GenericError, whose text alone has the
    server's status and code. A text that is not recognised costs only another attempt.
    """
    text = str(error)
    code = found[1] if (found := re.search(r"<Code>(\w+)</Code>", text)) else ""
    status = found[1] if (found := re.search(r"status code: (\d{3})", text)) else ""
    said = f"HTTP {status} {code}".strip() if status else type(error).__name__
    match error:
        case FileNotFoundError() | exceptions.NotFoundError():
            # Only the server's own word that the key is gone counts: a gateway's 404 does not.
            return TransferError(Status.CHANGED) if code in KEY_IS_GONE else AttemptError(said)
        case exceptions.PreconditionError():
            return UnfitAnswerError(said, suggests_change=True)
        case exceptions.PermissionDeniedError() | exceptions.UnauthenticatedError():
            return AttemptError(said, is_denial=True)
    if status == "501" or code in UNFIT_REQUEST:
        return UnfitAnswerError(said, suggests_change=code == "InvalidRange")
    if status:
        return AttemptError(said, is_denial=status == "400" and code != "RequestTimeout")
    if renewal := re.search(r"cannot renew the credentials \(\w+\)", text):
        return AttemptError(renewal[0])
    if "non-partial" in text:
        return UnfitAnswerError("the store ignores Range", suggests_change=False)
    if UNFIT_ANSWER.search(text):
        return UnfitAnswerError(
            "the answer lacks its length, or is not the range", suggests_change=False
        )
    if "InvalidCertificate" in text:
        return AttemptError("no trusted TLS connection; see AWS_CA_BUNDLE", is_denial=True)
    if "Too many open files" in text:
        return AttemptError("no descriptor was free; raise `ulimit -n`")
    return AttemptError("timed out" if "timed out" in text else "the connection failed")
