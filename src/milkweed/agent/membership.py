"""This node as a member of its pool: meeting the others, or coming back after a restart."""

import logging
import os
from collections.abc import Callable
from pathlib import Path

import msgspec

from milkweed.abi import pump
from milkweed.abi.session import SessionDirectory, digest
from milkweed.abi.settings import Settings
from milkweed.base.files import make_private, publish
from milkweed.coherence.fences import Fences, fences_in
from milkweed.coherence.writes import leave_sign
from milkweed.errors import CannotCacheError, Warn
from milkweed.pool import Listener, Meeting, Peers
from milkweed.pool.messages import Address, Member, Roster, TooLate
from milkweed.store import OpenTier

log = logging.getLogger(__name__)


class _Standing(msgspec.Struct):
    """Kept in the session's directory, for a restarted agent."""

    roster: Roster
    me: int
    key: bytes
    earlier_fences: frozenset[str]
    outsider: bool = False  # the job has other nodes, which know nothing of this one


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
        self._listener: Listener | None = None

    def establish(self, tiers: list[OpenTier], on_leading: Callable[[], None]) -> Peers:
        path = self._session.path / "standing"
        if path.exists():
            standing = msgspec.msgpack.decode(path.read_bytes(), type=_Standing)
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
            self._session.state.outsider = standing.outsider
            everyone = self._session.state.fence if standing.outsider else None
            self.fences = Fences(
                self._directory, standing.roster, standing.me, standing.earlier_fences, everyone
            )
        return self.peers

    def admit_peers(self) -> None:
        """A restarted agent calls this only once it can serve; until then, callers queue."""
        if self._listener:
            listener, self._listener = self._listener, None
            listener.open()

    def _listen_again(self, standing: _Standing) -> None:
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

    def _join(self, tiers: list[OpenTier], on_leading: Callable[[], None]) -> _Standing:
        settings, limits = self._settings, [tier.limit for tier in tiers]
        machine = digest(os.uname().nodename, [tier.path for tier in settings.tiers[:1]])
        address = Address(settings.listen, 0)
        me = Member(self._token(), machine, address, sum(limits), max(limits, default=0))
        alone = _Standing(
            Roster(os.urandom(8).hex(), [me], False), 0, b"", frozenset(), outsider=True
        )
        if settings.nodes == 1:
            return alone
        try:
            return self._meet(me, alone, on_leading)
        except CannotCacheError as error:
            reason = str(error)
        except OSError as error:
            reason = f"cannot meet the other nodes in {settings.pool}: {error.strerror}"
        blind = "" if self._directory else ", and will not see what others change in the dataset"
        self._warn(reason, fallback=f"this node caches alone{blind}")
        return alone

    def _meet(self, me: Member, alone: _Standing, on_leading: Callable[[], None]) -> _Standing:
        settings = self._settings
        if not self._directory:
            assert settings.pool
            make_private(settings.pool)  # fails as it did for `run`, with the cause
            raise CannotCacheError(f"cannot meet the other nodes in {settings.pool}")
        alone.earlier_fences = earlier = fences_in(self._directory)
        listener = self._listen(me.address)
        me = msgspec.structs.replace(me, address=listener.address)
        self.meeting = Meeting(self._directory, settings.nodes, settings.join_timeout, listener, me)
        self.admit_peers()
        answer = self.meeting.attend(on_leading, unique=settings.job is not None)
        if isinstance(answer, TooLate):
            leave_sign(self._directory / f"late.{answer.pool}")
            alone.earlier_fences = earlier - {f"fence.{answer.pool}.others"}
            self._warn("the pool had formed before this node came; it caches alone")
            return alone
        if not answer.complete:
            came = f"only {len(answer.members)} of {settings.nodes} nodes came"
            self._warn(f"{came} within {settings.join_timeout:g} s; going on with those")
        return _Standing(answer, answer.members.index(me), listener.key, earlier)

    def _token(self) -> str:
        """The same after a restart, so that a node that joins twice counts once."""
        path = self._session.path / "token"
        publish(path, os.urandom(8).hex().encode(), replace=False)
        return path.read_text()

    def leave(self, all_finished: bool) -> None:
        if self.meeting:
            self.meeting.tidy()
        if self.fences and all_finished:
            self.fences.remove()
