"""Keeps a node's Pace up to date. Without this, it never steps aside."""

import logging
import os
import time
from pathlib import Path

from milkweed.agent.reading.pace import Totals
from milkweed.agent.reading.source_reader import SourceReader
from milkweed.catalog import Catalog

LOOK_SECONDS = 0.2
log = logging.getLogger(__name__)


def keep_timing(catalog: Catalog, source: SourceReader) -> None:
    pace, throttle, peers = source.pace, source.throttle, catalog.view.session.contents.from_peers
    while True:
        time.sleep(LOOK_SECONDS)
        were_slower = pace.peers_are_slower
        from_peers = Totals(peers.files, peers.bytes, peers.ns / 1e9)
        from_source = Totals(throttle.files, throttle.bytes, throttle.seconds)
        pace.look(time.monotonic(), from_peers, from_source, _is_crowded())
        if pace.peers_are_slower != were_slower:
            log.info("peers are %s slower than the source", "no longer" if were_slower else "now")
            catalog.shortcuts[:] = 0


def _is_crowded() -> bool:
    try:
        runnable = int(Path("/proc/loadavg").read_text().split()[3].partition("/")[0])
    except OSError:
        return False
    return runnable - 1 > (os.cpu_count() or 1)
