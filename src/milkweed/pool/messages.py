"""What agents say to each other, beside asking for content, and what each message is answered by."""

from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from milkweed.abi.layout import Scope
from milkweed.abi.node_stats import NodeStats
from milkweed.pool.placement import Message as PlacementMessage
from milkweed.pool.roster import Count, Member, News, NodeId


class Ping(Struct, tag=True, frozen=True):
    pass


# Between any two members. Units go by their keys.


class Placing(Struct, tag=True, frozen=True):
    sender: NodeId
    members: list[Member]  # the sender, and all whom the messages name
    lost: list[NodeId]
    messages: list[PlacementMessage]


class TakeOver(Struct, tag=True, frozen=True):
    """A leaving node tells a holder to fetch these units. It is answered when that is done."""

    sender: NodeId
    keys: list[Count]


class ReadGroup(Struct, tag=True, frozen=True):
    """Asks the reader of an archive's group for a unit. It is answered once that has been read."""

    key: Count
    is_again: bool  # the unit is still lacking, so the reader must begin again if it is past it


class TakeFromGroup(Struct, tag=True, frozen=True):
    """A group's reader tells a holder to fetch these units. It is answered when that is done."""

    sender: NodeId
    keys: list[Count]


# Within a job


Hash = Annotated[int, Meta(ge=0)]  # of a real path
Doubt = tuple[Hash, Scope]
Observation = tuple[Hash, Hash, int]  # as in abi/layout.py


class Doubted(Struct, tag=True, frozen=True):
    doubts: list[Doubt]


class Round(Struct, tag=True, frozen=True):
    """Asks each node for its promise, and says whether all gave theirs in the round before."""

    leader: NodeId
    number: Count
    job_nodes: Count  # a digest of the job's nodes, as the leader knows them
    was_complete: bool


class WhoChanged(Struct, tag=True, frozen=True):
    """Asks who made a change. The node that did says `yes`."""

    observation: Observation


class Begin(Struct, tag=True, frozen=True):
    """A scan is about to look at the source. Any number of surveys may come of it."""

    scan: Count
    is_first: bool  # it began with the job, so every doubt so far is later


class SurveyPart(Struct, tag=True, frozen=True):
    """A part of a survey. After the last, each node answers with its objections, and with `yes` if it
    has some files of a unit."""

    scan: Count
    survey: Hash
    offset: Count
    content: bytes
    is_last: bool
    is_kept: bool  # it comes from an earlier job, and is of immutable datasets


class ClaimRest(Struct, tag=True, frozen=True):
    """Lets nodes claim the units of which they have some files, now that whole ones are taken."""

    survey: Hash


class SurveyOutcome(Struct, tag=True, frozen=True):
    survey: Hash
    doubts: list[Doubt]
    being_written: list[Hash]
    is_trusted: bool  # every node that could have objected has had the chance


class End(Struct, tag=True, frozen=True):
    scan: Count
    has_listed_ahead: bool = False  # it was the scan of the named datasets
    is_complete: bool = False  # It has left nothing of them for later.
    failure: str | None = None  # why a virtual dataset cannot be listed
    too_large: tuple[bytes, ...] = ()  # directories for whose listings there is no memory


CoherenceWord = Doubted | Round | WhoChanged
SurveyWord = Begin | SurveyPart | ClaimRest | SurveyOutcome | End


class Spread(Struct, tag=True, frozen=True):
    """Carries a word for the receiver and those `onward`. The answer has the Replies of them all."""

    word: CoherenceWord | SurveyWord
    onward: list[NodeId]


class Replies(Struct, tag=True, frozen=True):
    silent: frozenset[NodeId] = frozenset()  # the nodes that were not reached, or failed
    doubts: frozenset[Doubt] = frozenset()
    being_written: frozenset[Hash] = frozenset()
    yes: bool = False

    def __or__(self, other: "Replies") -> "Replies":
        return Replies(
            self.silent | other.silent,
            self.doubts | other.doubts,
            self.being_written | other.being_written,
            self.yes or other.yes,
        )


class Want(Struct, tag=True, frozen=True):
    """Asks the leader for surveys. The answer, after the files', says whether all is listed."""

    asker: Member
    files: list[bytes] = []
    directories: list[bytes] = []  # These have no listing.
    changed: list[bytes] = []  # directories whose listings the asker lacks, or that lack files
    trees: list[bytes] = []  # directories of which many subdirectories are in use
    renewals: list[bytes] = []  # directories, or files met alone, that are in doubt


class Observed(Struct, tag=True, frozen=True):
    """Tells the leader of a change. It is answered once every node has any doubt that it calls for."""

    observation: Observation


class GetSnapshot(Struct, tag=True, frozen=True):
    """Asks for a part of the catalog. The answer is a SnapshotPart, which is empty at the end."""

    asker: NodeId
    offset: Count


class SnapshotPart(Struct, tag=True, frozen=True):
    content: bytes


class ScanPart(Struct, tag=True, frozen=True):
    """Asks for help with a scan. The answer is a ScannedPart or None, which only sources/ can read."""

    order: bytes


class ScannedPart(Struct, tag=True, frozen=True):
    result: bytes


class TakeStats(Struct, tag=True, frozen=True):
    """A leaving node hands statistics on. The answer is None if the receiver is leaving too."""

    all_stats: list[NodeStats]


class StatsTaken(Struct, tag=True, frozen=True):
    stats_file: str | None


class WasRead(Struct, tag=True, frozen=True):
    """Asks to refresh the access times of files on one mount. The answer is 0 if those do not move."""

    paths: list[bytes]


# From `milkweed status`


class Describe(Struct, tag=True, frozen=True):
    """Asks for a Description."""

    with_members: bool


class Description(Struct, tag=True, frozen=True):
    """What a node says of itself. Its texts are printable."""

    host: str
    job: str
    share: str | None
    datasets: list[str]
    state: str
    capacity: int
    used: int
    counters: dict[str, int]
    rates: dict[str, float]  # of the counters of bytes, in the last few seconds
    members: list[Member]


Message = (
    Ping
    | News
    | Placing
    | TakeOver
    | ReadGroup
    | TakeFromGroup
    | Spread
    | Want
    | Observed
    | GetSnapshot
    | ScanPart
    | TakeStats
    | WasRead
    | Describe
)
Answer = News | Replies | SnapshotPart | ScannedPart | StatsTaken | Description | bool | int | None

encode = msgspec.msgpack.encode
decode_message = msgspec.msgpack.Decoder(Message).decode
decode_answer = msgspec.msgpack.Decoder(Answer).decode
