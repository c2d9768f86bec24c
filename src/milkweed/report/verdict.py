"""Puts a trace into plain words: a headline, a few sentences, and what to change."""

from dataclasses import dataclass

from milkweed.report.advice import CONSIDERABLE, NOTICEABLE, Advice, advise, predicted
from milkweed.report.analysis import Analysis
from milkweed.report.wording import counted, duration, percent, size


@dataclass
class Verdict:
    headline: str
    sentences: list[str]
    advice: list[Advice]


def judge(job: Analysis) -> Verdict:
    sentences = [_reading(job), _pattern(job), _left_the_source(job), _serving(job)]
    sentences += [*_predictions(job), _caveat(job)]
    return Verdict(_headline(job), [text for text in sentences if text], advise(job))


def _headline(job: Analysis) -> str:
    if job.split and job.split.sees_input:
        waiting, talking = job.split.share("input"), job.split.share("communication")
        if waiting >= NOTICEABLE:
            return f"Training waits for input {percent(waiting)} of the time."
        if talking >= CONSIDERABLE:
            return f"Input keeps up, but communication takes {percent(talking)} of the time."
        return f"Input keeps up: training waits for it {percent(waiting)} of the time."
    if not job.blocking:
        return f"The job read {size(job.traffic.bytes)}; this log has no durations."
    if job.traffic.is_mostly_mapped:
        return "The job maps its data, so its waits are page faults, which calls do not show."
    who = "The job" if len(job.readers) == 1 else f"The average {job.noun}"
    only = "only " if job.blocking.share < NOTICEABLE else ""
    return f"{who} is blocked in I/O for {only}{percent(job.blocking.share)} of its reading time."


def _reading(job: Analysis) -> str:
    traffic = job.traffic
    if not traffic.files:
        return f"It made {counted(traffic.calls, 'call')} in {duration(job.seconds)}."
    return (
        f"{counted(len(job.readers), job.noun)} read {size(traffic.bytes)} from "
        f"{counted(traffic.files, 'file')} ({size(traffic.dataset_bytes)}) in "
        f"{counted(len(job.pattern.epochs), 'epoch')} and {duration(job.reading_seconds)}."
    )


def _pattern(job: Analysis) -> str:
    return f"The pattern is “{job.pattern.name}”: {job.pattern.meaning}."


def _left_the_source(job: Analysis) -> str | None:
    amount = size(job.bytes_from_source)
    if not job.bytes_from_source_is_complete:
        return f"At least {amount} left the source: the trace lacks what some nodes prefetched."
    if job.cached:
        return (
            f"With {job.cache_in_words}, {amount} left the source, prefetching included: it was "
            f"spared {percent(job.spared)}."
        )
    return f"In all, {amount} left the source." if job.traffic.bytes else None


def _serving(job: Analysis) -> str | None:
    if not job.cached or not job.traffic.bytes:
        return None
    local, peer, source = (
        percent(job.traffic.bytes_by_tier[tier] / job.traffic.bytes)
        for tier in ("local", "peer", "source")
    )
    reading = job.all_epochs
    waited = percent(reading.share_of_time(reading.source_seconds))
    return (
        f"When the job asked, {local} of its bytes were on the node, {peer} came from a peer, and "
        f"{source} from the source. It waited for the source for {waited} of its reading time."
    )


def _predictions(job: Analysis) -> list[str]:
    if not (savings := job.savings):
        return []
    is_offered = not job.cached and savings.enough.saved >= NOTICEABLE
    offered = [savings.enough] if is_offered else []
    return [f"{predicted(savings, saving)}." for saving in savings.asked or offered]


def _caveat(job: Analysis) -> str | None:
    if job.split and job.split.sees_input:
        return None
    if job.split:
        talking = percent(job.split.share("communication"))
        return (
            f"Collectives take {talking} of the time; the timeline does not show waits for input."
        )
    if job.blocking and job.blocking.share >= NOTICEABLE:
        return (
            "A loader that reads ahead can hide blocked time: --timeline shows if training waits."
        )
    return None
