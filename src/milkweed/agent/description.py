"""What this node tells `milkweed status` of itself."""

import os
import time
from collections import deque
from collections.abc import Sequence

from milkweed.abi.layout import Counter
from milkweed.abi.session import SessionDirectory
from milkweed.base.console import printable
from milkweed.pool import Member
from milkweed.pool.messages import Description
from milkweed.store import OpenTier

SAMPLES = 10  # Rates are averages over this many beats.
RATED = (
    *(Counter.BYTES_READ, Counter.BYTES_FROM_NODE),
    *(Counter.BYTES_FROM_PEERS, Counter.BYTES_FROM_SOURCE),
)


class Describer:
    def __init__(self, session: SessionDirectory) -> None:
        self._session = session
        self._samples = deque([self._now()], SAMPLES)

    def _now(self) -> tuple[float, list[int]]:
        return time.monotonic(), [self._session.counter(counter) for counter in RATED]

    def sample(self) -> None:
        self._samples.append(self._now())

    def describe(self, me: Member, tiers: Sequence[OpenTier], members: list[Member]) -> Description:
        settings = self._session.settings
        (then, before), (now, after) = self._samples[0], self._now()
        rates = [(new - old) / (now - then) for old, new in zip(before, after, strict=True)]
        return Description(
            host=printable(os.uname().nodename),
            job=printable(settings.job or f"{me.job:016x}"[:8]),
            share=settings.share and printable(settings.share),
            datasets=list(map(printable, settings.dataset_names)),
            state="finished" if me.is_finished else self._session.condition(),
            capacity=sum(tier.limit for tier in tiers),
            used=sum(tier.state.used for tier in tiers),
            counters=self._session.counters(),
            rates={each.name.lower(): rate for each, rate in zip(RATED, rates, strict=True)},
            members=members,
        )
