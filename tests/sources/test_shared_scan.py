"""A scan with helpers finds what one without them does."""

import os
import threading

import msgspec
import pytest
from testbed import close_all, patching_the_agent

from milkweed.abi.settings import Dataset
from milkweed.catalog import make_survey
from milkweed.sources import Filter
from milkweed.sources.combined import Sources
from milkweed.sources.directory import help, threads
from milkweed.sources.tree import Tree


@pytest.fixture
def data(small_files):
    for index in range(30):
        (folder := small_files / f"deep/{index}/er").mkdir(parents=True)
        (folder / "link").symlink_to(f"../../../class-00{index % 6}")
        (folder / os.fsdecode(b"odd \xff")).write_text("odd")
        os.mkfifo(folder / "pipe")
    return small_files


def scanned(data, helpers, exclude=()):
    tree = Tree(lambda: helpers)
    Sources([Dataset(data)]).scanner(tree, Filter([], exclude)).scan([bytes(data)])
    assert tree.found == tree.described
    survey = make_survey(tree, 1 << 30)
    top = next(n for n in range(len(survey.entries)) if survey.path_of(n) == bytes(data))
    entries = survey.entries[top:]
    fields = ["hash", "ino", "size", "mtime", "mode", "permissions", "type", "device", "link"]
    return (
        entries[fields].tolist(),
        (entries["flags"] & 31).tolist(),
        bytes(survey.content[-2000:]),
    )


@pytest.mark.parametrize("exclude", [(), ["class-001", "link"]])
@pytest.mark.parametrize("helper_is", ["sound", "failing now and then", "short of room"])
def test_the_same_catalog(data, monkeypatch, helper_is, exclude):
    alone, orders, is_enlisted = scanned(data, [], exclude), [], threading.Event()

    def helper(order):
        orders.append(order)
        is_enlisted.set()
        return None if "failing" in helper_is and len(orders) % 3 == 0 else help.scan_part(order)

    def own_thread(self, its_helper, work=threads.ScanThreads._work):
        its_helper or is_enlisted.wait(0.5)
        work(self, its_helper)

    monkeypatch.setattr(threads, "QUICK_SCAN_SECONDS", 0)
    monkeypatch.setattr(threads, "OWN_THREADS", 1)
    monkeypatch.setattr(threads.ScanThreads, "_work", own_thread)
    monkeypatch.setattr(help, "MOST_NAMES", 50 if "room" in helper_is else 999)
    assert scanned(data, [helper], exclude) == alone and len(orders) > 10


ONLY_WITH_HELP = """
    from milkweed.sources.directory import scan, threads
    threads.OWN_THREADS = 1
    def slowly(*arguments, describe=scan.describe):
        time.sleep(0.1)
        return describe(*arguments)
    scan.describe = slowly
"""


@pytest.mark.parametrize("is_on_other_mount", [False, True])
def test_only_a_node_that_sees_the_same_files_helps(cluster, data, unshared, is_on_other_mount):
    env = patching_the_agent(cluster, ONLY_WITH_HELP)
    first = cluster.puppet(data, 0, 2, env=env)
    first.process.session()
    script = f'mount -t tmpfs none {data}/class-002 && touch {data}/class-002/x && exec "$@"'
    second = cluster.puppet(
        data, 1, 2, env=env, before=[*unshared, "sh", "-c", script, "-"] * is_on_other_mount
    )
    first("await_cache()"), second("await_cache()")
    listing = "sorted(os.listdir(D + '/class-002'))"
    assert first(listing) == sorted(os.listdir(data / "class-002"))
    assert (second(listing) == ["x"]) == is_on_other_mount
    assert first("os.stat(D + '/class-002').st_ino") == (data / "class-002").stat().st_ino
    close_all([first, second])


def test_no_help_is_given_with_a_directory_that_has_a_mount_here(data, monkeypatch):
    """A bind mount from the same file system shows in no device number."""
    status = data.stat()
    directory = help.Directory(bytes(data), status.st_ino, status.st_ctime_ns, 0)
    order = msgspec.msgpack.encode(help._Order(directory, None, 99))
    assert help.scan_part(order)
    monkeypatch.setattr(help, "_parents_of_mounts", lambda: {bytes(data)})
    assert not help.scan_part(order)
