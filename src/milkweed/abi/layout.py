"""Every structure and number that Python and C both read. The build writes layout.h from this.

Some outlive a job. Changing `CopyName` or `Record` needs a new `STORE_FORMAT`, and changing what is in
a catalog a new `CATALOG_FORMAT`.
"""

import ctypes as c
from enum import IntEnum

LAYOUT_VERSION = 11
CATALOG_FORMAT = 1
STORE_FORMAT = 2

NO_ENTRY = 0xFFFF_FFFF
MAX_PEERS = 0xFFFF  # that one node can tell apart at a time
COPY_NAME_SIZE = 36  # a slash, a digit, a slash, 32 digits and a NUL
TAG_SHIFT = 6  # an entry's tag is its hash without these low bits; no two known entries share one
KEY_SHIFT = 24  # a unit's key has its name above this many bits, and its version in them
MAX_TIERS = 8
MAX_DEVICES = 1024
VIRTUAL_DEVICE = MAX_DEVICES - 1  # of entries that are on no file system, such as a bucket's
PATH_SIZE = 4096
LONGEST_NAME = 255
ROOTS_SIZE = 1 << 16
MOST_NAMES = 8  # for one inode, besides hard links: it has one for each mount that shows it
GRANTS = 4096
SIGHTS = 4096  # libraries and mapped files that a node can tell apart, to count each once
COUNTER_STRIPES = 32  # so that loaders on different cores do not share a cache line

SMALL_FILE = 1 << 20  # below this, files are grouped into units; from here on they are shards
CHUNK_SIZE = 4 << 20
CHECKED_BLOCK = 64 << 10  # a range is tested in whole blocks of this size
LEAST_CHECKPOINT = 16 << 20  # smaller files that the job has written are left to the source
WINDOW_SAMPLE = 16  # one piece in this many always tries the window, to see if it pays
PEER_SHIFT = 16
# Under the auditor, glibc sets static thread-local storage aside for this many of the loader's
# namespaces. That is enough for jemalloc, and leaves two of the sixteen to auditors.
AUDITED_NAMESPACES = 14
AUDITOR_WORKS = 42  # the exit status of a program that was started to ask
MAX_MESSAGE = 8 << 20
LINK_KEY_SIZE = 16

DISK_BLOCK = 4096
BOOKKEEPING = 128  # a directory entry and a ledger record; only small copies make it matter
UNVERIFIED = 0x80  # in `View.copy_tiers`: an earlier job made the copy, and we have yet to check it

FIRST_ACCESS_MS = 10_000
SILENCE_MS = 3_000  # a busy agent says so twice a second, so this much silence means a lost one
STALL_MS = 8_000  # a single call on the source that takes longer shows a sick mount
RESTORE_MS = 600_000  # on top of that, for a read that brings a file back from an archive
STALE_ACCESS_S = 7 * 86400  # a used file whose access time is older is read at the source
LEASE_MS = 4_000
FENCE_MS = LEASE_MS + 1_000  # after this, whoever has not seen a fence has lost their lease


class Phase(IntEnum):
    """A session only ever moves down this list. coherence/protocol.py says when."""

    STARTING = 0  # no catalog yet; changes are written down for later
    INDEXED = 1  # changes go to the agent; reads still go to the source
    LIVE = 2
    BROKEN = 3  # there will be no agent; a change must fence the other nodes
    OVER = 4  # nobody uses a cache any more, so nobody needs to hear of changes


class Root(IntEnum):
    REAL = 1
    VIRTUAL = 2  # its files exist only through milkweed, so a read has nothing to fall back on


class Flag(IntEnum):
    """Bits of `Entry.flags`."""

    KNOWN = 1  # has attributes; without this an entry is only a name in a listing
    LISTED = 2  # a directory whose children are complete, adjacent, and in the source's order
    BRIDGE = 4  # a directory that is only on the way to a dataset
    ALIAS = 8  # a hard link; `link` is the entry that owns the pieces
    HUGE = 16  # its pieces are its chunks, followed by one for a whole copy
    FRESH = 32  # changed within a clock tick of the scan, so its copy must not outlive the job
    DOT = 64  # "." or ".."
    UNCACHED = (
        128  # a database that somebody may be writing, or a virtual file that is filtered out
    )


