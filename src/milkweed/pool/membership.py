"""The roster, for an agent's many threads: it can be asked, changed and waited on."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from milkweed.pool.roster import Member, Milestone, Roster

Result = TypeVar("Result")


class Membership:
    def __init__(self, me: Member) -> None:
        self._roster = Roster(me)
        self._changed = threading.Condition()
        self.lost: frozenset[int] = frozenset()  # live members that this node cannot reach
        self.on_change: Callable[[], None] = lambda: None  # called with no lock of ours held

    @property
    def me(self) -> Member:
        return self._roster.me

    def get(self, node_id: int) -> Member | None:
        return self._roster.members.get(node_id)

    def is_reachable(self, node_id: int) -> bool:
        return node_id in self._roster.live and node_id not in self.lost

    def all(self) -> list[Member]:
        """Returns all members, with this node and those that are gone."""
        with self._changed:
            return list(self._roster.members.values())

    def reachable(self) -> list[Member]:
        return [member for member in self.all() if self.is_reachable(member.node_id)]

    def of_our_job(self) -> list[Member]:
        """Returns the job's reachable nodes, this one too: the job's first node, and then by age."""
        job = self.me.job
        members = [member for member in self.reachable() if member.job == job]
        return sorted(members, key=lambda member: (member.node_id != job, member.age))

    def wait_for(self, condition: Callable[[], Result], seconds: float | None) -> Result:
        """Waits for the condition. Nothing changes while that is being called."""
        with self._changed:
            return self._changed.wait_for(condition, seconds)

    def await_milestone(self, milestone: Milestone, seconds: float | None) -> None:
        """Waits until the job's nodes that are here now have reached it, or are lost."""
        members = self._roster.members
        behind = [member.node_id for member in self.of_our_job()]

        def are_all_there() -> bool:
            while behind and (
                not self.is_reachable(behind[-1]) or members[behind[-1]].milestone >= milestone
            ):
                behind.pop()
            return not behind

        self.wait_for(are_all_there, seconds)

    @contextmanager
    def roster(self) -> Iterator[Roster]:
        with self._changed:
            before = self._roster.end, self.lost
            yield self._roster
            has_changed = before != (self._roster.end, self.lost)
            self._changed.notify_all()
        if has_changed:
            self.on_change()

    def ask(self, question: Callable[[Roster], Result]) -> Result:
        with self._changed:
            return question(self._roster)

    def change(self, **fields: Any) -> None:
        with self.roster() as roster:
            roster.change(**fields)

    def merge(self, members: Iterable[Member]) -> None:
        """Takes in others' descriptions. Most are known already, and then nobody is woken."""
        if news := list(filter(self._roster.is_news, members)):
            with self.roster() as roster:
                roster.merge(news)

    def set_lost(self, node_id: int, is_lost: bool) -> bool:
        """Records whether the node can be reached. Returns whether that is news."""
        with self.roster():
            was_lost = node_id in self.lost
            self.lost = self.lost | {node_id} if is_lost else self.lost - {node_id}
        return was_lost != is_lost
