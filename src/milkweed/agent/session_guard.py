"""Puts the session's directory back if something wipes it: at once when a shim asks, and else soon."""

import select
import socket
from collections.abc import Callable
from contextlib import suppress

from milkweed.abi.session import SessionDirectory
from milkweed.base.threads import start_thread

LOOK_SECONDS = 1.0
MOST_FAILURES = 3  # whatever wipes it may still be at work


class SessionGuard:
    def __init__(self, session: SessionDirectory, on_loss: Callable[[], None]) -> None:
        self._session, self._on_loss = session, on_loss
        session.hold_files()
        self._listener: socket.socket | None = None
        self._calls = select.poll()
        with suppress(OSError):  # have_session_restored in the shim calls this
            name = b"\0" + bytes(session.path)
            self._listener = listener = socket.socket(socket.AF_UNIX)
            listener.bind(name)
            listener.listen(4096)
            self._calls.register(listener, select.POLLIN)
        start_thread(self._watch)

    def _watch(self) -> None:
        failures, was_in_place = 0, True
        while failures < MOST_FAILURES:
            is_called = self._calls.poll(LOOK_SECONDS * 1000)
            if self._session.state.closed:
                break
            if is_called or not was_in_place:
                failures = 0 if self._session.restore() else failures + 1
            was_in_place = self._session.is_in_place()
            if is_called and self._listener:
                with suppress(OSError):
                    self._listener.accept()[0].close()
        if self._listener:
            self._listener.close()
        if failures >= MOST_FAILURES:
            self._on_loss()
