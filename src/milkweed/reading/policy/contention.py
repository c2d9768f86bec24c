"""Whether the job's threads queue for its processors, which may be a few of the node's, or a quota."""

import os
from collections import deque
from pathlib import Path

# With less than this much of a processor idle, the job's threads may be queueing.
IDLE_PROCESSORS = 0.3
IDLE_FIELDS = slice(4, 6)  # In /proc/stat, these count idling, and waiting for a disk.


class CpuContention:
    """Watches the run queue and idle time together. Timers wake many threads at once, so the queue
    alone says too little; and one busy thread a core delays nobody, so idle time does too."""

    def __init__(
        self, seconds: float, proc: Path = Path("/proc"), cgroups: Path = Path("/sys/fs/cgroup")
    ) -> None:
        """`seconds` is the time between looks."""
        self._proc, self._ticks = proc, seconds * os.sysconf("SC_CLK_TCK")
        self._quotas = _quota_files(proc, cgroups)
        self._throttlings, self._idle = self._count_throttlings(), self._idle_ticks()
        self._queued = deque[float](maxlen=3)

    def look(self) -> bool:
        earlier, self._throttlings = self._throttlings, self._count_throttlings()
        return self._is_queue_long() or self._throttlings > earlier

    def _is_queue_long(self) -> bool:
        earlier, self._idle = self._idle, self._idle_ticks()
        load = _read(self._proc / "loadavg").split()
        if not self._idle or len(load) < 4:
            return False
        idle = {n: (ticks - earlier.get(n, 0)) / self._ticks for n, ticks in self._idle.items()}
        ours = os.sched_getaffinity(0)
        # The kernel counts only the node's runnable threads. Other jobs' processors run some.
        elsewhere = sum(max(1 - share, 0) for n, share in idle.items() if n not in ours)
        runnable = int(load[3].partition("/")[0]) - 1  # besides this thread
        self._queued.append(runnable - round(elsewhere) - len(ours))
        return sum(idle.get(n, 0) for n in ours) < IDLE_PROCESSORS and max(self._queued) > 0

    def _idle_ticks(self) -> dict[int, int]:
        lines = map(str.split, _read(self._proc / "stat").splitlines())
        return {
            int(words[0][3:]): sum(map(int, words[IDLE_FIELDS]))
            for words in lines
            if words and words[0].startswith("cpu") and words[0] != "cpu"
        }

    def _count_throttlings(self) -> int:
        figures = (_read(file).partition("nr_throttled")[2].split()[:1] for file in self._quotas)
        return sum(int(figure[0]) for figure in figures if figure)


def _quota_files(proc: Path, cgroups: Path) -> list[Path]:
    """Returns the CPU quota files of our cgroup and those above it, in either version."""
    files = []
    for line in _read(proc / "self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            top, group = cgroups / ("cpu" if controllers else ""), Path(path.lstrip("/"))
            files += [top / level / "cpu.stat" for level in (group, *group.parents)]
    return [file for file in files if "nr_throttled" in _read(file)]


def _read(file: Path) -> str:
    try:
        return os.fsdecode(file.read_bytes())
    except OSError:
        return ""
