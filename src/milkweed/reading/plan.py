"""The plan of a read: from what is known, the next step.

`plan_read` is pure. Whoever carries a step out either has the answer, or adds what it has learnt to
the facts and plans again. The agent, the simulator and the report's prediction all do so.

Invariants:
- Every read ends: no step in `Facts.tried` is planned again, except the search for a holder that has
  become unknown, which the executor limits.
- A read for a peer never asks a holder or an arbiter: two nodes would wait for each other. (A step
  from the source first tries nodes with a spare, which answer AS_SPARE without waiting.)
- A program's read of a virtual file never ends in a step that sends it to the source's descriptor.
"""

from dataclasses import dataclass, field, replace
from enum import IntEnum, auto

from milkweed.abi.layout import SMALL_FILE, Access, Bypass, Shortcut

# A larger copy is verified in the background, while the program streams the file.
QUICKLY_VERIFIED = 4 << 30
SLOW_TO_LOAD = 16 << 20  # from here on, a shard's ends are served while the rest is on its way
TINY_FILE = 32 << 10  # Asking for a smaller file costs more than its bytes do.


class Need(IntEnum):
    """Who asks, and for what."""

    # A program, through its shim
    FILE = auto()  # it opens the file
    RANGE = auto()  # a part of a streamed file, which it reads here and there
    SCAN = auto()  # the same, but it reads in order
    MAP = auto()  # it maps a streamed file
    WHOLE_NOW = auto()  # it reads one through stdio
    WHOLE_LATER = auto()  # the same, where only later opens can gain
    # This agent
    KEEP = auto()  # this node wants a copy, whoever holds it: of a chunk, or of a model's shard
    AHEAD = auto()  # nobody waits for it yet
    # A peer. The name is the part that it expects this node to play.
    AS_HOLDER = auto()
    AS_ARBITER = auto()  # of a unit that has no room in the pool
    AS_SPARE = auto()  # it may have a spare
    AS_GROUP_READER = auto()  # it is reading a group of an archive, of which the peer holds this


class Holder(IntEnum):
    UNKNOWN = auto()
    HERE = auto()
    PEER = auto()
    NOBODY = auto()  # the pool has no room for the unit


class Fault(IntEnum):
    NONE = 0
    CACHE = auto()  # a peer, placement or this node has failed; the source may still work
    SOURCE = auto()  # it has failed, and has had its retries


class Step(IntEnum):
    # These find something out, or set something going.
    FIND_HOLDER = auto()
    RECOGNISE = auto()  # It finds out whether a huge file is weights.
    START_WHOLE_COPY = auto()
    # These give a descriptor, if they work.
    OPEN_COPY = auto()
    OPEN_WINDOW = auto()
    OPEN_ENDS = auto()  # It gives the head and tail of a shard that is coming from the source.
    SOURCE_TO_TIER = auto()
    PEER_TO_TIER = auto()
    SOURCE_TO_WINDOW = auto()
    PEER_TO_WINDOW = auto()
    ARBITER_TO_WINDOW = auto()
    SOURCE_TO_NAMELESS = auto()  # into a nameless file, which lasts while it is open
    PEER_TO_NAMELESS = auto()
    AWAIT_WHOLE_COPY = auto()
    CHUNKS_TO_NAMELESS = auto()  # for a huge virtual file with no room on a tier
    # The program maps the source, and an interest file: see mappings.py.
    COPY_WHILE_MAPPED = auto()
    STAND_IN = auto()  # for a huge virtual file: a descriptor whose reads the shim serves
    # These end the read without one.
    STREAM = auto()  # the program opens the source, and asks us for ranges
    POOL_FULL = auto()  # it reads the source, for lack of room
    SOURCE_IS_QUICKER = auto()  # it reads the source, which is quicker than the peer
    LEAVE_IN_MEMORY = auto()  # it reads the source, which has the file in this node's memory
    PASS_THROUGH = auto()  # it reads the source, for any other reason
    CHANGED = auto()
    NOT_THE_HOLDER = auto()


