"""A cluster on one machine, without root: nodes are `milkweed run` processes, and the kernel counts
what they open in the source."""

import ast
import errno
import json
import os
import random
import re
import runpy
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
import uuid
import zlib
from contextlib import contextmanager, suppress
from pathlib import Path

KIB, MIB = 1 << 10, 1 << 20
HERE = Path(__file__).parent
MILKWEED = [sys.executable, "-m", "milkweed"]

_count_opens = runpy.run_path(HERE.parent / "examples/fashion_mnist/count_opens.py")["count_opens"]


@contextmanager
def opens_in(root):
    """A Counter of the opens of each file below root, complete when the block ends."""
    with _count_opens([folder for folder, _, _ in os.walk(root)]) as opens:
        yield opens


@contextmanager
def reads_in(root):
    """The same, but for the opens that read nothing, as a check does. Mappings are not seen."""
    with _count_opens([folder for folder, _, _ in os.walk(root)], only_if_read=True) as reads:
        yield reads


def write_checked(folder, name, content):
    """A file that workload.py can check."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{name}.{zlib.crc32(content):08x}.bin"
    path.write_bytes(content)
    return path


def make_dataset(root, count, size, per_folder=100):
    dice, length = random.Random(size), size + count
    noise = b"".join(
        dice.randbytes(min(length - at, 64 * MIB)) for at in range(0, length, 64 * MIB)
    )
    for index in range(count):
        write_checked(root / f"class-{index // per_folder:03}", f"{index:07}", noise[index:][:size])
    return root


def pad_to_bulk(folder):
    """Adds enough files for the folder to be bulk once they have been read."""
    for number in range(40):
        write_checked(folder, f"padding-{number}", b"%d" % number)
    return folder


def pad_tree(root):
    """Adds enough folders for all below root to be bulk, once a node has called use_padding."""
    for number in range(40):
        (root / f"padding-{number}").mkdir(parents=True)
        (root / f"padding-{number}/file").write_text("padding")
    return root


def in_bulk(root, command):
    """Runs the command once all below a padded root is bulk."""
    code = f"""
        import os, sys
        sys.path.insert(0, {str(HERE)!r})
        from puppet import use_padding
        use_padding(sys.argv[1]), os.execvp(sys.argv[2], sys.argv[2:])
    """
    return python(code, root, *command)


def workload(dataset, *options):
    return [sys.executable, HERE / "workload.py", dataset, *options]


def workloads(dataset, nodes, *options):
    """A command for each rank."""
    return [workload(dataset, "--rank", rank, "--nodes", nodes, *options) for rank in range(nodes)]


def named_job(node):
    """The variables by which a launcher names a job, which so meets apart from unnamed ones."""
    return {"PBS_JOBID": "7.server", "PBS_TASKNUM": str(node + 2), "PBS_NODENUM": str(node)}


def unshare(*flags):
    """The words that run a command in new namespaces; skips the test where that is not allowed."""
    words = ["unshare", "--map-root-user", *flags]
    if not shutil.which("unshare") or subprocess.run([*words, "true"]).returncode:
        import pytest  # the benchmarks use this module without it

        pytest.skip("user namespaces are not available")
    return words


def python(code, *arguments):
    return [sys.executable, "-c", textwrap.dedent(code), *arguments]


def wait_until(condition, what, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(0.01)
    return result


def pause(*pids):
    """On a busy machine, other threads run on for a while after SIGSTOP has been sent."""

    def is_running(thread):
        with suppress(OSError):
            return (thread / "stat").read_text().rpartition(") ")[2][0] not in "TZ"

    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    threads = [Path(f"/proc/{pid}/task") for pid in pids]
    wait_until(lambda: not any(is_running(t) for each in threads for t in each.iterdir()), "a stop")


def free_port():
    """Below those that the kernel hands out, so that no connection takes it meanwhile."""
    while True:
        port = random.SystemRandom().randrange(22000, 29000)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def copies_in(cache):
    return sorted(cache.glob("milkweed-*/store*/?/*"))


def finished_copies_in(cache):
    """A draft has its copy's name from before its source is opened, but not its mode."""

    def is_finished(path):
        with suppress(FileNotFoundError):
            return not path.stat().st_mode & 0o200

    return list(filter(is_finished, copies_in(cache)))


def disk_use(cache):
    blocks = {}
    for path in copies_in(cache):
        with suppress(FileNotFoundError):
            status = path.stat()
            blocks[status.st_ino] = status.st_blocks
    return 512 * sum(blocks.values())


