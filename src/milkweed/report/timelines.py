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
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from milkweed.errors import UsageError
from milkweed.report.intervals import Cover

BINS = 60
MOST_PACKED = 200  # times a file's size; gzip can reach 1,000
SHORTEST = 4 * BINS  # microseconds, so that each bin has a width even at the latest time
LATEST = 2.0**53  # microseconds; beyond this, a float cannot count them
ACTIVITIES = ["compute", "communication", "input", "other"]
CATEGORIES = ("kernel", "cpu_op", "user_annotation")
INPUT = re.compile(r"enumerate\(DataLoader\)|enumerate\(DataPipe\)")
COMMUNICATION = re.compile(r"nccl|rccl|gloo:|mpi:|ucc:|c10d::|record_param_comms", re.IGNORECASE)
COLLECTIVE = re.compile(
    r"(NEGOTIATE_)?(ALLREDUCE|ALLGATHER|BROADCAST|ALLTOALL|REDUCESCATTER|ADASUM)"
)

Spans = list[tuple[float, float]]  # in microseconds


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


@dataclass
class RankTime:
    rank: int
    seconds: dict[str, float]  # by activity
    times: list[float]  # since the rank's timeline began
    over_time: dict[str, list[float]]

    def share(self, activity: str) -> float:
        return self.seconds[activity] / sum(self.seconds.values())


@dataclass
class Split:
    ranks: list[RankTime]
    sees_input: bool  # Horovod records only communication, and PyTorch only its own loaders

    def share(self, activity: str) -> float:
        return sum(rank.share(activity) for rank in self.ranks) / len(self.ranks)

    @property
    def waiting(self) -> float | None:
        return self.share("input") if self.sees_input else None


@dataclass
class _Timeline:
    rank: int
    layers: list[tuple[str, Spans]]  # by precedence; the last covers all that was recorded


def split_time(places: Sequence[Path], warnings: list[str]) -> Split | None:
    timelines = [_read(path, warnings) for place in places for path in _files(place)]
    by_rank = defaultdict(list)
    for timeline in timelines:  # a profiler's schedule writes several files for a rank
        by_rank[timeline.rank].append(timeline)
    ranks = [_measure(rank, by_rank[rank]) for rank in sorted(by_rank)]
    return Split(ranks, any(rank.seconds["input"] for rank in ranks)) if ranks else None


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
                timeline = _from_horovod(msgspec.json.decode(whole, type=list[_Event]))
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
        file.seek(MOST_PACKED * len(packed))  # which keeps nothing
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
    for event in profile.trace_events:
        category = event.cat.lower()
        if event.ph != "X" or category not in CATEGORIES or not event.is_sound:
            continue
        if COMMUNICATION.match(event.name):
            kind = "gpu communication" if category == "kernel" else "communication"
        else:
            kind = "input" if INPUT.match(event.name) else category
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
    return _Timeline(rank if isinstance(rank, int) else 0, layers)


def _from_horovod(events: list[_Event]) -> _Timeline | None:
    """Rank 0 alone writes it, with a process for each tensor and nested begin and end events."""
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
            elif first.name in ("WAIT_FOR_DATA", "WAIT_FOR_OTHER_TENSOR_DATA"):  # for the GPU
                computing.append((first.ts, event.ts))
    if not (whole := _extent(talking)):
        return None
    return _Timeline(0, [("compute", computing), ("communication", talking), ("other", whole)])


def _extent(spans: Iterable[tuple[float, float]]) -> Spans:
    times = [time for span in spans for time in span]
    first, last = min(times, default=0), max(times, default=0)
    return [(first, last)] if last - first > SHORTEST else []


def _measure(rank: int, timelines: list[_Timeline]) -> RankTime:
    ((first, last),) = _extent(timeline.layers[-1][1][0] for timeline in timelines)
    edges = np.linspace(first, last, BINS + 1)
    spent = {activity: np.zeros(BINS) for activity in ACTIVITIES}
    for timeline in timelines:
        so_far: Spans = []
        taken = np.zeros(BINS)
        for activity, spans in timeline.layers:
            so_far += [(start, end) for start, end in spans if start < end]
            covered = Cover(*np.array(so_far).reshape(-1, 2).T.copy()).between(edges)
            spent[activity] += np.maximum(covered - taken, 0) if spans else 0
            taken = covered
    return RankTime(
        rank,
        seconds={activity: float(bins.sum()) / 1e6 for activity, bins in spent.items()},
        times=(((edges[:-1] + edges[1:]) / 2 - first) / 1e6).tolist(),
        over_time={name: (bins / np.diff(edges)).round(4).tolist() for name, bins in spent.items()},
    )