class Mark(IntEnum):
    """Bits of the `marks` table: how an entry differs from the catalog."""

    ALTERED = 1  # its content, attributes or listing
    GONE = 2  # the name may lead elsewhere
    ALTERED_EVERYWHERE = 4  # every node knows
    GONE_EVERYWHERE = 8


class Shortcut(IntEnum):
    """The plan for a unit's small files, published so that C can follow it without asking."""

    PEER_TO_TIER = 1
    PEER_TO_NAMELESS = 2
    POOL_FULL = 3  # open the source
    STEP_ASIDE = 4  # the same
    UNIT_TO_TIER = 5  # as PEER_TO_TIER, and then once for all else that the peer has ready
    SOURCE_TO_TIER = 6  # while the unit is pinned here; for the job's other nodes too
    LEAVE_IN_MEMORY = 7  # open the source


class Change(IntEnum):
    ALTER = 1  # the content or attributes of what the name leads to
    REPLACE = 2  # the name appears, or comes to lead elsewhere
    REMOVE = 3  # the same, by a call that fails on a directory unless it is empty


class Op(IntEnum):
    OPEN = 1  # shim to agent: a descriptor for a whole file
    READ = 2  # shim to agent: a descriptor that holds a range
    COPY_WHOLE = 3  # shim to agent: this streamed file is read in ways that we cannot serve
    MAP = 4  # shim to agent: this streamed file is being mapped
    CHANGE = 5  # shim to agent, followed by a Note
    CHECKPOINT = (
        6  # shim to agent, followed by a Note with the path of a file that the catalog lacks
    )
    FETCH = 7  # agent to agent: a piece, or a range of it
    MESSAGE = 8  # agent to agent, followed by a message
    TIER = 9  # `run` to agent: a descriptor of the first tier's directory


class Want(IntEnum):
    """Bits of `Request.flags`."""

    IF_READY = 1  # do not wait for anything
    AS_ARBITER = 2  # from the window, since the unit has no holder
    AS_SPARE = 4  # do not go to the source for it
    RECHECKED = 8  # the last transfer had the wrong checksum
    FOR_LATER = 16  # the asker will read the source, but later opens should not be streamed


class Status(IntEnum):
    OK = 0
    WAIT = 1  # still working on it
    REFUSED = 2  # use the source
    STREAM = 3  # open the source, and ask for ranges
    MOVED = 4  # not pinned here
    CHANGED = 5
    FULL = 6
    STRANGER = 7  # this agent's catalog is another, or lacks that piece
    COMING = (
        8  # map the source, and the descriptor too: a whole copy is made while that stays mapped
    )
    SLOWER = 9  # a peer has it, but the source is quicker
    IN_MEMORY = 10  # the source has it in this node's memory
    # The rest never travel: they tell the caller how a transfer failed.
    CLOSED = 11
    SILENT = 12
    DAMAGED = 13
    UNWRITABLE = 14
    NO_DESCRIPTORS = 15  # the asking process has none left


class Origin(IntEnum):
    NODE = 1
    PEER = 2
    SOURCE = 3


class Counter(IntEnum):
    BYTES_FROM_SOURCE = 0
    BYTES_FROM_PEERS = 1
    BYTES_FROM_NODE = 2
    BYTES_TO_PEERS = 3
    READS_FROM_NODE = 4  # this and the next two are in the order of Origin
    READS_FROM_PEERS = 5
    READS_FROM_SOURCE = 6
    STATS_FROM_CATALOG = 7
    LISTINGS_FROM_CATALOG = 8
    REQUESTS_FROM_PEERS = 9
    BYTES_READ = 10  # what the job would have taken from the source; an open counts the whole file
    BYTES_BYPASSED = (
        11  # the sizes of files that went round the cache, and so may have left the source
    )