class Process:
    """A command whose descendants can be found by a mark in their environment."""

    def __init__(self, words, env=None, **options):
        self._mark = uuid.uuid4().hex
        self._outputs = tempfile.TemporaryFile(), tempfile.TemporaryFile()  # noqa: SIM115
        streams = {
            "stdin": subprocess.DEVNULL,
            "stdout": self._outputs[0],
            "stderr": self._outputs[1],
        }
        self.popen = subprocess.Popen(
            [word if isinstance(word, bytes) else str(word) for word in words],
            env={**os.environ, **(env or {}), "TESTBED_MARK": self._mark},
            start_new_session=True,
            **streams | options,
        )

    def _output(self, index):
        return os.pread(self._outputs[index].fileno(), 1 << 26, 0).decode(errors="replace")

    stdout = property(lambda self: self._output(0))
    stderr = property(lambda self: self._output(1))

    def pids(self):
        found = []
        for environ in Path("/proc").glob("[0-9]*/environ"):
            with suppress(OSError):
                if self._mark.encode() in environ.read_bytes():
                    found.append(int(environ.parent.name))
        return found

    def agent(self):
        for pid in self.pids():
            with suppress(OSError):
                if b"milkweed.agent\0" in Path(f"/proc/{pid}/cmdline").read_bytes():
                    return pid
        return None

    def session(self):
        def mapped():
            for pid in self.pids():
                with suppress(OSError):
                    if found := re.search(
                        r"(/\S+/job-\w+)/session", Path(f"/proc/{pid}/maps").read_text()
                    ):
                        return Path(found[1])
            return None

        wait_until(self.agent, "the agent")
        return wait_until(mapped, "the session")

    def signal_all(self, number=signal.SIGKILL):
        """Looks again, since one of them may have started another meanwhile."""
        signalled = set()
        while pids := [pid for pid in self.pids() if pid not in signalled]:
            signalled.update(pids)
            for pid in pids:
                with suppress(ProcessLookupError):
                    os.kill(pid, number)

    def finish(self, seconds=120):
        """Wait for success, and return the output."""
        status = self.popen.wait(seconds)
        assert status == 0, f"exit status {status}\n{self.stderr[-3000:]}"
        assert "Traceback" not in self.stderr and "fault of ours" not in self.stderr, self.stderr
        return self.stdout.strip()


class PuppetError(Exception):
    """An OSError in a puppet. It is no OSError itself, so that no `suppress` in a test hides it."""

    def __init__(self, number, traceback):
        super().__init__(traceback)
        self.number = number


