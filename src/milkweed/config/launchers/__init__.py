"""Asks the launchers how many nodes run this command, and what tells their job from others."""

import os
from collections.abc import Sequence

from milkweed.config.launchers import distmonarch, mpi, pbs, slurm, tensorflow, torchrun
from milkweed.config.launchers.launch import Launch, number

__all__ = ["Launch", "detect_allocation", "detect_array", "detect_launch", "number"]

REMOTE_STARTERS = ("srun", "mpirun", "mpiexec", "orterun", "prterun", "horovodrun", "pbsdsh")


def detect_launch(command: Sequence[str]) -> Launch:
    # Innermost first: ranks inherit the variables of the srun that started mpirun's daemons.
    starter = (
        torchrun.worker() or mpi.open_mpi_rank() or mpi.hydra_rank() or slurm.step() or pbs.task()
    )
    if listed := distmonarch.worker():
        return listed
    if starter and starter.nodes > 1:
        if torchrun.is_elastic(command) and (elastic := torchrun.wrapped(command)):
            # Other launches may add nodes, which only the rendezvous ties to these.
            return elastic._replace(nodes=starter.nodes, rank=starter.rank)
        return starter
    # A cluster may be put together by hand, from a launch on each node.
    described = torchrun.wrapped(command) or tensorflow.task()
    launch = described or starter or Launch("no launcher", advice=_idle_nodes_advice())
    if launch.nodes == 1 and (advice := _command_advice(command)):
        return launch._replace(advice=advice)
    return launch


def detect_allocation() -> Launch | None:
    """The nodes that a scheduler gave the job, whether or not they run this command."""
    return slurm.allocation() or pbs.allocation()


def detect_array() -> Launch | None:
    """Its `job` names the whole array that this job is an element of."""
    return slurm.array() or pbs.array()


def _idle_nodes_advice() -> str | None:
    allocation = detect_allocation()
    if allocation is None or allocation.nodes == 1:
        return None
    starter = "srun" if allocation.launcher == "Slurm" else "mpiexec"
    return (
        f"this job has {allocation.nodes} nodes, but only this one caches. To pool their "
        f"caches, start milkweed on each: {starter} milkweed run DATASET -- COMMAND"
    )


def _command_advice(command: Sequence[str]) -> str | None:
    program = os.path.basename(command[0]) if command else ""
    if program.partition(".")[0] in REMOTE_STARTERS:
        return (
            f"around {program}, only this node caches. To pool the nodes' caches, "
            f"put milkweed inside: {program} ... milkweed run DATASET -- COMMAND"
        )
    if program == "ray" and "start" in command:
        return "this Ray node caches alone: to pool the nodes' caches, give each of them --nodes"
    return None
