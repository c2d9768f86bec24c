"""Every structure and number that Python and C both read. The build writes layout.h from this.

Some outlive a job. Changing `CopyName` or `Record` needs a new `STORE_FORMAT`, and changing what is in
a survey a new `CATALOG_FORMAT`.
"""

import ctypes as c
from enum import IntEnum

LAYOUT_VERSION = 14
CATALOG_FORMAT = 2
STORE_FORMAT = 2

NO_ENTRY = 0xFFFF_FFFF
MAX_PEERS = 0xFFFF  # One node can tell this many peers apart at a time.
COPY_NAME_SIZE = 36  # a slash, a digit, a slash, 32 digits and a NUL
TAG_SHIFT = 19  # an entry's tag is its hash without these low bits; no two known entries share one
KEY_SHIFT = 24  # a unit's key has its name above this many bits, and its version in them
MAX_TIERS = 8
MAX_DEVICES = 1024
VIRTUAL_DEVICE = MAX_DEVICES - 1  # Entries on no file system, such as a bucket's, have this.
PATH_SIZE = 4096
LONGEST_NAME = 255
ROOTS_SIZE = 1 << 16
MOST_NAMES = 32  # One inode is found by at most this many names: its hard links, on each mount.
ALLOWED_CELLS = 4096
NOTED_CELLS = 4096  # libraries and mapped files that a node can tell apart, to count each once
COUNTER_STRIPES = 32  # Loaders on different cores then share no cache line.

SMALL_FILE = 1 << 20  # below this, files are grouped into units; from here on they are shards
HUGE_FILE = 256 << 20  # a larger one is held in chunks, however large the tiers are
CHUNK_SIZE = 4 << 20
LEAST_ALWAYS_CHECKED = 16 << 20  # for a file of this size, asking the source costs next to nothing
LARGEST_SECRET = 64 << 10  # a smaller file that only its owner may read is copied only in bulk
TINY_FILE = 4 << 10  # So is any file below this size, if no dataset is named.
MOST_IMMUTABLE = 64  # This many datasets can be immutable singly.
BULK_USES = 32  # a directory is bulk once a node has used this many of its files or subdirectories
CHECKED_BLOCK = 64 << 10  # a range is tested in whole blocks of this size
WINDOW_SAMPLE = 16  # one piece in this many always tries the window, to see if it pays
MOST_IN_WINDOW = 1024  # The window holds at most this many copies.
DESCRIPTOR_BITS = 20  # A cell of `Places.window` has a descriptor in these low bits.
SHORTCUT_BITS, PEER_SHIFT = 4, 16  # a unit's cell has a Shortcut for each Access, and then its peer
# Under the auditor, glibc sets static thread-local storage aside for this many of the loader's
# namespaces. That is enough for jemalloc, and leaves two of the sixteen to auditors.
AUDITED_NAMESPACES = 14
AUDITOR_WORKS = 42  # A program that was started only to test the auditor exits with this.
MAX_MESSAGE = 8 << 20
LINK_KEY_SIZE = 16

DISK_BLOCK = 4096
BOOKKEEPING = 128  # Each small copy also costs a directory entry and a ledger record.
UNVERIFIED = 0x80  # in `View.copy_tiers`: an earlier job made the copy, and we have yet to check it

FIRST_ACCESS_MS = 10_000  # A job's first access waits this long for the agent.
SILENCE_MS = 3_000  # a busy agent says so twice a second, so this much silence means a lost one
STALL_MS = 8_000  # a single call on the source that takes longer shows a sick mount
RESTORE_MS = 600_000  # A read that restores a file from tape may take this much longer.
STALE_ACCESS_S = 7 * 86400  # a used file whose access time is older is read at the source
LEASE_MS = 4_000  # See coherence/lease.py.
# How long a file can go on changing without its ctime showing it, where times are whole seconds and
# where they are not.
COARSE_TICK_MS, FINE_TICK_MS = 2_000, 20

RECENT_CELLS = 8192  # Each table of recent changes in `Trust` has this many cells.
GONE, TIMELESS = 0, 1  # in place of a ctime: a name has gone, or is there with no time to go by
UNSEEN_RUNS = 128  # We follow this many running programs that have no shim.
DOUBTS_A_RUN = 15  # One that could change more paths puts everything in doubt.
# Names and hash cells need more room for each row than the other tables.
NAME_BYTES_A_ROW, CELLS_A_ROW = 64, 8
SCRATCH_TABLES = 8
LEAST_REACH = 1 << 16  # With at least this many rows, each table starts on a page of any size.


