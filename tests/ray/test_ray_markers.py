"""A shim whose session is on its way, as on a node that Ray has just added."""

import os
from pathlib import Path

import pytest
from testbed import Puppet, python, wait_until

from milkweed.abi.libraries import library
from milkweed.config import resolve
from milkweed.ray.markers import Marker, Markers, worker_variables
from milkweed.run.supervisor import Supervisor


class Node:
    def __init__(self, cluster, folder):
        self.name, self.data = f"ray-{os.urandom(8).hex()}", folder / "data"
        self.data.mkdir()
        (self.data / "file").write_text("old")
        self._cluster, self._variables = cluster, worker_variables(self.name, [str(self.data)])
        self._variables["LD_PRELOAD"] = str(library("shim"))
        self.markers = Markers(Path(self._variables["MILKWEED_SESSION"]))
        flags = {"cache": [f"{folder}/cache:1G"]}
        self.supervisor = Supervisor(resolve(flags, [str(self.data)]).settings, self.name)

    def start(self, words, **options):
        return self._cluster.start(words, self._variables, **options)


@pytest.fixture
def node(cluster, tmp_path):
    yield (node := Node(cluster, tmp_path))
    node.markers.clear()


@pytest.mark.parametrize("path", ["{}/file", "./data/file"])
def test_a_read_waits_for_the_session_and_uses_it(node, path):
    reader = node.start(["cat", path.format(node.data)], cwd=node.data.parent)
    wait_until(lambda: node.markers.has(Marker.WANTED), "the shim to wait")
    with node.supervisor:
        assert reader.finish() == "old"
        assert node.supervisor.session.counters()["reads_from_source"] == 1


def test_a_process_that_came_before_the_session_reports_its_changes(node):
    puppet = Puppet(node.start)
    puppet(f"open('{node.data.parent}/log', 'w').close()")
    assert not node.markers.has(Marker.WANTED)
    with node.supervisor:
        node.supervisor.wait_until_ready()
        assert node.start(["cat", node.data / "file"]).finish() == "old"
        puppet(f"file = open('{node.data}/file', 'wb', 0); file.write(b'new')")
        assert node.start(["cat", node.data / "file"]).finish() == "new"
        assert node.supervisor.session.counters()["bypassed_changed"] == 1
    assert not node.markers.has(Marker.CHANGED)


def test_a_change_with_no_session_leaves_a_sign_before_it_is_made(node, tmp_path):
    node.markers.leave(Marker.NONE)
    (tmp_path / "link").symlink_to(node.data)
    node.start(python(f"import os; os.makedirs('{node.data}', exist_ok=True)")).finish()
    assert not node.markers.has(Marker.CHANGED)
    writer = node.start(["rm", tmp_path / "link/file"])
    wait_until(lambda: node.markers.has(Marker.CHANGED), "the sign")
    assert (node.data / "file").exists()
    writer.finish()


def test_nothing_waits_after_the_block(node):
    node.markers.leave(Marker.OVER)
    node.start(["mv", node.data / "file", node.data / "other"]).finish()
    assert not node.markers.has(Marker.WANTED) and not node.markers.has(Marker.CHANGED)
