"""A job's agents: how they meet, how they talk, and who holds what."""

from milkweed.pool.barrier import Barrier
from milkweed.pool.catalog_relay import CatalogRelay
from milkweed.pool.leftovers import sweep_dead_meetings
from milkweed.pool.meeting import Meeting
from milkweed.pool.peers import PeerLostError, Peers
from milkweed.pool.placer import BATCH, Placer
from milkweed.pool.server import Served, Server
from milkweed.pool.wire import SILENCE, Listener

__all__ = [
    "BATCH",
    "SILENCE",
    "Barrier",
    "CatalogRelay",
    "Listener",
    "Meeting",
    "PeerLostError",
    "Peers",
    "Placer",
    "Served",
    "Server",
    "messages",
    "sweep_dead_meetings",
]
