"""The protocol for the job's own changes: its states, and its rules. No I/O.

The promise: once a call that changes a dataset returns, no node serves what was there before.

A shim sends its agent a *note* before the call (native/shim/changes.c). The agent turns the note
into *marks* on catalog entries, and answers when every node either has those marks or is known to
have stopped using its cache. Shims use the cache only under a *lease* from their agent, and a *fence*
stops an agent from renewing it. A node may come at any time: one that has the catalog *admits* it.
changes.py, ties.py, lease.py, promises.py and fences.py carry this out.

An entry's marks, on each node:

    state              how it gets there                     reads go to   a shim's next change
    -----------------  ------------------------------------  ------------  --------------------
    none               the catalog                           the cache     sends a note
    ALTERED, GONE      a note here, or a peer's `Changed`    the source    sends a note
    ..._EVERYWHERE     every other node is told or fenced    the source    just goes ahead

Invariants that an edit must keep:
- Marks are only ever added, and the phase only rises. So a race between two writers of either is
  harmless, and neither needs a lock.
- The phase leaves STARTING before the agent reads the notes file. A shim that has written there looks
  at the phase again, and if it has moved on, tells the agent too. So no note is lost.
- No node gets a lease while another has early notes that it has not sent out.
- A node that admits another gives it its marks, and names it to every writer that comes later. So a
  change that is under way reaches the newcomer by one way or the other.
- A lease is counted from before the agent asked for promises or looked for fences, and a writer
  waits longer than a lease after its fence is in place. By then the other node has seen the fence or
  lost its lease.
"""

import ctypes
from collections.abc import Iterator
from enum import Enum, auto
from typing import TYPE_CHECKING, NamedTuple

from milkweed.abi import pump
from milkweed.abi.layout import NO_ENTRY, Change, Inode, Mark, Note, Phase, Session

if TYPE_CHECKING:
    from milkweed.catalog import Catalog


class Happening(Enum):
    CATALOG_MAPPED = auto()
    POOL_READY = auto()
    AGENT_FAILED = auto()  # this node will have none, but the others may go on
    NO_CATALOG = auto()  # no node can have one
    JOB_ENDED = auto()


# What is not listed leaves the phase as it is; a restarted agent, for one, finds it LIVE. A shim that
# cannot reach any agent fences all nodes, and then moves the phase to OVER itself.
PHASES: dict[Phase, dict[Happening, Phase]] = {
    Phase.STARTING: {  # reads wait a while, then use the source; notes go into a file
        Happening.CATALOG_MAPPED: Phase.INDEXED,
        Happening.AGENT_FAILED: Phase.BROKEN,
        Happening.NO_CATALOG: Phase.OVER,
        Happening.JOB_ENDED: Phase.OVER,
    },
    Phase.INDEXED: {  # reads as before; notes go to the agent
        Happening.POOL_READY: Phase.LIVE,
        Happening.AGENT_FAILED: Phase.BROKEN,
        Happening.JOB_ENDED: Phase.OVER,
    },
    Phase.LIVE: {  # reads use the cache while the lease runs; notes go to the agent
        Happening.AGENT_FAILED: Phase.BROKEN,
        Happening.JOB_ENDED: Phase.OVER,
    },
    Phase.BROKEN: {  # reads use the source; a change fences all nodes
        Happening.JOB_ENDED: Phase.OVER,
    },
    Phase.OVER: {},  # reads use the source; nobody needs to hear of a change
}

EVERYWHERE: dict[int, int] = {
    Mark.ALTERED: Mark.ALTERED_EVERYWHERE,
    Mark.GONE: Mark.GONE_EVERYWHERE,
}


def advance(session: Session, happening: Happening) -> None:
    """The only way in which Python changes the phase."""
    phase = Phase(session.phase)
    pump.enter_phase(session, PHASES[phase].get(happening, phase))


class ParsedNote(NamedTuple):
    """See `Note`. Each inode is its device, number and ctime."""

    change: int
    path: bytes
    file: tuple[int, int, int] = (0, 0, 0)
    directory: tuple[int, int, int] = (0, 0, 0)

    def __bytes__(self) -> bytes:
        note = Note(self.change, len(self.path) + 1, self.file, self.directory)
        return bytes(note) + self.path + b"\0"


def parse_notes(content: bytes) -> Iterator[ParsedNote]:
    at = 0
    while (start := at + ctypes.sizeof(Note)) <= len(content):
        note = Note.from_buffer_copy(content, at)
        at = start + note.path_size
        inodes = [(each.device, each.ino, each.ctime) for each in (note.file, note.directory)]
        yield ParsedNote(note.change, content[start:at].split(b"\0")[0], *inodes)


def marks_for(note: ParsedNote, catalog: "Catalog") -> Iterator[tuple[int, int]]:
    """Each entry that the change may make untrue, with its mark. The shim's `is_news` must agree.

    The inodes find a file that was reached by another way than the catalog's. The path finds one
    whose inode is not the catalog's: replaced from outside, or numbered differently on this node.
    """
    files = catalog.names_of_inode(Inode(*note.file))
    entry, parent = catalog.find(note.path) if note.path[:1] == b"/" else (NO_ENTRY, NO_ENTRY)
    if note.change == Change.ALTER:
        gone, altered = set(), {entry, *files}
    else:
        parents = catalog.names_of_inode(Inode(*note.directory), or_changed=True)
        name = note.path.rpartition(b"/")[2]
        gone = {entry, *(catalog.child(each, name) for each in parents)} - {NO_ENTRY}
        gone |= set(filter(catalog.is_directory, files))
        altered = {parent, *parents, *files}  # a file's other names see its link count change
    if note.change == Change.REMOVE and gone and all(map(catalog.has_children, gone)):
        return  # it will fail, as os.removedirs expects of the parents that it tries
    for each in gone:
        yield each, Mark.GONE
    for each in altered - gone - {NO_ENTRY}:
        if not catalog.is_bridge(each):
            yield each, Mark.ALTERED


def is_known_everywhere(marks: int, mark: int) -> bool:
    return bool(marks & (EVERYWHERE[mark] | Mark.GONE_EVERYWHERE))
