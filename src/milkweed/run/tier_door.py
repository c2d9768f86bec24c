"""A way into a tier that is mounted nowhere, for a rank that cannot look into the agent's process.

Shims reach such a tier by /proc/PID/fd, which is closed between sibling user namespaces, as with a
container for each rank. A rank's own `run` is never so far away, so it holds the directory too.
"""

import ctypes
import os
import socket
from contextlib import suppress

from milkweed.abi.layout import SILENCE_MS, Op, Reply, Request
from milkweed.abi.session import SessionDirectory


class TierDoor:
    def __init__(self, session: SessionDirectory) -> None:
        self._session, self._leads_to = session, b""
        # The command is told the number at its start, so each new tier takes this one's place.
        self._descriptor = os.open(os.devnull, os.O_PATH)

    def variables(self) -> dict[str, str]:
        with suppress(OSError):
            return {"MILKWEED_TIER": f"/proc/{os.readlink('/proc/self')}/fd/{self._descriptor}"}
        return {}

    def follow(self) -> None:
        """Fetches the tier's descriptor again if the agent is a new one, which has a new tier."""
        path = self._session.places.tiers[0].value
        if path == self._leads_to or not path.startswith(b"/proc/"):
            return
        with suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(SILENCE_MS / 1000)
            connection.connect(str(self._session.path / "agent"))
            connection.sendall(bytes(Request(op=Op.TIER)))
            for directory in socket.recv_fds(connection, ctypes.sizeof(Reply), 1)[1]:
                os.dup2(directory, self._descriptor, inheritable=False)
                os.close(directory)
                self._leads_to = path

    def shut(self) -> None:
        """Lets the tier's memory go. The number stays ours, since shims may still try it."""
        nothing = os.open(os.devnull, os.O_PATH)
        os.dup2(nothing, self._descriptor, inheritable=False)
        os.close(nothing)
