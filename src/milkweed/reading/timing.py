"""Keeps a node's Pace and Residence up to date. Without this, it never prefers the source."""

import logging
import time

from milkweed.abi import pump
from milkweed.abi.layout import SmallReads
from milkweed.catalog import Catalog
from milkweed.pool import Placer
from milkweed.reading.policy.contention import CpuContention
from milkweed.reading.policy.pace import Totals
from milkweed.reading.policy.residence import Reads
from milkweed.reading.source_reader import SourceReader

LOOK_SECONDS = 0.2
log = logging.getLogger(__name__)


def keep_timing(catalog: Catalog, source: SourceReader, placer: Placer) -> None:
    pace, residence, throttle = source.pace, source.residence, source.throttle
    session, small, contention = catalog.session, SmallReads(), CpuContention(LOOK_SECONDS)
    peers = session.stats.from_peers
    while True:
        time.sleep(LOOK_SECONDS)
        now, earlier = time.monotonic(), (pace.peers_are_slower, residence.is_in_memory)
        from_peers = Totals(peers.files, peers.bytes, peers.ns / 1e9)
        from_source = Totals(throttle.files, throttle.bytes, throttle.seconds)
        pace.look(now, from_peers, from_source, contention.look())
        pump.count_small_reads(small)
        reads = Reads(small.all, small.from_memory, small.waited)
        residence.look(now, reads, peers.files, placer.has_peers)
        decisions = pace.peers_are_slower, residence.is_in_memory
        session.status.needs_no_samples = any(decisions) and not source.wants_timing
        if decisions != earlier:
            log.info("peers are slower: %s; the source is in memory: %s", *decisions)
            catalog.withdraw_shortcuts()
