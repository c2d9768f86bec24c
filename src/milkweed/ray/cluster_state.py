"""What the driver knows of the cluster's nodes, and so what it tells each. Pure."""

from collections.abc import Collection
from dataclasses import dataclass, field

from milkweed.ray.link import Orders, Report

CONTACTS = 4  # Each node is told of this many others.


@dataclass
class Entry:
    report: Report = field(default_factory=Report)
    node_id: int = 0
    nodes: int = 0  # as in Orders
    is_left_out: bool = False
    is_lost: bool = False  # it will not report again

    @property
    def has_agent(self) -> bool:
        return bool(self.nodes) and not self.is_left_out and not self.is_lost


class ClusterState:
    def __init__(self) -> None:
        self.entries: dict[str, Entry] = {}  # by Ray's id, for the nodes that are alive
        self.succeeded: bool | None = None
        self._initial_nodes: set[str] | None = None
        self._may_start_agents = self._has_unseen_writer = False
        self._ended = frozenset[int]()
        self._contacts: list[bytes] = []

    def count(self, alive: Collection[str]) -> list[str]:
        """Takes Ray's list of nodes. Returns those that are new."""
        gone = {self.entries.pop(node).node_id for node in self.entries.keys() - alive}
        new = [node for node in alive if node not in self.entries]
        if self._initial_nodes is None:
            self._initial_nodes = set(new)
        self.entries |= {node: Entry() for node in new}
        # Once for all nodes' orders, so that the work for each does not grow with the cluster.
        entries = self.entries.values()
        self._ended |= gone - {0, *(each.node_id for each in entries)}  # Ray nodes may share a host
        self._contacts = [each.report.contact for each in entries if each.report.contact][:CONTACTS]
        return new

    def let_agents_start(self) -> None:
        """Lets agents start, once all the first nodes have agent hosts."""
        self._may_start_agents = True

    def orders(self, node: str) -> Orders:
        if (entry := self.entries.get(node)) is None:
            return Orders(succeeded=False)
        if not entry.nodes and self._may_start_agents and self._may_start(entry):
            initial_nodes = self._initial_nodes or set()
            together = initial_nodes & self.entries.keys() if node in initial_nodes else ()
            entry.nodes = max(sum(not self.entries[each].is_left_out for each in together), 1)
        contacts = [each for each in self._contacts if each != entry.report.contact]
        return Orders(contacts, entry.nodes, self._ended, self._has_unseen_writer, self.succeeded)

    def _may_start(self, entry: Entry) -> bool:
        """Returns whether its agent may start. One with no contact makes a new key, so only one may."""
        if entry.is_left_out or self._contacts:
            return True
        reports = [each.report for each in self.entries.values() if each.has_agent]
        return all(report.is_settled and not report.contact for report in reports)

    def hear(self, node: str, report: Report) -> None:
        if entry := self.entries.get(node):
            entry.report, entry.node_id = report, report.node_id or entry.node_id
            self._has_unseen_writer |= report.has_unseen_writer

    def give_up_on(self, node: str, may_write: bool) -> None:
        """Takes note of a node that will not report again, though its tasks may go on."""
        if entry := self.entries.get(node):
            entry.is_lost, entry.report = True, Report(has_started=True, is_settled=True)
            self._has_unseen_writer |= may_write
