"""Says what to change. Each rule speaks only when the trace gives it the evidence, and quotes that."""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import median

from milkweed.report.analysis import Analysis
from milkweed.report.savings import Saving, Savings
from milkweed.report.wording import counted, duration, percent, size

NEGLIGIBLE = 0.005  # This is a share of the whole run, start-up included.
NOTICEABLE = 0.05
CONSIDERABLE = 0.2
SERIAL = 1.3  # A serial reader may have more than one stream, since it opens the next file early.
SMALL_READ = 32 << 10
SHARD_SUFFIXES = (".tfrecord", ".tfrecords", ".tar", ".parquet", ".arrow")
SHARD_BYTES = 4 << 20


@dataclass
class Advice:
    topic: str
    title: str
    evidence: str


Finding = tuple[str, str] | None  # This is a title and its evidence.


def advise(job: Analysis) -> list[Advice]:
    return [Advice(topic, *found) for topic, rule in RULES.items() if (found := rule(job))]


def predicted(savings: Savings, saving: Saving) -> str:
    """Returns a prediction in words, which name the memory's part in it if that has one."""
    text = (
        f"A cache of {size(saving.cache_bytes)} a node would spare the source about "
        f"{percent(saving.saved_without_memory)} of the bytes"
    )
    if percent(saving.saved) == percent(saving.saved_without_memory):
        return text
    memory = size(savings.memory_bytes)
    return f"{text} by itself, and about {percent(saving.saved)} with --memory {memory} as well"


def _waiting(job: Analysis) -> float | None:
    return job.split.waiting if job.split else None


def _storage_matters(job: Analysis) -> bool:
    """Returns whether file calls hold the job up. They do not if a timeline shows no wait."""
    waiting = _waiting(job)
    blocked = job.blocking.share if job.blocking else 0
    if blocked * job.reading_seconds < NEGLIGIBLE * job.seconds:
        return False  # A brief load before a long computation is not worth tuning.
    return blocked >= NOTICEABLE and (waiting is None or waiting >= NOTICEABLE)


def _unsharded(job: Analysis) -> Finding:
    if not job.pattern.all_read_all or job.noun == "process":
        return None
    traffic = job.traffic
    named = any(point.path.endswith(SHARD_SUFFIXES) for point in job.points[:1])
    what = "shard" if named or traffic.dataset_bytes >= SHARD_BYTES * traffic.files else "file"
    return (
        f"Every worker reads every {what}: shard the files before reading them",
        f"Each of {counted(len(job.readers), job.noun)} reads all {size(traffic.dataset_bytes)} "
        f"in every epoch. If they train one model, a share each would cut the bytes read by "
        f"{percent(1 - 1 / len(job.readers))}: call tf.data's shard() on the list of files, or "
        "give the DataLoader a DistributedSampler.",
    )


def _serial(job: Analysis) -> Finding:
    if not job.blocking or job.blocking.streams >= SERIAL or not _storage_matters(job):
        return None
    return (
        "Reads are serial: interleave, or add workers",
        f"A {job.noun} has one read under way at a time, and is inside file calls for "
        f"{percent(job.blocking.share)} of the time. In tf.data, use interleave() with "
        "num_parallel_calls, and prefetch(); in PyTorch, raise num_workers.",
    )


def _slow_loader(job: Analysis) -> Finding:
    waiting = _waiting(job)
    if not job.blocking or not waiting or waiting < max(2 * NOTICEABLE, 2 * job.blocking.share):
        return None
    return (
        "The loader is slow, not the storage: add workers, or decode less",
        f"Training waits for input {percent(waiting)} of the time, but file calls take only "
        f"{percent(job.blocking.share)}. A cache would not close that gap.",
    )


def _cache(job: Analysis) -> Finding:
    if not job.savings:
        return None
    enough, had = job.savings.enough, job.savings.predicted
    # Either figure may overstate the source's share. The first includes prefetching, and the second
    # counts all of a call that the source served only in part.
    served = min(job.source_share, job.traffic.bytes_by_tier["source"] / job.traffic.bytes)
    expected = 1 - job.savings.saved_as_run
    if had and served - expected >= CONSIDERABLE:
        return (
            "Reads bypass the cache: see the warnings of “milkweed run”",
            f"The source gave {percent(served)} of the bytes read, where a cache of "
            f"this size should leave it {percent(expected)}.",
        )
    if enough.saved - (had.saved if had else 0) < CONSIDERABLE:
        return None
    gain = predicted(job.savings, enough)
    if had:
        return (
            "The cache is too small for the dataset: give it more room, or more nodes",
            f"{gain}. This run's {size(had.cache_bytes)} spared it {percent(job.spared)}.",
        )
    hurts = _storage_matters(job) or not job.blocking
    return (
        "The source is read again and again: cache it with “milkweed run”",
        f"{gain}." if hurts else f"{gain}, though this job barely waits for it.",
    )