class Phase(IntEnum):
    """The state of a session, which only ever moves down this list."""

    STARTING = 0  # the node is meeting the others, and a first access waits for that
    LIVE = 1
    BROKEN = 2  # this node will have no agent, though the job's other nodes may go on
    OVER = 3  # the job has ended here


class Root(IntEnum):
    REAL = 1
    VIRTUAL = 2  # its files exist only through milkweed, so a read has nothing to fall back on
    LOCAL = 3  # a mount inside a root, whose files are left alone


class Flag(IntEnum):
    """Bits of `Entry.flags`."""

    KNOWN = 1  # has attributes; without this an entry is only a name in a listing
    LISTED = 2  # in a survey: a directory whose children are complete and in the source's order
    PARTLY_LISTED = 4  # in a survey: a directory of which only some names are known
    HARD_LINK = 8  # a hard link; `link` is the entry that owns the pieces
    HUGE = 16  # its pieces are its chunks, followed by one for a whole copy
    FRESH = 32  # it had changed within a clock tick of its survey
    DOT = 64  # "." or ".."
    UNCACHED = 128  # the filters leave it out


class Scope(IntEnum):
    """What a doubt is about."""

    ENTRY = 0  # one name, and all that lies below it
    NAMES = 1  # the names in one directory, and so its files
    FLAGGED = 2  # all below one directory, except installed packages


class Mark(IntEnum):
    """Bits of the `marks` table, which says what this node has learnt of an entry."""

    TOLD = 7  # Each Scope has a bit, which says that every node has that doubt already.
    SETTLED = 8  # nobody was writing this version, so it may be copied
    OUTDATED = 16  # a read of the source has met another version
    DISPLACED = 32  # a later survey has another version under this name, or none
    LATE = 64  # it appeared after other names had been listed, so it may be a flag
    USED = 128  # it counts towards its directory being bulk


class Trait(IntEnum):
    """Bits of `Directory.traits`."""

    LISTED = 1
    VIRTUAL = 2  # its names are on no file system
    PACKAGES = 4  # pip, uv or conda installs into it
    ABOVE_DATA = 8  # something is listed below it, on the same file system
    IMMUTABLE = 16  # the user has promised that nobody changes it


class Access(IntEnum):
    """How a program comes to a piece."""

    OPEN = 0
    RANGE = 1  # it reads a stream here and there
    SCAN = 2  # it reads a stream in order


class Shortcut(IntEnum):
    """The first step of the plan for a unit, published so that C can take it without asking."""

    PEER_TO_TIER = 1
    PEER_TO_NAMELESS = 2
    POOL_FULL = 3  # This and the next two send the program to the source.
    SOURCE_IS_QUICKER = 4
    LEAVE_IN_MEMORY = 5
    UNIT_TO_TIER = 6  # as PEER_TO_TIER, and then once for all else that the peer has ready
    SOURCE_TO_TIER = 7  # while the unit is pinned here; for the job's other nodes too
    PEER_TO_WINDOW = 8


class Op(IntEnum):
    OPEN = 1  # shim to agent: a descriptor for a whole file
    READ = 2  # shim to agent: a descriptor that holds a range
    COPY_WHOLE = 3  # shim to agent: this streamed file is read in ways that we cannot serve
    MAP = 4  # shim to agent: this streamed file is being mapped
    DOUBT = 5  # shim to agent, followed by Doubts that every node must have
    OBSERVE = 6  # shim to agent, followed by an Observation
    LIST = 7  # shim to agent, followed by a Need and the path of a directory that has no listing
    LEARN = 8  # shim to agent, followed by a Version and the path of a file that has no entry
    FETCH = 9  # agent to agent: a piece, or a range of it
    MESSAGE = 10  # agent to agent, followed by a message
    TIER = 11  # `run` to agent: a descriptor of the first tier's directory
    AHEAD = 12  # the pump to Python: a program is about to read this chunk


class Need(IntEnum):
    """Why a program could use a directory's listing. It travels as one byte."""

    TO_LIST = 1
    TO_OPEN_A_FILE = 2