class Bypass(IntEnum):
    OPENED_FOR_WRITING = 0
    CHANGED = 1
    NOT_IN_CATALOG = 2
    NOT_READY = 3
    FAULT = 4
    POOL_FULL = 5
    NOT_BY_READ = 6
    JOURNALED = 7
    OTHER_MOUNT = 8
    LIBRARY = 9
    PEERS_SLOWER = 10
    IN_MEMORY = 11


class Unseen(IntEnum):
    """Ways in which a job was noticed to go round the shim."""

    OWN_PRELOAD = 0
    SCRUBBED_ENVIRONMENT = 1
    STATIC_PROGRAM = 2
    DEEP_BINDING = 3
    RAW_CALL = 4
    CHANGE = 5
    NO_SESSION = 6
    ASYNCHRONOUS_READ = 7
    NOEXEC_TIER = 8


class Use(IntEnum):
    """Bits of the `uses` table."""

    OPENED = 1
    LOADED = 2  # as a library


class Entry(c.Structure):
    """One name in the catalog, which mirrors the file system from "/" (entry 0) down."""

    _fields_ = (
        ("hash", c.c_uint64),  # of the whole path
        ("ino", c.c_uint64),
        ("size", c.c_uint64),
        ("atime", c.c_int64),
        ("mtime", c.c_int64),
        ("ctime", c.c_int64),
        # A hash of the device, owner, group, mode and ACL: entries that share it admit the same
        # processes. 0 admits all.
        ("permissions", c.c_uint64),
        ("blocks", c.c_uint32),  # saturates
        ("parent", c.c_uint32),
        ("name_at", c.c_uint32),  # after the name and a NUL: a link's target, or a file's version
        ("link", c.c_uint32),  # a directory's first child, a file's first piece
        ("uid", c.c_uint32),
        ("gid", c.c_uint32),
        ("nlink", c.c_uint32),
        ("blksize", c.c_uint32),
        ("mode", c.c_uint16),
        ("device", c.c_uint16),  # an index, since each node numbers its mounts differently
        ("name_length", c.c_uint16),
        ("type", c.c_uint8),  # d_type
        ("flags", c.c_uint8),
    )


class Piece(c.Structure):
    """What is stored as one copy: a file, or a chunk of one."""

    _fields_ = (("entry", c.c_uint32), ("unit", c.c_uint32))


class Unit(c.Structure):
    _fields_ = (
        ("cost", c.c_uint64),
        ("key", c.c_uint64),  # the same in every catalog that has these very pieces as a unit
        ("first", c.c_uint32),
        ("count", c.c_uint32),
        ("by_key", c.c_uint64),  # the unit that would stand here if they were sorted by key
    )


class CatalogHeader(c.Structure):
    """Followed by the entries, units, pieces, hash table and names, in that order."""

    _fields_ = (
        ("checksum", c.c_uint64),  # of all that follows it; also names the catalog in messages
        ("version", c.c_uint32),
        ("entry_count", c.c_uint32),
        ("unit_count", c.c_uint32),
        ("piece_count", c.c_uint32),
        ("hash_table_size", c.c_uint32),
        ("names_size", c.c_uint64),
        ("scanned_at", c.c_int64),  # so no two scans give the same catalog
    )


class Example(c.Structure):
    _fields_ = (("taken", c.c_uint32), ("path", c.c_char * 508))


class Effort(c.Structure):
    """Totals of transfers. Those that overlap each count their own time."""

    _fields_ = (("files", c.c_uint64), ("bytes", c.c_uint64), ("ns", c.c_uint64))


