"""--stats: the counters as JSON, or as Prometheus text if the name ends in .prom.

Where several nodes name the very same file, the one that prints the summary writes it last, for all.
"""

import errno
import json
import os
import select
import time
from contextlib import suppress
from pathlib import Path

from milkweed.abi.node_stats import NodeStats, Outcome, total_of
from milkweed.abi.settings import Settings
from milkweed.base.files import publish
from milkweed.run.outputs import own_output

STREAM_SECONDS = 5.0  # A pipe's reader has this long to come, and to take the text.


def refresh_file(settings: Settings, own: NodeStats) -> None:
    """Writes counters that are not yet final. A pipe or a device gets only the final ones."""
    if settings.stats and not _is_stream(settings.stats):
        with suppress(OSError):
            _replace(settings.stats, _formatted(settings, [own]))


def write_stats(settings: Settings, own: NodeStats, outcome: Outcome) -> None:
    if not settings.stats:
        return
    if _is_stream(settings.stats):
        _send(settings.stats, _formatted(settings, [own]))
    elif outcome.successors_stats_file != own.stats_file:
        alike = [stats for stats in outcome.all_stats if stats.stats_file == own.stats_file]
        all_stats = [own, *(stats for stats in alike if stats.node_id != own.node_id)]
        _replace(
            settings.stats, _formatted(settings, sorted(all_stats, key=lambda each: each.host))
        )


def _formatted(settings: Settings, all_stats: list[NodeStats]) -> str:
    if is_prometheus(settings):
        return _as_prometheus(settings, all_stats)
    nodes = [{"host": stats.host, "counters": stats.counters} for stats in all_stats]
    return json.dumps(total_of(all_stats) | ({"nodes": nodes} if len(nodes) > 1 else {})) + "\n"


def _is_stream(path: Path) -> bool:
    return os.path.exists(path) and (not os.path.isfile(path) or own_output(path) is not None)


def _send(path: Path, text: str) -> None:
    """Writes to a pipe within a deadline, since signals are blocked by now."""
    deadline, left = time.monotonic() + STREAM_SECONDS, text.encode()
    with open(_open_stream(path, deadline), "wb", buffering=0) as stream:
        room = select.poll()
        room.register(stream, select.POLLOUT)
        while left:
            if not room.poll(max(deadline - time.monotonic(), 0) * 1000):
                raise TimeoutError(errno.ETIMEDOUT, "its reader takes nothing")
            left = left[stream.write(left[: select.PIPE_BUF]) or 0 :]


def _open_stream(path: Path, deadline: float) -> int:
    if (descriptor := own_output(path)) is not None:
        return os.dup(descriptor)
    while True:
        try:
            return os.open(path, os.O_WRONLY | os.O_NONBLOCK | os.O_NOCTTY)
        except OSError as error:
            if error.errno != errno.ENXIO or not path.is_fifo():
                raise
        if time.monotonic() > deadline:
            raise TimeoutError(errno.ETIMEDOUT, "it has no reader")
        time.sleep(0.02)


def _replace(path: Path, text: str) -> None:
    if path.is_symlink():
        path.write_text(text)
        return
    publish(path, text.encode(), mode=0o666)  # a collector or another rank may come at any moment


def is_prometheus(settings: Settings) -> bool:
    return Path(settings.stats or "").suffix == ".prom"


def _as_prometheus(settings: Settings, all_stats: list[NodeStats]) -> str:
    dataset, by_labels = _escaped(_label_of(settings)), dict[str, list[NodeStats]]()
    for stats in all_stats:
        by_labels.setdefault(f'node="{_escaped(stats.host)}",dataset="{dataset}"', []).append(stats)
    totals = {labels: total_of(group) for labels, group in by_labels.items()}
    lines = []
    for name in all_stats[0].counters:
        lines.append(f"# TYPE milkweed_{name}_total counter\n")
        lines += (
            f"milkweed_{name}_total{{{labels}}} {of[name]}\n" for labels, of in totals.items()
        )
    return "".join(lines)


def _label_of(settings: Settings) -> str:
    return str(settings.datasets[0].path) if settings.datasets else ""


def _escaped(text: str) -> str:
    text = os.fsencode(text).decode(errors="replace")
    return text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
