"""The threads behind prefetch."""

import random
from collections import Counter
from itertools import pairwise

import pytest
from testbed import wait_until

from milkweed.reading.backlog import Backlog
from milkweed.reading.policy.throttle import Throttle


def test_every_piece_is_filled_once_though_some_fills_fail():
    filled = []

    def fill(pieces):
        filled.extend(pieces)
        if pieces.start % 3 == 0:
            raise ValueError

    backlog = Backlog(Throttle(4), fill)
    edges = [0, *sorted(random.Random(0).choices(range(500), k=40)), 500]
    for start, stop in pairwise(edges):
        backlog.add(range(start, stop))
    wait_until(lambda: len(filled) >= 500, "the backlog")
    assert Counter(filled) == Counter(range(500))


@pytest.mark.parametrize(("seconds_a_file", "turns"), [(0.01, 16), (0.0001, 2)])
def test_a_short_backlog_is_spread_over_threads_only_if_the_source_is_slow(seconds_a_file, turns):
    taken, throttle = [], Throttle(16)
    throttle.quickest = seconds_a_file
    Backlog(throttle, taken.append).add(range(16))
    wait_until(lambda: sum(map(len, taken)) == 16, "the backlog")
    assert len(taken) == turns
