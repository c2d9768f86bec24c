"""--stats: a node's counters as JSON, or as Prometheus text if the name ends in .prom."""

import errno
import json
import os
import select
import socket
import time
from contextlib import suppress
from pathlib import Path

from milkweed.abi.settings import Settings
from milkweed.base.files import publish
from milkweed.run.outputs import own_output

STREAM_SECONDS = 5.0  # for a pipe's reader to come, and to take the text


def refresh_file(settings: Settings, counters: dict[str, int]) -> None:
    """For counters that are not yet final. A pipe or a device gets only the final ones."""
    if settings.stats and not _is_stream(settings.stats):
        with suppress(OSError):
            _replace(settings.stats, _spelled(settings, counters))


def write_stats(settings: Settings, counters: dict[str, int]) -> None:
    if settings.stats:
        write = _send if _is_stream(settings.stats) else _replace
        write(settings.stats, _spelled(settings, counters))


def _spelled(settings: Settings, counters: dict[str, int]) -> str:
    if is_prometheus(settings):
        return _as_prometheus(settings, counters)
    return json.dumps(counters) + "\n"


def _is_stream(path: Path) -> bool:
    return os.path.exists(path) and (not os.path.isfile(path) or own_output(path) is not None)


def _send(path: Path, text: str) -> None:
    """Signals are blocked by now, so a wait without a deadline could be ended only by SIGKILL."""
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


def _as_prometheus(settings: Settings, counters: dict[str, int]) -> str:
    labels = {"node": socket.gethostname(), "dataset": str(settings.datasets[0].path)}
    spelled = ",".join(f'{name}="{_escaped(value)}"' for name, value in labels.items())
    return "".join(
        f"# TYPE milkweed_{name}_total counter\nmilkweed_{name}_total{{{spelled}}} {count}\n"
        for name, count in counters.items()
    )


def _escaped(text: str) -> str:
    text = os.fsencode(text).decode(errors="replace")
    return text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
