"""The few lines at the end of a job: where its reads came from, and what missed the cache."""

import os

from milkweed.abi.layout import Bypass, Unseen
from milkweed.abi.session import SessionDirectory
from milkweed.base.sizes import format_size

ADVICE = {
    Bypass.OPENED_FOR_WRITING: "opened for writing: pass mode='r' if the job only reads "
    "(np.memmap: mode='r'; sqlite3: 'file:PATH?mode=ro', uri=True; lmdb: readonly=True, lock=False)",
    Bypass.CHANGED: "the file has changed since the job began, or is SQLite in WAL mode",
    Bypass.NOT_IN_CATALOG: "the file is new, or left out by --include or --exclude",
    Bypass.NOT_READY: "the scan, or the wait for other nodes, had not ended",
    Bypass.FAULT: "an agent, a peer or the file could not be reached; --log FILE tells more",
    Bypass.POOL_FULL: "the caches are full: add nodes, or give --cache more room",
    Bypass.NOT_BY_READ: "a large file was mapped or read through stdio, which takes a whole copy on "
    "this node; later opens get one if --cache has the room",
    Bypass.JOURNALED: "a SQLite file has a journal beside it, so somebody may be writing it",
    Bypass.OTHER_MOUNT: "the path leads to other files than at the job's start; mount them before "
    "`milkweed run`, or run it inside the container",
}
UNSEEN = {
    Unseen.OWN_PRELOAD: "{} ran uncached, and its writes were not seen, since the job replaced "
    "LD_PRELOAD: add to it instead, as in LD_PRELOAD=yours.so:$LD_PRELOAD",
    Unseen.SCRUBBED_ENVIRONMENT: "{} ran uncached, and its writes were not seen: keep LD_PRELOAD and "
    "MILKWEED_SESSION in its environment",
    Unseen.STATIC_PROGRAM: "{} is a static program, so it ran uncached, and its writes were not "
    "seen: use a dynamically linked build",
    Unseen.DEEP_BINDING: "{} was loaded with RTLD_DEEPBIND, so its own reads were not cached, nor its "
    "writes seen: load it without that flag if it touches the dataset",
    Unseen.RAW_CALL: "{} was opened by a raw system call, which is not cached: use libc's open",
    Unseen.NO_SESSION: "{} ran uncached, and its writes were not seen, since it has a /dev/shm of "
    "its own: share the node's with it, or run milkweed inside the container",
    Unseen.CHANGE: "warning: {} changed unseen while it was cached, so the job may have read its old "
    "content. Write it from a program that milkweed can see, or --exclude it",
}
NOTHING_SEEN = (
    "no read was seen under the dataset. Check its path; milkweed cannot see into static programs, "
    "processes started with a scrubbed environment (keep LD_PRELOAD and MILKWEED_SESSION), or "
    "containers (run milkweed inside)"
)


def summary(session: SessionDirectory, expects_reads: bool) -> list[str]:
    counts, state = session.counters(), session.state
    sizes = [format_size(counts[f"bytes_from_{origin}"]) for origin in ("node", "peers", "source")]
    lines = ["read {} from this node, {} from peers and {} from the source".format(*sizes)]
    if any(state.bypasses[reason] for reason in Bypass if reason != Bypass.POOL_FULL):
        lines[0] += ", not counting what bypassed the cache"
    if counts["bytes_to_peers"]:
        lines.append(f"served {format_size(counts['bytes_to_peers'])} to peers")
    for reason in Bypass:
        if times := state.bypasses[reason]:
            example = os.fsdecode(state.examples[reason].path)
            which = f", first {example!r}" if example else ""
            lines.append(
                f"bypassed the cache {times:,} time{'s' * (times > 1)}{which}: {ADVICE[reason]}"
            )
    for way in Unseen:
        if state.unseen[way].taken:
            lines.append(UNSEEN[way].format(repr(os.fsdecode(state.unseen[way].path))))
    if expects_reads and not session.reads_seen():
        lines.append(NOTHING_SEEN)
    return lines
