import pytest
from launchers.simulated import cached_reader, digests, from_conda, need

HOSTS = "node1:2,node2:2,node3:2"
OPEN_MPI = ["mpirun", "--bind-to", "none", "-H", HOSTS]
HYDRA = ["mpiexec.hydra", "-hosts", HOSTS]


@pytest.mark.parametrize(
    ("launcher", "ranks"),
    [
        (OPEN_MPI, 6),
        (OPEN_MPI, 4),
        (OPEN_MPI, 5),
        (HYDRA, 6),
        (HYDRA, 3),
    ],
    ids=["open-mpi", "open-mpi-spare-host", "open-mpi-uneven", "hydra", "hydra-uneven"],
)
def test_each_file_is_read_once(nodes, files, read_once, launcher, ranks):
    need("ompi_info" if launcher is OPEN_MPI else launcher[0])
    expected = digests(files, ranks)
    with read_once(files):
        job = nodes.run(*launcher, "-np", ranks, *cached_reader(files))
    assert job.stdout.split() == expected


def test_intel_mpi(nodes, files, read_once):
    """With a branch count of one, each node's proxy has another upstream."""
    mpiexec = from_conda("impi_rt", "hydra_bstrap_proxy").with_name("mpiexec.hydra")
    words = [mpiexec, "-branch-count", 1, "-hosts", "node1,node2,node3", "-ppn", 2, "-np", 5]
    expected = digests(files, 5)
    with read_once(files):
        job = nodes.run(*words, *cached_reader(files), node="node1")
    assert job.stdout.split() == expected
    assert "expected" not in job.stderr  # the last node has one rank, but there are not five nodes
