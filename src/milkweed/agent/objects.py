"""Reads of S3, where the shim has no source to open when the cache says no."""

import fcntl
import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from milkweed import pump
from milkweed.agent.fills import Fills, Served
from milkweed.agent.reads import Reads
from milkweed.agent.supply import SOURCE
from milkweed.catalog.mapped import Catalog
from milkweed.errors import SourceError, TransferError
from milkweed.layout import Counter, Flag, Origin, Request, Status
from milkweed.settings import Dataset
from milkweed.sources import Source
from milkweed.sources.s3 import S3Source


@contextmanager
def _unless_the_bucket_failed() -> Iterator[None]:
    """Swallows the cache's own refusals. The bucket's have had their retries already."""
    try:
        yield
    except TransferError as error:
        if error.status == Status.CHANGED or isinstance(error, SourceError):
            raise
    except OSError:
        pass


class EitherSource:
    def __init__(self, catalog: Catalog, datasets: Sequence[Dataset], directories: Source) -> None:
        self._catalog, self._directories = catalog, directories
        self.buckets = S3Source(catalog.view, [dataset for dataset in datasets if dataset.url])

    def read(self, piece: int, to: int, offset: int = 0) -> int:
        source = self.buckets if self._catalog.is_in_a_bucket(piece) else self._directories
        return source.read(piece, to, offset)


class Objects:
    """Tries the cache as for a file, and then fetches a copy that is not kept, or counted."""

    def __init__(self, catalog: Catalog, source: EitherSource, fills: Fills, reads: Reads) -> None:
        self._catalog, self._source, self._fills = catalog, source.buckets, fills
        self._reads = reads

    def open(self, piece: int, after_silence: bool) -> Served:
        if self._catalog.is_whole_of_chunks(piece):
            return self._fills.from_disk(piece) or self._stand_in(piece)
        if self._is_cached(piece):
            with _unless_the_bucket_failed():
                return self._reads.open(piece, after_silence)
        with open(pump.checked(pump.create_transit()), "rb", buffering=0) as file:
            self._fills.supply.write(piece, SOURCE, file.fileno())
            copy = pump.finish_transit(self._catalog.view, piece, file.fileno())
            return Served(pump.checked(copy), Origin.SOURCE)

    def read(self, request: Request) -> Served:
        if self._is_cached(request.piece):
            with _unless_the_bucket_failed():
                return self._reads.read(request)
        with ExitStack() as on_failure:
            descriptor = pump.checked(pump.create_transit())
            on_failure.callback(os.close, descriptor)
            self._source.read_range(request.piece, request.offset, request.length, descriptor)
            on_failure.pop_all()
        pump.add_to_counter(self._catalog.view.session, Counter.BYTES_FROM_SOURCE, request.length)
        return Served(descriptor, Origin.SOURCE, starts_at=request.offset)

    def copy_whole(self, request: Request) -> Served:
        if making := self._reads.whole_copies.queue(request.piece):
            making.result()
        if served := self._fills.from_disk(request.piece):
            return served._replace(origin=Origin.SOURCE)
        raise TransferError(Status.REFUSED if making else Status.FULL)

    def _is_cached(self, piece: int) -> bool:
        return not self._catalog.flags_of(piece) & Flag.UNCACHED

    def _stand_in(self, piece: int) -> Served:
        """Open for writing only and sealed against it, so a read that the shim misses fails."""
        with open(os.memfd_create("milkweed", os.MFD_ALLOW_SEALING | os.MFD_CLOEXEC), "rb") as file:
            os.ftruncate(file.fileno(), self._catalog.size_of(piece))
            seals = fcntl.F_SEAL_WRITE | fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW
            descriptor = os.open(f"/proc/self/fd/{file.fileno()}", os.O_WRONLY)
            fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, seals)
        pump.seal_copy(self._catalog.view, piece, descriptor)
        os.fchmod(descriptor, stat.S_ISVTX)
        return Served(descriptor, Origin.SOURCE, status=Status.STREAM)
