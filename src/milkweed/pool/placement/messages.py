"""What the nodes' placements tell each other. Units go by their keys, and nodes by their ids."""

from collections.abc import Iterator
from typing import Annotated

from msgspec import Meta, Struct

NOBODY = 0  # This holder means that the pool has no room for the unit.
NEVER_REFUSED = 255

Number = Annotated[int, Meta(ge=0, le=(1 << 63) - 1)]


class Ask(Struct, tag=1, array_like=True, frozen=True):
    """Asks who holds a unit. The arbiter's catalog may lack it, so this describes it."""

    key: Number
    asker: Number
    data: Number  # nodes with the same may be offered it
    size_class: Annotated[int, Meta(ge=0, lt=NEVER_REFUSED)]
    is_willing: bool  # to pin it
    has_spare: bool
    will_keep_spare: bool
    last_holder: Number  # It is gone, though the arbiter may not have heard.


class Tell(Struct, tag=2, array_like=True, frozen=True):
    key: Number
    holder: Number


class Refusals(Struct, array_like=True, frozen=True):
    """By place in the participants, the smallest size class that a node is known to turn down.

    Passed along with offers, so that an arbiter need not try every full node for itself.
    """

    participants: int  # its digest: in another, the places and the shares differ
    classes: bytes


class Offer(Struct, tag=3, array_like=True, frozen=True):
    key: Number
    spares: tuple[Number, ...] = ()  # nodes to try before the source
    refusals: Refusals | None = None


class Refuse(Struct, tag=4, array_like=True, frozen=True):
    key: Number
    refusals: Refusals


class Holds(Struct, tag=5, array_like=True, frozen=True):
    key: Number


class Released(Struct, tag=6, array_like=True, frozen=True):
    key: Number


class Yield(Struct, tag=7, array_like=True, frozen=True):
    key: Number
    holder: Number


class HasSpare(Struct, tag=8, array_like=True, frozen=True):
    """Tells a holder to try the sender before the source."""

    key: Number


class Remind(Struct, tag=9, array_like=True, frozen=True):
    """The sender has been out of touch, and asks to hear again what is pinned."""


Message = Ask | Tell | Offer | Refuse | Holds | Released | Yield | HasSpare | Remind
Outbox = list[tuple[int, Message]]


def nodes_named_in(message: Message) -> Iterator[int]:
    match message:
        case Ask():
            yield from (message.asker, message.last_holder)
        case Tell() | Yield():
            yield message.holder
        case Offer():
            yield from message.spares


def size_class(cost: int) -> int:
    """Returns the class of a size. Each doubling has four."""
    shift = max(cost.bit_length() - 3, 0)
    return min(4 * shift + (cost >> shift), NEVER_REFUSED - 1)
