"""Which files are a model's weights, and which of those belong together."""

import os
import re
import stat
import threading
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from milkweed.abi.layout import SMALL_FILE, Flag, Mark
from milkweed.catalog.mapped import Catalog

HEAD_SIZE = 4096
MOST_NAMES = 20_000  # Only so many links and large files are looked at. A model has far fewer.
MOST_HOPS = 8  # A chain of links is followed this far.

_WEIGHTS = re.compile(rb"\.(safetensors|gguf|pth?|ckpt|onnx|onnx[._]data)\Z", re.IGNORECASE)
# A file of torch.distributed.checkpoint starts as torch.save's do, but is mostly one rank's alone.
_NEVER_MAPPED = re.compile(
    rb"(\.(distcp|tar|t?gz|zst|xz|bz2|jsonl?|csv|parquet|mp4|mkv|avi|webm)|\.tfrecords?|-of-\d+)\Z",
    re.IGNORECASE,
)
# A dataset's shards are numbered in the same way, but have no such stem.
_SHARD = re.compile(
    rb"(.*(?:model|consolidated|weights).*|.*(?=-\d+-of-\d+\.gguf))"
    rb"-\d+(-of-\d+\.(?:safetensors|gguf|bin|pth?))\Z",
    re.IGNORECASE,
)
_HEAD = re.compile(
    rb""" .{4}\0{4}\{\s*"                                   # safetensors
        | GGUF
        | \x7fELF                                           # a library, which is mapped as they are
        | PK\x03\x04.{26}[^/]*/(data\.pkl|\.format_version)  # torch.save
        | \x80[\x02-\x05](\x95.{8})?\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19  # before 1.6
        | .{4}(TFL3|ET\d\d)                                  # LiteRT, ExecuTorch
    """,
    re.DOTALL | re.VERBOSE,
)


def is_weights_by_name(name: bytes) -> bool | None:
    """Returns whether the name is that of weights, or None if only the content can tell."""
    return True if _WEIGHTS.search(name) else False if _NEVER_MAPPED.search(name) else None


def is_weights_by_content(head: bytes) -> bool:
    return bool(_HEAD.match(head))


class Weights:
    """Knows weights by their whole pieces. Links count as names: a Hugging Face cache has no others."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._named: list[tuple[bytes, int]] = []
        self._groups: dict[int, list[int]] = {}
        self._entries_seen, self._lock = 0, threading.Lock()

    def by_name(self, piece: int) -> bool | None:
        is_weights = is_weights_by_name(self._catalog.name_of(self._catalog.entry_of(piece)))
        return True if is_weights is None and piece in self._shards else is_weights

    def later_shards(self, piece: int) -> list[int]:
        """Returns the model's other shards, from the next one round to the one before."""
        shards = self._shards.get(piece, [piece])
        return shards[shards.index(piece) + 1 :] + shards[: shards.index(piece)]

    @property
    def _shards(self) -> dict[int, list[int]]:
        """Returns, for each file that is named as weights, all the shards of its model in order."""
        with self._lock:
            if (count := len(self._catalog.entries)) > self._entries_seen:
                self._named += self._named_entries(range(self._entries_seen, count))
                self._groups, self._entries_seen = self._group(), count
            return self._groups

    def _group(self) -> dict[int, list[int]]:
        groups, marks = defaultdict[object, list[int]](list), self._catalog.marks
        self._named = [each for each in self._named if not marks[each[1]] & Mark.DISPLACED]
        for name, entry in sorted(self._named[-MOST_NAMES:]):
            if (piece := self._file_behind(entry)) is not None:
                shard, parent = _SHARD.match(name), self._catalog.view.entries[entry].parent
                groups[(parent, shard.groups()) if shard else entry].append(piece)
        return {piece: group for group in sorted(groups.values(), key=len) for piece in group}

    def _named_entries(self, added: range) -> Iterator[tuple[bytes, int]]:
        entries = self._catalog.entries[added.start : added.stop]
        is_link = entries["mode"] & 0o170000 == stat.S_IFLNK
        for chosen in (is_link, entries["size"] >= SMALL_FILE):
            for entry in (added.start + np.flatnonzero(chosen)[:MOST_NAMES]).tolist():
                name = self._catalog.name_of(entry)
                if _WEIGHTS.search(name) or (b"-of-" in name and _SHARD.match(name)):
                    yield name, entry

    def _file_behind(self, entry: int) -> int | None:
        catalog = self._catalog
        for _ in range(MOST_HOPS):
            it = catalog.view.entries[entry]
            if stat.S_ISREG(it.mode) and it.flags & Flag.KNOWN and it.size >= SMALL_FILE:
                return catalog.whole_piece(catalog.owner_of(entry))
            if not stat.S_ISLNK(it.mode):
                break
            target = os.path.join(catalog.path_of(it.parent), catalog.after_name(entry))
            if (found := catalog.find(os.path.normpath(target))) is None:
                break
            entry = found
        return None
