"""Open MPI's mpirun and MPICH's Hydra. Only Open MPI 4 tells its ranks the number of nodes."""

import os

from milkweed.config.launchers.launch import Launch, ancestors, job_name, number


def open_mpi_rank() -> Launch | None:
    ranks, local_ranks = number("OMPI_COMM_WORLD_SIZE"), number("OMPI_COMM_WORLD_LOCAL_SIZE")
    if not ranks or not local_ranks:
        return None
    # Version 4's namespace comes of a short hash, so its random transport key is added.
    key = os.environ.get("OMPI_MCA_orte_precondition_transports")  # noqa: SIM112
    job = job_name("ompi", os.environ.get("PMIX_NAMESPACE"), key)
    launch = Launch("Open MPI", job=job, rank=number("OMPI_COMM_WORLD_RANK") or 0)
    if nodes := number("OMPI_MCA_orte_num_nodes"):
        return launch._replace(nodes=nodes)
    return _evenly_spread(launch, ranks, local_ranks)


def hydra_rank() -> Launch | None:
    """PMI would tell more, but Hydra aborts a job whose rank asked it and then never ran MPI."""
    ranks, local_ranks = number("PMI_SIZE"), number("MPI_LOCALNRANKS")
    if not ranks or not local_ranks:
        return None
    launch = Launch("Hydra", job=_hydra_job(), rank=number("PMI_RANK") or 0)
    return _evenly_spread(launch, ranks, local_ranks)


def _hydra_job() -> str | None:
    """Every node's proxy is told where mpiexec listens."""
    for words in ancestors():
        if words[0].endswith("pmi_proxy") and "--control-port" in words[:-1]:
            return job_name("hydra", words[words.index("--control-port") + 1])
    return None


def _evenly_spread(launch: Launch, ranks: int, local_ranks: int) -> Launch:
    """If they are not, all that is sure is a second node. The rest meet by the job's name."""
    return launch._replace(
        nodes=ranks // local_ranks if ranks % local_ranks == 0 else 2, estimated=True
    )
