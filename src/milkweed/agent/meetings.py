"""Keeps this node in touch with wherever its pool meets, and says why if others do not come."""

import time
from contextlib import suppress
from pathlib import Path

from milkweed.abi.session import meeting_names
from milkweed.abi.settings import SECRET_VARIABLE, Endpoint, Settings
from milkweed.base.files import make_private
from milkweed.base.threads import start_thread
from milkweed.errors import Warn
from milkweed.pool import (
    Gossip,
    Listener,
    Meeting,
    Membership,
    Milestone,
    TcpMeeting,
    is_an_agent,
    key_from_secret,
    sweep_dead_meetings,
)

REVISIT_SECONDS = 5.0  # The oldest member looks this often for a pool that has split.
RETRY_SECONDS = 0.2
CALL_SECONDS = 0.5
# We wait this long for the node at a tcp:// address, which is within a first access's wait.
HOST_SECONDS = 8.0
SAME_COMMAND = (
    "Each must run milkweed with the same datasets and filters, unless a launcher names the job"
)


def _is_oldest(membership: Membership) -> bool:
    return not membership.ask(lambda roster: roster.parent(membership.lost))


class InDirectory:
    def __init__(
        self,
        directory: Path,
        settings: Settings,
        membership: Membership,
        gossip: Gossip,
        listener: Listener,
        warn: Warn,
    ) -> None:
        self._directory, self._settings, self._membership = directory, settings, membership
        self._gossip, self._listener, self._warn = gossip, listener, warn
        self._meetings: list[Meeting] = []

    def attend(self, is_new: bool) -> None:
        """Meets the others. A node that is not new has met others, and must keep its key."""
        settings, listener, node_id = self._settings, self._listener, self._membership.me.node_id
        try:
            for name in meeting_names(settings):
                directory = make_private(self._directory, name)
                meeting = Meeting(
                    directory, node_id, listener.address, listener, self._gossip.greet
                )
                self._meetings.append(meeting)
                meeting.attend(may_take_key=is_new and len(self._meetings) == 1)
                self._look_for_other_releases(meeting)
        except OSError as error:
            self._warn(
                f"cannot meet the other nodes in {settings.pool}: {error.strerror}",
                fallback="this node caches alone",
            )
        if self._meetings:
            start_thread(self._look_after, self._meetings[0])

    def _look_for_other_releases(self, meeting: Meeting) -> None:
        if any(map(is_an_agent, meeting.other_releases())):
            self._warn(
                "some nodes run another release of milkweed, which cannot talk to this one, so the "
                "two cache apart: give all jobs the same release"
            )

    def _look_after(self, meeting: Meeting) -> None:
        """Tidies the pool's directory and joins up a split pool, while this node is the oldest."""
        has_swept = False
        while self._membership.me.milestone < Milestone.LEAVING:
            is_oldest = _is_oldest(self._membership)
            if is_oldest and not has_swept:
                has_swept = True
                sweep_dead_meetings(meeting.directory.parent)
            time.sleep(REVISIT_SECONDS)
            if is_oldest and self._membership.me.milestone < Milestone.LEAVING:
                with suppress(OSError):
                    meeting.revisit()
                    self._look_for_other_releases(meeting)

    def why_nodes_are_missing(self) -> str:
        if self._meetings and (address := self._meetings[-1].unanswered):
            return (
                f"One at {address.host} did not answer: give --listen an interface by which the "
                "nodes reach each other"
            )
        if self._settings.pool_may_be_local:
            return (
                f"{self._directory} is on no network file system: give --pool a directory that all "
                f"nodes see, or tcp://HOST:PORT with {SECRET_VARIABLE}. {SAME_COMMAND}"
            )
        return f"{SAME_COMMAND}, and see {self._directory}"

    def leave(self) -> None:
        membership = self._membership

        def is_gone(node_id: int) -> bool:
            member = membership.get(node_id)
            return bool(member and not member.is_live)

        is_last = not membership.reachable()
        for meeting in self._meetings:
            meeting.leave(is_gone if is_last else None)
            with suppress(OSError):
                meeting.directory.parent.rmdir()


class AtEndpoint:
    def __init__(
        self,
        endpoint: Endpoint,
        settings: Settings,
        membership: Membership,
        gossip: Gossip,
        listener: Listener,
        warn: Warn,
    ) -> None:
        self._endpoint, self._membership, self._warn = endpoint, membership, warn
        listener.pool_key = key_from_secret()
        self._meeting = TcpMeeting(endpoint, listener.pool_key, gossip.greet_whoever_is_at)
        self._has_met = False

    def attend(self, is_new: bool) -> None:
        deadline = time.monotonic() + HOST_SECONDS
        while not self._visit():
            if time.monotonic() > deadline:
                self._warn(
                    f"cannot meet the other nodes at {self._endpoint}: {self._meeting.trouble}",
                    subject=self._endpoint,
                    fallback="this node caches alone until it can",
                )
                break
            time.sleep(RETRY_SECONDS)
        start_thread(self._keep_visiting)

    def _visit(self) -> bool:
        has_met = self._meeting.attend()
        self._has_met |= has_met
        return has_met

    def _keep_visiting(self) -> None:
        """Visits until it meets the pool. The oldest member goes on, to join up a split one."""
        while True:
            time.sleep(CALL_SECONDS if self._has_met else 5 * RETRY_SECONDS)
            if self._membership.me.milestone >= Milestone.LEAVING:
                return
            if not self._has_met or _is_oldest(self._membership):
                self._visit()

    def why_nodes_are_missing(self) -> str:
        if not self._has_met:
            return f"At {self._endpoint}, {self._meeting.trouble or 'nobody has answered yet'}"
        return f"{SAME_COMMAND}, have the same {SECRET_VARIABLE}, and reach {self._endpoint}"

    def leave(self) -> None:
        """There is nothing to tidy."""
