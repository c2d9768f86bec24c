"""The few lines at the end of a job: what the source was spared, and what was not cached."""

from collections import Counter
from typing import NamedTuple

from milkweed.abi.layout import Bypass, Unseen
from milkweed.abi.node_stats import NodeStats, Outcome, reads_in, total_of
from milkweed.base.sizes import format_size

MOST_LINES = 4

# Each reason for not caching has words for what it was, and for the cure.
BYPASSES = {
    Bypass.OPENED_FOR_WRITING: (
        "files opened for writing",
        "pass mode='r' if the job only reads (np.memmap: mode='r'; sqlite3: 'file:PATH?mode=ro', "
        "uri=True; lmdb: readonly=True, lock=False; tensordict's load_memmap: mode='r')",
    ),
    Bypass.CHANGED: (
        "files that were being written, or had only just changed",
        "each is cached once it is closed and stays as it is",
    ),
    Bypass.NOT_IN_CATALOG: (
        "files that are left out",
        "check --include and --exclude",
    ),
    Bypass.NOT_READY: (
        "files opened before the wait for other nodes had ended",
        "--strict holds the command back until then",
    ),
    Bypass.FAULT: (
        "reads for which an agent, a peer or the file could not be reached",
        "--log FILE tells more",
    ),
    Bypass.NOT_BY_READ: (
        "large files that were mapped, or read through stdio",
        "that lasts until the node has a whole copy, which `milkweed stage` makes beforehand",
    ),
    Bypass.JOURNALED: (
        "files mapped by a program that holds a lock beside them",
        "open a database that nobody writes without its lock, as with lmdb's lock=False",
    ),
    Bypass.OTHER_MOUNT: (
        "a path that leads to other files than at the job's start",
        "mount them before `milkweed run`, or run it inside the container",
    ),
    Bypass.PEERS_SLOWER: (
        "reads that a peer could have served, while the source was much quicker",
        "--listen chooses a faster network, and --strict spares the source all the same",
    ),
    Bypass.IN_MEMORY: (
        "small files, nearly all of which were in the node's own memory, so caching only costs time",
        "--strict caches them all the same",
    ),
    Bypass.LIBRARY: (
        "programs and shared libraries",
        "a program is always read from the source; a library needs room in the cache, and glibc 2.35",
    ),
    Bypass.SMALL: (
        "tiny files, and small ones that only you may read",
        "these get copies only where the job reads many in one directory",
    ),
}
UNSEEN = {
    Unseen.OWN_PRELOAD: "{} ran uncached, since the job replaced "
    "LD_PRELOAD: add to it instead, as in LD_PRELOAD=yours.so:$LD_PRELOAD",
    Unseen.SCRUBBED_ENVIRONMENT: "{} ran uncached: keep LD_PRELOAD and "
    "MILKWEED_SESSION in its environment",
    Unseen.STATIC_PROGRAM: "{} is a static program, so it ran uncached: "
    "use a dynamically linked build",
    Unseen.NO_SESSION: "{} ran uncached, and its writes were not seen, since it has a /dev/shm of "
    "its own: share the node's with it, or run milkweed inside the container",
    Unseen.DEEP_BINDING: "{} was loaded with RTLD_DEEPBIND, so its own reads were not cached, nor its "
    "writes seen: load it without that flag if it touches the dataset",
    Unseen.NOEXEC_TIER: "{} and other libraries came from the source, since the cache is mounted "
    "noexec: give --cache another directory",
    Unseen.RAW_CALL: "{} was opened by a raw system call, which is not cached: use libc's open",
    Unseen.ASYNCHRONOUS_READ: "{} may have been read by kernel aio or io_uring, which go to the "
    "source unless the node has a whole copy: `milkweed stage` makes one",
}
NOTHING_SEEN = (
    "no read was seen under the dataset, or on a shared file system if none is named. Check the "
    "paths; milkweed cannot see into static programs, processes started with a scrubbed environment "
    "(keep LD_PRELOAD and MILKWEED_SESSION), or containers (run milkweed inside)"
)


class Miss(NamedTuple):
    name: str  # for a line that must list several
    line: str
    size: int = 0


def summary(outcome: Outcome, expects_reads: bool) -> list[str]:
    """Returns the lines, or none if another node prints them."""
    if not (all_stats := outcome.all_stats):
        return []
    unseen = _unseen(all_stats)
    sized = sorted([*_bypasses(all_stats), *_shortage(outcome)], key=lambda miss: -miss.size)
    misses = [*_endings(all_stats), *unseen, *sized]
    has_trouble = any(stats.has_trouble for stats in all_stats)
    if expects_reads and not has_trouble and not reads_in(total_of(all_stats)):
        misses.append(Miss("no read was seen", NOTHING_SEEN))
    lines = [_headline(outcome), *_details(all_stats)]
    room = MOST_LINES - len(lines)
    if len(misses) <= room:
        return lines + [miss.line for miss in misses]
    rest = "; ".join(miss.name for miss in misses[room - 1 :])
    lines += (miss.line for miss in misses[: room - 1])
    return [*lines, f"also uncached (see the troubleshooting page): {rest}"]


