"""Makes one archive's index. A tar must be read for that, so its content is dealt out on the way."""

from collections.abc import Callable, Sequence
from contextlib import closing

from milkweed.base.sizes import format_size
from milkweed.sources.archive import compression
from milkweed.sources.archive.files import ArchiveError, Format, format_of
from milkweed.sources.archive.index import Index, refuse_if_too_much, stretch_size
from milkweed.sources.archive.reader import SMALLEST_BLOCK, Reader, ReadingAhead, ReadRange
from milkweed.sources.archive.tar import has_more_after_its_end, list_tar
from milkweed.sources.archive.zip import list_zip
from milkweed.sources.interface import File, Files

FAR_APART = 256 << 20  # for seek points

Keeper = Callable[[int, bytes], bool]  # a node's spool: takes bytes from a start, if it has room


class _Dealer:
    """Gives each stretch to the next node in turn."""

    def __init__(self, stretch: int, keepers: Callable[[], Sequence[Keeper]]) -> None:
        self._stretch_size, self._keepers = stretch, keepers
        self._stretch = self._turn = 0
        self._full: set[Keeper] = set()
        self._keeper: Keeper | None = None
        self._start, self._block = 0, b""  # held back, since a stretch may begin in it

    def take(self, start: int, block: bytes) -> None:
        self.flush()
        if len(block) > SMALLEST_BLOCK:  # or it is only a header between large members
            self._start, self._block = start, block

    def note_file(self, start: int) -> None:
        if start // self._stretch_size != self._stretch:
            self._give(max(start - self._start, 0))
            self._stretch, self._keeper = start // self._stretch_size, None

    def flush(self) -> None:
        self._give(len(self._block))

    def _give(self, size: int) -> None:
        part, self._block = self._block[:size], self._block[size:]
        while part and (keeper := self._keeper or self._next_keeper()):
            if keeper(self._start, part):
                self._keeper = keeper
                break
            self._full.add(keeper)
            self._keeper = None
        self._start += len(part)

    def _next_keeper(self) -> Keeper | None:
        keepers = [keeper for keeper in self._keepers() if keeper not in self._full]
        self._turn += 1
        return keepers[self._turn % len(keepers)] if keepers else None


class Indexer:
    def __init__(self, files: Files, file: File, keepers: Callable[[], Sequence[Keeper]]) -> None:
        self._files, self._file = files, file
        self._dealer = _Dealer(stretch_size(file), keepers)
        self.done = 0  # of the archive's bytes

    def run(self) -> tuple[Index, bytes]:
        """Returns the seek points too. Raises ArchiveError or TransferError."""
        file, kind = self._file, format_of(self._files, self._file)
        if kind == Format.ZIP:
            return Index(kind.value, list_zip(file, self._read), []), b""
        with closing(ReadingAhead(self._read, file.size)) as read_packed:
            if kind == Format.TAR:
                return self._through(kind, Reader(read_packed, file.size, self._dealer.take)), b""
            try:
                return self._through_compressed(kind, read_packed)
            except EOFError:
                raise ArchiveError("is truncated: its compressed stream has no end") from None
            except compression.DAMAGE as error:
                raise ArchiveError(f"is damaged: {error}") from None

    def _read(self, start: int, size: int) -> bytes:
        content = self._files.read(self._file, start, size)
        self.done = max(self.done, start + size)
        return content

    def _through(self, kind: Format, reader: Reader) -> Index:
        index = Index(kind.value, list_tar(self._file, reader, self._dealer.note_file), [])
        self._dealer.flush()
        if has_more_after_its_end(reader):
            index.warnings.append(
                "goes on after tar's closing blocks. As tar does, milkweed leaves that out; if it "
                "is further archives, keep them as files of their own, and give a glob"
            )
        return index

    def _through_compressed(self, kind: Format, read_packed: ReadRange) -> tuple[Index, bytes]:
        with closing(compression.begin_pass(kind, read_packed, self._file.size)) as stream:
            index = self._through(
                kind, reader := Reader(stream.read_range, None, self._dealer.take)
            )
            while reader.read(1 << 20):  # the stream's checksum is at its end
                refuse_if_too_much(self._file, 0, reader.tell())
            if kind != Format.GZIP and (longest := stream.longest_stretch()) > FAR_APART:
                index.warnings.append(
                    f"can be unpacked only {format_size(longest)} at a time, and each miss may cost "
                    "that much: run `milkweed stage` first, or compress it with pzstd or gzip"
                )
            return index, stream.seek_points()
