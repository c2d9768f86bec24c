"""The pages of the docs, for the tests that run their commands."""

import os
import re
import shlex

from testbed import HERE, MILKWEED

ROOT = HERE.parent
S3_PAGE = ROOT / "docs/s3.md"
PAGES = [
    ROOT / "README.md",
    ROOT / "CHANGELOG.md",
    ROOT / "benchmarks/README.md",
    *sorted(ROOT.glob("docs/**/*.md")),
    *sorted(ROOT.glob("examples/**/README.md")),
]


def fenced(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def path_with(folder, **scripts):
    """A PATH that starts with `milkweed` and these shell scripts, which are written to the folder."""
    for name, script in {"milkweed": f'exec {shlex.join(MILKWEED)} "$@"', **scripts}.items():
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)
    return f"{folder}:{os.environ['PATH']}"
