"""What takes the place of fences under tcp://, where the nodes have no directory in common.

Nothing can then stop a node from outside, so a lease needs the promise of every node of the job
(promises.py), whatever its catalog. A fence is only a name: nodes that differ on the names that they
have been told of give each other no promise. None is needed while no node can write to the datasets.
"""

import time
from collections.abc import Callable, Sequence

from milkweed.abi.layout import FENCE_MS, FIRST_ACCESS_MS
from milkweed.abi.session import now_ms
from milkweed.coherence.fences import Fences
from milkweed.pool import Member, Stage

CURE = (
    "so reads go to the source: with no directory in common, it could change the dataset unseen. "
    "Mount the dataset read-only, or give --pool a directory"
)


class Unfenced(Fences):
    relies_on_promises = True

    def circle_of(self, member: Member) -> int:
        return member.topic

    def has_lost_a_mate(self) -> bool:
        """A node's programs have ended if it has come again, as a restarted pod does."""
        latest = {mate.machine: mate for mate in sorted(self.mates(), key=lambda each: each.age)}
        return any(mate.is_dead for mate in latest.values())

    def before_scanning(self) -> None:
        pass

    def make_permit(self) -> None:
        pass

    def clear_as_of(self) -> int:
        if not any(mate.may_write for mate in self.mates()):
            return now_ms()
        is_late = time.time_ns() - self._membership.me.joined > FIRST_ACCESS_MS * 1_000_000
        if self.has_lost_a_mate():
            self.why_waiting = f"a node of the job is lost, {CURE}"
        elif is_late and not self.has_all_nodes():
            self.why_waiting = f"a node of the job has yet to come, {CURE}"
        raise OSError("only promises can tell")

    def raise_fence(
        self, name: str, against: Sequence[int], told: set[int], tell_again: Callable[[], set[int]]
    ) -> bool:
        has_untold = any(mate.is_live and mate.token not in told for mate in self.mates())
        # A host that starts again knows nobody, but the others' leases run until they have called.
        if against or has_untold or not self.has_all_nodes():
            time.sleep(FENCE_MS / 1000)
        return True

    def keep_ours_fresh(self) -> None:
        pass

    def may_say_it_has_left(self) -> bool:
        """Not if some node may have missed a change that it knows of: that one would cache again."""
        fences, catalog = self._ties.fences, self._membership.me.catalog
        untold = {node for nodes in fences.values() for node in nodes}
        others = [mate for mate in self.mates() if mate.stage < Stage.LEFT and mate.catalog]
        has_untold = any(mate.token in untold or mate.catalog != catalog for mate in others)
        return not self._state.fences_all and not (fences and has_untold)

    def tidy(self, is_last: bool) -> None:
        pass
