"""Notes of changes that no shim has seen, or that no agent has passed on."""

import ctypes
import os
import socket
from contextlib import suppress
from pathlib import Path

from milkweed.abi.layout import SILENCE_MS, Change, Op, Phase, Reply, Request, Status
from milkweed.abi.session import SessionDirectory
from milkweed.abi.settings import Settings
from milkweed.coherence.protocol import ParsedNote, parse_notes
from milkweed.errors import OUT_OF_ROOM


def announce_write(session: SessionDirectory, path: bytes, status: os.stat_result) -> None:
    """As the shim does before it writes a file, but without its last resorts."""
    note = bytes(ParsedNote(Change.ALTER, path, (status.st_dev, status.st_ino, status.st_ctime_ns)))
    with open(session.notes, "ab") as notes:
        notes.write(note)
    if session.state.phase in (Phase.INDEXED, Phase.LIVE):
        with socket.socket(socket.AF_UNIX) as agent:
            agent.settimeout(SILENCE_MS / 1000)
            agent.connect(str(session.path / "agent"))
            agent.sendall(bytes(Request(op=Op.CHANGE, length=len(note))) + note)
            while agent.recv(ctypes.sizeof(Reply)) == bytes(Reply(Status.WAIT)):
                pass


def fence_if_noted(session: SessionDirectory, settings: Settings) -> None:
    """For an agent that ends before it has sent out the early notes."""
    with suppress(OSError):
        roots = tuple(os.path.realpath(os.fsencode(each.path)) + b"/" for each in settings.datasets)
        notes = parse_notes(session.notes.read_bytes())
        if any((note.path + b"/").startswith(roots) for note in notes):
            fence_everyone(session)


def fence_everyone(session: SessionDirectory) -> bool:
    """Returns whether the fence is in place. It has its effect one lease later."""
    state = session.state
    state.fences_all = True
    try:
        with suppress(FileNotFoundError):
            os.rmdir(state.permit)
    except OSError:
        return False
    try:
        if state.fence:
            leave_sign(Path(os.fsdecode(state.fence)))
    except OSError as error:
        return error.errno in OUT_OF_ROOM  # nobody can make a permit there
    return True


def leave_sign(path: Path) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    path.touch(mode=0o600)
