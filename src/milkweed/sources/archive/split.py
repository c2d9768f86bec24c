"""Joins the parts that `split` or `zip -s` has made of one archive."""

import re
from collections.abc import Iterator
from functools import cached_property
from itertools import accumulate

from milkweed.abi.layout import Status
from milkweed.abi.session import digest
from milkweed.abi.transfer_errors import TransferError
from milkweed.sources.archive.files import Format, format_in, head_of, is_same_content
from milkweed.sources.interface import File, Files

JOINED = "joined "  # begins the version of an archive that is in parts
COUNTER = re.compile(r"(?:\d+|[a-z]+)(?=[^/]*\Z)")
HEX_COUNTER = re.compile(r"[0-9a-f]{2,}\Z")  # of `split -x`
ZIP_PART = re.compile(r"(?<=\.z)\d\d+\Z")
WHOLE_NAME = re.compile(r"\.(tar|tgz|tbz2?|txz|tzst|gz|bz2|xz|zst|zip|sqsh|sqfs|squashfs)\Z", re.I)


class JoinedFiles:
    """Files in which the name of a split archive's first part stands for all of its parts."""

    def __init__(self, files: Files) -> None:
        self._files, self.names = files, files.names
        self._parts: dict[str, tuple[File, list[File]]] = {}

    @cached_property
    def _series(self) -> dict[str, list[str]]:
        """Returns each run of names whose counters follow one another, by its first name."""
        left, series = set(self.names()), {}
        for first in sorted(left, key=lambda name: (len(name), name)):
            # The parts of one archive differ in one counter alone: the last that fits.
            for counter in reversed(range(len(COUNTER.findall(first)))) if first in left else ():
                names = [first]
                while name := next((e for e in _next_names(names[-1], counter) if e in left), None):
                    names.append(name)
                if names[1:]:
                    series[first] = names
                    left.difference_update(names)
                    break
        return series

    def describe(self, name: str) -> File:
        first, series = self._files.describe(name), self._series.get(name, [])
        if not series or not self._are_parts(first, series):
            return first
        parts = list(map(self._files.describe, series))
        _, sizes, times, versions, contents = zip(*parts, strict=True)
        whole = File(name, sum(sizes), max(times), JOINED + digest(versions), digest(contents))
        self._parts[name] = whole, parts
        return whole

    def _are_parts(self, first: File, series: list[str]) -> bool:
        """Tells parts from numbered archives, of which a damaged one must not pass for a part."""
        if ZIP_PART.search(first.name):
            return True
        second, is_named_whole = self._files.describe(series[1]), WHOLE_NAME.search(first.name)
        if is_named_whole:  # most such series are spared any read by their sizes
            last = self._files.describe(series[-1])
            if not 0 < last.size < first.size or second.size not in (first.size, last.size):
                return False
        kind, next_head = format_in(head_of(self._files, first)), head_of(self._files, second)
        if not format_in(next_head):
            # Only a tar is read to its end, which shows whether the rest belongs to it.
            return bool(next_head) and not (
                is_named_whole and kind in (Format.ZIP, Format.SQUASHFS)
            )
        if kind != Format.TAR or is_named_whole:
            return False
        # A plain tar may have been cut just before a header, or inside a file of zeros.
        return not any(next_head) or any(self._files.read(first, first.size - 512, 512))

    def parts(self, file: File) -> list[File]:
        """Returns the files that make up an archive. Raises TransferError if they have changed."""
        if not file.version.startswith(JOINED):
            return [file]
        if file.name not in self._parts:
            self.describe(file.name)
        if not (found := self._parts.get(file.name)) or not is_same_content(found[0], file):
            raise TransferError(Status.CHANGED)
        return found[1]

    def read(self, file: File, start: int, size: int) -> bytes:
        parts, contents = self.parts(file), []
        for part, end in zip(parts, accumulate(part.size for part in parts), strict=True):
            if size and start < end:
                wanted = min(size, end - start)
                contents.append(self._files.read(part, start - end + part.size, wanted))
                start, size = start + wanted, size - wanted
        return b"".join(contents)


def _next_names(name: str, counter: int) -> Iterator[str]:
    """Yields the names that the following part could have, if that run of letters or digits counts."""
    if in_hex := HEX_COUNTER.search(name):
        following = f"{name[: in_hex.start()]}{int(in_hex[0], 16) + 1:0{len(in_hex[0])}x}"
        yield from (following, following + "00")
    for found in list(COUNTER.finditer(name))[counter:][:1]:
        first, last = "09" if found[0].isdigit() else "az"
        kept = found[0].rstrip(last)
        raised = kept[:-1] + chr(ord(kept[-1]) + 1) if kept else "1"
        raised += first * (len(found[0]) - len(kept))
        # Before it would run out of names, `split` makes its counter longer: yz, zaaa.
        for each in (raised, raised + 2 * first):
            yield name[: found.start()] + each + name[found.end() :]
    if ZIP_PART.search(name):
        yield ZIP_PART.sub("ip", name)
