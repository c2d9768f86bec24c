"""What agents say to each other, beside asking for content, and what each message is answered by."""

from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from milkweed.abi.layout import Mark
from milkweed.abi.tally import Tally
from milkweed.pool.placement import Message as PlacementMessage
from milkweed.pool.roster import Count, Member, News, Text, Token


class Ping(Struct, tag=True, frozen=True):
    pass


# Between any two members. Units go by their keys.


class Placing(Struct, tag=True, frozen=True):
    sender: Token
    members: list[Member]  # the sender, and all whom the messages name
    lost: list[Token]
    messages: list[PlacementMessage]


class TakeOver(Struct, tag=True, frozen=True):
    """To a holder, from a node that is leaving. Answered when it has fetched what it lacked."""

    sender: Token
    keys: list[Count]


# Within a job


class GetCatalog(Struct, tag=True, frozen=True):
    """Answered by CatalogPart, by NoCatalog, or by None if it is still to come."""

    offset: Count


class CatalogPart(Struct, tag=True, frozen=True):
    catalog: int
    size: Count
    content: bytes


class NoCatalog(Struct, tag=True, frozen=True):
    reason: str


class ScanPart(Struct, tag=True, frozen=True):
    """Answered by ScannedPart, or by None. Only sources/ can read either."""

    order: bytes


class ScannedPart(Struct, tag=True, frozen=True):
    result: bytes


class TakeTallies(Struct, tag=True, frozen=True):
    """From a node that is leaving. Answered by TalliesTaken, or by None if the receiver is too."""

    tallies: list[Tally]


class TalliesTaken(Struct, tag=True, frozen=True):
    stats_file: str | None


class GetCheckpointChunk(Struct, tag=True, frozen=True):
    """Answered by CheckpointChunk, or by None if the receiver has no room or sees another file."""

    path: bytes
    version: tuple[int, int, int]  # the size, mtime and ctime
    ino: int  # 0 if the nodes may number inodes differently
    chunk: Count


class CheckpointChunk(Struct, tag=True, frozen=True):
    content: bytes
    checksum: int


class WasRead(Struct, tag=True, frozen=True):
    """Of files on one mount. Answered once their access times are recent: by 0 if those do not move."""

    paths: list[bytes]


class AboutCatalog(Struct, frozen=True):
    """A node with another catalog refuses these."""

    catalog: int


class Admit(AboutCatalog, tag=True, frozen=True):
    """Answered by Admitted. From then on, every writer that tells the receiver tells the member."""

    member: Member


class Admitted(Struct, tag=True, frozen=True):
    marks: bytes  # the table, compressed
    fences: dict[Text, list[Token]]
    earlier_fences: frozenset[Text]


class Changed(AboutCatalog, tag=True, frozen=True):
    """Answered by who else must hear: the node that admitted the receiver, and those it admitted."""

    marks: list[tuple[Count, Annotated[int, Meta(ge=Mark.ALTERED.value, le=Mark.GONE.value)]]]
    fences: dict[Text, list[Token]]  # that are about to be raised, and the nodes that each stops


class Promise(Struct, tag=True, frozen=True):
    """Answered by the milliseconds left of the receiver's lease, or of its subtree's promises."""

    circle: int  # nodes of another give none
    fences: int  # a digest of those that the sender has been told of
    tree: int | None  # a digest of the job's nodes, to ask for the subtree


# From `milkweed status`


class Describe(Struct, tag=True, frozen=True):
    """Answered by Description."""

    with_members: bool


class Description(Struct, tag=True, frozen=True):
    """Its texts are printable."""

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
    | GetCatalog
    | ScanPart
    | GetCheckpointChunk
    | Admit
    | Changed
    | Promise
    | TakeTallies
    | WasRead
    | Describe
)
Answer = (
    News
    | CatalogPart
    | NoCatalog
    | ScannedPart
    | CheckpointChunk
    | Admitted
    | TalliesTaken
    | Description
    | list[Member]
    | Count
    | None
)

encode = msgspec.msgpack.encode
decode_message = msgspec.msgpack.Decoder(Message).decode
decode_answer = msgspec.msgpack.Decoder(Answer).decode
