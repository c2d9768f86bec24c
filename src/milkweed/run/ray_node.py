"""The actor that holds one Ray node's agent.

The nodes may share no directory, so each has a pool directory of its own. The leader's file is
handed to the others before they start, and the driver carries each fence to all (ray_relay.py).
"""

import dataclasses
import os
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from milkweed.abi.libraries import library, preloads_for
from milkweed.abi.session import HOMES, job_topic, now_ms
from milkweed.base.console import say
from milkweed.base.files import make_private, private_paths
from milkweed.config import Flags, resolve
from milkweed.errors import UNCACHED, CannotCacheError
from milkweed.run.job import finish, refresh_stats
from milkweed.run.summary import summary
from milkweed.run.supervisor import Supervisor

LOOK_SECONDS = 0.05
LEAD_SECONDS = 30.0
FIRST_LEAD = "lead.0"
EVERYONE = "fence.all.ray"


def worker_variables(name: str, virtual_datasets: bool) -> dict[str, str]:
    """One set must fit all nodes. Ray puts each node's own preloads in place of the braces."""
    ours = [str(library(part)) for part in preloads_for(virtual_datasets)]
    return {
        "LD_PRELOAD": ":".join(["${LD_PRELOAD}", *ours]),
        "MILKWEED_SESSION": str(private_paths(HOMES[0])[0] / f"job-{name}"),
    }


class RayNode:
    def __init__(self) -> None:
        self._stack = ExitStack()
        self._supervisor: Supervisor | None = None

    def prepare(
        self,
        flags: Flags,
        datasets: Sequence[str],
        name: str,
        nodes: int,
        variables: Mapping[str, str],
    ) -> None:
        pool = self._stack.enter_context(tempfile.TemporaryDirectory(prefix="milkweed-pool-"))
        resolution = resolve({**flags, "nodes": str(nodes), "pool": pool}, datasets)
        for note in resolution.notes:
            say(note)
        self._settings = dataclasses.replace(resolution.settings, job=name, pool_is_relayed=True)
        self._name, self._variables = name, variables
        self._meeting = make_private(Path(pool), job_topic(self._settings))

    def start(self, invitation: Mapping[str, bytes]) -> dict[str, bytes]:
        """Without an invitation, lead. Returns the invitation for the others, if there is one."""
        for name, content in invitation.items():
            (self._meeting / name).touch(mode=0o600)
            (self._meeting / name).write_bytes(content)
        supervisor = Supervisor(self._settings, self._name)
        refresh_stats(supervisor)
        try:
            self._supervisor = self._stack.enter_context(supervisor)
            self._check_paths(supervisor)
        except CannotCacheError as error:
            if self._settings.strict or self._settings.has_virtual_datasets:
                raise
            say(f"{error}; {UNCACHED}")
        if self._supervisor is None or self._settings.nodes == 1:
            return {}
        return {} if invitation else self._invitation(supervisor)

    def wait_if_strict(self) -> None:
        if self._supervisor and self._settings.strict:
            self._supervisor.wait_until_ready()

    def exchange_fences(self, names: set[str], complete_as_of: int) -> tuple[set[str], int]:
        """Makes the other nodes' fences here. Returns this node's, and the time on its clock.

        `names` has every fence that any node made before this one's clock showed `complete_as_of`.
        """
        if not self._supervisor:
            return set(), 0
        state, now = self._supervisor.session.state, now_ms()
        ours = {EVERYONE} if state.fences_all else set()
        try:
            here = {name for name in os.listdir(self._meeting) if name.startswith("fence.")}
        except OSError:
            return {EVERYONE} if state.fences_all else set(), now
        with suppress(OSError):  # the lease then lapses
            for name in names - here:
                (self._meeting / name).touch(mode=0o600)
            state.relayed_at = complete_as_of
        return ours | here, now

    def finish(self, succeeded: bool) -> list[str]:
        """Returns the node's summary."""
        with self._stack:
            if self._supervisor is None:
                return []
            finish(self._supervisor, succeeded)
            quiet = self._settings.quiet or not succeeded
            lines = [] if quiet else summary(self._supervisor.session, expects_reads=False)
        return [f"{os.uname().nodename}: {line}" for line in lines]

    def _check_paths(self, supervisor: Supervisor) -> None:
        here = worker_variables(self._name, self._settings.has_virtual_datasets)
        here["MILKWEED_SESSION"] = str(supervisor.session.path)
        if any(here[name] != self._variables.get(name) for name in here):
            raise CannotCacheError(
                "this node's tasks cannot find their agent: milkweed must be installed at the same "
                "path, and run as the same user, as in the driver"
            )

    def _invitation(self, supervisor: Supervisor) -> dict[str, bytes]:
        deadline = time.monotonic() + LEAD_SECONDS
        while time.monotonic() < deadline and not supervisor.has_ended():
            with suppress(FileNotFoundError):
                return {FIRST_LEAD: (self._meeting / FIRST_LEAD).read_bytes()}
            time.sleep(LOOK_SECONDS)
        return {}
