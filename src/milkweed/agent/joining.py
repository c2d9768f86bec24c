"""This node's way into its pool and its job, at the start or after a restart; and its way out."""

import logging
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from milkweed.abi import pump
from milkweed.abi.node_stats import NodeStats, Outcome
from milkweed.abi.session import SessionDirectory, data_digest, digest
from milkweed.abi.settings import Endpoint, Settings
from milkweed.agent.meetings import AtEndpoint, InDirectory
from milkweed.agent.stats_collector import StatsCollector
from milkweed.base.files import publish
from milkweed.base.threads import start_thread
from milkweed.errors import CannotCacheError, Warn
from milkweed.pool import (
    Address,
    Gossip,
    Listener,
    Member,
    Membership,
    Milestone,
    Peers,
    choose_job,
)
from milkweed.store import OpenTier

# Nodes that are launched together come within moments of each other. Going on without them would cost
# reads of the source, since they may have room or copies.
QUIET_SECONDS, MOST_GATHERING_SECONDS = 1.5, 5.0
CHOOSING_SECONDS = 5.0  # A new node waits this long for older ones to choose their job.
LONELY_SECONDS = 60.0  # The user is warned if no other node has come by then.
KEPT_MEMBERS = 16  # A restarted agent knows this many others to call on.
# A restart raises the member's version by this, to get above all earlier ones.
RESTART_STEP = 1 << 32
log = logging.getLogger(__name__)


class _SavedMembership(msgspec.Struct):
    """What a restarted agent needs to rejoin its pool."""

    me: Member
    pool_key: bytes
    others: list[Member]