class Puppet:
    """A Python process on a node, which evaluates what the test sends it."""

    def __init__(self, start):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.process = start([sys.executable, HERE / "puppet.py"], **pipes)

    def send(self, code):
        print(json.dumps(textwrap.dedent(code)), file=self.process.popen.stdin, flush=True)

    def result(self):
        line = self.process.popen.stdout.readline()
        assert line, self.process.stderr
        if "errno" in (answer := json.loads(line)):
            raise PuppetError(answer["errno"], answer["traceback"])
        return answer["value"]

    def __call__(self, code):
        """Returns the last expression's value. Raises PuppetError if the code raises an OSError."""
        self.send(code)
        return self.result()

    def errno(self, code):
        """Returns the name of the error that the code must raise, such as "ENOENT"."""
        try:
            value = self(code)
        except PuppetError as error:
            return errno.errorcode[error.number]
        raise AssertionError(f"{code} raised no OSError, and gave {value!r}")

    def close(self):
        self.process.popen.stdin.close()
        return self.process


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        self.processes = []

    def cache(self, node=0):
        return self.folder / f"cache-{node}"

    def stats(self, node=0):
        return json.loads((self.folder / f"stats-{node}.json").read_text())

    def start(self, words, env=None, **options):
        """In a home of its own: kept catalogs lie there, and `clean` forgets all that it finds."""
        env = {"HOME": str(self.folder / "home"), **(env or {})}
        self.processes.append(Process(words, env, **options))
        return self.processes[-1]

    def milkweed(self, *words, **options):
        return self.start([*MILKWEED, *words], **options)

    def options(self, node=0, nodes=1, size="1G"):
        pool = ["--pool", self.folder / "pool", "--nodes", nodes, "--listen", "127.0.0.1"]
        return [
            *("--cache", f"{self.cache(node)}:{size}", "--memory", "16M"),
            *("--stats", self.folder / f"stats-{node}.json", "--log", self.folder / f"log-{node}"),
            *(pool if nodes > 1 else ()),
        ]

    def node(self, dataset, command, node=0, nodes=1, size="1G", options=(), before=(), **more):
        words = ["run", *self.options(node, nodes, size), *options, dataset, "--", *command]
        return self.start([*before, *MILKWEED, *words], **more)

    def job(self, dataset, nodes, size, *options, together=True):
        """Start workload.py on every node."""
        barriers = ["--barriers", tempfile.mkdtemp(dir=self.folder)] if together else []
        commands = workloads(dataset, nodes, *barriers, *options)
        return [self.node(dataset, words, rank, nodes, size) for rank, words in enumerate(commands)]

    def puppet(self, dataset, *arguments, inside=(), **options):
        puppet = Puppet(
            lambda words, **pipes: self.node(
                dataset, [*inside, *words], *arguments, **options, **pipes
            )
        )
        puppet(f"D = {str(dataset)!r}")
        return puppet

    def puppets(self, dataset, nodes, size="1G", **options):
        """Returns once the pool has formed."""
        puppets = [self.puppet(dataset, node, nodes, size, **options) for node in range(nodes)]
        for puppet in puppets:
            puppet("await_cache()")
        return puppets

    def last_words(self):
        """A title and a text for each log, and for what each of the latest processes has printed."""
        texts = {log.name: log.read_text(errors="replace") for log in self.folder.glob("log-?")}
        texts |= {f"stderr of {each.popen.pid}": each.stderr for each in self.processes[-8:]}
        return [(title, text[-2500:]) for title, text in sorted(texts.items()) if text]

    def close(self):
        for process in self.processes:
            process.signal_all()
            process.popen.wait()
        failure = self.folder / FAILED_PATCH
        assert not failure.exists(), f"a patch of the agent has failed: {failure.read_text()}"


def finish_all(processes, seconds=120):
    """Wait for all to succeed, but fail as soon as one fails."""

    def settled():
        statuses = [process.popen.poll() for process in processes]
        return None not in statuses or any(statuses)

    wait_until(settled, "the job to end", seconds)
    return [p.finish() for p in sorted(processes, key=lambda p: not p.popen.poll())]


def close_all(puppets):
    finish_all([puppet.close() for puppet in puppets])


class _ReadBeforeAssigning(ast.NodeTransformer):
    def visit_FunctionDef(self, function):
        return function  # Its assignments are the patch's own work, and replace nothing.

    def visit_Assign(self, assignment):
        parts = [part for target in assignment.targets for part in ast.walk(target)]
        return [*(ast.Expr(part) for part in parts if isinstance(part, ast.Attribute)), assignment]


def strict_patch(code):
    """Returns the code, changed to raise AttributeError where it replaces a name that is not there."""
    return ast.unparse(_ReadBeforeAssigning().visit(ast.parse(textwrap.dedent(code))))


FAILED_PATCH = "failed-patch"
AGENT_PATCH = """
import os, sys, time
patches = [{code!r}]
def patch(event, details):
    if event == "import" and details[0] == "milkweed.agent" and patches:
        try:
            exec(patches.pop(), globals())
        except Exception as error:
            with open({failure!r}, "w") as file:
                file.write(repr(error))
            sys.exit(repr(error))
sys.addaudithook(patch)
"""


LATE_OUTCOMES = """
    from milkweed.agent.listings.intake import Intake
    from milkweed.base.threads import start_thread
    take = Intake._take_outcome
    Intake._take_outcome = lambda *them: start_thread(lambda: (time.sleep(2), take(*them)))
"""


def patching_the_agent(cluster, code):
    """An environment in which the agent, and no other process, first runs this.

    If that raises, closing the cluster fails the test, since the job itself would go on uncached.
    """
    text = AGENT_PATCH.format(code=strict_patch(code), failure=str(cluster.folder / FAILED_PATCH))
    (cluster.folder / "sitecustomize.py").write_text(text)
    return {"PYTHONPATH": str(cluster.folder)}


def preloading_in_the_agent(cluster, library):
    """`run` keeps LD_PRELOAD from the agent, which so has to start itself again."""
    code = f"""
        if "LD_PRELOAD" not in os.environ:
            os.execve(sys.executable, sys.orig_argv, os.environ | {{"LD_PRELOAD": "{library}"}})
    """
    return patching_the_agent(cluster, code)
