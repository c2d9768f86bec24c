"""Who is in the pool, as one node knows it. Pure: no I/O, clock or thread.

Each member describes itself, and the highest version of a description wins, so news may come in any
order and by any way. Others can only add that a member is dead, which it denies with a new version.

Each node passes news to its *partners*. In a small pool those are all the others. In a large one they
make a tree, in which each node's parent is an older member; the oldest has none.
"""

from collections.abc import Collection, Iterable
from enum import IntEnum
from typing import Annotated, Any

from msgspec import Meta, Struct
from msgspec.structs import replace

SMALL_POOL = 8  # Up to this size, each node trades news with all the others.
REMEMBERED = 1024  # This many members of other jobs are remembered after they have gone.

Count = Annotated[int, Meta(ge=0, le=(1 << 63) - 1)]
NodeId = Count  # a node's random name, which it keeps when its agent is restarted
Text = Annotated[str, Meta(max_length=256)]


class Address(Struct, frozen=True, array_like=True):
    host: Text
    port: Annotated[int, Meta(ge=0, le=65535)]


class Milestone(IntEnum):
    """How far a member has come. It only ever moves down this list."""

    JOINED = 0
    PLACING = 1  # it takes part in placement
    READY = 2  # it takes in surveys, and serves its programs
    LISTED = 3  # its catalog has all of the named datasets
    STAGED = 4  # `milkweed stage` has had this node's share placed
    LEAVING = 5  # it still serves what it has, but pins nothing
    LEFT = 6  # its programs no longer use the cache


class Member(Struct, frozen=True, array_like=True, gc=False):
    node_id: NodeId
    version: Count
    joined: Count  # about when; later than the member that it joined through
    address: Address
    capacity: Count = 0
    largest_tier: Count = 0
    # Digests, of which nothing but equality is asked
    machine: Count = 0  # the same for the node's next job
    name_digest: Count = 0  # its job's name; or if that has none, its datasets
    data: Count = 0  # its datasets
    paths: Count = 0  # where it shows them
    may_write: bool = True  # False if all its datasets are read-only to it
    # What it fills in as it starts
    job: NodeId = 0  # the job's first node
    cut_for: Count = 0  # the size of tier that its units are cut for
    placing_since: Count = 0  # later than every member that it knew to be placing
    milestone: Milestone = Milestone.JOINED
    is_finished: bool = False  # its commands have ended
    is_dead: bool = False
    left_untold: bool = False  # some node may not have heard of all that it changed

    @property
    def is_live(self) -> bool:
        return not self.is_dead and self.milestone < Milestone.LEFT

    @property
    def is_working(self) -> bool:
        return self.is_live and not self.is_finished

    @property
    def is_placing(self) -> bool:
        return not self.is_dead and Milestone.PLACING <= self.milestone < Milestone.LEAVING

    @property
    def age(self) -> tuple[int, int]:
        """Returns a key that sorts the oldest first."""
        return self.joined, self.node_id


class News(Struct, tag=True, frozen=True):
    """A part of the sender's log. The answer is a part of the receiver's."""

    sender: NodeId
    members: list[Member]
    start: Count  # 0 if this is all that the sender knows
    end: Count
    heard: Count  # how far the sender has the receiver's log
    is_child: bool


class Roster:
    def __init__(self, me: Member) -> None:
        """A restarted agent must give a version far above its last: its log is numbered from there."""
        self.me = me
        self.members = {me.node_id: me}
        self.live = {me.node_id}
        self._log, self._log_start = [me], me.version
        self._heard: dict[int, int] = {}  # of each node's log
        self._told: dict[int, int] = {}  # of ours
        self._parent: int | None = None
        self._children: set[int] = set()

    @property
    def end(self) -> int:
        """Returns the end of the log, which rises with every change."""
        return self._log_start + len(self._log)

    def change(self, **fields: Any) -> None:
        """Changes this node's own description."""
        self.me = replace(self.me, **{"version": self.me.version + 1} | fields)
        self._record(self.me)

    def start_placing(self, now: int) -> None:
        since = max(now, *(member.placing_since + 1 for member in self.members.values()))
        self.change(placing_since=since, milestone=max(self.me.milestone, Milestone.PLACING))

    def declare_dead(self, node_id: int) -> None:
        if node_id in self.live:
            self._record(replace(self.members[node_id], is_dead=True))

    def is_news(self, member: Member) -> bool:
        known = self.members.get(member.node_id)
        return not known or (member.version, member.is_dead) > (known.version, known.is_dead)

    def merge(self, members: Iterable[Member]) -> None:
        for member in filter(self.is_news, members):
            if member.node_id == self.me.node_id:
                self.change(version=member.version + 1)
            else:
                self._record(member)
        if len(self._log) > 2 * len(self.live) + 4 * REMEMBERED + len(self.members):
            self._shorten_log()

    def _record(self, member: Member) -> None:
        self.members[member.node_id] = member
        self._log.append(member)
        (self.live.add if member.is_live else self.live.discard)(member.node_id)

    def _shorten_log(self) -> None:
        """Drops old descriptions. Each partner then gets all of the log once more."""
        latest = [member for member in self._log if self.members.get(member.node_id) is member]
        gone = [
            each for each in latest if not each.is_live and each.name_digest != self.me.name_digest
        ]
        for member in gone[:-REMEMBERED]:
            for table in (self.members, self._heard, self._told):
                table.pop(member.node_id, None)
        self._log_start = self.end + 1
        self._log = [member for member in latest if member.node_id in self.members]

    # Passing it on

    def parent(self, lost: Collection[int] = ()) -> int | None:
        def fits(node_id: int) -> bool:
            is_there = node_id in self.live and node_id not in lost
            return is_there and self.members[node_id].age < self.me.age

        if not (self._parent and fits(self._parent)):
            # Any will do, but each node must have its own favourite, or one would get them all.
            older, me = filter(fits, self.live), self.me.node_id
            self._parent = min(older, key=lambda node_id: hash((node_id, me)), default=None)
        return self._parent

    def prefer_as_parent(self, node_id: int) -> None:
        if self.members[node_id].age > self.me.age:
            self.change(joined=self.members[node_id].joined + 1)
        self._parent = node_id

    def partners(self, lost: Collection[int] = ()) -> set[int]:
        self._children &= self.live
        parent = self.parent(lost)
        near = self.live if len(self.live) <= SMALL_POOL else self._children
        return {*near, parent or self.me.node_id}.difference(lost, [self.me.node_id])

    def watched(self, lost: Collection[int] = ()) -> int | None:
        """Returns the next member round a ring, to notice one that died with its partners."""
        others = self.live.difference(lost, [self.me.node_id])
        return min(filter(self.me.node_id.__lt__, others), default=min(others, default=None))

    def has_heard(self, node_id: int, end: int) -> bool:
        return self._told.get(node_id, 0) >= end

    def news_for(self, node_id: int) -> News:
        start = self._told.get(node_id, 0)
        start = start if start > self._log_start else 0
        part = self._log[max(start - self._log_start, 0) :]
        members = [member for member in part if self.members.get(member.node_id) is member]
        heard = self._heard.get(node_id, 0)
        return News(self.me.node_id, members, start, self.end, heard, node_id == self._parent)

    def hear(self, news: News) -> None:
        sender = news.sender
        self.merge(news.members)
        if news.start <= self._heard.get(sender, 0):
            self._heard[sender] = news.end
        self._told[sender] = news.heard
        (self._children.add if news.is_child else self._children.discard)(sender)