@dataclass(slots=True)
class Facts:
    need: Need
    size: int  # of the piece
    is_whole_huge_file: bool = False  # all of a file that the pool holds in chunks
    is_weights: bool | None = None  # of such a file, once it is known
    may_duplicate: bool = False  # all nodes could keep it whole at no great cost to the pool
    is_virtual: bool = False
    is_cacheable: bool = True
    has_changed: bool = False
    has_copy: bool = False  # on a tier
    is_verified: bool = True  # if it has one
    is_in_window: bool = False
    has_room: bool = False  # on a tier
    holder: Holder = Holder.UNKNOWN
    is_arbiter: bool = False
    has_peers: bool = False
    is_fetching: bool = False  # this node is waiting for the same piece from a peer
    is_an_early_end: bool = False  # the range is at an end of a shard that is on its way here
    unit_has_tiny_files: bool = False  # The files of its unit are tiny, on average.
    # What has been timed
    peers_are_slower: bool = False
    source_is_in_memory: bool = False  # The source's small files are in this node's page cache.
    wants_source_timed: bool = False
    # What the trials say of how the job reads
    reads_shards_whole: bool = True
    window_pays: bool = False
    is_sample: bool = False  # tries the window whether it pays or not
    # What this read has met so far
    fault: Fault = Fault.NONE
    holder_is_full: bool = False
    is_load_counted: bool = False  # by the shard trial
    tried: set[Step] = field(default_factory=set)


NEEDS = {Access.OPEN: Need.FILE, Access.RANGE: Need.RANGE, Access.SCAN: Need.SCAN}
_TO_THE_SOURCE = (Step.STREAM, Step.POOL_FULL, Step.SOURCE_IS_QUICKER, Step.PASS_THROUGH)
_SHORTCUTS = {Step[each.name]: each for each in Shortcut if each.name in Step.__members__}


def plan_read(facts: Facts) -> Step:
    if facts.need >= Need.AS_HOLDER:
        return _for_a_peer(facts)
    if facts.is_whole_huge_file:
        return _huge_virtual_file(facts) if facts.is_virtual else _huge_file(facts)
    step = _through_the_cache(facts)
    if facts.is_virtual and facts.need < Need.KEEP and step in _TO_THE_SOURCE:
        return _without_the_cache(facts)
    return step


def plan_shortcut(facts: Facts, access: Access) -> Shortcut | None:
    """Returns the step that C may take, without asking, for later reads of this unit."""
    if facts.holder == Holder.NOBODY and facts.has_room:
        return None  # it has earlier copies here, which are still worth asking for
    typical = replace(
        facts,
        need=NEEDS[access],
        has_changed=False,
        has_copy=False,
        is_in_window=False,
        is_an_early_end=False,
        is_sample=False,
        wants_source_timed=False,
        tried=set(),
    )
    shortcut = _SHORTCUTS.get(plan_read(typical))
    if access == Access.OPEN and facts.size < SMALL_FILE:
        is_batched = shortcut == Shortcut.PEER_TO_TIER and facts.unit_has_tiny_files
        return Shortcut.UNIT_TO_TIER if is_batched else shortcut
    # A large piece is a unit by itself, so with room it is never asked for again. And the source
    # must be timed by some of its reads while the peers are slower.
    is_repeated = not facts.has_room and not facts.peers_are_slower
    return shortcut if is_repeated else None


def may_answer_early(facts: Facts) -> bool:
    """Returns whether an open that takes long may end with STREAM, while the read goes on."""
    is_a_large_shard = facts.size >= SLOW_TO_LOAD and not facts.is_whole_huge_file
    return facts.need == Need.FILE and is_a_large_shard and not facts.is_virtual


def reason_to_prefer_source(facts: Facts) -> Bypass | None:
    """Returns why a read that went to the source did not go to the pool, if that was by choice."""
    if _is_left_in_memory(facts):
        return Bypass.IN_MEMORY
    return Bypass.PEERS_SLOWER if facts.peers_are_slower and facts.holder == Holder.PEER else None


def _is_left_in_memory(facts: Facts) -> bool:
    is_a_small_file = facts.need == Need.FILE and facts.size < SMALL_FILE and not facts.is_virtual
    return is_a_small_file and facts.source_is_in_memory


def _first(facts: Facts, *steps: Step | bool, otherwise: Step) -> Step:
    """Returns the first step that applies, and has not been tried. Each is `condition and step`."""
    for step in steps:
        if isinstance(step, Step) and step not in facts.tried:
            return step
    return otherwise