class Session(c.Structure):
    """What the agent, `run` and the shims of one node share from the first moment."""

    _fields_ = (
        ("counters", (c.c_uint64 * 16) * COUNTER_STRIPES),
        ("bypasses", c.c_uint64 * len(Bypass)),
        ("bypassed_bytes", c.c_uint64 * len(Bypass)),
        ("bytes_left_to_programs", c.c_uint64),  # of BYTES_FROM_SOURCE, in files that had no copy
        ("unsized_bypasses", c.c_uint64),  # of files whose size would have cost a call to learn
        ("sights", c.c_uint64 * SIGHTS),  # hashes of their paths
        ("lacked_room_for", c.c_uint64),  # the size of a file that could have no whole copy
        ("first_stream", Example),  # a file that was opened to be streamed
        ("has_read_a_stream", c.c_uint32),
        ("from_peers", Effort),  # of what they had ready
        ("needs_no_samples", c.c_uint32),  # it is aside, and has tried the source lately
        ("seal_ns", c.c_int64),  # see native/include/catalog.h
        ("is_warm", c.c_uint32),  # `tiers` is set, and an earlier job has left copies there
        ("is_immutable", c.c_uint32),
        ("has_new_bytecode", c.c_uint32),  # this node has written some, which no mark shows
        ("has_loaded_copies", c.c_uint32),  # of libraries
        ("version", c.c_uint32),
        ("phase", c.c_uint32),
        ("has_virtual_datasets", c.c_uint32),
        ("expected_nodes", c.c_uint32),  # a hint, which Ray keeps up to date
        ("token", c.c_uint64),  # this node's name in the pool
        ("job", c.c_uint64),  # the token of the job's first node
        ("asked_at", c.c_int64),  # when another node of the job last wanted something
        ("indexed", c.c_uint32),  # the catalog and the tables are there to be mapped
        ("closed", c.c_uint32),  # the agent has ended the job here; a new `run` starts afresh
        ("lease_until", c.c_int64),  # all times are milliseconds on the monotonic clock
        ("patient_until", c.c_int64),  # set by the first access
        ("fenced_at", c.c_int64),  # when a shim, or `run` for it, had fenced all nodes
        ("held_back_at", c.c_int64),  # when a shim had held all nodes back, for an early change
        ("relayed_at", c.c_int64),  # under Ray: all fences made before this have come here
        ("fences_all", c.c_uint32),  # this node changes the dataset without telling anybody
        ("inodes_differ", c.c_uint32),  # this node numbers inodes unlike the one that scanned
        ("landmark", c.c_uint32),  # an entry whose inode is known here, even if inodes differ
        ("landmark_ino", c.c_uint64),
        ("landmark_dev", c.c_uint64),
        ("mount_changes", c.c_uint64),  # counts the job's calls that mount or unmount
        ("harmless_mounts", c.c_uint64),  # the hash of a mount table that covers no entry
        ("grants", c.c_uint64 * GRANTS),  # what the source has allowed: see native/shim/rights.c
        ("devices", c.c_uint64 * MAX_DEVICES),
        ("renumbers", c.c_uint8 * MAX_DEVICES),  # that mount may give an inode a new number
        ("tiers", (c.c_char * PATH_SIZE) * MAX_TIERS),
        ("fence", c.c_char * PATH_SIZE),  # to stop all nodes' caches, create this file
        ("permit", c.c_char * PATH_SIZE),  # and remove this directory
        ("roots", c.c_uint8 * ROOTS_SIZE),  # each a Root and a NUL-terminated path; then 0
        ("examples", Example * len(Bypass)),
        ("unseen", Example * len(Unseen)),
    )


class CopyName(c.Structure):
    _fields_ = (
        ("path", c.c_uint64),
        ("version", c.c_uint64),  # a hash of the size, mtime, ctime, part and inode
    )


class Record(c.Structure):
    """One line of a store's ledger."""

    _fields_ = (
        ("name", CopyName),
        ("checksum", c.c_uint64),
        ("part", c.c_uint32),  # 0 for a whole file, else the chunk counted from 1
        ("check", c.c_uint32),  # a hash of the above
    )


class Run(c.Structure):
    """How a program has read a stream since it last sought, this call included."""

    _fields_ = (
        ("calls", c.c_uint64),
        ("bytes", c.c_uint64),
        ("bytes_to_come", c.c_uint64),  # in this call, after the range that is asked for
        ("bytes_last_time", c.c_uint64),  # 0 if it has not sought
    )


