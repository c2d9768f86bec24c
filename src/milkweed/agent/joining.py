"""This node's way into its pool and its job, at the start or after a restart; and its way out."""

import logging
import os
import time
from collections.abc import Sequence
from contextlib import suppress

import msgspec

from milkweed.abi import pump
from milkweed.abi.session import SessionDirectory, data_digest, digest, job_topic, meeting_topics
from milkweed.abi.settings import Settings
from milkweed.base.files import make_private, publish
from milkweed.base.threads import start_thread
from milkweed.errors import OUT_OF_ROOM, CannotCacheError, Warn
from milkweed.pool import (
    Address,
    Gossip,
    Listener,
    Meeting,
    Member,
    Membership,
    Peers,
    Stage,
    choose_job,
    is_an_agent,
    sweep_dead_meetings,
)
from milkweed.store import OpenTier

# Nodes that are launched together come within moments of each other. Going on without them would cost
# reads of the source, since they may have room or copies.
QUIET_SECONDS, MOST_GATHERING_SECONDS = 1.5, 5.0
ELDERS_SECONDS = 5.0
REVISIT_SECONDS = 5.0
KEPT_MEMBERS = 16
RESTART_STEP = 1 << 32  # of a member's version
log = logging.getLogger(__name__)


class _Standing(msgspec.Struct):
    """Kept for a restarted agent."""

    me: Member
    key: bytes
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
        self._state, self._settings, self._warn = session.state, settings, warn
        self._path = session.path / "standing"
        self._meetings: list[Meeting] = []
        if self._path.exists():
            standing = msgspec.msgpack.decode(self._path.read_bytes(), type=_Standing)
        else:
            standing = _Standing(_describe(settings, self._state.token, tiers), b"", [])
        self._listener = self._listen(standing, most_waiting) if settings.pool else None
        address = self._listener.address if self._listener else standing.me.address
        version = standing.me.version + RESTART_STEP
        self.membership = Membership(
            msgspec.structs.replace(standing.me, address=address, version=version)
        )
        self.membership.merge(standing.others)
        self.peers = Peers(self.membership, self._listener)
        self.gossip = Gossip(self.membership, self.peers)
        self._keep()

    def _listen(self, standing: _Standing, most_waiting: int) -> Listener | None:
        address = standing.me.address
        try:
            listener = Listener(address.host, address.port, most_waiting, pump.admit_peer)
        except OSError as error:
            cause = f"cannot listen on {address.host}: {error.strerror}"
            if address.port:
                raise CannotCacheError(cause) from None
            self._warn(cause, fallback="this node caches alone")
            return None
        listener.key = standing.key or listener.key
        return listener

    def start_placing(self, catalog: int) -> None:
        with self.membership.roster() as roster:
            roster.start_placing(catalog, time.time_ns())
        self._keep()
        self.gossip.flush()

    def reach(self, stage: Stage) -> None:
        with self.membership.roster() as roster:
            roster.change(stage=max(stage, roster.me.stage))
        if stage >= Stage.LEAVING:
            self.gossip.flush()

    def _keep(self) -> None:
        me = self.membership.me
        others = [each for each in self.membership.reachable() if each.token != me.token]
        with suppress(OSError):  # the session may have been wiped for a moment
            standing = _Standing(me, self.peers.key, others[:KEPT_MEMBERS])
            publish(self._path, msgspec.msgpack.encode(standing))

    # Coming

    def join(self) -> None:
        """A restarted agent calls this only once it can serve; until then, callers queue."""
        if self._listener:
            self._listener.open()
            self.gossip.start()
        if self.membership.me.job:  # it was restarted, and the directory may hang
            start_thread(self._meet, False)
            return
        self._meet(may_take_key=True)
        self.gossip.flush()
        settings, membership = self._settings, self.membership
        most = None if settings.job else settings.nodes

        def decide(may_wait: bool = True) -> int:
            if job := choose_job(membership.me, membership.all(), membership.lost, most, may_wait):
                membership.change(job=job)  # before any other node can be greeted
            return job

        self._state.job = membership.wait_for(decide, ELDERS_SECONDS) or decide(may_wait=False)
        self._keep()
        log.info("node %x of job %x", self.peers.me, self._state.job)

    def _meet(self, may_take_key: bool) -> None:
        settings, listener = self._settings, self._listener
        if not settings.pool or not listener:
            return
        try:
            for topic in meeting_topics(settings):
                directory = make_private(settings.pool, topic)
                meeting = Meeting(
                    directory, self.peers.me, listener.address, listener, self.gossip.greet
                )
                self._meetings.append(meeting)
                meeting.attend(may_take_key and len(self._meetings) == 1)
                self._look_for_other_releases(meeting)
        except OSError as error:
            # With no room, the node gets no permit either, and says so then.
            if error.errno not in OUT_OF_ROOM or not settings.spans_nodes:
                is_blind = settings.spans_nodes and not self._state.fence
                self._warn(
                    f"cannot meet the other nodes in {settings.pool}: {error.strerror}",
                    fallback="this node caches alone"
                    + ", and will not see what others change in the dataset" * is_blind,
                )
        if self._meetings:
            start_thread(self._look_after_the_directory, self._meetings[0])

    def _look_for_other_releases(self, meeting: Meeting) -> None:
        if any(map(is_an_agent, meeting.other_releases())):
            self._warn(
                "some nodes run another release of milkweed, which cannot talk to this one, so the "
                "two cache apart: give all jobs the same release"
            )

    def _look_after_the_directory(self, meeting: Meeting) -> None:
        """The oldest member does that for all."""
        has_swept = False
        while self.membership.me.stage < Stage.LEAVING:
            is_oldest = not self.membership.ask(lambda roster: roster.parent(self.membership.lost))
            if is_oldest and not has_swept:
                has_swept = True
                sweep_dead_meetings(meeting.directory.parent)
            time.sleep(REVISIT_SECONDS)
            if is_oldest and self.membership.me.stage < Stage.LEAVING:
                with suppress(OSError):
                    meeting.revisit()
                    self._look_for_other_releases(meeting)

    def nodes_that_came(self) -> int:
        job = self.membership.me.job
        return sum(member.job == job for member in self.membership.all())

    def await_nodes(self, patiently: bool = False) -> None:
        """For those that are expected, as long as they keep coming."""
        most = self._settings.join_timeout
        deadline = time.monotonic() + (most if patiently else min(most, MOST_GATHERING_SECONDS))
        takes_any = self._settings.is_uncounted and not patiently
        while (came := self.nodes_that_came()) < self._state.expected_nodes or takes_any:
            left = deadline - time.monotonic()
            seconds = left if patiently else min(left, QUIET_SECONDS)
            if not self.membership.wait_for(lambda: self.nodes_that_came() > came, seconds):
                return

    # Going

    def tidy(self) -> None:
        membership = self.membership

        def is_gone(token: int) -> bool:
            member = membership.get(token)
            return bool(member and not member.is_live)

        is_last = not membership.reachable()
        for meeting in self._meetings:
            meeting.leave(is_gone if is_last else None)
            with suppress(OSError):
                meeting.directory.parent.rmdir()


def _describe(settings: Settings, token: int, tiers: Sequence[OpenTier]) -> Member:
    limits = [tier.limit for tier in tiers]
    return Member(
        token,
        version=1,
        joined=time.time_ns(),
        address=Address(settings.listen, 0),
        capacity=sum(limits),
        largest_tier=max(limits, default=0),
        machine=_number(os.uname().nodename, [tier.path for tier in settings.tiers[:1]]),
        topic=_number(job_topic(settings) if settings.spans_nodes else token),
        data=_number(data_digest(settings)),
        paths=_number(sorted(map(str, settings.datasets))),
    )


def _number(*parts: object) -> int:
    return int(digest(*parts), 16) >> 1
