"""Evaluates each line of its input, a JSON string of Python, and prints a line of JSON in answer.

The answer has the last expression's value, or else the number and the traceback of an OSError.
"""

import ast
import ctypes
import json
import mmap
import os
import sys
import time
import traceback
import zlib
from pathlib import Path

import workload

from milkweed.abi.layout import Phase, Session
from milkweed.abi.session import SessionDirectory, now_ms

NAMES = {"os": os, "mmap": mmap, "zlib": zlib, "Path": Path, "time": time}


def _call_libc(name, *arguments):
    if (result := getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments)) < 0:
        raise OSError(ctypes.get_errno(), name)
    return result


def _copy_file_range(source, to, count, start=None, to_start=None):
    starts = [None if at is None else ctypes.byref(ctypes.c_int64(at)) for at in (start, to_start)]
    return _call_libc(
        "copy_file_range", source, starts[0], to, starts[1], ctypes.c_size_t(count), 0
    )


# conda-forge's Python lacks these two, which some tests call.
vars(os).setdefault("copy_file_range", _copy_file_range)
vars(os).setdefault("memfd_create", lambda name: _call_libc("memfd_create", name.encode(), 1))


def offer(function):
    NAMES[function.__name__] = function
    return function


def _await_session(condition):
    path = Path(os.environ["MILKWEED_SESSION"], "session")
    while not condition(Session.from_buffer_copy(path.read_bytes())):
        time.sleep(0.01)


@offer
def await_cache():
    _await_session(
        lambda session: (
            session.status.phase > Phase.LIVE or (session.status.phase and session.status.is_listed)
        )
    )


@offer
def await_lease():
    await_cache()
    _await_session(lambda session: session.trust.lease_until > now_ms())


@offer
def counters():
    return SessionDirectory(Path(os.environ["MILKWEED_SESSION"])).counters()


@offer
def read(path):
    return Path(NAMES["D"], path).read_text()


@offer
def is_believed(path):
    """Whether this node answers for the file without asking the source."""
    before = counters()["stats_from_catalog"]
    os.stat(os.path.join(NAMES["D"], path))
    return counters()["stats_from_catalog"] > before


@offer
def use_in_bulk():
    """Reads every file, which makes bulk of each directory that has enough of them."""
    await_lease()
    for folder, _, names in os.walk(NAMES["D"]):
        for name in names:
            Path(folder, name).read_bytes()


@offer
def use_padding(root=None):
    """Makes bulk of a tree that testbed.pad_tree has padded, and reads none of its files."""
    await_lease()
    for path in Path(root or NAMES["D"]).glob("padding-*/file"):
        path.stat()


@offer
def epoch(part=slice(None)):
    """Reads and checks the dataset's files; returns how many."""
    paths = workload.list_files(NAMES["D"])[part]
    for path in paths:
        workload.check(path)
    return len(paths)


def evaluate(code):
    *statements, last = ast.parse(code).body
    is_expression = isinstance(last, ast.Expr)
    body = statements if is_expression else [*statements, last]
    exec(compile(ast.Module(body, []), "<test>", "exec"), NAMES)
    if is_expression:
        return eval(compile(ast.Expression(last.value), "<test>", "eval"), NAMES)


def answer(code):
    try:
        return {"value": evaluate(code)}
    except OSError as error:
        return {"errno": error.errno, "traceback": traceback.format_exc()}


if __name__ == "__main__":
    for line in sys.stdin:
        print(json.dumps(answer(json.loads(line)), default=repr), flush=True)
