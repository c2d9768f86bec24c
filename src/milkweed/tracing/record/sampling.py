"""Samples a node's load while the command runs."""

import threading
import time
from contextlib import suppress
from pathlib import Path

import msgspec

from milkweed.base.signals import signals_blocked
from milkweed.tracing.format.manifest import Sample
from milkweed.tracing.record.gpus import Gpus

INFINIBAND = Path("/sys/class/infiniband")
INFINIBAND_WORD = 4  # A port counts its traffic in words of this many bytes.
SHORTEST_INTERVAL, LONGEST_INTERVAL = 0.25, 2.0
SAMPLES_PER_RUN = 100  # The interval grows with the run, so a short run gets several samples.


class Sampler:
    """A thread that appends a sample of the node's load to a file, now and then."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="sampler", daemon=True)

    def start(self) -> None:
        with signals_blocked():
            self._thread.start()

    def stop(self) -> None:
        self._stop.set()
        self._thread.join(timeout=5)  # A driver that hangs must not hold up the job's end.

    def _run(self) -> None:
        # A full disk, or a /proc that is hidden from us, ends the samples and nothing else.
        with suppress(OSError), self._path.open("ab", buffering=0) as file:
            node, began, interval, last = _Node(), time.monotonic(), SHORTEST_INTERVAL, False
            while not last:
                last = self._stop.wait(interval)
                file.write(msgspec.json.encode(node.sample()) + b"\n")
                share = (time.monotonic() - began) / SAMPLES_PER_RUN
                interval = min(max(share, SHORTEST_INTERVAL), LONGEST_INTERVAL)


class _Node:
    def __init__(self) -> None:
        self._gpus = Gpus()
        self._when, self._totals = time.monotonic(), _totals()

    def sample(self) -> Sample:
        import psutil

        when, totals = time.monotonic(), _totals()
        changes = [max(now - then, 0) for now, then in zip(totals, self._totals, strict=True)]
        busy, waiting, idle, *moved = changes
        ticks = busy + waiting + idle or 1
        rates = [round(amount / (when - self._when)) for amount in moved]
        self._when, self._totals = when, totals
        memory = psutil.virtual_memory()
        gpus = self._gpus.loads()
        return Sample(
            time=time.time_ns(),
            cpu=round(100 * busy / ticks, 1),
            io_wait=round(100 * waiting / ticks, 1),
            memory=memory.total - memory.available,
            network_in=rates[0],
            network_out=rates[1],
            disk_read=rates[2],
            disk_written=rates[3],
            gpu_busy=[share for share, _ in gpus],
            gpu_memory=[used for _, used in gpus],
        )


def _totals() -> list[float]:
    """Returns the counters of the node's CPU time and traffic, which only grow."""
    import psutil

    cpu, disks = psutil.cpu_times(), psutil.disk_io_counters()
    # InfiniBand is counted at its ports, because only they see RDMA, which Lustre uses.
    counted_elsewhere = ("lo", "ib", "bond", "br", "docker", "veth")
    cards = [
        card
        for name, card in psutil.net_io_counters(pernic=True).items()
        if not name.startswith(counted_elsewhere)
    ]
    return [
        cpu.user + cpu.nice + cpu.system + cpu.irq + cpu.softirq,
        cpu.iowait,
        cpu.idle + cpu.steal,
        sum(card.bytes_recv for card in cards) + _infiniband("port_rcv_data"),
        sum(card.bytes_sent for card in cards) + _infiniband("port_xmit_data"),
        disks.read_bytes if disks else 0,
        disks.write_bytes if disks else 0,
    ]


def _infiniband(counter: str) -> int:
    words = 0
    for port in INFINIBAND.glob("*/ports/*"):
        with suppress(OSError, ValueError):
            if (port / "link_layer").read_text().strip() == "InfiniBand":
                words += int((port / "counters" / counter).read_text())
    return words * INFINIBAND_WORD
