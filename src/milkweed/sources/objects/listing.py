"""Lists everything below a prefix, many pages at a time.

S3 hands out a listing's pages one after the other. So the work is split: by directory near the top,
and by ranges of keys wherever a listing goes on while threads are idle.
"""

import os
import queue
from collections.abc import Iterator
from concurrent.futures import Future
from itertools import pairwise
from typing import NamedTuple

from milkweed.base.threads import Workers
from milkweed.sources.objects.client import CONNECTIONS, Client, Object, Page

MOST_CUTS = 16
MOST_DIRECTORIES = 64  # beyond this, a request for each may cost more than their keys do
DEEPEST_SPLIT = 4  # levels of directories


class Stretch(NamedTuple):
    """The keys below `prefix` that sort after `after`, up to and including `last`."""

    prefix: str
    depth: int
    recursive: bool
    after: str = ""
    last: str | None = None
    token: str | None = None


def list_objects(client: Client) -> Iterator[list[Object]]:
    """Each object once, in no particular order."""
    workers = Workers(CONNECTIONS)
    finished: queue.SimpleQueue[tuple[Stretch, Future[Page]]] = queue.SimpleQueue()
    under_way, is_wanted = 0, True
    cut_stems: set[str] = set()

    def fetch(stretch: Stretch) -> Page:
        if not is_wanted:
            return Page([], [], None)
        prefix, _, recursive, after, _, token = stretch
        return client.page(prefix, recursive=recursive, after=after, token=token)

    def start(stretch: Stretch) -> None:
        nonlocal under_way
        under_way += 1
        workers.submit(fetch, stretch).add_done_callback(lambda page: finished.put((stretch, page)))

    start(Stretch(client.prefix, 0, recursive=False))
    try:
        while under_way:
            stretch, outcome = finished.get()
            under_way -= 1
            page = _within(stretch, outcome.result())
            if len(page.prefixes) > MOST_DIRECTORIES and not (stretch.token or stretch.after):
                cuts = page.prefixes[:: len(page.prefixes) // MOST_CUTS][1:]
                for after, last in pairwise(["", *cuts, None]):
                    start(stretch._replace(recursive=True, after=after or "", last=last))
                continue
            is_busy = under_way + len(page.prefixes) >= CONNECTIONS // 4
            for prefix in page.prefixes:
                depth = stretch.depth + 1
                start(Stretch(prefix, depth, recursive=is_busy or depth >= DEEPEST_SPLIT))
            if page.token:
                cuts = [] if is_busy else _cuts(stretch, page, cut_stems)
                ends = [*cuts, stretch.last]
                start(stretch._replace(token=page.token, last=ends[0]))
                for after, last in zip(cuts, ends[1:], strict=True):
                    start(stretch._replace(after=after, last=last, token=None))
            yield page.objects
    finally:
        is_wanted = False
        workers.close()


def _within(stretch: Stretch, page: Page) -> Page:
    if (last := stretch.last) is None:
        return page
    objects = [each for each in page.objects if each.key <= last]
    prefixes = [prefix for prefix in page.prefixes if prefix <= last]
    is_whole = len(objects) + len(prefixes) == len(page.objects) + len(page.prefixes)
    return Page(objects, prefixes, page.token if is_whole else None)


def _cuts(stretch: Stretch, page: Page, cut_stems: set[str]) -> list[str]:
    """Guesses where later keys lie: after img_000000 to img_000999, at img_01, img_02 and so on.

    A bad guess costs a request, never a key. Two places to the left of the first character that
    varies within a page, each range is long enough for its overshoot to matter little.
    """
    keys = sorted([each.key for each in page.objects] + page.prefixes)
    if len(keys) < 2:
        return []
    varies_at = len(os.path.commonprefix(keys))  # noqa: RUF071 (characters are what we mean)
    alphabet = sorted({letter for key in keys for letter in key[varies_at:][:3]} - {"/"})
    at = max(varies_at - 2, len(stretch.prefix))
    while at < varies_at and keys[-1][at] not in alphabet:
        at += 1
    stem = keys[-1][:at]
    if stem in cut_stems:
        return []
    cut_stems.add(stem)
    cuts = [stem + letter for letter in alphabet if letter.isascii() and letter.isalnum()]
    cuts = [cut for cut in cuts if cut > keys[-1] and (not stretch.last or cut < stretch.last)]
    return cuts[:: len(cuts) // MOST_CUTS + 1]
