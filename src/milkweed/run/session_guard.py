"""Watches over the session for as long as the command runs, whatever becomes of the agent.

It puts the directory back if something wipes it.
"""

import os
import select
import socket
import struct
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from milkweed.abi.layout import Unseen
from milkweed.abi.session import SessionDirectory

LOOK_MS = 200
# Restoring is tried this often, since whatever wipes the directory may still be at work.
MOST_FAILURES = 5
CREDENTIALS = struct.Struct("iII")


class SessionGuard:
    def __init__(self, session: SessionDirectory, on_loss: Callable[[], None]) -> None:
        """Create it with signals blocked, for its thread's sake."""
        self._session, self._state, self._on_loss = session, session.state, on_loss
        self._listener: socket.socket | None = None
        self._calls = select.poll()
        self._lock = threading.Lock()
        self._is_stopped = self._was_wiped = False
        session.hold_files()
        self._listen()
        threading.Thread(target=self._watch, daemon=True).start()

    def stop(self) -> None:
        with self._lock:
            self._is_stopped = True

    def restore(self) -> bool:
        with self._lock:
            return self._is_stopped or self._session.restore()

    def _listen(self) -> None:
        """Listens for the shim's have_session_restored, if no other rank does."""
        with suppress(OSError), socket.socket(socket.AF_UNIX) as listener:
            listener.bind(b"\0" + bytes(self._session.path))
            listener.listen(4096)
            self._listener = socket.socket(fileno=listener.detach())
            self._calls.register(self._listener, select.POLLIN)

    def _watch(self) -> None:
        failures = 0
        while not self._is_stopped:
            is_called = bool(self._calls.poll(LOOK_MS))
            if failures < MOST_FAILURES and not self._state.status.closed:
                failures = 0 if self._look() else failures + 1
                if failures == MOST_FAILURES:
                    self._on_loss()
            if is_called:
                self._answer()
            elif not self._listener:
                self._listen()
        if self._listener:
            self._listener.close()

    def _look(self) -> bool:
        with self._lock:
            if self._is_stopped:
                return True
            self._was_wiped |= not self._session.is_in_place()
            if self._was_wiped and not self._session.restore():
                return False
            self._session.hold_files()
            return True

    def _answer(self) -> None:
        """Hangs up. A caller that has missed a session which was there has another /dev/shm."""
        assert self._listener
        with suppress(OSError), self._listener.accept()[0] as call:
            peer = call.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, CREDENTIALS.size)
            pid, uid, _ = CREDENTIALS.unpack(peer)
            example = self._state.stats.unseen[Unseen.NO_SESSION]
            if self._was_wiped or example.taken or uid != os.geteuid():
                return
            if bytes(self._session.path / "session") not in Path(f"/proc/{pid}/maps").read_bytes():
                program = Path(f"/proc/{pid}/cmdline").read_bytes().partition(b"\0")[0]
                example.path, example.taken = program[: type(example).path.size - 1], 1
