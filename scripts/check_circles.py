"""Fails if the files of a C library call each other in a circle.

python scripts/check_circles.py FILE.o...
"""

import graphlib
import itertools
import subprocess
import sys


def symbols(path: str, which: str) -> set[str]:
    lines = subprocess.check_output(["nm", "--extern-only", which, path], text=True).splitlines()
    return {line.split()[-1] for line in lines}


def main(paths: list[str]) -> None:
    defined = {path: symbols(path, "--defined-only") for path in paths}
    used = {path: symbols(path, "--undefined-only") for path in paths}
    callees = {path: [other for other in paths if used[path] & defined[other]] for path in paths}
    try:
        graphlib.TopologicalSorter(callees).prepare()
    except graphlib.CycleError as error:
        circle = error.args[1]
        steps = [
            f"  {user} uses {', '.join(sorted(used[user] & defined[owner]))} of {owner}"
            for owner, user in itertools.pairwise(circle)
        ]
        sys.exit("\n".join(["these files depend on each other in a circle:", *steps]))


if __name__ == "__main__":
    main(sys.argv[1:])