def _through_the_cache(facts: Facts) -> Step:
    need = facts.need
    if facts.has_changed:
        return Step.CHANGED
    if need == Need.KEEP:
        return _keep(facts)
    if facts.fault or need == Need.WHOLE_LATER:
        return Step.PASS_THROUGH
    if facts.is_virtual and not facts.is_cacheable:
        return _first(
            facts, need != Need.AHEAD and Step.SOURCE_TO_NAMELESS, otherwise=Step.PASS_THROUGH
        )
    if facts.has_copy and Step.OPEN_COPY not in facts.tried:
        return Step.OPEN_COPY
    if need == Need.AHEAD:
        return _first(facts, facts.has_room and Step.SOURCE_TO_TIER, otherwise=Step.PASS_THROUGH)
    if facts.holder_is_full:
        return Step.POOL_FULL
    is_range = need in (Need.RANGE, Need.SCAN)
    if is_range and facts.is_in_window and Step.OPEN_WINDOW not in facts.tried:
        return Step.OPEN_WINDOW
    if _is_left_in_memory(facts):
        probe = facts.wants_source_timed and Step.SOURCE_TO_NAMELESS
        return _first(facts, probe, otherwise=Step.LEAVE_IN_MEMORY)
    if facts.holder == Holder.UNKNOWN:
        return Step.FIND_HOLDER
    if facts.peers_are_slower and facts.holder != Holder.HERE:
        return _while_peers_are_slower(facts)
    early = Step.PEER_TO_NAMELESS if facts.holder == Holder.PEER else Step.OPEN_ENDS
    if facts.is_an_early_end and early not in facts.tried:
        return early
    if _is_worth_loading(facts):
        step = _load(facts)
        if step != Step.STREAM or not is_range:
            return step
    if is_range:
        from_peer = facts.holder == Holder.PEER and Step.PEER_TO_NAMELESS
        return _first(facts, from_peer, otherwise=Step.POOL_FULL)
    return _first(facts, facts.is_in_window and Step.OPEN_WINDOW, otherwise=Step.STREAM)


def _while_peers_are_slower(facts: Facts) -> Step:
    fits_the_window = (
        facts.size >= SMALL_FILE and facts.need == Need.FILE and facts.reads_shards_whole
    )
    is_brief = facts.size < SMALL_FILE or facts.need in (Need.RANGE, Need.SCAN)
    return _first(
        facts,
        facts.has_room and Step.SOURCE_TO_TIER,
        facts.wants_source_timed and fits_the_window and Step.SOURCE_TO_WINDOW,
        facts.wants_source_timed and is_brief and Step.SOURCE_TO_NAMELESS,
        otherwise=Step.SOURCE_IS_QUICKER if facts.holder == Holder.PEER else Step.POOL_FULL,
    )


def _is_worth_loading(facts: Facts) -> bool:
    """Returns whether to load the whole piece. With no room for it, all must be about to be read."""
    if facts.need == Need.FILE and not facts.has_room:
        return facts.size < SMALL_FILE or facts.is_virtual or facts.reads_shards_whole
    return facts.has_room or facts.need != Need.RANGE


def _load(facts: Facts) -> Step:
    is_small = facts.size < SMALL_FILE
    if facts.holder == Holder.HERE:
        return _first(facts, Step.SOURCE_TO_TIER, otherwise=Step.POOL_FULL)
    if facts.holder == Holder.PEER:
        # The next read of a small file is an epoch away, so it would only crowd the window.
        use_window = not is_small or facts.need != Need.FILE
        return _first(
            facts,
            facts.has_room and Step.PEER_TO_TIER,
            use_window and Step.PEER_TO_WINDOW,
            (not use_window or facts.is_virtual) and Step.PEER_TO_NAMELESS,
            otherwise=Step.STREAM,
        )
    # With no holder, nodes that read in step share one source read, through the arbiter's window.
    may_be_shared = facts.has_peers and (not is_small or facts.window_pays or facts.is_sample)
    if is_small and not may_be_shared:
        return Step.POOL_FULL
    from_arbiter = may_be_shared and not facts.is_arbiter and Step.ARBITER_TO_WINDOW
    return _first(facts, from_arbiter, Step.SOURCE_TO_WINDOW, otherwise=Step.POOL_FULL)


