"""Splits each rank's time by what it was doing, from PyTorch profiler or Horovod timelines.

Activities overlap, so each moment goes to the first that applies. On a GPU that is computing, then
communicating, then waiting for input: only what the kernels fail to hide is a loss. On a CPU, a
wait for input comes first, since the loader's own operators run inside it.
"""

import gzip
import io
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from milkweed.errors import UsageError
from milkweed.report.intervals import Array, Cover

BINS = 120
MOST_PACKED = 200  # A file may unpack to this many times its size. Gzip can reach 1,000.
SHORTEST = 2 * BINS  # With this many microseconds, each bin has a width even at the latest time.
LATEST = 2.0**53  # A float cannot count more microseconds than this.
ACTIVITIES = ["compute", "communication", "input", "other"]
CATEGORIES = ("kernel", "cpu_op", "user_annotation")
INPUT = re.compile(r"enumerate\(DataLoader\)|enumerate\(DataPipe\)")
COMMUNICATION = re.compile(r"nccl|rccl|gloo:|mpi:|ucc:|c10d::|record_param_comms", re.IGNORECASE)
COLLECTIVE = re.compile(
    r"(NEGOTIATE_)?(ALLREDUCE|ALLGATHER|BROADCAST|ALLTOALL|REDUCESCATTER|ADASUM)"
)
HOROVOD_ZERO = re.compile(rb'"start_time_since_epoch_in_micros": *(\d{1,16})\b')

Spans = list[tuple[float, float]]  # Each is a start and an end, in microseconds.


class _Event(msgspec.Struct, gc=False):
    ph: str = ""
    name: str = ""
    cat: str = ""
    pid: int | str = 0
    ts: float = 0
    dur: float = 0

    @property
    def is_sound(self) -> bool:
        return abs(self.ts) < LATEST and 0 <= self.dur < LATEST


class _Profile(msgspec.Struct, rename="camel"):
    trace_events: list[_Event]
    distributed_info: dict[str, Any] = {}
    base_time_nanoseconds: float = 0  # Without it, times count from 1970.


@dataclass
class JobClock:
    """What ties a timeline to a traced job. Times are nanoseconds since 1970."""

    began: int
    first_read: int
    ended: int
    reader_of: Callable[[int | None, int | None], int | None]  # It takes a rank and a process.


@dataclass
class RankTime:
    rank: int
    name: str
    reader: int | None  # This is None if the trace does not show where the rank ran.
    seconds: dict[str, float]
    times: list[float]  # These are seconds since the command began, and the same for all ranks.
    over_time: dict[str, list[float | None]]  # A share is None where nothing was recorded.

    def share(self, activity: str) -> float:
        return self.seconds[activity] / (sum(self.seconds.values()) or 1)


@dataclass
class Split:
    ranks: list[RankTime]
    sees_input: bool  # Horovod records only communication, and PyTorch only its own loaders.
    is_aligned: (
        bool  # If not, some timeline's clock missed the run, and it starts at the first read.
    )
    start: float
    end: float

    def share(self, activity: str) -> float:
        return sum(rank.share(activity) for rank in self.ranks) / len(self.ranks)

    @property
    def waiting(self) -> float | None:
        return self.share("input") if self.sees_input else None


@dataclass
class _Timeline:
    layers: list[tuple[str, Spans]]  # An earlier layer hides a later one. The last covers them all.
    rank: int | None
    process: int | None = None
    zero: float = 0  # This is when its clock showed 0, in microseconds since 1970.

    @property
    def extent(self) -> tuple[float, float]:
        first, last = self.layers[-1][1][0]
        return self.zero + first, self.zero + last


def split_time(places: Sequence[Path], warnings: list[str], clock: JobClock) -> Split | None:
    timelines = [_read(path, warnings) for place in places for path in _files(place)]
    if not timelines:
        return None
    by_rank = defaultdict(list)  # A profiler's schedule writes several files for a rank.
    for timeline in timelines:
        by_rank[timeline.rank or 0, clock.reader_of(timeline.rank, timeline.process)].append(
            timeline
        )
    aligned = [_align(own, clock) for own in by_rank.values()]
    starts, ends = zip(*(timeline.extent for timeline in timelines), strict=True)
    edges = np.linspace(min(starts), max(ends), BINS + 1)
    ranks = [_measure(*key, own, edges) for key, own in by_rank.items()]
    ranks.sort(key=lambda rank: (rank.rank, rank.reader or 0))
    if len({rank.rank for rank in ranks}) < len(ranks):  # Separate programs all count as rank 0.
        for number, rank in enumerate(ranks, 1):
            rank.name = f"timeline {number}"
    sees_input = any(rank.seconds["input"] for rank in ranks)
    return Split(ranks, sees_input, all(aligned), min(starts) / 1e6, max(ends) / 1e6)


def _align(timelines: list[_Timeline], clock: JobClock) -> bool:
    """Makes a rank's times count from the start of the command. Returns whether its clock agrees."""
    starts, ends = zip(*(timeline.extent for timeline in timelines), strict=True)
    agrees = clock.began / 1e3 < max(ends) and min(starts) < clock.ended / 1e3
    began = clock.began / 1e3 if agrees else min(starts) - (clock.first_read - clock.began) / 1e3
    for timeline in timelines:
        timeline.zero -= began
    return bool(agrees)


def _files(place: Path) -> list[Path]:
    if not place.is_dir():
        return [place]
    if files := sorted(filter(Path.is_file, [*place.glob("*.json"), *place.glob("*.json.gz")])):
        return files
    raise UsageError(f"{place} holds no timeline: no .json or .json.gz file")


