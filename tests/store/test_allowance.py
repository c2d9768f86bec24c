"""The allowance, against a model of a node whose clock is a number."""

import pytest

from milkweed.store.room import allowance as rules
from milkweed.store.room.allowance import OWN_SIZE, STEPS, Allowance, Usage

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
LIMIT = 64 * GIB


def follow(job, seconds, limit=LIMIT, copy_size=4 * MIB, reaction=0.0):
    """Gives the time, and the job's memory and ours just before each deletion has ended."""
    room = limit * 5 // 16
    allowance, now, held = Allowance(room, limit), 1.0, 0
    while now < seconds:
        left = limit - int(job(now)) - held - OWN_SIZE
        pause = allowance.update(now, Usage(left, held, copy_size=copy_size))
        deleted = max(held - allowance.share_of(room), 0)
        now += deleted * (rules.SECONDS_A_BYTE + rules.SECONDS_A_COPY / copy_size)
        held = allowance.share_of(room) if pause else held - deleted
        now += pause and pause + reaction
        yield now, job(now), held


@pytest.mark.parametrize("start", [0, 0.5, 0.7])
@pytest.mark.parametrize("copy_size", [4 * KIB, 28 * KIB, 4 * MIB])
@pytest.mark.parametrize("limit", [GIB // 2, 2 * GIB, LIMIT])
def test_a_job_that_keeps_the_promise_never_meets_its_limit(limit, copy_size, start):
    def job(now):
        return min(start * limit + max(now - 10, 0) * 4 * GIB, 0.85 * limit)

    looks = follow(job, 40, limit, copy_size, reaction=0.02)
    assert max(its + ours + OWN_SIZE for _, its, ours in looks) <= limit


def test_a_slow_job_gets_more_than_was_promised():
    looks = list(follow(lambda now: min(now * GIB / 2, 0.97 * LIMIT), 200))
    assert max(job + ours for _, job, ours in looks) < LIMIT and looks[-1][2] == 0


def test_a_job_that_takes_half_of_its_limit_loses_nothing():
    looks = follow(lambda now: min(now * GIB / 4, LIMIT / 2), 200)
    assert {ours for _, _, ours in looks} == {20 * GIB}


def test_room_is_taken_again_once_it_has_stayed_free():
    looks = list(follow(lambda now: 60 * GIB * (now < 30), 60))
    assert {ours for now, _, ours in looks if 20 < now < 34} == {0} and looks[-1][2] == 20 * GIB


def test_a_little_shortage_costs_a_little_room():
    *_, (_, _, ours) = follow(lambda now: 34 * GIB, 60)
    assert ours == 20 * GIB - 20 * GIB // STEPS