def _headline(outcome: Outcome) -> str:
    """Returns the first line. Only what was surely read counts as spared."""
    total = total_of(outcome.all_stats)
    source, bypassed = total["bytes_from_source"], total["bytes_bypassed"]
    nodes = len(outcome.all_stats) + outcome.lost_nodes
    where = _several(nodes, "node")
    if outcome.other_nodes:
        where += f", in a pool of {nodes + outcome.other_nodes}"
    needed = sum(stats.surely_needed for stats in outcome.all_stats)
    left = sum(stats.left_to_programs for stats in outcome.all_stats)
    spared = needed - max(source - left, 0)
    uncounted = _uncounted(outcome)  # These may move the share either way.
    read = total["bytes_read"] + bypassed
    if spared < 0 or (not needed and total["bytes_read"]):
        line = f"cannot tell whether the source was spared on {where}"
    else:
        share = 100 * spared // max(needed + bypassed + left, 1)
        is_bound = bool(share and not uncounted and needed != read)
        line = f"spared the source {'at least ' if is_bound else ''}{share}% on {where}"
    line += f": of {format_size(read)} read, {format_size(source)} came from the source"
    if bypassed:
        line += f", and up to {format_size(bypassed)} more that was not cached"
    if uncounted:
        line += f". The source may have served more: this is not counting {' or '.join(uncounted)}"
    return line


def _details(all_stats: list[NodeStats]) -> list[str]:
    total, directories = total_of(all_stats), Counter[str]()
    for stats in all_stats:
        directories |= Counter(stats.directories)  # nodes mostly read the same files
    answered = sum(total[f"{calls}_from_catalog"] for calls in ("opens", "stats", "listings"))
    line = (
        f"answered {answered:,} metadata calls without the source, and made "
        f"{total['own_metadata_calls']:,} of its own there to list, check and copy"
    )
    places = (f"'{path}' ({format_size(size)})" for path, size in directories.most_common(3))
    return [f"{line}; most was read under {', '.join(places)}"] if directories else [line]


def _endings(all_stats: list[NodeStats]) -> list[Miss]:
    misses = []
    if count := sum(stats.has_broken_off for stats in all_stats):
        name = f"caching ended early on {_several(count, 'node')}"
        misses.append(Miss(name, f"{name}; what was opened after that counts as not cached"))
    if cause := next(filter(None, (stats.kept_ended_by for stats in all_stats)), None):
        name = f"the kept listing has ended, since {cause}"
        misses.append(Miss(name, f"{name}: the next job lists its immutable datasets again"))
    return misses


def _uncounted(outcome: Outcome) -> list[str]:
    unsized = sum(stats.unsized_bypasses for stats in outcome.all_stats)
    ways = {way for stats in outcome.all_stats for way in stats.unseen}
    parts = {
        _several(outcome.lost_nodes, "lost node"): outcome.lost_nodes,
        _several(unsized, "uncached open"): unsized,
        "what was not seen": ways,
    }
    return [words for words, is_so in parts.items() if is_so]


def _unseen(all_stats: list[NodeStats]) -> list[Miss]:
    found = {way: f"'{name}'" for stats in all_stats for way, name in stats.unseen.items()}
    named = ((found[way.name], text) for way, text in UNSEEN.items() if way.name in found)
    return [Miss(name, text.format(name)) for name, text in named]


def _bypasses(all_stats: list[NodeStats]) -> list[Miss]:
    misses = []
    examples = {why: path for stats in all_stats for why, path in stats.examples.items()}
    cramped = [stats.lacked_room_for for stats in all_stats if stats.lacked_room_for]
    for reason, (what, cure) in BYPASSES.items():
        if cramped and reason == Bypass.NOT_BY_READ:
            cure = (
                f"{_several(len(cramped), 'node')} had no room for a whole copy of "
                f"{format_size(max(cramped))}, so give --cache more"
            )
        elif reason == Bypass.NOT_BY_READ and any(each.lacked_memory_to_map for each in all_stats):
            cure = "copies in memory may be mapped only up to a tenth of the job's: give --cache a disk"
        size = sum(stats.bypassed_bytes.get(reason.name, 0) for stats in all_stats)
        is_trifling = reason == Bypass.SMALL and size * 10 < total_of(all_stats)["bytes_read"]
        if (size or reason.name in examples) and not is_trifling:
            name = f"{what} ({format_size(size)})" if size else what
            example = f", such as '{examples[reason.name]}'" if reason.name in examples else ""
            misses.append(Miss(name, f"uncached: {name}{example}: {cure}", size))
    return misses


def _shortage(outcome: Outcome) -> list[Miss]:
    all_stats = outcome.all_stats
    # Each node knows only of the units that it is the arbiter of.
    nodes = len(all_stats) + outcome.lost_nodes + outcome.other_nodes
    lacking = sum(stats.shortage for stats in all_stats) * nodes // len(all_stats)
    reread = sum(stats.bypassed_bytes.get(Bypass.POOL_FULL.name, 0) for stats in all_stats)
    if not lacking and not reread:
        return []
    name = (
        f"the pool is about {format_size(lacking)} too small"
        if lacking
        else "the pool is too small"
    )
    room = format_size(sum(stats.capacity for stats in all_stats))
    line = (
        f"uncached: {name}, with {room} on this job's nodes: add nodes, or give --cache more room"
    )
    return [Miss(name, line, max(lacking, reread))]


def _several(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"