def _read(path: Path, warnings: list[str]) -> _Timeline:
    try:
        text = _unpacked(path) if path.suffix == ".gz" else path.read_bytes()
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(
            f"cannot read {path}: {getattr(error, 'strerror', None) or error}"
        ) from None
    is_list = text[:64].lstrip().startswith(b"[")
    # A job that was killed leaves its last event half written.
    for end in [len(text), *_last_braces(text)]:
        whole = text if end == len(text) else text[:end] + (b"]" if is_list else b"]}")
        with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
            if is_list:
                timeline = _from_horovod(msgspec.json.decode(whole, type=list[_Event]), text[:4096])
            else:
                timeline = _from_pytorch(msgspec.json.decode(whole, type=_Profile))
            if not timeline:
                break
            if text[end:].strip(b", \n"):
                warnings.append(f"{path} is cut short")
            return timeline
    raise UsageError(f"{path} is not a timeline of the PyTorch profiler or of Horovod")


def _unpacked(path: Path) -> bytes:
    packed = path.read_bytes()
    with gzip.open(io.BytesIO(packed)) as file:
        file.seek(MOST_PACKED * len(packed))  # A seek unpacks, but keeps nothing in memory.
        if file.read(1):
            raise UsageError(f"{path} unpacks to over {MOST_PACKED} times its size: gunzip it")
    return gzip.decompress(packed)


def _last_braces(text: bytes) -> Iterable[int]:
    at = len(text) - 1
    for _ in range(4):
        if (at := text.rfind(b"}", 0, at)) > 0:
            yield at + 1


def _from_pytorch(profile: _Profile) -> _Timeline | None:
    spans: dict[str, Spans] = defaultdict(list)
    process = None
    for event in profile.trace_events:
        category = event.cat.lower()
        if event.ph != "X" or category not in CATEGORIES or not event.is_sound:
            continue
        if COMMUNICATION.match(event.name):
            kind = "gpu communication" if category == "kernel" else "communication"
        else:
            kind = "input" if INPUT.match(event.name) else category
        if category != "kernel" and isinstance(event.pid, int):  # A kernel's pid is its GPU.
            process = event.pid
        spans[kind].append((event.ts, event.ts + event.dur))
    whole = _extent(span for group in spans.values() for span in group)
    if not whole:
        return None
    if spans["kernel"]:
        talking = spans["gpu communication"] or spans["communication"]
        layers = [("compute", spans["kernel"]), ("communication", talking)]
        layers += [("input", spans["input"]), ("other", whole)]
    else:
        layers = [("input", spans["input"]), ("compute", spans["cpu_op"])]
        layers += [("communication", spans["communication"]), ("compute", whole)]
    rank = profile.distributed_info.get("rank")
    zero = min(max(profile.base_time_nanoseconds / 1e3, 0), LATEST)
    return _Timeline(layers, rank if isinstance(rank, int) else None, process, zero)


def _from_horovod(events: list[_Event], head: bytes) -> _Timeline | None:
    """Returns rank 0's timeline. Horovod writes nested events, with a process for each tensor."""
    begun: dict[int | str, list[_Event]] = defaultdict(list)
    talking: Spans = []
    computing: Spans = []
    for event in (event for event in events if event.is_sound):
        if event.ph == "B":
            begun[event.pid].append(event)
        elif event.ph == "E" and begun[event.pid]:
            first = begun[event.pid].pop()
            if COLLECTIVE.fullmatch(first.name):
                talking.append((first.ts, event.ts))
            elif first.name in ("WAIT_FOR_DATA", "WAIT_FOR_OTHER_TENSOR_DATA"):
                # Horovod waits for the GPU here, so the GPU is computing.
                computing.append((first.ts, event.ts))
    if not (whole := _extent(talking)):
        return None
    layers = [("compute", computing), ("communication", talking), ("other", whole)]
    return _Timeline(layers, 0, zero=int(zero[1]) if (zero := HOROVOD_ZERO.search(head)) else 0)


def _extent(spans: Iterable[tuple[float, float]]) -> Spans:
    times = [time for span in spans for time in span]
    first, last = min(times, default=0), max(times, default=0)
    return [(first, last)] if last - first > SHORTEST else []


def _measure(rank: int, reader: int | None, timelines: list[_Timeline], edges: Array) -> RankTime:
    spent = {activity: np.zeros(BINS) for activity in ACTIVITIES}
    for timeline in timelines:
        so_far: Spans = []
        taken = np.zeros(BINS)
        for activity, spans in timeline.layers:
            so_far += [(start, end) for start, end in spans if start < end]
            cover = Cover(*np.array(so_far).reshape(-1, 2).T.copy())
            covered = cover.between(edges - timeline.zero)
            spent[activity] += np.maximum(covered - taken, 0) if spans else 0
            taken = covered
    recorded = np.sum(list(spent.values()), axis=0).tolist()

    def shares(bins: Array) -> list[float | None]:
        pairs = zip(bins.tolist(), recorded, strict=True)
        return [round(part / whole, 4) if whole else None for part, whole in pairs]

    return RankTime(
        rank,
        f"rank {rank}",
        reader,
        seconds={activity: float(bins.sum()) / 1e6 for activity, bins in spent.items()},
        times=((edges[:-1] + edges[1:]) / 2e6).tolist(),
        over_time={activity: shares(bins) for activity, bins in spent.items()},
    )
