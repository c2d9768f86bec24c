"""Carries fences between Ray's nodes, from the driver, in rounds.

A node may renew its lease only as of a time up to which it has every other node's fences. Each round
begins when all have answered the last, so what a node is given in one round is complete up to its
own answer two rounds before. A node that does not answer holds the rounds up, and the others' leases
lapse, until Ray declares it dead. So a writer needs no word that its fence has arrived.
"""

import threading
from collections.abc import Mapping
from typing import Any

import ray
from ray.exceptions import ActorDiedError, RayError

from milkweed.run.ray_node import EVERYONE

ROUND_SECONDS = 0.4


class FenceRelay:
    def __init__(self, actors: Mapping[str, Any]) -> None:
        """`actors` has a RayNode for each node's id."""
        self._actors = dict(actors)
        self._fences: set[str] = set()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._relay, daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()

    def _relay(self) -> None:
        earlier: dict[str, int] = {}
        last: dict[str, int] = {}
        while (times := self._round(earlier)) is not None:
            earlier, last = last, times
            self._stopped.wait(ROUND_SECONDS)

    def _round(self, complete_as_of: Mapping[str, int]) -> dict[str, int] | None:
        """Returns each node's time once all have answered; None if we are stopped first."""
        fences, times = set(self._fences), dict[str, int]()

        def ask(node: str) -> Any:
            return self._actors[node].exchange_fences.remote(fences, complete_as_of.get(node, 0))

        calls = {ask(node): node for node in self._actors}
        while calls and not self._stopped.is_set():
            for call in ray.wait(list(calls), num_returns=len(calls), timeout=ROUND_SECONDS)[0]:
                node = calls.pop(call)
                try:
                    theirs, times[node] = ray.get(call)
                    self._fences |= theirs
                except ActorDiedError:
                    self._lose(node)
                except RayError:
                    self._stopped.wait(ROUND_SECONDS)
                    calls[ask(node)] = node
        return None if self._stopped.is_set() else times

    def _lose(self, node: str) -> None:
        del self._actors[node]
        if any(each["NodeID"] == node and each["Alive"] for each in ray.nodes()):
            self._fences.add(EVERYONE)  # its tasks go on, with no agent to pass their changes on