class Joining:
    def __init__(
        self,
        session: SessionDirectory,
        settings: Settings,
        tiers: Sequence[OpenTier],
        most_waiting: int,
        warn: Warn,
    ) -> None:
        self._status, self._settings, self._warn = session.status, settings, warn
        self._path = session.path / "standing"
        if self._path.exists():
            saved = msgspec.msgpack.decode(self._path.read_bytes(), type=_SavedMembership)
        else:
            saved = _SavedMembership(_describe(settings, session.setup.node_id, tiers), b"", [])
        self._listener = self._listen(saved, most_waiting) if settings.pool else None
        address = self._listener.address if self._listener else saved.me.address
        version = saved.me.version + RESTART_STEP
        self.membership = Membership(
            msgspec.structs.replace(saved.me, address=address, version=version)
        )
        self.membership.merge(saved.others)
        self.peers = Peers(self.membership, self._listener)
        self.gossip = Gossip(self.membership, self.peers)
        self.stats_collector = StatsCollector(self.membership, self.peers, settings.stats_file)
        self._meetings = self._choose_meetings(self._listener) if self._listener else None
        self._keep()

    def _choose_meetings(self, listener: Listener) -> AtEndpoint | InDirectory:
        pool = self._settings.pool
        parts = self._settings, self.membership, self.gossip, listener, self._warn
        if isinstance(pool, Endpoint):
            return AtEndpoint(pool, *parts)
        assert pool
        return InDirectory(pool, *parts)

    def _listen(self, saved: _SavedMembership, most_waiting: int) -> Listener | None:
        address = saved.me.address
        ports = [address.port] if address.port else self._settings.ports
        try:
            listener = Listener.on_any(address.host, ports, most_waiting, pump.admit_peer)
        except OSError as error:
            where = f"{address.host}, ports {ports[0]} to {ports[-1]}" if ports else address.host
            cause = f"cannot listen on {where}: {error.strerror}"
            if address.port:
                raise CannotCacheError(cause) from None
            self._warn(cause, fallback="this node caches alone")
            return None
        listener.pool_key = saved.pool_key or listener.pool_key
        return listener

    def start_placing(self) -> None:
        """Joins placement, with the pool's first size of units, so that all jobs cut alike."""
        members = sorted(self.membership.reachable(), key=lambda member: member.age)
        chosen = next((member.cut_for for member in members if member.cut_for), None)
        largest = max((member.largest_tier for member in members), default=0)
        cut_for = self.membership.me.cut_for or chosen or largest or self._settings.memory // 4 or 1
        with self.membership.roster() as roster:
            roster.change(cut_for=cut_for)
            roster.start_placing(time.time_ns())
        self._keep()
        self.gossip.flush()

    def reach(self, milestone: Milestone) -> None:
        with self.membership.roster() as roster:
            roster.change(milestone=max(milestone, roster.me.milestone))
        if milestone >= Milestone.LEAVING:
            self.gossip.flush()

    def _keep(self) -> None:
        me = self.membership.me
        others = [each for each in self.membership.reachable() if each.node_id != me.node_id]
        with suppress(OSError):  # the session may have been wiped for a moment
            saved = _SavedMembership(me, self.peers.pool_key, others[:KEPT_MEMBERS])
            publish(self._path, msgspec.msgpack.encode(saved))

    # Coming

    def join(self) -> None:
        """Meets the pool and chooses a job. After a restart, callers queue until this is called."""
        if self._listener:
            self._listener.open()
            self.gossip.start()
        if self.membership.me.job:  # it was restarted, and the directory may hang
            start_thread(self._meet, False)
            return
        self._meet(is_new=True)
        self.gossip.flush()
        settings, membership = self._settings, self.membership
        most = None if settings.job else settings.nodes

        def decide(may_wait: bool = True) -> int:
            if job := choose_job(membership.me, membership.all(), membership.lost, most, may_wait):
                membership.change(job=job)  # before any other node can be greeted
            return job

        self._status.job = membership.wait_for(decide, CHOOSING_SECONDS) or decide(may_wait=False)
        self._keep()
        if settings.nodes > 1:
            start_thread(self._warn_if_left_alone)
        log.info("node %x of job %x", self.peers.me, self._status.job)

    def _meet(self, is_new: bool) -> None:
        if self._meetings:
            self._meetings.attend(is_new)

    def _warn_if_left_alone(self) -> None:
        """Warns early, so that a long job need not end for its user to hear that it is alone."""
        time.sleep(LONELY_SECONDS)
        if self.nodes_that_came() == 1:
            self.warn_of_missing_nodes()

    def warn_of_missing_nodes(self) -> None:
        came, expected = self.nodes_that_came(), self._settings.nodes
        if came < expected:
            why = f". {self._meetings.why_nodes_are_missing()}" if self._meetings else ""
            text = f"only {came} of the {expected} nodes that were expected have come{why}"
            self._warn(text, subject="missing nodes")

    def nodes_that_came(self) -> int:
        job = self.membership.me.job
        return sum(member.job == job for member in self.membership.all()) if job else 1

    def await_nodes(self, patiently: bool = False) -> None:
        """Waits for the nodes that are expected, as long as they keep coming."""
        most = self._settings.join_timeout
        deadline = time.monotonic() + (most if patiently else min(most, MOST_GATHERING_SECONDS))
        takes_any = self._settings.is_uncounted and not patiently
        while (came := self.nodes_that_came()) < self._settings.nodes or takes_any:
            left = deadline - time.monotonic()
            seconds = left if patiently else min(left, QUIET_SECONDS)
            if not self.membership.wait_for(lambda: self.nodes_that_came() > came, seconds):
                return

    # Going

    def settle_stats(self, own: NodeStats) -> Outcome:
        return self.stats_collector.settle(own)

    def tidy(self) -> None:
        if self._meetings:
            self._meetings.leave()


def _describe(settings: Settings, node_id: int, tiers: Sequence[OpenTier]) -> Member:
    limits = [tier.limit for tier in tiers]
    real_roots = [each.path for each in settings.datasets if not each.is_virtual]
    return Member(
        node_id,
        version=1,
        joined=time.time_ns(),
        address=Address(settings.listen, 0),
        capacity=sum(limits),
        largest_tier=max(limits, default=0),
        machine=_number(os.uname().nodename, [tier.path for tier in settings.tiers[:1]]),
        name_digest=_number(
            settings.job or data_digest(settings) if settings.spans_nodes else node_id
        ),
        data=_number(data_digest(settings)),
        paths=_number(sorted(map(repr, settings.datasets)), settings.include, settings.exclude),
        may_write=not (
            settings.spans_nodes and settings.datasets and all(map(_is_read_only, real_roots))
        ),
    )


def _is_read_only(path: Path) -> bool:
    with suppress(OSError):
        return bool(os.statvfs(path).f_flag & os.ST_RDONLY)
    return False


def _number(*parts: object) -> int:
    return int(digest(*parts), 16) >> 1
