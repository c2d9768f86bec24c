"""Brings the tallies of a job's nodes together on the last to leave, which prints the summary.

A node that leaves gives what it has to one that still works; or, if all have finished, to an older one.
So tallies never go round in a circle, and the oldest of the finished nodes ends up with them all.
"""

import threading
import time

from milkweed.abi.tally import Outcome, Tally
from milkweed.pool import Member, Membership, Peers
from milkweed.pool.messages import TakeTallies, TalliesTaken

GATHERING_SECONDS = 3.0  # We wait for the others' statistics until none has come for this long.
PAUSE_SECONDS = 0.005


class Tallies:
    def __init__(self, membership: Membership, peers: Peers, stats_file: str | None) -> None:
        self._membership, self._peers, self._stats_file = membership, peers, stats_file
        self._held: dict[int, Tally] = {}
        self._is_open = True
        self._lock = threading.Lock()

    def take(self, message: TakeTallies) -> TalliesTaken | None:
        with self._lock:
            if not self._is_open:
                return None
            self._held |= {tally.token: tally for tally in message.tallies}
        return TalliesTaken(self._stats_file)

    def settle(self, own: Tally) -> Outcome:
        """Hands the statistics on, or gathers all. This node must have said that it has finished."""
        self.take(TakeTallies([own]))
        deadline, held = time.monotonic() + GATHERING_SECONDS, 0
        while time.monotonic() < deadline:
            mates = self._mates()
            if heir := self._heir_among(mates):
                if taken := self._give_to(heir):
                    return Outcome(heirs_stats_file=taken.stats_file)
            elif not mates:
                break
            if len(self._held) > held:  # a large job's take a while to come
                deadline, held = time.monotonic() + GATHERING_SECONDS, len(self._held)
            time.sleep(PAUSE_SECONDS * (1 + len(mates) // 16))
        return self._close()

    def _mates(self) -> list[Member]:
        """Returns the job's other nodes that may still have statistics."""
        me = self._membership.me
        mates = [each for each in self._membership.of_our_job() if each.token != me.token]
        return [each for each in mates if me.job and each.token not in self._held]

    def _heir_among(self, mates: list[Member]) -> Member | None:
        first = min(mates, key=lambda mate: (mate.is_finished, mate.age), default=None)
        is_heir = first and (not first.is_finished or first.age < self._membership.me.age)
        return first if is_heir else None

    def _give_to(self, heir: Member) -> TalliesTaken | None:
        with self._lock:
            self._is_open = False
        answer = self._peers.ask_once(heir.token, TakeTallies(list(self._held.values())))
        self._is_open = not isinstance(answer, TalliesTaken)
        return answer if isinstance(answer, TalliesTaken) else None

    def _close(self) -> Outcome:
        with self._lock:
            self._is_open = False
        job, members = self._membership.me.job, self._membership.all()
        lost = [m for m in members if job and m.job == job and m.token not in self._held]
        others = [m for m in members if m.job != job and self._membership.is_reachable(m.token)]
        return Outcome(list(self._held.values()), None, len(lost), len(others))
