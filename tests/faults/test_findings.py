"""Replays what the fuzzers have found, and their seeds."""

import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
REPLAY = """
import sys, targets
for content in [*targets.seeds(sys.argv[1]), *(open(path, "rb").read() for path in sys.argv[2:])]:
    targets.TARGETS[sys.argv[1]](content)
print("replayed")
"""


@pytest.mark.parametrize(
    "target", ["sizes", "catalog", "records", "message", "frames", "image", "tar", "zip"]
)
def test_the_parser_survives(cluster, target):
    findings = sorted(HERE.glob(f"findings/{target}-*"))
    env = {"PYTHONPATH": str(HERE.parent.parent / "fuzz")}
    assert (
        cluster.start([sys.executable, "-c", REPLAY, target, *findings], env).finish() == "replayed"
    )
