"""This node as a member of its pool: meeting the others, or coming back after a restart."""

import logging
import os
from collections.abc import Callable
from pathlib import Path

import msgspec

from milkweed.abi import pump
from milkweed.abi.session import SessionDirectory, digest, meeting_topic
from milkweed.abi.settings import Settings
from milkweed.base.files import make_private, publish
from milkweed.base.threads import start_thread
from milkweed.coherence.fences import (
    OUT_OF_TOUCH,
    Fences,
    Standing,
    fences_in,
    make_node_permit,
    make_pool_permits,
    no_room_in,
)
from milkweed.errors import OUT_OF_ROOM, CannotCacheError, Warn
from milkweed.pool import Listener, Meeting, Peers, sweep_dead_meetings
from milkweed.pool.messages import Address, Member, Roster, TooLate
from milkweed.store import OpenTier

log = logging.getLogger(__name__)


class Membership:
    def __init__(
        self,
        session: SessionDirectory,
        settings: Settings,
        most_waiting: int,
        warn: Warn,
    ) -> None:
        self._session, self._settings, self._warn = session, settings, warn
        self._most_waiting = most_waiting
        fence = session.state.fence
        self._directory = Path(os.fsdecode(fence)).parent if fence else None
        self.peers: Peers | None = None
        self.meeting: Meeting | None = None
        self.fences: Fences | None = None
        self.must_not_cache: str | None = None  # why not
        self._listener: Listener | None = None

    def establish(self, tiers: list[OpenTier], on_leading: Callable[[], None]) -> Peers:
        path = self._session.path / "standing"  # kept for a restarted agent
        if path.exists():
            standing = msgspec.msgpack.decode(path.read_bytes(), type=Standing)
            self._listen_again(standing)
        else:
            standing = self._join(tiers, on_leading)
            publish(path, msgspec.msgpack.encode(standing))
        log.info(
            "node %d of %d in pool %s",
            standing.me,
            len(standing.roster.members),
            standing.roster.pool,
        )
        self.peers = Peers(standing.roster, standing.me, standing.key)
        if self._directory:
            self.fences = Fences(self._session.state, standing, self._settings.pool_is_relayed)
        self.must_not_cache = standing.must_not_cache
        return self.peers

    def admit_peers(self) -> None:
        """A restarted agent calls this only once it can serve; until then, callers queue."""
        if self._listener:
            listener, self._listener = self._listener, None
            listener.open()

    def _listen_again(self, standing: Standing) -> None:
        if len(standing.roster.members) > 1:
            self._listen(standing.roster.members[standing.me].address).key = standing.key

    def _listen(self, address: Address) -> Listener:
        try:
            self._listener = Listener(
                address.host, address.port, self._most_waiting, pump.admit_peer
            )
        except OSError as error:
            raise CannotCacheError(f"cannot listen on {address.host}: {error.strerror}") from None
        return self._listener

    def _join(self, tiers: list[OpenTier], on_leading: Callable[[], None]) -> Standing:
        settings, limits = self._settings, [tier.limit for tier in tiers]
        machine = digest(os.uname().nodename, [tier.path for tier in settings.tiers[:1]])
        address = Address(settings.listen, 0)
        me = Member(self._token(), machine, address, sum(limits), max(limits, default=0))
        alone = Standing(
            Roster(os.urandom(8).hex(), [me], False), 0, b"", frozenset(), outsider=True
        )
        if settings.nodes == 1:
            return alone
        try:
            return self._meet(me, alone, on_leading)
        except CannotCacheError as error:
            reason = str(error)
        except OSError as error:
            if error.errno in OUT_OF_ROOM:
                alone.must_not_cache = no_room_in(settings.pool)
                return alone
            reason = f"cannot meet the other nodes in {settings.pool}: {error.strerror}"
        blind = "" if self._directory else ", and will not see what others change in the dataset"
        self._warn(reason, fallback=f"this node caches alone{blind}")
        return alone

    def _meet(self, me: Member, alone: Standing, on_leading: Callable[[], None]) -> Standing:
        settings, directory = self._settings, self._directory
        assert settings.pool
        # If this failed for `run`, it fails again here, with the cause.
        if make_private(settings.pool, meeting_topic(settings)) != directory or not directory:
            raise CannotCacheError(f"cannot meet the other nodes in {settings.pool}")
        # In a directory that is this job's alone, an earlier fence may be a living pool's.
        earlier = frozenset() if settings.pool_is_relayed else fences_in(directory)
        alone.earlier_fences = earlier if settings.job is None else frozenset()
        make_node_permit(directory, me.token)
        listener = self._listen(me.address)
        me = msgspec.structs.replace(me, address=listener.address)
        self.meeting = meeting = Meeting(
            directory, settings.nodes, settings.join_timeout, listener, me
        )
        self.admit_peers()

        def lead() -> None:
            on_leading()
            make_pool_permits(directory, meeting.pool)
            start_thread(sweep_dead_meetings, directory)

        answer = meeting.attend(lead, unique=settings.job is not None)
        if isinstance(answer, TooLate):
            alone.missed_pool = answer.pool
            alone.must_not_cache = OUT_OF_TOUCH if answer.has_changed else None
            self._warn("the pool had formed before this node came; it caches alone")
            return alone
        if not answer.complete:
            came = f"only {len(answer.members)} of {settings.nodes} nodes came"
            self._warn(f"{came} within {settings.join_timeout:g} s; going on with those")
            earlier = alone.earlier_fences
        return Standing(answer, answer.members.index(me), listener.key, earlier)

    def _token(self) -> str:
        """The same after a restart, so that a node that joins twice counts once."""
        path = self._session.path / "token"
        publish(path, os.urandom(8).hex().encode(), replace=False)
        return path.read_text()

    def leave(self, all_finished: bool) -> None:
        if self.meeting:
            self.meeting.tidy()
        if self.fences:
            self.fences.tidy(all_finished)