class Want(IntEnum):
    """Bits of `Request.flags`."""

    IF_READY = 1  # do not wait for anything
    AS_ARBITER = 2  # from the window, since the unit has no holder
    AS_SPARE = 4  # Only a spare copy will do, so do not go to the source.
    RECHECKED = 8  # the last transfer had the wrong checksum
    FOR_LATER = 16  # the asker will read the source, but later opens should not be streamed
    AS_GROUP_READER = 32  # Read it from an archive for its holder: see reading/packed.py.


class Status(IntEnum):
    OK = 0
    WAIT = 1  # still working on it
    REFUSED = 2  # use the source
    STREAM = 3  # open the source, and ask for ranges
    MOVED = 4  # not pinned here
    CHANGED = 5
    FULL = 6
    STRANGER = 7  # this agent's catalog lacks that piece, or has not settled it
    COMING = 8  # Map the source and this descriptor. A whole copy is made while they stay mapped.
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
    BYTES_BYPASSED = 11  # the sizes of files that were not cached
    BYTES_OF_SMALL_FILES = 12  # the sizes of those that were served, for each open
    BYTES_OF_LARGE_FILES = 13  # the bytes that were seen to be read of larger files
    OPENS_FROM_CATALOG = 14
    OWN_METADATA_CALLS = 15  # on the source: to list, to look again, and to open what is copied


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
    SMALL = 12


class Unseen(IntEnum):
    """Ways in which a job was noticed to go round the shim."""

    OWN_PRELOAD = 0
    SCRUBBED_ENVIRONMENT = 1
    STATIC_PROGRAM = 2
    DEEP_BINDING = 3
    RAW_CALL = 4
    NO_SESSION = 5
    ASYNCHRONOUS_READ = 6
    NOEXEC_TIER = 7


class Use(IntEnum):
    """Bits of the `uses` table."""

    OPENED = 1
    LOADED = 2  # as a library
    READ = 4  # a program is known to have read its copy, or some of it


class Entry(c.Structure):
    """One version of one name. Entries mirror the file system from "/", entry 0, down."""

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
        # A file's first piece. A directory's first child in a survey, or its row in the catalog.
        ("link", c.c_uint32),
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
    """A row for each piece, which is what is stored as one copy: a file, or a chunk of one."""

    _fields_ = (("entry", c.c_uint32), ("unit", c.c_uint32))


class Unit(c.Structure):
    _fields_ = (
        ("cost", c.c_uint64),
        ("key", c.c_uint64),  # the same in every catalog that has these very pieces as a unit
        ("first", c.c_uint32),
        ("count", c.c_uint32),
        ("unused", c.c_uint64),  # format 1 had an index here
    )


class SurveyHeader(c.Structure):
    """The start of a survey. The entries, units, pieces, cells and names follow, in that order."""

    _fields_ = (
        ("checksum", c.c_uint64),  # of all that follows it
        ("version", c.c_uint32),
        ("entry_count", c.c_uint32),
        ("unit_count", c.c_uint32),
        ("piece_count", c.c_uint32),
        ("cell_count", c.c_uint32),  # format 1 had a hash table, which is passed over
        ("names_size", c.c_uint64),
        ("scanned_at", c.c_int64),
    )


class Extent(c.Structure):
    """How much of each of the catalog's tables is in use. Only the agent writes this."""

    _fields_ = (
        ("capacity", c.c_uint32),  # rows that the file has room for; 0 until there is one
        ("reach", c.c_uint32),  # rows that a process must map, a power of two
        ("entry_count", c.c_uint32),
        ("unit_count", c.c_uint32),
        ("piece_count", c.c_uint32),
        ("directory_count", c.c_uint32),
        ("member_count", c.c_uint32),
        ("device_count", c.c_uint32),
        ("renumbered_count", c.c_uint32),  # cells for directories that have got another inode
        ("cell_count", c.c_uint32),  # the hash table is this long, and starts at this cell
        ("names_size", c.c_uint32),
        ("first_scanned_at", c.c_int64),  # in nanoseconds since the epoch
    )


class Directory(c.Structure):
    """What the catalog keeps of a directory besides its entry. Its times are generations."""

    _fields_ = (
        # The high half is where its listing starts in that table, and the low half its length.
        ("members", c.c_uint64),
        ("entry", c.c_uint32),
        ("listed_at", c.c_uint32),
        ("names_doubted_at", c.c_uint32),
        ("flagged_at", c.c_uint32),
        ("checks", c.c_uint32),  # calls on the source that a new listing would have spared
        ("files_used", c.c_uint8),  # this and the next stop at about BULK_USES
        ("subdirectories_used", c.c_uint8),
        ("traits", c.c_uint8),
    )


