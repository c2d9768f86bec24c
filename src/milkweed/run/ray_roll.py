"""What the driver knows of the cluster's nodes, and so what it tells each. Pure.

A node may renew its lease only as of a time up to which it has every other node's fences. So a node
that does not report holds all leases back, until Ray declares it dead, and a writer needs no word that
its fence has arrived. A new node does not count for its first ARRIVAL_MS, since its tasks change
nothing in that time unless it has reported (ray_signs.py).

Times are in milliseconds on the driver's clock, unless they say otherwise.
"""

from collections.abc import Collection
from dataclasses import dataclass, field

from milkweed.coherence.fences import EARLY
from milkweed.run.ray_link import EVERYONE, Orders, Report
from milkweed.run.ray_signs import ARRIVAL_MS

CONTACTS = 4
FOREVER = 1 << 62


@dataclass
class Entry:
    known_until: int  # the driver has every fence that this node makes before then
    report: Report = field(default_factory=Report)
    fences: frozenset[str] = frozenset()
    clock_ahead: int | None = None  # how far the node's clock is ahead, at least
    nodes: int = 0  # as in Orders
    is_left_out: bool = False

    @property
    def has_agent(self) -> bool:
        return bool(self.nodes) and not self.is_left_out and self.known_until != FOREVER


class Roll:
    def __init__(self) -> None:
        self.entries: dict[str, Entry] = {}  # by Ray's id, for the nodes that are alive
        self.succeeded: bool | None = None
        self._founders: set[str] = set()
        self._is_founded = False
        self._counted_at: int | None = None
        self._complete_as_of = 0
        self._fences = self._fences_of_the_gone = frozenset[str]()
        self._contacts: list[bytes] = []

    def count(self, alive: Collection[str], asked_at: int) -> list[str]:
        """Takes Ray's list of nodes. Returns those that are new."""
        for node in self.entries.keys() - alive:
            # Nobody is left to lift an early fence.
            fences = self.entries.pop(node).fences
            self._fences_of_the_gone |= {name.removesuffix(EARLY) for name in fences}
        if not any(entry.has_agent for entry in self.entries.values()):
            self._fences_of_the_gone = frozenset()  # the next agent will scan afresh
        new = [node for node in alive if node not in self.entries]
        if self._counted_at is None:
            self._founders = set(new)
        known_until = 0 if self._counted_at is None else self._counted_at + ARRIVAL_MS
        self.entries |= {node: Entry(known_until) for node in new}
        entries, self._counted_at = self.entries.values(), asked_at
        # Once for all nodes' orders, so that the work for each does not grow with the cluster.
        self._complete_as_of = min([asked_at, *(entry.known_until for entry in entries)])
        self._fences = self._fences_of_the_gone.union(*(entry.fences for entry in entries))
        self._contacts = [each.report.contact for each in entries if each.report.contact][:CONTACTS]
        return new

    def found(self) -> None:
        """Lets agents start, once all the first nodes have keepers."""
        self._is_founded = True

    def orders(self, node: str) -> Orders:
        if (entry := self.entries.get(node)) is None:
            return Orders(frozenset(), 0, [], 0, succeeded=False)
        if not entry.nodes and self._is_founded and self._may_start(entry):
            together = self._founders & self.entries.keys() if node in self._founders else ()
            entry.nodes = max(sum(not self.entries[each].is_left_out for each in together), 1)
        ahead = entry.clock_ahead
        as_of = 0 if ahead is None or not self._complete_as_of else self._complete_as_of + ahead
        contacts = [each for each in self._contacts if each != entry.report.contact]
        return Orders(self._fences, max(as_of, 0), contacts, entry.nodes, self.succeeded)

    def _may_start(self, entry: Entry) -> bool:
        """An agent with no contact makes a new key, so only one at a time may start that way."""
        if entry.is_left_out or self._contacts:
            return True
        reports = [each.report for each in self.entries.values() if each.has_agent]
        return all(report.is_settled and not report.contact for report in reports)

    def hear(self, node: str, report: Report, asked_at: int, answered_at: int) -> None:
        if entry := self.entries.get(node):
            lasting = {name for name in entry.fences if not name.endswith(EARLY)}
            entry.report, entry.fences = report, report.fences | lasting
            entry.known_until, entry.clock_ahead = asked_at, report.now - answered_at

    def give_up_on(self, node: str, stops_all: bool) -> None:
        """It will not report again, and no longer holds the others back."""
        if entry := self.entries.get(node):
            entry.known_until, entry.report = FOREVER, Report(has_started=True, is_settled=True)
            entry.fences |= {EVERYONE} if stops_all else set()
