"""Evaluates each line of its input, a JSON string of Python, and prints the last expression's value.

An OSError is a value too: its errno's name.
"""

import ast
import errno
import json
import mmap
import os
import sys
import time
import zlib
from pathlib import Path

import workload

from milkweed.abi.layout import Phase, Session
from milkweed.abi.session import SessionDirectory

NAMES = {"os": os, "mmap": mmap, "zlib": zlib, "Path": Path, "time": time}


def offer(function):
    NAMES[function.__name__] = function
    return function


@offer
def await_cache():
    path = Path(os.environ["MILKWEED_SESSION"], "session")
    while Session.from_buffer_copy(path.read_bytes()).phase < Phase.LIVE:
        time.sleep(0.01)


@offer
def counters():
    return SessionDirectory(Path(os.environ["MILKWEED_SESSION"])).counters()


@offer
def read(path):
    return Path(NAMES["D"], path).read_text()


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
    try:
        body = statements if is_expression else [*statements, last]
        exec(compile(ast.Module(body, []), "<test>", "exec"), NAMES)
        if is_expression:
            return eval(compile(ast.Expression(last.value), "<test>", "eval"), NAMES)
    except OSError as error:
        return errno.errorcode[error.errno]


if __name__ == "__main__":
    for line in sys.stdin:
        print(json.dumps(evaluate(json.loads(line)), default=repr), flush=True)
