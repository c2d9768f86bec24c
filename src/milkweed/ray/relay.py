"""The driver's threads: one follows Ray's list of nodes, and one for each node talks to its agent host.

The nodes may share no directory, so their contacts go this way. cluster_state.py has the rules.
"""

import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from milkweed.base.console import say
from milkweed.base.threads import start_thread
from milkweed.errors import UNCACHED, CannotCacheError, MilkweedError, UsageError
from milkweed.pool import KeyPair
from milkweed.ray.cluster_state import ClusterState
from milkweed.ray.link import FOR_THE_JOB, Link, Report
from milkweed.ray.node import (
    Launched,
    MissingDatasetError,
    NotMountedError,
    Plan,
    launch_agent_host,
)

# News of an unseen writer takes up to two rounds, while its change waits for a lease.
ROUND_SECONDS = 0.25


@dataclass
class _Node:
    id: str
    name: str
    host: str
    is_initial: bool
    problem: MilkweedError | None = None  # why it is left out
    is_launched: bool = False  # also true if that has failed
    is_linked: bool = False


class Relay:
    def __init__(self, plan: Plan, is_strict: bool, needs_agents: bool) -> None:
        """With `needs_agents`, a dataset cannot be read on a node that has none."""
        self._plan, self._is_strict, self._needs_agents = plan, is_strict, needs_agents
        self._cluster = ClusterState()
        self._nodes: dict[str, _Node] = {}  # those in the cluster state
        self._changed = threading.Condition()
        self._is_stopped = False

    def start(self) -> None:
        """Returns when the nodes that are here now have their sessions. Raises MilkweedError."""
        self._count(are_initial=True)
        initial_nodes = list(self._nodes.values())
        start_thread(self._keep_counting)
        self._await(lambda node: node.is_launched or not node.is_initial)
        self._judge(initial_nodes)
        with self._changed:
            self._cluster.let_agents_start()
        self._await(lambda node: not node.is_initial or self._is_up(self._report_of(node)))
        for report in map(self._report_of, initial_nodes):
            if report.trouble and report.is_mistake:
                raise UsageError(report.trouble)
            if report.trouble and (self._is_strict or self._needs_agents):
                raise CannotCacheError(report.trouble)

    def stop(self, succeeded: bool) -> None:
        """Returns when the agents have ended."""
        with self._changed:
            self._cluster.succeeded = succeeded
        try:
            self._await(lambda node: not node.is_linked)
        finally:
            self._is_stopped = True

    def _await(self, holds: Callable[[_Node], bool]) -> None:
        with self._changed:
            self._changed.wait_for(lambda: all(map(holds, self._nodes.values())))

    def _report_of(self, node: _Node) -> Report:
        entry = self._cluster.entries.get(node.id)
        return entry.report if entry else Report()

    def _is_up(self, report: Report) -> bool:
        return report.is_settled if self._is_strict else report.has_started

    def _judge(self, initial_nodes: list[_Node]) -> None:
        if all(isinstance(node.problem, MissingDatasetError) for node in initial_nodes):
            raise UsageError(f"{initial_nodes[0].problem}, on every Ray node")
        for node in initial_nodes:
            if isinstance(node.problem, UsageError):
                raise node.problem
            is_vital = self._needs_agents and not isinstance(node.problem, NotMountedError)
            if node.problem and (self._is_strict or is_vital):
                raise CannotCacheError(f"{node.name}: {node.problem}")
        for node in initial_nodes:
            _warn_if_left_out(node)

    # The cluster

    def _keep_counting(self) -> None:
        while not self._is_stopped:
            time.sleep(ROUND_SECONDS)
            with suppress(RayError):
                if ray.is_initialized():
                    self._count(are_initial=False)

    def _count(self, are_initial: bool) -> None:
        alive = {each["NodeID"]: each for each in ray.nodes() if each["Alive"]}
        with self._changed:
            for gone in self._nodes.keys() - alive.keys():
                del self._nodes[gone]
            for new in self._cluster.count(alive):
                name, host = alive[new]["NodeManagerHostname"], alive[new]["NodeManagerAddress"]
                self._nodes[new] = _Node(new, name, host, are_initial)
                start_thread(self._attend, self._nodes[new])
            self._changed.notify_all()

    # One node

    def _attend(self, node: _Node) -> None:
        if not (link := self._launch(node)):
            return
        try:
            with closing(link):
                self._exchange(node, link)
            is_lost = False
        except OSError:
            is_lost = True
        finally:
            with self._changed:
                node.is_linked = False
                self._changed.notify_all()
        self._let_go(node, is_lost)

    def _launch(self, node: _Node) -> Link | None:
        link, pair = None, KeyPair.new()
        try:
            launched: Launched = self._run(
                node, launch_agent_host, self._plan, node.host, node.is_initial, pair.public
            )
            keys = pair.keys_with(launched.public_key, is_caller=True)
            link, node.problem = Link.dial((node.host, launched.port), keys), launched.problem
            for note in launched.notes:
                say(f"{node.name}: {note}")
        except Exception as error:  # whatever it is, `start` must not wait for ever
            cause = str(error).strip().rpartition("\n")[2]
            node.problem = CannotCacheError(
                f"cannot start an agent, nor see what this node changes in the dataset ({cause})"
            )
        if not node.is_initial and self._cluster.succeeded is None:
            _warn_if_left_out(node)
        with self._changed:
            node.is_launched, node.is_linked = True, bool(link)
            if not link:
                self._cluster.give_up_on(node.id, may_write=False)
            elif entry := self._cluster.entries.get(node.id):
                entry.is_left_out = bool(node.problem)
            self._changed.notify_all()
        return link

    def _exchange(self, node: _Node, link: Link) -> None:
        while True:
            with self._changed:
                orders = self._cluster.orders(node.id)
            link.send(orders)
            report = link.receive(Report)
            with self._changed:
                self._cluster.hear(node.id, report)
            for line in report.lines:
                is_the_job_s = line.startswith(FOR_THE_JOB)
                say(line.removeprefix(FOR_THE_JOB) if is_the_job_s else f"{node.name}: {line}")
            if report.has_ended:
                if orders.succeeded is None:
                    raise ConnectionError("the node's process has failed")
                return
            time.sleep(ROUND_SECONDS)

    def _let_go(self, node: _Node, is_lost: bool) -> None:
        """Gives up on a node. Ray is slow to notice a dead one, so a task shows whether it lives on."""
        if is_lost:
            try:
                self._run(node, lambda: None)
            except RayError:
                return  # the others hear of its end once it is off the cluster state
            say(
                f"{node.name} has lost its agent, and its tasks' changes would go unseen, so each "
                "open asks the source from now on whether its file has changed"
            )
        with self._changed:
            self._cluster.give_up_on(node.id, may_write=is_lost)

    def _run(self, node: _Node, function: Callable[..., Any], *arguments: object) -> Any:
        """Runs a task on that node. Raises RayError, also if the block ends first."""
        if self._cluster.succeeded is None:
            task: Any = ray.remote(max_calls=1)(function)
            call = task.options(
                num_cpus=0,  # the node may be full of tasks that wait for its session
                scheduling_strategy=NodeAffinitySchedulingStrategy(node.id, soft=False),
                runtime_env={"env_vars": {"MILKWEED_SESSION": ""}},
            ).remote(*arguments)
            while self._cluster.succeeded is None:
                if ray.wait([call], timeout=ROUND_SECONDS)[0]:
                    return ray.get(call)
        raise RayError("the block has ended")


def _warn_if_left_out(node: _Node) -> None:
    if node.problem:
        say(f"{node.name}: {node.problem}; {UNCACHED} there")
