"""What the benchmarks share: a slow, counted source, and how results are written."""

import compileall
import struct
import subprocess
import sys
import tempfile
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).resolve().parent
RESULTS = HERE.parent / "build" / "benchmarks"
sys.path.insert(0, str(HERE.parent / "tests"))

from testbed import MIB, Cluster, wait_until  # noqa: E402

# As pip does. Under PYTHONDONTWRITEBYTECODE, every start would otherwise time Python's compiler.
compileall.compile_dir(HERE.parent / "src", quiet=1)


class NoSlowSourceError(SystemExit):
    """Ends the benchmark with its reason, unless that can go on without."""


class Load(NamedTuple):
    opens: int
    reads: int
    bytes: int
    file_stats: int
    listings: int


@contextmanager
def new_cluster():
    with (
        tempfile.TemporaryDirectory(prefix="milkweed-") as folder,
        closing(Cluster(Path(folder))) as cluster,
    ):
        yield cluster


class Source(NamedTuple):
    path: Path
    counters: Path

    def load(self):
        return Load(*struct.unpack_from("5Q", self.counters.read_bytes()))

    def on(self, node):
        """Put before a command, it shows that node's mount at `path`."""
        script = 'mount --bind "$1" "$2" && shift 2 && exec "$@"'
        return ["unshare", "--mount", "sh", "-c", script, "-", f"{self.path}-{node}", self.path]


def slowfs_program():
    program, code = RESULTS / "slowfs", HERE / "slowfs.c"
    if not program.exists() or program.stat().st_mtime < code.stat().st_mtime:
        RESULTS.mkdir(parents=True, exist_ok=True)
        build = 'cc -O2 -o "$1" "$2" $(pkg-config --cflags --libs fuse3)'
        if subprocess.call(["sh", "-c", build, "-", program, code]):
            raise NoSlowSourceError("the slow source needs cc, pkg-config, fuse3 and libfuse3-dev")
    return program


@contextmanager
def mirrors(backing, names, *behaviour):
    """FUSE mirrors of a directory, which share their counts and their cap."""
    with new_cluster() as cluster, ExitStack() as mounts:
        source = Source(cluster.folder / "data", cluster.folder / "counters")
        source.path.mkdir()
        source.counters.write_bytes(bytes(48))

        def mirror(mount):
            mount.mkdir(exist_ok=True)
            server = cluster.start([slowfs_program(), backing, mount, source.counters, *behaviour])
            wait_until(lambda: mount.is_mount() or server.popen.poll() is not None, "slowfs", 20)
            if not mount.is_mount():
                reason = server.stderr.strip().partition("\n")[0]
                raise NoSlowSourceError(f"cannot mount the slow source: {reason}")
            return mounted(mount)

        for name in names:
            mounts.enter_context(mirror(cluster.folder / name))
        yield source


@contextmanager
def slow_source(backing, latency_us=1000, mib_per_s=200, paged=False):
    """Gives a FUSE mirror of a directory, and a function that says what it has served.

    A rate of 0 is no cap. Only a `paged` mirror's files can be mapped.
    """
    mode = "paged" if paged else "direct"
    with mirrors(backing, ["data"], latency_us, mib_per_s * MIB, mode) as source:
        yield source.path, source.load


def parallel_file_system(backing, nodes, latency_us, mib_per_s):
    """A Lustre-like mount for each node, with its own page cache. Start commands with `Source.on`."""
    names = [f"data-{node}" for node in range(nodes)]
    return mirrors(backing, names, latency_us, mib_per_s * MIB, "client")


@contextmanager
def mounted(path):
    wait_until(path.is_mount, f"{path} to be mounted", 20)
    try:
        yield path
    finally:
        subprocess.run(["fusermount3", "-uz", path], check=True)


def publish(name, rows, x, y, series):
    """Prints rows (dictionaries) as a table, and writes that and a plot of y over x."""
    import plotly.graph_objects as graphs

    lines = [list(rows[0]), ["---"] * len(rows[0]), *(row.values() for row in rows)]
    table = "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)
    layout = {"title": name, "xaxis_title": x, "yaxis_title": y, "template": "plotly_white"}
    figure = graphs.Figure(layout=layout)
    for label in dict.fromkeys(row[series] for row in rows):
        own = [row for row in rows if row[series] == label]
        figure.add_bar(name=str(label), x=[str(row[x]) for row in own], y=[row[y] for row in own])
    RESULTS.mkdir(parents=True, exist_ok=True)
    (RESULTS / f"{name}.md").write_text(table)
    figure.write_html(RESULTS / f"{name}.html", include_plotlyjs="directory")
    print(f"\n{table}\nwritten to {RESULTS / name}.md and .html", flush=True)
