"""Makes one archive's index. A tar must be read for that, so its content is dealt out on the way."""

from collections.abc import Callable, Sequence
from contextlib import closing
from itertools import pairwise

from milkweed.base.sizes import format_size
from milkweed.sources.archive import compression
from milkweed.sources.archive.files import ArchiveError, Format, format_of
from milkweed.sources.archive.index import Index, refuse_if_too_much, section_size
from milkweed.sources.archive.reader import SMALLEST_BLOCK, Reader, ReadingAhead, ReadRange
from milkweed.sources.archive.split import JoinedFiles
from milkweed.sources.archive.squashfs import list_squashfs
from milkweed.sources.archive.tar import has_more_after_its_end, list_tar
from milkweed.sources.archive.zip import list_zip
from milkweed.sources.interface import File

FAR_APART = 256 << 20  # for seek points

Receiver = Callable[[int, bytes], bool]  # a node's spool: takes bytes from a start, if it has room


class _Dealer:
    """Gives each section to the next node in turn."""

    def __init__(self, section: int, receivers: Callable[[], Sequence[Receiver]]) -> None:
        self._section_size, self._receivers = section, receivers
        self._section = self._turn = 0
        self._full: set[Receiver] = set()
        self._receiver: Receiver | None = None
        self._start, self._block = 0, b""  # it is held back, since a section may begin in it

    def take(self, start: int, block: bytes) -> None:
        self.flush()
        if len(block) > SMALLEST_BLOCK:  # a smaller one is only a header between large members
            self._start, self._block = start, block

    def note_file(self, start: int) -> None:
        if start // self._section_size != self._section:
            self._give(max(start - self._start, 0))
            self._section, self._receiver = start // self._section_size, None

    def flush(self) -> None:
        self._give(len(self._block))

    def _give(self, size: int) -> None:
        part, self._block = self._block[:size], self._block[size:]
        while part and (receiver := self._receiver or self._next_receiver()):
            if receiver(self._start, part):
                self._receiver = receiver
                break
            self._full.add(receiver)
            self._receiver = None
        self._start += len(part)

    def _next_receiver(self) -> Receiver | None:
        receivers = [receiver for receiver in self._receivers() if receiver not in self._full]
        self._turn += 1
        return receivers[self._turn % len(receivers)] if receivers else None


class Indexer:
    def __init__(
        self, files: JoinedFiles, file: File, receivers: Callable[[], Sequence[Receiver]]
    ) -> None:
        self._files, self._file = files, file
        self._dealer = _Dealer(section_size(file), receivers)
        self._part_sizes: list[int] = []
        self.done = 0  # of the archive's bytes

    def run(self) -> tuple[Index, bytes]:
        """Returns the index and the seek points. Raises ArchiveError or TransferError."""
        file, kind = self._file, format_of(self._files, self._file)
        self._part_sizes = sizes = [part.size for part in self._files.parts(file)]
        if kind == Format.ZIP:
            return Index(kind.value, list_zip(file, self._read, sizes), []), b""
        if kind == Format.SQUASHFS:
            return Index(kind.value, list_squashfs(file, self._read), []), b""
        # No checksum would show that a plain tar lacks something. `split -n` leaves a remainder.
        if kind == Format.TAR and sizes[1:] and min(sizes[:-1]) < max(sizes) - len(sizes):
            raise ArchiveError("is in parts of different sizes, so one of them may be incomplete")
        with closing(ReadingAhead(self._read, file.size)) as read_packed:
            if kind == Format.TAR:
                return self._through(kind, Reader(read_packed, file.size, self._dealer.take)), b""
            with compression.refusing_damage():
                return self._through_compressed(kind, read_packed)

    def _read(self, start: int, size: int) -> bytes:
        content = self._files.read(self._file, start, size)
        self.done = max(self.done, start + size)
        return content

    def _through(self, kind: Format, reader: Reader) -> Index:
        index = Index(kind.value, list_tar(self._file, reader, self._dealer.note_file), [])
        self._dealer.flush()
        if has_more_after_its_end(reader):
            if len(self._part_sizes) > 1:
                raise ArchiveError(
                    "is followed by a file that is neither a part of it nor an archive"
                )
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
            starts = stream.group_starts() if isinstance(stream, compression.Frames) else []
            longest = max((b - a for a, b in pairwise([*starts, reader.tell()])), default=0)
            if longest > FAR_APART:
                index.warnings.append(
                    f"can be unpacked only {format_size(longest)} at a time, and a member that finds "
                    "no room in the cache costs that much at each read: pzstd and gzip do better"
                )
            return index, stream.seek_points()
