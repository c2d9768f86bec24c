"""One node's half of test_three_nodes.py. It runs in the job, beside a child that has no shim.

Both have the node's mounts. Each keeps a working directory for each tree, which may get deleted.
"""

import ctypes
import errno
import fcntl
import itertools
import json
import os
import subprocess
import sys

from coherence import operations

BIND, DETACH = 4096, 2
libc = ctypes.CDLL(None, use_errno=True)
working_directories, flag_numbers = {}, itertools.count()


def checked(result):
    if result < 0:
        raise OSError(ctypes.get_errno(), "")


def mount(_, source, target):
    checked(libc.mount(source.encode(), target.encode(), None, BIND, None))


def unmount(_, target):
    checked(libc.umount2(target.encode(), DETACH))


def attempt(root, operation, spelling, *paths):
    if root not in working_directories:
        working_directories[root] = os.open(f"{root}/data", os.O_PATH)
    here = working_directories[root]
    os.fchdir(here)
    paths = [f"{root}/{path}" if spelling == "absolute" else path for path in paths]
    try:
        if operation == "chdir":
            os.chdir(paths[0])
            working_directories[root] = os.open(".", os.O_PATH)
            return os.close(here)
        function = globals().get(operation) or getattr(operations, operation)
        return json.loads(json.dumps(function(here if spelling == "descriptor" else None, *paths)))
    except OSError as error:
        return errno.errorcode[error.errno]


class Plain:
    def __init__(self):
        env = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
        words = [sys.executable, "-m", "coherence.model_node"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._child = subprocess.Popen(words, env=env, cwd=sys.path[0], **pipes)

    def attempt(self, *call):
        print(json.dumps(call), file=self._child.stdin, flush=True)
        return json.loads(self._child.stdout.readline())


def run_unseen(tree, script, *paths):
    words = ["/bin/sh", "-c", script, "sh", *(f"{tree}/{path}" for path in paths)]
    return subprocess.run(words, env={}, cwd="/", stderr=subprocess.DEVNULL).returncode


def change_from_outside(plain, root, twin, way, change, *paths):
    """Then makes a file above the data, as a flag or to be locked."""
    name = f"{way}-{os.getpid()}-{next(flag_numbers)}"
    results = [
        [plain.attempt(tree, change, "absolute", *paths), [way, name]] for tree in (root, twin)
    ]
    for tree in (root, twin):
        plain.attempt(tree, "create", "absolute", name)
    return results


def synchronise(root, way, name):
    if way == "flag":
        assert os.path.exists(f"{root}/{name}")
    else:
        with open(f"{root}/{name}", "a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)


def step(plain, root, twin, is_look, *call):
    """Returns what the job got, and what it should have."""
    if call[0] == "outside":
        return change_from_outside(plain, root, twin, *call[1:])
    if call[0] == "unseen":
        return [run_unseen(tree, *call[1:]) for tree in (root, twin)]
    got = attempt(root, *call)
    if call[0] == "chdir":
        plain.attempt(root, *call)
    return got, plain.attempt(root if is_look else twin, *call)


if __name__ == "__main__":
    for line in sys.stdin:
        print(json.dumps(attempt(*json.loads(line))), flush=True)
