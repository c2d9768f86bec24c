import pytest
from launchers.simulated import cached_reader, digests, need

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