def _metadata(job: Analysis) -> Finding:
    kinds = job.traffic.kinds
    spent = sum(kind.seconds for kind in kinds if kind.is_metadata and kind.tier == "source")
    share = spent / (sum(kind.seconds for kind in kinds) or 1)
    if share < 0.5 or not job.traffic.files or not _storage_matters(job):
        return None
    if job.cached:
        return None  # With the cache, an open also waits for the content, so it proves nothing.
    return (
        "Finding files costs more than reading them: cache them, or pack them into shards",
        f"Opens, closes and stats on the source take {percent(share)} of the time in file calls; "
        f"a file holds {size(job.traffic.dataset_bytes / job.traffic.files)} on average.",
    )


def _small_reads(job: Analysis) -> Finding:
    traffic = job.traffic
    reads = traffic.count("read", "pread")
    if reads < 16 * max(traffic.opens, 1) or traffic.bytes >= SMALL_READ * reads:
        return None
    if not _storage_matters(job):
        return None
    return (
        "Reads are small: give the reader a larger buffer",
        f"{counted(reads, 'read')} bring {size(traffic.bytes / reads)} each. A parallel file "
        "system wants 1 MiB or more a request.",
    )


def _lookups(job: Analysis) -> Finding:
    lookups, opens = job.traffic.count("stat", "access"), job.traffic.opens
    if lookups < max(2 * opens, 1000) or not _storage_matters(job):
        return None
    return (
        "Files are looked up far more often than opened: list the dataset once",
        f"The job made {counted(lookups, 'stat')} by name for {counted(opens, 'open')}. Each can "
        "be a request to the metadata server.",
    )


def _slow_node(job: Analysis) -> Finding:
    reading = [node for node in job.traffic.nodes if node.bytes]
    if len(reading) < 2 or not job.blocking:
        return None
    slowest, *others = reading
    usual = median(node.seconds / node.bytes for node in others) * slowest.bytes
    if not usual or slowest.seconds < max(2 * usual, usual + CONSIDERABLE * job.reading_seconds):
        return None
    return (
        f"{slowest.name} reads more slowly than the others: check its disk and its network",
        f"Its calls took {duration(slowest.seconds)}; at the others' pace they would have taken "
        f"{duration(usual)}.",
    )


def _communication(job: Analysis) -> Finding:
    if not job.split:
        return None
    by_share = sorted(job.split.ranks, key=lambda rank: rank.share("communication"))
    least, most = (by_share[index].share("communication") for index in (0, -1))
    if most < CONSIDERABLE:
        return None
    if least < most / 2:
        return (
            f"The others wait for rank {by_share[0].rank}: even out the work",
            f"It spends {percent(least)} of its time in collectives, against {percent(most)} on "
            f"rank {by_share[-1].rank}: the rank that arrives last waits least.",
        )
    return (
        "Communication is a large share: synchronise less often, or check the network",
        f"Collectives take {percent(job.split.share('communication'))} of the time. Larger "
        "batches, gradient accumulation and compression all shrink that.",
    )


def _idle_gpus(job: Analysis) -> Finding:
    busy = job.resources["gpu_busy"].while_reading if "gpu_busy" in job.resources else None
    if job.split or busy is None or busy >= 50:
        return None
    return (
        "The GPUs are often idle: add a profiler's timeline to see why",
        f"The nodes' GPUs were {percent(busy / 100)} busy while the job read. File calls alone "
        "cannot tell a wait for input from one for other ranks; --timeline can.",
    )


RULES: dict[str, Callable[[Analysis], Finding]] = {
    "loader": _slow_loader,
    "serial": _serial,
    "unsharded": _unsharded,
    "node": _slow_node,
    "cache": _cache,
    "metadata": _metadata,
    "small reads": _small_reads,
    "lookups": _lookups,
    "communication": _communication,
    "gpus": _idle_gpus,
}
