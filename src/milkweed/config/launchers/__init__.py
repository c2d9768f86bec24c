"""Finds a name for the job, and how many nodes are sure to run this command.

There are two kinds of name. A *starter*, such as srun, runs milkweed on every node and gives the launch
an id. Nodes that are started one by one are told a *rendezvous*, where only one job can listen.
"""

import os
from collections.abc import Sequence

from milkweed.config.launchers import distmonarch, rendezvous, schedulers, starters, tensorflow
from milkweed.config.launchers.commands import remote_starter
from milkweed.config.launchers.launch import Launch, ancestors, is_loopback, number
from milkweed.config.launchers.schedulers import detect_allocation, detect_array

__all__ = ["Launch", "detect_allocation", "detect_array", "detect_launch", "is_loopback", "number"]


def detect_launch(command: Sequence[str]) -> Launch:
    if listed := distmonarch.worker():
        return listed
    starter, told = starters.detect(), rendezvous.in_command(command)
    if starter and starter.nodes > 1:
        if told and told.is_elastic:
            # Other launches may add nodes, which only the rendezvous ties to these.
            return told._replace(nodes=starter.nodes, rank=starter.rank)
        place = starter.rendezvous or (told and told.rendezvous) or rendezvous.exported()
        return starter._replace(rendezvous=place)
    told_ways = [
        each for each in (told, tensorflow.task(), _in_variables(starter, command)) if each
    ]
    launch = next((each for each in told_ways if each.job), starter) or Launch(
        "no launcher", advice=_idle_nodes_advice() or _container_advice()
    )
    if launch.nodes > 1:
        return launch
    # A launch that may grow is not alone, whatever else has failed to name it.
    trouble = None if launch.estimated else next((each.advice for each in told_ways), None)
    return launch._replace(advice=_command_advice(command) or trouble or launch.advice)


def _in_variables(starter: Launch | None, command: Sequence[str]) -> Launch | None:
    """Returns the launch that PyTorch's variables describe, unless they are for one node's ranks."""
    allocation = detect_allocation()
    is_one_node = (allocation and allocation.nodes == 1) or remote_starter(command)
    if is_one_node or (starter and starter.rendezvous):
        return None
    return rendezvous.in_variables(trusts_rank=starter is None)


def _idle_nodes_advice() -> str | None:
    allocation = detect_allocation()
    if allocation is None or allocation.nodes == 1:
        return None
    return (
        f"this job has {allocation.nodes} nodes, but only this one caches. To pool their "
        f"caches, start milkweed on each: {schedulers.USUAL_STARTER[allocation.launcher]} "
        "milkweed run DATASET -- COMMAND"
    )


def _container_advice() -> str | None:
    is_contained = "APPTAINER_CONTAINER" in os.environ or "SINGULARITY_CONTAINER" in os.environ
    if not is_contained or "SLURM_JOB_ID" in os.environ:
        return None
    if not any(words[0].startswith("slurmstepd") for words in ancestors()):
        return None
    return (
        "Slurm's variables did not reach this container, so this node caches alone. To pool the "
        "nodes' caches, leave out --cleanenv, or give --nodes"
    )


def _command_advice(command: Sequence[str]) -> str | None:
    if program := remote_starter(command):
        return (
            f"around {program}, only this node caches. To pool the nodes' caches, "
            f"put milkweed inside: {program} ... milkweed run DATASET -- COMMAND"
        )
    if command and os.path.basename(command[0]) == "ray" and "start" in command:
        return "this Ray node caches alone: to pool the nodes' caches, give each of them --nodes"
    return None
