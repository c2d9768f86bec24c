"""The short Ray task that finds out whether a node can cache, and starts its agent host."""

import dataclasses
import os
import pickle
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from milkweed.abi.settings import Settings
from milkweed.config import Flags, directory_for_catalogs, resolve, split_dataset
from milkweed.errors import CannotCacheError, MilkweedError
from milkweed.pool import KeyPair
from milkweed.ray.agent_host import HostArguments
from milkweed.ray.markers import Markers, worker_variables


class Plan(NamedTuple):
    """What the driver tells every node alike."""

    name: str
    datasets: Sequence[str]
    flags: Flags
    variables: Mapping[str, str]  # The driver gives these to its workers.


class NotMountedError(CannotCacheError):
    """This node lacks the dataset, though others may well have it."""


class MissingDatasetError(NotMountedError):
    """The dataset's path does not exist here. If no node has it, that is the user's mistake."""


class Launched(NamedTuple):
    port: int
    public_key: bytes
    notes: list[str]
    problem: MilkweedError | None  # why the node is left out


def launch_agent_host(plan: Plan, host: str, is_initial: bool, drivers_key: bytes) -> Launched:
    """Starts this node's process. An initial node is one that is there before any has scanned."""
    session = Path(plan.variables["MILKWEED_SESSION"])
    if is_initial:
        # Tasks that ran before the block have left these, and the listings will show their changes.
        Markers(session).clear()
    settings, notes, problem = None, list[str](), None
    try:
        settings, notes = _settings(plan)
    except MilkweedError as error:
        problem = error
    pair, family = KeyPair.new(), socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.create_server((host, 0), family=family) as listener:
        keys = pair.keys_with(drivers_key, is_caller=False)
        _detach(HostArguments(listener.fileno(), keys, session, settings))
        return Launched(listener.getsockname()[1], pair.public, notes, problem)


def _settings(plan: Plan) -> tuple[Settings, list[str]]:
    for path, url in map(split_dataset, plan.datasets):
        if path.startswith("/") and not url:
            _check_mount(path)
    # The agent host fills in these two. Giving them sets aside whatever launcher started Ray.
    resolution = resolve({**plan.flags, "nodes": "1", "pool": tempfile.gettempdir()}, plan.datasets)
    if worker_variables(plan.name, plan.datasets) != plan.variables:
        raise CannotCacheError(
            "this node's tasks cannot find their agent: milkweed must be installed at the same "
            "path, and run as the same user, as in the driver"
        )
    settings = dataclasses.replace(
        resolution.settings,
        kept_catalogs=directory_for_catalogs(None) if resolution.settings.kept_catalogs else None,
        job=plan.name,
        share=None,
        may_grow=True,
    )
    return settings, resolution.notes


def _check_mount(path: str) -> None:
    try:
        os.stat(path)
    except OSError as error:
        raise MissingDatasetError(f"dataset {path}: {error.strerror}") from None
    with suppress(OSError), os.scandir(path) as names:
        if next(names, None) is None:  # as a bare mount point is
            raise NotMountedError(f"dataset {path}: an empty directory")


def _detach(arguments: HostArguments) -> None:
    with tempfile.TemporaryFile("a+b") as output:
        ended = subprocess.run(
            [sys.executable, "-Pc", "import milkweed.ray.agent_host as host; host.main()"],
            input=pickle.dumps(tuple(arguments)),
            stdout=subprocess.DEVNULL,
            stderr=output,
            pass_fds=[arguments.listener],
            start_new_session=True,
        )
        if ended.returncode:
            output.seek(0)
            last_words = output.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise CannotCacheError(f"cannot start the agent: {last_words}")
