"""What agents say to each other, beside asking for content, and what each message is answered by."""

from enum import IntEnum
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from milkweed.abi.layout import NOBODY, Mark
from milkweed.pool.placement import Message as PlacementMessage

Count = Annotated[int, Meta(ge=0, le=(1 << 63) - 1)]
Node = Annotated[int, Meta(ge=0, lt=NOBODY)]
Text = Annotated[str, Meta(max_length=256)]


class Address(Struct, frozen=True):
    host: Text
    port: Annotated[int, Meta(ge=0, le=65535)]


class Member(Struct, frozen=True):
    token: Text  # the same after a restart
    machine: Text  # the same for the node's next job
    address: Address
    capacity: Count
    largest_tier: Count


class Roster(Struct, tag=True, frozen=True):
    pool: Text
    members: list[Member]
    complete: bool  # all the nodes that were expected came


class TooLate(Struct, tag=True, frozen=True):
    pool: Text
    complete: bool
    again: bool  # that node was in the pool, so this is its next job
    has_changed: bool = False  # the job has changed its dataset, and will not say so again


class Join(Struct, tag=True, frozen=True):
    """Answered by Roster or TooLate."""

    member: Member


class Ping(Struct, tag=True, frozen=True):
    pass


class Promise(Struct, tag=True, frozen=True):
    """Answered by the milliseconds left of the promises of the receiver's subtree, or of all."""

    whole_pool: bool


class GetCatalog(Struct, tag=True, frozen=True):
    """Answered by CatalogPart, by NoCatalog, or by None if it is still to come."""

    offset: Count


class CatalogPart(Struct, tag=True, frozen=True):
    catalog: int
    size: Count
    content: bytes


class NoCatalog(Struct, tag=True, frozen=True):
    reason: str


class Milestone(IntEnum):
    WHOLE_UNITS_CLAIMED = 0
    READY = 1
    PLACED = 2  # by `milkweed stage`
    FINISHED = 3


class Reach(Struct, tag=True, frozen=True):
    """Answered by how many nodes in a row, from the receiver on, have reached this milestone."""

    milestone: Milestone


class AboutCatalog(Struct, frozen=True):
    """Numbers of entries and units mean nothing to a node with another catalog: it refuses these."""

    catalog: int
    sender: Node


class Placing(AboutCatalog, tag=True, frozen=True):
    lost: list[Node]
    messages: list[PlacementMessage]


class HasCopies(AboutCatalog, tag=True, frozen=True):
    """To a holder: try the sender before the source."""

    units: list[Count]


class Changed(AboutCatalog, tag=True, frozen=True):
    """Answered by a number that is not 0 if nodes outside the pool may be caching."""

    marks: list[tuple[Count, Annotated[int, Meta(ge=Mark.ALTERED.value, le=Mark.GONE.value)]]]


Message = Join | Ping | Promise | GetCatalog | Reach | Placing | HasCopies | Changed
Answer = Roster | TooLate | CatalogPart | NoCatalog | Count | None

encode = msgspec.msgpack.encode
decode_message = msgspec.msgpack.Decoder(Message).decode
decode_answer = msgspec.msgpack.Decoder(Answer).decode
