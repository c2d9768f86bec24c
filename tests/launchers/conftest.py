import os
import random
import shutil
from contextlib import closing, contextmanager

import pytest
from launchers.simulated import SimulatedCluster, need
from testbed import MIB, reads_in


@pytest.fixture
def nodes():
    with closing(SimulatedCluster()) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def lasting_nodes():
    with closing(SimulatedCluster()) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def slurm():
    need("slurmd", "slurmctld", "munged")
    if os.geteuid() != 0:
        pytest.skip("Slurm's daemons need root")
    with closing(SimulatedCluster("--slurm")) as cluster:
        yield cluster


@pytest.fixture
def files(tmp_path):
    """Three hundred small files and six shards."""
    noise = random.Random(0)
    for index in range(306):
        folder = tmp_path / "files" / f"class-{index % 3}"
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{index:03}").write_bytes(noise.randbytes(20_000 if index < 300 else 3 << 20))
    return tmp_path / "files"


@pytest.fixture
def read_once():
    """Checks, by inotify, that the block read each file of the dataset exactly once.

    The agent reads a MiB a call, and a check between two calls makes them look like two reads.
    """

    @contextmanager
    def read_once(dataset):
        with reads_in(dataset) as reads:
            yield
        files = [path for path in dataset.rglob("*") if path.is_file()]
        calls = {os.fsencode(path.name): -(-path.stat().st_size // MIB) for path in files}
        assert len(reads) == len(files)
        assert not [name for (_, name), count in reads.items() if count > calls[name.rstrip(b"\0")]]

    return read_once


@pytest.fixture
def images(lasting_nodes, tmp_path):
    need(modules=["PIL"])
    lasting_nodes.run("python", "make_sample.py", "images", tmp_path / "images")
    return tmp_path / "images"


@pytest.fixture(scope="module")
def original_records(lasting_nodes, tmp_path_factory):
    need(modules=["PIL", "tensorflow"])
    directory = tmp_path_factory.mktemp("records")
    lasting_nodes.run("python", "make_sample.py", "tfrecords", directory)
    return directory


@pytest.fixture
def records(original_records, tmp_path):
    return shutil.copytree(original_records, tmp_path / "records")
