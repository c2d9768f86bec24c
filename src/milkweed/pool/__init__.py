"""The agents that share content: how they meet, how they talk, and who holds what."""

from milkweed.pool.encryption import KeyPair, Keys, require_encryption
from milkweed.pool.gossip import Gossip
from milkweed.pool.job import Job, halves
from milkweed.pool.jobs import choose_job
from milkweed.pool.leftovers import sweep_dead_meetings
from milkweed.pool.meeting import CONTACT, RELEASE, Contact, Meeting
from milkweed.pool.membership import Membership
from milkweed.pool.peers import PeerLostError, Peers
from milkweed.pool.placement import NOBODY
from milkweed.pool.placer import BATCH, Placer
from milkweed.pool.roster import Address, Member, Milestone, News
from milkweed.pool.server import Served, Server
from milkweed.pool.tcp_meeting import TcpMeeting, key_from_secret
from milkweed.pool.wire import SILENCE, Listener, is_an_agent

__all__ = [
    "BATCH",
    "CONTACT",
    "NOBODY",
    "RELEASE",
    "SILENCE",
    "Address",
    "Contact",
    "Gossip",
    "Job",
    "KeyPair",
    "Keys",
    "Listener",
    "Meeting",
    "Member",
    "Membership",
    "Milestone",
    "News",
    "PeerLostError",
    "Peers",
    "Placer",
    "Served",
    "Server",
    "TcpMeeting",
    "choose_job",
    "halves",
    "inquiry",
    "is_an_agent",
    "key_from_secret",
    "messages",
    "require_encryption",
    "simulation",
    "sweep_dead_meetings",
]