class Request(c.Structure):
    _fields_ = (
        ("op", c.c_uint16),
        ("flags", c.c_uint16),
        ("piece", c.c_uint32),
        ("offset", c.c_uint64),
        ("length", c.c_uint64),  # of the range, or of what follows
        # The rest is for a peer, whose catalog may number the piece differently, or lack it.
        ("identity", c.c_uint64),
        ("unit_key", c.c_uint64),
        ("job", c.c_uint64),
        ("run", Run),  # from a shim
    )


class Reply(c.Structure):
    _fields_ = (
        ("status", c.c_uint32),
        ("origin", c.c_uint16),
        ("window_pays", c.c_uint16),
        ("offset", c.c_uint64),  # where the range starts in the descriptor that comes with this
        ("length", c.c_uint64),  # of what follows
        ("checksum", c.c_uint64),
    )


class Inode(c.Structure):
    """A file as the kernel knows it, whatever path led to it. All zeros for none."""

    _fields_ = (("device", c.c_uint64), ("ino", c.c_uint64), ("ctime", c.c_int64))


class Note(c.Structure):
    """A change that the job is about to make, followed by a path and a NUL. The path is absolute and
    has no links; or, where it cannot be spelled so, it is only the last name."""

    _fields_ = (
        ("change", c.c_uint32),
        ("path_size", c.c_uint32),
        ("file", Inode),  # what the path leads to now
        ("directory", Inode),  # that holds the last name, unless the change is ALTER
    )


class View(c.Structure):
    """One process's pointers into the shared files."""

    _fields_ = (
        ("session", c.POINTER(Session)),
        ("catalog", c.POINTER(CatalogHeader)),
        ("entries", c.POINTER(Entry)),
        ("units", c.POINTER(Unit)),
        ("pieces", c.POINTER(Piece)),
        ("hash_table", c.POINTER(c.c_uint32)),
        ("names", c.POINTER(c.c_char)),
        ("checksums", c.POINTER(c.c_uint64)),  # by piece
        ("shortcuts", c.POINTER(c.c_uint32)),  # by unit: 0, or a Shortcut | its peer << PEER_SHIFT
        ("pins", c.POINTER(c.c_uint8)),  # by unit: whether it is pinned here, kept for a restart
        ("copy_tiers", c.POINTER(c.c_uint8)),  # by piece: 0, or its copy's tier counted from 1
        ("marks", c.POINTER(c.c_uint8)),  # by entry
        ("uses", c.POINTER(c.c_uint8)),  # by entry
        ("waypoints", c.POINTER(c.c_uint64)),  # by piece, in the agent alone: see waypoints.c
        ("tables_size", c.c_uint64),
    )


class TierState(c.Structure):
    """What the pump knows of a tier."""

    _fields_ = (
        ("directory", c.c_int32),
        ("ledger", c.c_int32),  # or -1
        ("used", c.c_int64),  # by copies, and by fills under way
        ("vacant", c.c_int64),  # how much can be used before an earlier job's copies must give way
        ("has_deleted", c.c_uint32),  # so the ledger names copies that are gone
    )


class Store(c.Structure):
    """What the pump needs to make and delete copies by itself."""

    _fields_ = (
        ("view", c.POINTER(View)),
        ("tiers", c.POINTER(TierState) * MAX_TIERS),
        ("locked", c.POINTER(c.c_uint8)),  # by piece
        ("reserved", c.POINTER(c.c_uint8)),  # by unit: 0, or the tier with room for it, from 1
        ("neighbours", c.POINTER(c.c_uint8)),  # by piece: not 0 if another job on the node has it
        ("neighbours_known_until", c.c_int64),
    )


class Work(c.Structure):
    """How much has been read from the source."""

    _fields_ = (("files", c.c_uint64), ("bytes", c.c_uint64))


class SmallReads(c.Structure):
    """Of small files, from a source that is a directory."""

    _fields_ = (("all", c.c_uint64), ("from_memory", c.c_uint64), ("waited", c.c_uint64))


class Incoming(c.Structure):
    """A request that the serving loop hands to Python."""

    _fields_ = (
        ("request", Request),
        ("payload", c.POINTER(c.c_char)),
        ("silent_peer", c.c_uint16),  # 0, or a peer that the loop waited for in vain, from 1
    )
