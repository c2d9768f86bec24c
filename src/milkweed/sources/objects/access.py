"""Finds out, before the job starts, whether the prefix can be listed and its objects read."""

import time
from itertools import islice

from milkweed.base.console import say
from milkweed.errors import UsageError
from milkweed.sources.objects.client import BucketError, Client, Object
from milkweed.sources.objects.clouds import connect
from milkweed.sources.objects.fetcher import AttemptError, Fetcher, UnfitAnswerError, Version
from milkweed.sources.objects.files import ObjectFiles

ATTEMPTS = 4
PAUSE = 0.2
MOST_PAGES = 10  # searched for an object with content


def check_access(url: str) -> bool:
    """Returns whether it is no prefix, but names objects, which may be archives."""
    names_objects = _check(client := connect(url, ATTEMPTS))
    if client.caveat:
        say(client.caveat)
    return names_objects


def _check(client: Client) -> bool:
    url, pages, is_empty = client.url, 0, True
    for page in islice(client.first_objects(), MOST_PAGES):
        is_empty, pages = is_empty and not page, pages + 1
        if objects := [each for each in page if each.size]:
            _read_any(client, objects)
            return False
    if not is_empty or pages == MOST_PAGES:
        return False
    if not client.prefix or not ObjectFiles(url).names():
        raise UsageError(f"{url}: there are no objects there")
    return True


def _read_any(client: Client, objects: list[Object]) -> None:
    """Reads a byte of one object. It tries several, since one may be locked away or archived."""
    fetcher = Fetcher(client)
    objects = [each for each in objects if each.size > 1] or objects  # to try a range too
    for attempt in range(ATTEMPTS):
        chosen = objects[attempt * (len(objects) - 1) // (ATTEMPTS - 1)]
        name = chosen.key.removeprefix(client.prefix)
        try:
            return fetcher.touch(Version(name, chosen.etag, chosen.size, chosen.modified))
        except AttemptError as failure:
            may_have_changed = isinstance(failure, UnfitAnswerError) and failure.suggests_change
            if may_have_changed and client.find(chosen.key) != chosen:
                return None  # the object has changed, so the store was right
            cause = str(failure)
            time.sleep(0 if failure.is_denial else PAUSE * attempt)
    raise BucketError(f"{client.url} can be listed, but not read: {cause}, for {chosen.key!r}")
