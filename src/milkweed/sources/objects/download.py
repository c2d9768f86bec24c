"""Downloads a range of one version of an object, however often the server has to be asked."""

import logging
import os
import random
import re
import threading
import time
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from obstore import exceptions
from obstore.store import S3Store

from milkweed.abi.layout import Status
from milkweed.abi.transfer_errors import SourceError, TransferError
from milkweed.sources.objects.client import (
    ATTEMPTS,
    CONNECT_SECONDS,
    READ_SECONDS,
    BucketError,
    Client,
)

if TYPE_CHECKING:
    from obstore import GetOptions
    from obstore.store import ClientConfig, S3Credential

FIRST_PAUSE, LONGEST_PAUSE = 0.1, 10.0
DENIALS = 3  # a refusal is worth asking again only with fresh credentials
RECONNECT_SECONDS = 1.0
BLOCK_SIZE = 256 << 10
log = logging.getLogger(__name__)


class Version(NamedTuple):
    """An object as it was listed."""

    name: str  # its key, less the dataset's prefix
    etag: str
    size: int


class Setback(Exception):
    """One attempt failed. The text is fit for a log, unlike the client's, which quotes requests."""

    def __init__(self, cause: str, is_denial: bool = False) -> None:
        super().__init__(cause)
        self.is_denial = is_denial


class Credentials:
    """Lends botocore's credentials to obstore for a moment at a time, so that renewals show."""

    refresh_threshold = timedelta(0)

    def __init__(self, client: Client) -> None:
        self._client = client

    def __call__(self) -> "S3Credential":
        current = self._client.credentials()
        return {
            "access_key_id": current.access_key,
            "secret_access_key": current.secret_key,
            "token": current.token,
            "expires_at": datetime.now(UTC) + timedelta(seconds=5),
        }


class Downloader:
    def __init__(self, url: str) -> None:
        self._url = url
        self._lock = threading.Lock()
        self._store: S3Store | None = None
        self._prefix, self._attempts = "", ATTEMPTS
        self._tried_at, self._trouble = -RECONNECT_SECONDS, ""

    def copy(self, version: Version, start: int, size: int, to: int, offset: int) -> None:
        """Raises TransferError if the source fails, and OSError if the writing does."""
        done = denials = 0
        for attempt in count(1):
            try:
                for block in self._blocks(version, start + done, size - done):
                    _write_fully(to, block, offset + done)
                    done += len(block)
                return
            except Setback as setback:
                denials += setback.is_denial
                if attempt >= self._attempts or denials >= DENIALS:
                    log.error("cannot download %r from %s: %s", version.name, self._url, setback)
                    raise SourceError(str(setback)) from None
                log.info("asking again for %r: %s", version.name, setback)
                if setback.is_denial:
                    time.sleep(RECONNECT_SECONDS)
                    self._connect(afresh=True)
                else:
                    pause = min(FIRST_PAUSE * 2**attempt, LONGEST_PAUSE)
                    time.sleep(random.uniform(pause / 2, pause))

    def _blocks(self, version: Version, start: int, size: int) -> Iterator[memoryview]:
        if not size:
            return
        if not (store := self._store or self._connect()):
            raise Setback(self._trouble)
        options: GetOptions = {"if_match": f'"{version.etag}"'} if version.etag else {}
        if size < version.size:
            options["range"] = (start, start + size)
        try:
            reply = store.get(self._prefix + version.name, options=options)
            # Some servers ignore If-Match.
            etag = (reply.meta["e_tag"] or version.etag).strip('"')
            if reply.meta["size"] != version.size or (version.etag and etag != version.etag):
                raise TransferError(Status.CHANGED)
            for block in [reply.bytes()] if size <= BLOCK_SIZE else reply.stream(BLOCK_SIZE):
                if (size := size - len(block)) < 0:
                    raise TransferError(Status.CHANGED)
                yield memoryview(block)
        except (exceptions.BaseError, OSError, ValueError) as error:
            raise _judge(error) from None
        if size:
            raise Setback("the answer was cut short")

    def _connect(self, afresh: bool = False) -> S3Store | None:
        """Afresh, it reads the AWS files again: another program may have renewed the keys there."""
        with self._lock:
            is_due = time.monotonic() - self._tried_at >= RECONNECT_SECONDS
            if is_due and (afresh or not self._store):
                try:
                    client = Client(self._url, attempts=1)
                    self._prefix, self._attempts = client.prefix, client.attempts
                    self._store = _open_store(client)
                except (BucketError, OSError) as error:
                    self._trouble = str(error)
                self._tried_at = time.monotonic()
            return self._store


def _open_store(client: Client) -> S3Store:
    client.page(client.prefix, size=1)  # follows any redirection to the bucket's region
    assert client.address
    options: ClientConfig = {
        "allow_http": client.address.url.startswith("http:"),
        "connect_timeout": timedelta(seconds=CONNECT_SECONDS),
        "read_timeout": timedelta(seconds=READ_SECONDS),
        "timeout": timedelta(minutes=10),
    }
    if client.ca_bundle:
        options["root_certificate"] = Path(client.ca_bundle).read_bytes()
    return S3Store(
        client.bucket,
        endpoint=client.address.url,
        aws_endpoint_url_s3=client.address.url,  # or else the variable of this name would win
        virtual_hosted_style_request=True,  # which only means that the URL names the bucket
        region=client.address.region,
        skip_signature=client.is_anonymous,
        credential_provider=None if client.is_anonymous else Credentials(client),
        client_options=options,
        retry_config={"max_retries": 0},
    )


def _judge(error: Exception) -> Exception:
    """Only the server's own word that the key is gone counts: a gateway's 404 does not."""
    text = str(error)
    code = found[1] if (found := re.search(r"<Code>(\w+)</Code>", text)) else ""
    status = found[1] if (found := re.search(r"status code: (\d{3})", text)) else ""
    if isinstance(error, exceptions.PreconditionError) or code in ("NoSuchKey", "InvalidRange"):
        return TransferError(Status.CHANGED)
    if status:
        is_denial = status in ("400", "401", "403") and code != "RequestTimeout"
        return Setback(f"HTTP {status} {code}".strip(), is_denial)
    if renewal := re.search(r"cannot renew the credentials \(\w+\)", text):
        return Setback(renewal[0])
    return Setback("timed out" if "timed out" in text else "the connection failed")


def _write_fully(descriptor: int, block: memoryview, offset: int) -> None:
    while block:
        written = os.pwrite(descriptor, block, offset)
        block, offset = block[written:], offset + written
