"""This node's place in its pool: meeting the others, or finding its place again after a restart."""

import logging
import os
from collections.abc import Callable
from pathlib import Path

import msgspec

from milkweed import pump
from milkweed.errors import CannotCacheError, Warn
from milkweed.pool.fence import Fences, fences_in, leave_sign
from milkweed.pool.meeting import Meeting
from milkweed.pool.messages import Address, Member, Roster, TooLate
from milkweed.pool.peers import Peers
from milkweed.pool.wire import Gate
from milkweed.private import make_private
from milkweed.session import SessionDirectory, digest
from milkweed.settings import Settings
from milkweed.store.shelf import Shelf

log = logging.getLogger(__name__)


class _Seat(msgspec.Struct):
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
        self._gate: Gate | None = None

    def establish(self, shelves: list[Shelf], on_leading: Callable[[], None]) -> Peers:
        path = self._session.path / "seat"
        if path.exists():
            seat = msgspec.msgpack.decode(path.read_bytes(), type=_Seat)
            self._take_seat_again(seat)
        else:
            seat = self._find_seat(shelves, on_leading)
            path.with_suffix(".new").write_bytes(msgspec.msgpack.encode(seat))
            path.with_suffix(".new").rename(path)
        log.info("node %d of %d in pool %s", seat.me, len(seat.roster.members), seat.roster.pool)
        self.peers = Peers(seat.roster, seat.me, seat.key)
        if self._directory:
            self._session.state.outsider = seat.outsider
            everyone = self._session.state.fence if seat.outsider else None
            self.fences = Fences(
                self._directory, seat.roster, seat.me, seat.earlier_fences, everyone
            )
        return self.peers

    def open_gate(self) -> None:
        """A restarted agent calls this only once it can serve; until then, callers queue."""
        if self._gate:
            gate, self._gate = self._gate, None
            gate.open()

    def _take_seat_again(self, seat: _Seat) -> None:
        if len(seat.roster.members) > 1:
            self._listen(seat.roster.members[seat.me].address).key = seat.key

    def _listen(self, address: Address) -> Gate:
        try:
            self._gate = Gate(address.host, address.port, self._most_waiting, pump.admit_peer)
        except OSError as error:
            raise CannotCacheError(f"cannot listen on {address.host}: {error.strerror}") from None
        return self._gate

    def _find_seat(self, shelves: list[Shelf], on_leading: Callable[[], None]) -> _Seat:
        settings, limits = self._settings, [shelf.limit for shelf in shelves]
        place = digest(os.uname().nodename, [tier.path for tier in settings.tiers[:1]])
        address = Address(settings.listen, 0)
        me = Member(self._token(), place, address, sum(limits), max(limits, default=0))
        alone = _Seat(Roster(os.urandom(8).hex(), [me], False), 0, b"", frozenset(), outsider=True)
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

    def _meet(self, me: Member, alone: _Seat, on_leading: Callable[[], None]) -> _Seat:
        settings = self._settings
        if not self._directory:
            assert settings.pool
            make_private(settings.pool)  # fails as it did for `run`, with the cause
            raise CannotCacheError(f"cannot meet the other nodes in {settings.pool}")
        alone.earlier_fences = earlier = fences_in(self._directory)
        gate = self._listen(me.address)
        me = msgspec.structs.replace(me, address=gate.address)
        self.meeting = Meeting(self._directory, settings.nodes, settings.join_timeout, gate, me)
        self.open_gate()
        answer = self.meeting.attend(on_leading, unique=settings.job is not None)
        if isinstance(answer, TooLate):
            leave_sign(self._directory / f"late.{answer.pool}")
            alone.earlier_fences = earlier - {f"fence.{answer.pool}.others"}
            self._warn("the pool had formed before this node came; it caches alone")
            return alone
        if not answer.complete:
            came = f"only {len(answer.members)} of {settings.nodes} nodes came"
            self._warn(f"{came} within {settings.join_timeout:g} s; going on with those")
        return _Seat(answer, answer.members.index(me), gate.key, earlier)

    def _token(self) -> str:
        """The same after a restart, so that a node that joins twice counts once."""
        path = self._session.path / "token"
        if not path.exists() or not path.read_text():
            path.write_text(os.urandom(8).hex())
        return path.read_text()

    def leave(self, all_finished: bool) -> None:
        if self.meeting:
            self.meeting.tidy()
        if self.fences and all_finished:
            self.fences.remove()