class Generations(c.Structure):
    """When an entry was last seen and last doubted. It is believed while the first is the later."""

    _fields_ = (("seen_at", c.c_uint32), ("doubted_at", c.c_uint32))


class Doubt(c.Structure):
    # The hash is of a path, so any node can find its entry.
    _fields_ = (("hash", c.c_uint64), ("scope", c.c_uint64))


class Observation(c.Structure):
    """A name that a program has been shown, and that is newer than the listings."""

    _fields_ = (
        ("hash", c.c_uint64),
        ("directory", c.c_uint64),  # the hash of what is in doubt unless the job made the change
        ("ctime", c.c_int64),  # or GONE, or TIMELESS
    )


class Version(c.Structure):
    _fields_ = (
        ("ino", c.c_uint64),
        ("size", c.c_uint64),
        ("mtime", c.c_int64),
        ("ctime", c.c_int64),
    )


class UnseenRun(c.Structure):
    """A running program that the shim cannot see into, and what it may change."""

    _fields_ = (("pid", c.c_int32), ("count", c.c_uint32), ("doubts", Doubt * DOUBTS_A_RUN))


class Trust(c.Structure):
    """What the shims and coherence/ share. native/include/doubt.h has the rules."""

    _fields_ = (
        # A clock that ticks whenever a survey begins. It orders doubts and surveys on this node.
        ("generation", c.c_uint32),
        ("doubt_count", c.c_uint32),  # It tells a descriptor or a mapping when to look again.
        ("has_other_nodes", c.c_uint32),
        # Python's bytecode raises no doubt, even in an immutable dataset.
        ("has_written_bytecode", c.c_uint32),
        ("may_map_to_write", c.c_uint32),  # A writer may then have closed its descriptor.
        ("is_untold", c.c_uint32),  # a change here has reached no agent
        ("lease_until", c.c_int64),  # these four are milliseconds on the monotonic clock
        ("last_write_open", c.c_int64),  # It tells the agent when to look for writers.
        ("promised_until", c.c_int64),  # other nodes' leases may rest on this node until then
        # Leases may rest on an earlier node here, such as a killed pod, until then.
        ("inherited_until", c.c_int64),
        ("forgotten_until", c.c_uint32),  # the latest second that `raised` has had no room for
        ("unseen_run_count", c.c_uint32),  # rows that have ever been taken
        # Each cell has a part of a hash, and in its low half the second when that was last noted.
        ("raised", c.c_uint64 * RECENT_CELLS),  # doubts, also of names that the catalog lacks
        # the names that this node's programs have changed
        ("own_names", c.c_uint64 * RECENT_CELLS),
        ("dealt_with", c.c_uint64 * RECENT_CELLS),  # the observed changes that have been dealt with
        ("unseen_runs", UnseenRun * UNSEEN_RUNS),
    )


class Example(c.Structure):
    _fields_ = (("taken", c.c_uint32), ("path", c.c_char * 508))


class Effort(c.Structure):
    """Totals of transfers. Those that overlap each count their own time."""

    _fields_ = (("files", c.c_uint64), ("bytes", c.c_uint64), ("ns", c.c_uint64))


class Setup(c.Structure):
    """What the job was given. The first `run` writes it, and it never changes."""

    _fields_ = (
        ("version", c.c_uint32),
        ("has_datasets", c.c_uint32),
        ("has_virtual_datasets", c.c_uint32),
        ("is_immutable", c.c_uint32),  # All datasets are.
        ("immutable_roots", c.c_uint64 * MOST_IMMUTABLE),  # If not, these are: hashes, and then 0.
        ("node_id", c.c_uint64),  # This is the node's name in the pool.
        ("seal_ns", c.c_int64),  # See `is_sealed` in native/include/catalog.h.
        ("roots", c.c_uint8 * ROOTS_SIZE),  # Each is a Root and a NUL-terminated path; 0 ends them.
    )


class AgentStatus(c.Structure):
    """How far the agent has come. The agent writes it; `run` only sets the phase to BROKEN."""

    _fields_ = (
        ("phase", c.c_uint32),
        ("is_listed", c.c_uint32),  # The named datasets have been listed ahead.
        ("closed", c.c_uint32),  # The agent has ended the job here, so a new `run` starts afresh.
        ("needs_no_samples", c.c_uint32),  # See `published_refusal` in native/include/catalog.h.
        ("job", c.c_uint64),  # A job goes by the id of its first node.
        ("asked_at", c.c_int64),  # Another node of the job last wanted something then.
        ("serving_until", c.c_int64),  # After this the agent counts as hung, and is not asked.
    )