def _keep(facts: Facts) -> Step:
    """Plans a copy for this node. It comes through the pool, so that all nodes still read it once."""
    if facts.has_copy and Step.OPEN_COPY not in facts.tried:
        return Step.OPEN_COPY
    if facts.holder == Holder.UNKNOWN and facts.is_cacheable and not facts.fault:
        return Step.FIND_HOLDER
    if not facts.has_room or facts.fault == Fault.SOURCE:
        return Step.PASS_THROUGH
    from_peer = facts.holder == Holder.PEER and not facts.peers_are_slower and Step.PEER_TO_TIER
    return _first(facts, from_peer, Step.SOURCE_TO_TIER, otherwise=Step.PASS_THROUGH)


def _huge_file(facts: Facts) -> Step:
    """Plans a huge file. A program waits for a copy only of weights, which it reads whole."""
    need = facts.need
    if facts.has_changed:
        return Step.CHANGED
    if facts.fault or need not in (Need.FILE, Need.MAP, Need.WHOLE_NOW, Need.WHOLE_LATER):
        return Step.PASS_THROUGH
    if need in (Need.WHOLE_NOW, Need.WHOLE_LATER):
        without = Step.PASS_THROUGH if facts.has_room else Step.POOL_FULL
        return _first(facts, Step.START_WHOLE_COPY, otherwise=without)
    is_at_hand = facts.has_copy and (facts.is_verified or facts.size <= QUICKLY_VERIFIED)
    # Until it is mapped, it may be one of a dataset's many shards, which are better spread.
    is_wanted = need == Need.MAP or facts.has_room or facts.may_duplicate
    is_weights = bool(facts.is_weights)
    return _first(
        facts,
        is_at_hand and Step.OPEN_COPY,
        is_wanted and facts.is_weights is None and Step.RECOGNISE,
        is_wanted and is_weights and Step.AWAIT_WHOLE_COPY,
        need == Need.MAP and not is_weights and Step.COPY_WHILE_MAPPED,
        need == Need.FILE and facts.has_copy and Step.START_WHOLE_COPY,  # This verifies it.
        otherwise=Step.STREAM if need == Need.FILE else Step.POOL_FULL,
    )


def _huge_virtual_file(facts: Facts) -> Step:
    if facts.need in (Need.MAP, Need.WHOLE_NOW, Need.WHOLE_LATER):
        without = Step.PASS_THROUGH if facts.fault else Step.POOL_FULL
        nameless = facts.need != Need.WHOLE_LATER and not facts.fault and Step.CHUNKS_TO_NAMELESS
        return _first(facts, Step.AWAIT_WHOLE_COPY, nameless, otherwise=without)
    if facts.has_copy and Step.OPEN_COPY not in facts.tried:
        return Step.OPEN_COPY
    if facts.need == Need.FILE:
        return _first(facts, Step.STAND_IN, otherwise=Step.PASS_THROUGH)
    return Step.CHANGED if facts.has_changed else _without_the_cache(facts)


def _without_the_cache(facts: Facts) -> Step:
    """Plans a virtual file's read from its source. If even this fails, the program gets an error."""
    may_work = facts.fault != Fault.SOURCE
    return _first(facts, may_work and Step.SOURCE_TO_NAMELESS, otherwise=Step.PASS_THROUGH)


def _for_a_peer(facts: Facts) -> Step:
    if facts.need == Need.AS_GROUP_READER:
        return _without_the_cache(facts)
    is_holder = facts.holder == Holder.HERE
    without = Step.NOT_THE_HOLDER if facts.need == Need.AS_HOLDER else Step.PASS_THROUGH
    if facts.is_fetching and not is_holder:
        return without  # our own reader has the piece's lock, and may be waiting for this very peer
    if facts.has_changed:
        return Step.CHANGED
    if facts.fault:
        return Step.PASS_THROUGH
    if facts.has_copy and Step.OPEN_COPY not in facts.tried:
        return Step.OPEN_COPY
    if facts.need == Need.AS_SPARE:
        return Step.PASS_THROUGH
    if is_holder:
        return _first(
            facts,
            facts.is_an_early_end and Step.OPEN_ENDS,
            Step.SOURCE_TO_TIER,
            otherwise=Step.POOL_FULL,
        )
    if facts.need == Need.AS_ARBITER:
        return _first(facts, Step.SOURCE_TO_WINDOW, otherwise=Step.POOL_FULL)
    return Step.NOT_THE_HOLDER
