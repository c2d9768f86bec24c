"""A dataset in an S3 bucket."""

import ctypes
import os
from collections.abc import Sequence

from milkweed import pump
from milkweed.errors import TransferError
from milkweed.layout import CHUNK_SIZE, PATH_SIZE, Status, View
from milkweed.settings import Dataset
from milkweed.sources.s3_download import Downloader, Version
from milkweed.threads import Workers

PARALLEL_RANGES = 16


class S3Source:
    def __init__(self, view: View, datasets: Sequence[Dataset]) -> None:
        self._view = view
        self._downloaders = {
            os.path.realpath(os.fsencode(dataset.path)) + b"/": Downloader(dataset.url)
            for dataset in datasets
            if dataset.url
        }
        self._workers = Workers(PARALLEL_RANGES)

    def read(self, piece: int, to: int, offset: int = 0) -> int:
        size = pump.size_of_piece(self._view, piece)
        self._download(piece, 0, size, to, offset)
        return pump.checksum_of_file(to, size, offset)

    def read_range(self, piece: int, start: int, size: int, to: int) -> None:
        """Write a part of the piece at the descriptor's start."""
        self._download(piece, start, size, to, 0)

    def _download(self, piece: int, start: int, size: int, to: int, offset: int) -> None:
        downloader, version = self._locate(piece)
        start += max(pump.part_of_piece(self._view, piece) - 1, 0) * CHUNK_SIZE
        if size <= CHUNK_SIZE:
            downloader.copy(version, start, size, to, offset)
            return
        failures: list[Exception] = []

        def copy(at: int) -> None:
            try:
                if not failures:  # or else each range would wait out its own retries
                    downloader.copy(
                        version, start + at, min(CHUNK_SIZE, size - at), to, offset + at
                    )
            except Exception as error:
                failures.append(error)

        self._workers.map(copy, range(0, size, CHUNK_SIZE))
        if failures:
            raise failures[0]

    def _locate(self, piece: int) -> tuple[Downloader, Version]:
        view = self._view
        index = view.pieces[piece].entry
        entry = view.entries[index]
        path = pump.path_of_entry(view, index, ctypes.create_string_buffer(PATH_SIZE)) or b""
        names = ctypes.addressof(view.names.contents)
        etag = ctypes.string_at(names + entry.name_at + entry.name_length + 1)
        for root, downloader in self._downloaders.items():
            if path.startswith(root):
                return downloader, Version(path[len(root) :].decode(), etag.decode(), entry.size)
        raise TransferError(Status.REFUSED)