class Places(c.Structure):
    """Where the shims find copies. Only the agent's store writes it."""

    _fields_ = (
        ("has_tier_in_memory", c.c_uint32),
        ("public_tier", c.c_uint32),  # It is counted from 1, and 0 means none.
        ("public_owner", c.c_uint32),
        ("agent_pid", c.c_uint32),  # This is its number in /proc.
        ("window", c.c_uint64 * MOST_IN_WINDOW),  # See native/pump/window.c.
        ("tiers", (c.c_char * PATH_SIZE) * MAX_TIERS),
    )


class HeldMemory(c.Structure):
    """The copies in memory that programs have open or mapped: see native/shim/held_memory.c.

    The shims add to `held_in_memory`. The agent corrects that, and writes the rest.
    """

    _fields_ = (
        ("held_in_memory", c.c_int64),
        ("most_held_in_memory", c.c_int64),
        ("recounts", c.c_uint32),
    )


class Findings(c.Structure):
    """What one shim has found out, and the others need not.

    The shims write it. The agent writes only `renumbers`, and the virtual device's number.
    """

    _fields_ = (
        ("patient_until", c.c_int64),  # A first access waits for the agent until then.
        ("mount_changes", c.c_uint64),  # It counts the job's calls that mount or unmount.
        ("inodes_differ", c.c_uint32),  # A file has matched its entry, but for the inode number.
        ("has_loaded_copies", c.c_uint32),  # The auditor has served a library.
        # By `Entry.device`, this has its number on this node, once one of its files has matched.
        ("devices", c.c_uint64 * MAX_DEVICES),
        ("renumbers", c.c_uint8 * MAX_DEVICES),  # That mount may give an inode a new number.
        (
            "allowed",
            c.c_uint64 * ALLOWED_CELLS,
        ),  # The source has allowed these: see native/shim/rights.c.
        ("noted", c.c_uint64 * NOTED_CELLS),  # These are hashes of what has been counted once.
    )


class Statistics(c.Structure):
    """What the summary reports. The shims and the agent add to it."""

    _fields_ = (
        ("counters", (c.c_uint64 * 16) * COUNTER_STRIPES),
        ("bypasses", c.c_uint64 * len(Bypass)),
        ("bypassed_bytes", c.c_uint64 * len(Bypass)),
        ("bytes_left_to_programs", c.c_uint64),  # Programs read this much of BYTES_FROM_SOURCE.
        ("unsized_bypasses", c.c_uint64),  # To learn these files' sizes would have cost a call.
        ("small_files_read", c.c_uint64),  # This and the next add up sizes, once for each file.
        ("large_files_read", c.c_uint64),
        ("lacked_room_for", c.c_uint64),  # A file of this size could have no whole copy.
        ("lacked_memory_to_map", c.c_uint32),
        ("has_read_a_stream", c.c_uint32),
        ("first_stream", Example),
        ("from_peers", Effort),
        ("examples", Example * len(Bypass)),
        ("unseen", Example * len(Unseen)),
    )


class Session(c.Structure):
    """What the agent, `run` and the shims of one node share. Each part says who writes it."""

    _fields_ = (
        ("stats", Statistics),  # It is first, so that its stripes start on cache lines.
        ("setup", Setup),
        ("status", AgentStatus),
        ("places", Places),
        ("memory", HeldMemory),
        ("findings", Findings),
        ("catalog", Extent),
        ("trust", Trust),
    )


class CopyName(c.Structure):
    _fields_ = (
        ("path", c.c_uint64),
        ("version", c.c_uint64),  # a hash of the size, mtime, ctime, part and inode
    )


class Record(c.Structure):
    """One record of a store's ledger."""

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
        # The call reads this much more after the range that is asked for.
        ("bytes_to_come", c.c_uint64),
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
        ("name", c.c_uint64),  # the hash of the file's path, or a virtual file's inode
        ("part", c.c_uint64),  # as in a Record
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


