import os
import shutil
import signal
from pathlib import Path

import pytest
from hypothesis import settings
from testbed import KIB, MIB, Cluster, make_dataset, unshare

pytest.register_assert_rewrite("probing")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    # A shell ignores these in a background job, and the tests' own processes would inherit that.
    for number in (signal.SIGINT, signal.SIGQUIT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)
    if os.environ.get("CI"):  # which installs all that the tests need
        config.pluginmanager.import_plugin("no_skips")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Marks the tests that `make test` leaves to `make test-long`."""
    beginnings = tuple(Path(__file__).with_name("long_tests.txt").read_text().split())
    for item in items:
        if item.nodeid.removeprefix("tests/").startswith(beginnings):
            item.add_marker("long")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Shows what a failed test's nodes have said, since a rare failure may not come again."""
    report = yield
    if report.failed and (cluster := getattr(item, "funcargs", {}).get("cluster")):
        report.sections += cluster.last_words()
    return report


@pytest.fixture
def cluster(tmp_path):
    cluster = Cluster(tmp_path)
    yield cluster
    cluster.close()
    shutil.rmtree(tmp_path, ignore_errors=True)


@pytest.fixture
def shards(tmp_path):
    """24 files of 1 MiB."""
    return make_dataset(tmp_path / "shards", 24, MIB)


@pytest.fixture
def small_files(tmp_path):
    """600 files of 16 KiB, in six folders."""
    return make_dataset(tmp_path / "small", 600, 16 * KIB)


@pytest.fixture
def unshared():
    """The words that give a command mounts of its own, and the right to change them."""
    return unshare("--mount")
