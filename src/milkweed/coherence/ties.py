"""What ties this node to the others with its catalog. It is kept in the session, for a restarted agent.

Each was admitted by another, so they make a tree, which a writer can follow to nodes that it has not
heard of.
"""

import threading
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import msgspec

from milkweed.base.files import publish
from milkweed.pool import Member


class _Kept(msgspec.Struct):
    neighbours: dict[int, Member] = {}  # who admitted this node, and whom it admitted
    fences: dict[str, list[int]] = {}  # that it has been told of, and the nodes that each stops
    earlier_fences: frozenset[str] = frozenset()  # that were there before the scan


class Ties:
    def __init__(self, path: Path) -> None:
        self._path, self._kept = path, _Kept()
        self._lock = threading.Lock()
        with suppress(FileNotFoundError):
            self._kept = msgspec.msgpack.decode(path.read_bytes(), type=_Kept)

    # Each table is replaced as a whole, so it can be read with no lock.

    @property
    def neighbours(self) -> list[Member]:
        return list(self._kept.neighbours.values())

    @property
    def fences(self) -> dict[str, list[int]]:
        return self._kept.fences

    @property
    def earlier_fences(self) -> frozenset[str]:
        return self._kept.earlier_fences

    def digest_of_fences(self) -> int:
        return zlib.crc32(ascii(sorted(self.fences)).encode())

    def begin(self, earlier_fences: frozenset[str]) -> None:
        with self._lock:
            self._keep(_Kept(earlier_fences=earlier_fences))

    def add_neighbour(self, member: Member) -> None:
        with self._lock:
            neighbours = self._kept.neighbours | {member.token: member}
            self._keep(msgspec.structs.replace(self._kept, neighbours=neighbours))

    def add_fences(self, fences: Mapping[str, list[int]]) -> None:
        with self._lock:
            if fences.keys() - self.fences.keys():
                self._keep(msgspec.structs.replace(self._kept, fences={**self.fences, **fences}))

    def _keep(self, kept: _Kept) -> None:
        self._kept = kept
        with suppress(OSError):  # an agent that has forgotten a fence is stopped by it
            publish(self._path, msgspec.msgpack.encode(kept))
