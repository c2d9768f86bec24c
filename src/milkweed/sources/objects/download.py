"""Downloads a range of one version of an object, however often the server has to be asked."""

import logging
import random
import threading
import time
from collections.abc import Iterator
from itertools import count

from milkweed.abi.transfer_errors import SourceError
from milkweed.sources.objects.client import ATTEMPTS, BucketError
from milkweed.sources.objects.clouds import connect
from milkweed.sources.objects.fetcher import AttemptError, Fetcher, Version

FIRST_PAUSE, LONGEST_PAUSE = 0.1, 10.0
DENIALS = 3  # a refusal is worth asking again only with fresh credentials
RECONNECT_SECONDS = 1.0
log = logging.getLogger(__name__)


class Downloader:
    def __init__(self, url: str) -> None:
        self._url = url
        self._lock = threading.Lock()
        self._fetcher: Fetcher | None = None
        self._attempts = ATTEMPTS
        self._tried_at, self._trouble = -RECONNECT_SECONDS, ""

    def blocks(self, version: Version, start: int, size: int) -> Iterator[memoryview]:
        """Yields a range. Raises TransferError."""
        done = denials = 0
        for attempt in count(1):
            if done == size:
                return
            try:
                if not (fetcher := self._fetcher or self._connect()):
                    raise AttemptError(self._trouble)
                for block in fetcher.blocks(version, start + done, size - done):
                    yield block
                    done += len(block)
            except AttemptError as failure:
                denials += failure.is_denial
                if attempt >= self._attempts or denials >= DENIALS:
                    log.error("cannot download %r from %s: %s", version.name, self._url, failure)
                    raise SourceError(str(failure)) from None
                log.info("asking again for %r: %s", version.name, failure)
                if failure.is_denial:
                    time.sleep(RECONNECT_SECONDS)
                    self._connect(afresh=True)
                else:
                    pause = min(FIRST_PAUSE * 2**attempt, LONGEST_PAUSE)
                    time.sleep(random.uniform(pause / 2, pause))

    def _connect(self, afresh: bool = False) -> Fetcher | None:
        """Returns a fetcher. Afresh, it reads the cloud's files again, whose keys may be new."""
        with self._lock:
            is_due = time.monotonic() - self._tried_at >= RECONNECT_SECONDS
            if is_due and (afresh or not self._fetcher):
                try:
                    client = connect(self._url, attempts=1)
                    self._attempts = client.attempts
                    self._fetcher = Fetcher(client)
                except BucketError as error:
                    self._trouble = str(error)
                self._tried_at = time.monotonic()
            return self._fetcher
