"""Under CI, no kind of skip passes."""

import os
import shutil
import subprocess
import sys

import pytest
from testbed import HERE

SKIPPING = {
    "test_module.py": "import pytest; pytest.importorskip('absent')",
    "folder/conftest.py": "import pytest; pytest.skip('no', allow_module_level=True)",
    "folder/test_below.py": "def test_it(): pass",
    "test_kinds.py": """
import pytest
@pytest.fixture
def lacking(): pytest.skip('no')
def test_fixture(lacking): pass
def test_body(): pytest.skip('no')
@pytest.mark.skipif(True, reason='no')
def test_mark(): pass
""",
}


@pytest.mark.parametrize(("ci", "workers"), [("", 0), ("true", 1)])
def test_a_skip_fails_only_under_ci(tmp_path, ci, workers):
    shutil.copy(HERE / "conftest.py", tmp_path)
    shutil.copy(HERE / "long_tests.txt", tmp_path)
    (tmp_path / "folder").mkdir()
    for name, code in SKIPPING.items():
        (tmp_path / name).write_text(code)
    options = ["-n", str(workers), "--import-mode=importlib", "--continue-on-collection-errors"]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-p", "xdist", *options],
        cwd=tmp_path,
        env=os.environ | {"CI": ci, "PYTHONPATH": str(HERE), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
    )
    expected = (1, "1 failed, 4 errors") if ci else (0, "5 skipped")
    assert done.returncode == expected[0] and expected[1] in done.stdout, done.stdout