class View(c.Structure):
    """One process's pointers into the catalog's tables, which only ever grow."""

    _fields_ = (
        ("session", c.POINTER(Session)),
        ("catalog", c.POINTER(Extent)),
        ("reach", c.c_uint32),  # rows that are mapped
        ("entries", c.POINTER(Entry)),
        ("names", c.POINTER(c.c_char)),
        ("cells", c.POINTER(c.c_uint32)),
        ("directories", c.POINTER(Directory)),
        ("members", c.POINTER(c.c_uint32)),  # entries, in the order of their listings
        ("units", c.POINTER(Unit)),
        ("pieces", c.POINTER(Piece)),
        ("generations", c.POINTER(Generations)),  # This and the next four are by entry.
        ("marks", c.POINTER(c.c_uint8)),
        ("uses", c.POINTER(c.c_uint8)),
        ("hits", c.POINTER(c.c_uint8)),  # answers that no call checked, since the sweep last looked
        ("earlier", c.POINTER(c.c_uint32)),  # the entry that this one has displaced, or 0
        ("copy_tiers", c.POINTER(c.c_uint8)),  # by piece: 0, or its copy's tier counted from 1
        ("shortcuts", c.POINTER(c.c_uint32)),  # by unit: see SHORTCUT_BITS
        # The rest are the agent's alone.
        ("checksums", c.POINTER(c.c_uint64)),  # by piece
        ("waypoints", c.POINTER(c.c_uint64)),  # by piece: see native/pump/waypoints.c
        ("pins", c.POINTER(c.c_uint8)),  # by unit: whether it is pinned here, kept for a restart
        ("scratch", c.POINTER(c.c_uint8)),  # tables of a byte a row, which a restart empties
    )


class TierState(c.Structure):
    """What the pump knows of a tier."""

    _fields_ = (
        ("directory", c.c_int32),
        ("ledger", c.c_int32),  # or -1
        ("used", c.c_int64),  # Copies and drafts take this much.
        ("vacant", c.c_int64),  # how much can be used before an earlier job's copies must give way
        ("has_deleted", c.c_uint32),  # The ledger then names copies that are gone.
    )


class Store(c.Structure):
    """What the pump needs to make and delete copies by itself."""

    _fields_ = (
        ("view", c.POINTER(View)),
        ("tiers", c.POINTER(TierState) * MAX_TIERS),
        ("locked", c.POINTER(c.c_uint8)),  # by piece
        ("reserved", c.POINTER(c.c_uint8)),  # by unit: 0, or the tier with room for it, from 1
        ("other_stores", c.POINTER(c.c_uint8)),  # by piece: not 0 if another job on the node has it
        ("other_stores_known_until", c.c_int64),
    )


class WindowSlot(c.Structure):
    _fields_ = (
        ("piece", c.c_uint32),
        ("descriptor", c.c_int32),
        ("cost", c.c_int64),
        ("checksum", c.c_uint64),
        ("turn", c.c_uint64),  # of its last use
        ("awaited_until", c.c_int64),  # a reader has yet to come to its end
    )


class WindowState(c.Structure):
    """The window's copies. Only native/pump/window.c changes them."""

    _fields_ = (
        ("session", c.POINTER(Session)),
        ("limit", c.c_int64),
        ("used", c.c_int64),  # by copies, and by those on their way
        ("most_copies", c.c_uint32),
        ("count", c.c_uint32),
        ("turns", c.c_uint64),
        ("slots", WindowSlot * MOST_IN_WINDOW),
    )


class ShortcutState(c.Structure):
    """What the pump needs to follow shortcuts."""

    _fields_ = (
        ("store", c.POINTER(Store)),
        ("window", c.POINTER(WindowState)),
        ("queued_ahead", c.POINTER(c.c_uint8)),  # by unit: see native/pump/look_ahead.c
        ("shard_allowance", c.c_int64),  # bytes of shards that may still be loaded unchecked
    )


class Work(c.Structure):
    """An amount that has been read from the source."""

    _fields_ = (("files", c.c_uint64), ("bytes", c.c_uint64))


class SmallReads(c.Structure):
    """Counts of the reads of small files from a source that is a directory."""

    _fields_ = (("all", c.c_uint64), ("from_memory", c.c_uint64), ("waited", c.c_uint64))


class Incoming(c.Structure):
    """A request that the serving loop hands to Python."""

    _fields_ = (
        ("request", Request),
        ("payload", c.POINTER(c.c_char)),
        ("silent_peer", c.c_uint16),  # 0, or a peer that the loop waited for in vain, from 1
    )
