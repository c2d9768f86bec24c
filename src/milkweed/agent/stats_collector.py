"""Brings the statistics of a job's nodes together on the last to leave, which prints the summary.

A node that leaves gives what it has to one that still works; or, if all have finished, to an older one.
So statistics never go round in a circle, and the oldest of the finished nodes ends up with them all.
"""

import threading
import time

from milkweed.abi.node_stats import NodeStats, Outcome
from milkweed.pool import Member, Membership, Peers
from milkweed.pool.messages import StatsTaken, TakeStats

GATHERING_SECONDS = 3.0  # We wait for the others' statistics until none has come for this long.
PAUSE_SECONDS = 0.005


class StatsCollector:
    def __init__(self, membership: Membership, peers: Peers, stats_file: str | None) -> None:
        self._membership, self._peers, self._stats_file = membership, peers, stats_file
        self._held: dict[int, NodeStats] = {}
        self._is_open = True
        self._lock = threading.Lock()

    def take(self, message: TakeStats) -> StatsTaken | None:
        with self._lock:
            if not self._is_open:
                return None
            self._held |= {stats.node_id: stats for stats in message.all_stats}
        return StatsTaken(self._stats_file)

    def settle(self, own: NodeStats) -> Outcome:
        """Hands the statistics on, or gathers all. This node must have said that it has finished."""
        self.take(TakeStats([own]))
        deadline, held = time.monotonic() + GATHERING_SECONDS, 0
        while time.monotonic() < deadline:
            job_nodes = self._job_nodes()
            if successor := self._successor_among(job_nodes):
                if taken := self._give_to(successor):
                    return Outcome(successors_stats_file=taken.stats_file)
            elif not job_nodes:
                break
            if len(self._held) > held:  # a large job's take a while to come
                deadline, held = time.monotonic() + GATHERING_SECONDS, len(self._held)
            time.sleep(PAUSE_SECONDS * (1 + len(job_nodes) // 16))
        return self._close()

    def _job_nodes(self) -> list[Member]:
        """Returns the job's other nodes that may still have statistics."""
        me = self._membership.me
        job_nodes = [each for each in self._membership.of_our_job() if each.node_id != me.node_id]
        return [each for each in job_nodes if me.job and each.node_id not in self._held]

    def _successor_among(self, job_nodes: list[Member]) -> Member | None:
        first = min(job_nodes, key=lambda member: (member.is_finished, member.age), default=None)
        is_successor = first and (not first.is_finished or first.age < self._membership.me.age)
        return first if is_successor else None

    def _give_to(self, successor: Member) -> StatsTaken | None:
        with self._lock:
            self._is_open = False
        answer = self._peers.ask_once(successor.node_id, TakeStats(list(self._held.values())))
        self._is_open = not isinstance(answer, StatsTaken)
        return answer if isinstance(answer, StatsTaken) else None

    def _close(self) -> Outcome:
        with self._lock:
            self._is_open = False
        job, members = self._membership.me.job, self._membership.all()
        lost = [m for m in members if job and m.job == job and m.node_id not in self._held]
        others = [m for m in members if m.job != job and self._membership.is_reachable(m.node_id)]
        return Outcome(list(self._held.values()), None, len(lost), len(others))
