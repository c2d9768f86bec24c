"""Lists everything below an S3 prefix, many pages at a time, whatever the order of its keys.

S3 hands out a listing's pages one after the other. So the work is split: by directory near the top,
and wherever a listing goes on while threads are idle, by further cursors that start later in it.

No key is lost, because names are never compared to decide where a cursor ends:
- One cursor of each listing starts at its beginning.
- A cursor stops only at the listing's end, or when its page ends in a name that another cursor has
  had already. What follows that name is then the other's to fetch.
So the first name is seen, and so is the successor of each name seen. Where a further cursor starts
is a guess, and a bad one costs a request.
"""

import os
import queue
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from milkweed.base.threads import Workers
from milkweed.sources.objects.client import CONNECTIONS, Object

MOST_CUTS = 16
MOST_DIRECTORIES = 64  # beyond this, a request for each may cost more than their keys do
DEEPEST_SPLIT = 4  # levels of directories


class Page(NamedTuple):
    objects: list[Object]
    prefixes: list[str]
    token: str | None  # for the next page


class Pager(Protocol):
    prefix: str

    def page(self, prefix: str, *, recursive: bool, after: str, token: str | None) -> Page: ...


@dataclass
class Listing:
    prefix: str
    depth: int
    recursive: bool
    first_seen_by: dict[str, "Cursor"] = field(default_factory=dict)
    cut_stems: set[str] = field(default_factory=set)
    under_way: int = 0  # requests


@dataclass(eq=False)
class Cursor:
    listing: Listing
    after: str = ""
    next_cut: str | None = None  # its own part of the listing is not cut beyond this
    token: str | None = None


def list_objects(client: Pager) -> Iterator[list[Object]]:
    """Yields each object once, in no particular order."""
    workers = Workers(CONNECTIONS)
    finished: queue.SimpleQueue[tuple[Cursor, Future[Page]]] = queue.SimpleQueue()
    under_way, is_wanted = 0, True

    def fetch(cursor: Cursor) -> Page:
        if not is_wanted:
            return Page([], [], None)
        prefix, recursive = cursor.listing.prefix, cursor.listing.recursive
        return client.page(prefix, recursive=recursive, after=cursor.after, token=cursor.token)

    def start(cursor: Cursor) -> None:
        nonlocal under_way
        under_way += 1
        cursor.listing.under_way += 1
        workers.submit(fetch, cursor).add_done_callback(lambda page: finished.put((cursor, page)))

    start(Cursor(Listing(client.prefix, 0, recursive=False)))
    try:
        while under_way:
            cursor, outcome = finished.get()
            under_way -= 1
            cursor.listing.under_way -= 1
            objects, cursors = _advance(cursor, outcome.result(), under_way)
            for each in cursors:
                start(each)
            if not cursor.listing.under_way:  # a circle of references would keep its names for long
                cursor.listing.first_seen_by.clear()
            yield objects
    finally:
        is_wanted = False
        workers.close()


def _advance(cursor: Cursor, page: Page, under_way: int) -> tuple[list[Object], list[Cursor]]:
    """Returns the page's new objects, and the cursors to go on with."""
    listing, seen = cursor.listing, cursor.listing.first_seen_by
    if len(page.prefixes) > MOST_DIRECTORIES and not (seen or listing.recursive):
        whole = Cursor(Listing(listing.prefix, listing.depth, recursive=True))
        cuts = page.prefixes[:: len(page.prefixes) // MOST_CUTS][1:]
        return [], [whole, *_cut(whole, cuts if _is_sorted(page) else [])]

    objects = [each for each in page.objects if _claim(cursor, each.key)]
    prefixes = [prefix for prefix in page.prefixes if _claim(cursor, prefix)]
    is_busy = under_way + len(prefixes) >= CONNECTIONS // 4
    depth = listing.depth + 1
    cursors = [Cursor(Listing(each, depth, is_busy or depth >= DEEPEST_SPLIT)) for each in prefixes]
    # Objects and prefixes come apart, so either's last may be the page's.
    ends = [each.key for each in page.objects[-1:]] + page.prefixes[-1:]
    if page.token and (not ends or any(seen[name] is cursor for name in ends)):
        cursor.token = page.token
        cuts = _guess_cuts(cursor, page) if _is_sorted(page) and not is_busy else []
        cursors += [cursor, *_cut(cursor, cuts)]
    return objects, cursors


def _claim(cursor: Cursor, name: str) -> bool:
    seen = cursor.listing.first_seen_by
    is_new = name not in seen
    seen.setdefault(name, cursor)
    return is_new


def _is_sorted(page: Page) -> bool:
    """Returns whether it is in byte order, without which StartAfter might mean something else."""
    keys = [each.key for each in page.objects]
    return keys == sorted(keys) and page.prefixes == sorted(page.prefixes)


def _cut(cursor: Cursor, cuts: list[str]) -> list[Cursor]:
    cursor.next_cut, *ends = [*cuts, cursor.next_cut]
    return [Cursor(cursor.listing, cut, end) for cut, end in zip(cuts, ends, strict=True)]


def _guess_cuts(cursor: Cursor, page: Page) -> list[str]:
    """Returns where later keys may lie: after img_000000 to img_000999, at img_01, img_02 and so on.

    Two places to the left of the first character that varies within a page, each part is long
    enough for its overshoot to matter little.
    """
    keys = sorted([each.key for each in page.objects] + page.prefixes)
    if len(keys) < 2:
        return []
    varies_at = len(os.path.commonprefix(keys))  # noqa: RUF071 (characters are what we mean)
    alphabet = sorted({letter for key in keys for letter in key[varies_at:][:3]} - {"/"})
    at = max(varies_at - 2, len(cursor.listing.prefix))
    while at < varies_at and keys[-1][at] not in alphabet:
        at += 1
    stem = keys[-1][:at]
    if stem in cursor.listing.cut_stems:
        return []
    cursor.listing.cut_stems.add(stem)
    cuts = [stem + letter for letter in alphabet if letter.isascii() and letter.isalnum()]
    cuts = [cut for cut in cuts if cut > keys[-1]]
    cuts = [cut for cut in cuts if not cursor.next_cut or cut < cursor.next_cut]
    return cuts[:: len(cuts) // MOST_CUTS + 1]
