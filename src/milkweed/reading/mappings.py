"""Has a huge file copied for as long as programs keep it mapped.

A program that maps the source also maps the file's *interest file*, an empty one in memory. So the
kernel can say whether any process still wants the copy. native/shim/mappings.c is the other side.
"""

import os
import threading
import time
from dataclasses import dataclass

from milkweed.abi import pump
from milkweed.base.threads import start_thread
from milkweed.catalog import Catalog
from milkweed.reading.whole_copies import WholeCopies

BRIEF_SECONDS = 0.5  # A mapping that ends sooner than this starts no copy.
LOOK_SECONDS = 0.1
# Some loaders map the file afresh for each batch. After so many maps, gaps this long are bridged.
HABIT_MAPS, HABIT_SECONDS = 4, 5.0


@dataclass
class _Mapped:
    interest: int
    first_at: float
    last_at: float = 0.0
    maps: int = 0
    is_wanted: bool = False

    def is_a_habit(self, now: float) -> bool:
        grace = min((self.last_at - self.first_at) / 2, HABIT_SECONDS)
        return self.maps >= HABIT_MAPS and now < self.last_at + grace


class Mappings:
    def __init__(self, catalog: Catalog, whole_copies: WholeCopies, most: int) -> None:
        self._catalog, self._whole_copies, self._most = catalog, whole_copies, most
        self._files: dict[int, _Mapped] = {}  # by whole piece
        self._lock = threading.Lock()
        self._is_watching = False

    def interest_file_for(self, piece: int) -> int | None:
        """Returns a descriptor of the interest file, to close; or None if too many files are mapped."""
        with self._lock:
            if piece not in self._files:
                if len(self._files) >= self._most:
                    return None
                with open(pump.checked(pump.create_nameless()), "rb", buffering=0) as file:
                    interest = pump.checked(pump.reopen(file.fileno()))
                self._files[piece] = _Mapped(interest, time.monotonic())
            if not self._is_watching:
                start_thread(self._watch)
                self._is_watching = True
            mapped = self._files[piece]
            mapped.last_at, mapped.maps = time.monotonic(), mapped.maps + 1
            return pump.checked(pump.reopen(mapped.interest))

    def _watch(self) -> None:
        while True:
            time.sleep(LOOK_SECONDS)
            for piece, mapped in list(self._files.items()):
                if not self._look_at(piece, mapped):
                    with self._lock:
                        mapped.is_wanted = False
                        os.close(self._files.pop(piece).interest)
            with self._lock:
                if not self._files:
                    self._is_watching = False
                    return

    def _look_at(self, piece: int, mapped: _Mapped) -> bool:
        """Starts the whole copy if it is wanted. Returns whether to look again."""
        with self._lock:
            now = time.monotonic()
            mapped.is_wanted = mapped.is_a_habit(now) or pump.is_open_elsewhere(mapped.interest)
        if self._whole_copies.is_done_with(piece):
            return False
        if not mapped.is_wanted:
            return now < mapped.last_at + HABIT_SECONDS
        if now < mapped.first_at + BRIEF_SECONDS:
            return True
        if not (has_room := self._whole_copies.start(piece, lambda: mapped.is_wanted)):
            self._catalog.stats.lacked_room_for = self._catalog.size_of(piece)
        return has_room
