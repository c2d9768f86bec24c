"""A handle on scripts/simulated-cluster, and what the tests of real launchers have in common."""

import hashlib
import importlib.util
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"
READER = Path(__file__).with_name("read-twice")


def need(*programs, modules=()):
    path = os.environ["PATH"] + ":/usr/sbin:/sbin"
    missing = [program for program in programs if not shutil.which(program, path=path)]
    missing += [module for module in modules if not importlib.util.find_spec(module)]
    if missing:
        pytest.skip(f"{missing[0]} is not installed")


def from_conda(package, program):
    """Where `make launcher-programs` puts it, unless it is on the PATH."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    found = shutil.which(program, path=f"{os.environ['PATH']}:{cache}/milkweed-{package}/bin")
    if not found:
        pytest.skip(f"{package} is not installed: make launcher-programs")
    return Path(found)


def cached_reader(dataset, *options):
    return ["milkweed", "run", *options, dataset, "--", READER, dataset]


def digests(dataset, readers):
    """What that many readers print between them."""
    content = b"".join(file.read_bytes() for file in sorted(dataset.glob("*/*")))
    return [hashlib.sha256(content * 2).hexdigest()] * readers


class Command:
    def __init__(self, words, environment):
        self._out, self._err = tempfile.TemporaryFile(), tempfile.TemporaryFile()  # noqa: SIM115
        self.popen = subprocess.Popen(
            [str(word) for word in words],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=self._out,
            stderr=self._err,
            start_new_session=True,
        )

    @property
    def stdout(self):
        return os.pread(self._out.fileno(), 1 << 24, 0).decode(errors="replace")

    @property
    def stderr(self):
        return os.pread(self._err.fileno(), 1 << 24, 0).decode(errors="replace")

    def finish(self, status=0):
        assert self.popen.wait(240) == status, self.stdout[-2000:] + self.stderr[-4000:]
        return self

    def terminate(self):
        os.killpg(self.popen.pid, signal.SIGTERM)
        self.popen.wait(60)


class SimulatedCluster:
    """Commands start in examples/, on the login node or on the node that is named."""

    def __init__(self, *options):
        need("unshare", "nsenter", "ip", "ps")
        self._as_root = [] if os.geteuid() == 0 else ["--user"]
        probe = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--mount-proc", "true"]
        if subprocess.run(probe, capture_output=True).returncode:
            pytest.skip("this user may not make namespaces")
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        describe = "import json, os; print(json.dumps(dict(os.environ)), flush=True); os.read(0, 1)"
        self._script = subprocess.Popen(
            [ROOT / "scripts/simulated-cluster", *options, sys.executable, "-c", describe],
            env={**os.environ, "PATH": path},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        description = self._script.stdout.readline()
        assert description, "the cluster did not start"
        self._environment = json.loads(description)
        self._init = psutil.Process(self._script.pid).children()[0].children()[0]

    def start(self, *words, node=None, **variables):
        if node:
            words = ["on", node, "exec " + shlex.join(map(str, words))]
        enter = ["nsenter", f"--target={self._init.pid}", *self._as_root, "--preserve-credentials"]
        enter += ["--net", "--mount", "--uts", "--pid", "env", f"--chdir={EXAMPLES}"]
        return Command([*enter, *words], {**self._environment, **variables})

    def run(self, *words, **keywords):
        return self.start(*words, **keywords).finish()

    def processes(self, mark):
        """The command lines that have the mark, among all the processes of the cluster."""
        listing = self.run("ps", "-eww", "-o", "args=").stdout
        return [line for line in listing.splitlines() if mark in line]

    def close(self):
        self._script.communicate(timeout=60)


def losses(text):
    return [float(loss) for loss in re.findall(r"loss (\d\.\d{8})", text)]


def assert_learns(text):
    first, *_, last = losses(text)
    assert last < first
