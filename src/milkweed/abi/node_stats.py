"""Each node's statistics, as they travel to the node that prints the job's summary."""

import json
import os
from dataclasses import asdict, dataclass, field

from milkweed.abi.layout import Bypass, Counter, Phase, Unseen
from milkweed.abi.session import SessionDirectory
from milkweed.base.console import printable
from milkweed.base.files import publish
from milkweed.base.memory_limits import physical_memory


@dataclass
class NodeStats:
    node_id: int
    host: str
    counters: dict[str, int]
    # These three are by the name of a Bypass or an Unseen that has occurred. Paths are printable.
    bypassed_bytes: dict[str, int]
    examples: dict[str, str]
    unseen: dict[str, str]
    unsized_bypasses: int
    stats_file: str | None  # equal on nodes that write the very same one
    capacity: int = 0
    shortage: int = 0  # It found no room for this much of the units that it is the arbiter of.
    has_trouble: bool = False
    lacked_room_for: int = 0  # the size of a file that could have no whole copy here
    lacked_memory_to_map: bool = False
    surely_needed: int = 0  # bytes that the node would have taken from the source with no cache
    left_to_programs: int = 0  # Programs themselves read this much of `bytes_from_source`.
    directories: dict[str, int] = field(default_factory=dict)  # the busiest, with their bytes
    has_broken_off: bool = False  # caching ended before the job
    kept_ended_by: str | None = None  # why the kept catalog is gone

    @classmethod
    def of(cls, session: SessionDirectory) -> "NodeStats":
        state = session.state
        examples = {why.name: state.stats.examples[why].path for why in Bypass}
        unseen = {
            way.name: state.stats.unseen[way].path
            for way in Unseen
            if state.stats.unseen[way].taken
        }
        if (
            state.stats.first_stream.taken and not state.stats.has_read_a_stream
        ):  # by no way that we know of
            unseen.setdefault(Unseen.ASYNCHRONOUS_READ.name, state.stats.first_stream.path)
        return cls(
            state.setup.node_id,
            printable(os.uname().nodename),
            session.counters(),
            {why.name: size for why in Bypass if (size := state.stats.bypassed_bytes[why])},
            {why: printable(os.fsdecode(path)) for why, path in examples.items() if path},
            {way: printable(os.fsdecode(path)) for way, path in unseen.items()},
            state.stats.unsized_bypasses,
            session.settings.stats_file,
            lacked_room_for=state.stats.lacked_room_for,
            lacked_memory_to_map=bool(state.stats.lacked_memory_to_map),
            surely_needed=_surely_needed(session),
            left_to_programs=state.stats.bytes_left_to_programs,
            has_broken_off=state.status.phase == Phase.BROKEN,
        )


def _surely_needed(session: SessionDirectory) -> int:
    """Returns the bytes that the source would surely have served without us. The page cache could
    have served a file after its first read, as far as the memory goes."""
    small, large = map(
        session.counter, (Counter.BYTES_OF_SMALL_FILES, Counter.BYTES_OF_LARGE_FILES)
    )
    once = session.stats.small_files_read + min(session.stats.large_files_read, large)
    beyond_memory = max(1 - physical_memory() / max(once, 1), 0)
    return int(once + max(small + large - once, 0) * beyond_memory)


def reads_in(counters: dict[str, int]) -> int:
    return sum(
        count for name, count in counters.items() if name.startswith(("reads_", "bypassed_"))
    )


def total_of(all_stats: list[NodeStats]) -> dict[str, int]:
    names = all_stats[0].counters
    return {name: sum(stats.counters.get(name, 0) for stats in all_stats) for name in names}


@dataclass
class Outcome:
    """What an agent leaves in the session for its node's last `run`."""

    all_stats: list[NodeStats] = field(default_factory=list)  # none if another node has taken them
    successors_stats_file: str | None = None  # the --stats file of the node that took them
    lost_nodes: int = 0
    other_nodes: int = 0  # in the pool, of other jobs

    def keep_in(self, session: SessionDirectory) -> None:
        publish(session.path / "outcome", json.dumps(asdict(self)).encode())

    @classmethod
    def found_in(cls, session: SessionDirectory) -> "Outcome":
        """Returns what the agent has left, or else this node's own statistics."""
        try:
            fields = json.loads((session.path / "outcome").read_bytes())
        except OSError:
            return cls([NodeStats.of(session)])
        return cls(**fields | {"all_stats": [NodeStats(**each) for each in fields["all_stats"]]})
