import shutil
import sys

import pytest
from testbed import HERE


def test_a_short_soak(cluster, unshared):
    if not shutil.which("ip") and not shutil.which("/usr/sbin/ip"):
        pytest.skip("ip is not installed")
    soak = cluster.start(
        [sys.executable, HERE.parent / "benchmarks/soak.py", "--faults", 12, "--rounds", 2]
    )
    assert "12 faults" in soak.finish(280)
