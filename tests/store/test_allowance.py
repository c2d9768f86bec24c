"""The allowance, against a model of a node whose clock is a number."""

import pytest
from milkweed.agent.allowance import STEPS, Allowance

GIB = 1 << 30
LIMIT, ROOM = 64 * GIB, 20 * GIB


def follow(own, seconds, deleting=2 * GIB):
    """Gives the time, the job's memory and ours, after each look. Copies fill what they may."""
    allowance, now, held = Allowance(ROOM, LIMIT), 1.0, ROOM
    while now < seconds:
        now += allowance.update(now, held, LIMIT - int(own(now)) - held)
        before, held = held, allowance.share_of(ROOM)
        now += max(before - held, 0) / deleting
        yield now, own(now), held


@pytest.mark.parametrize("rate", [0.01, 0.5, 2, 5])
def test_room_is_given_back_before_a_growing_job_needs_it(rate):
    def own(now):
        return min(max(now - 10, 0) * rate * GIB, 0.9 * LIMIT)

    looks = list(follow(own, 30 + 64 / rate))
    assert max(job + ours for _, job, ours in looks) < LIMIT and looks[-1][2] == 0


def test_a_job_that_grows_slowly_to_half_of_its_limit_loses_nothing():
    looks = follow(lambda now: min(now * GIB / 4, LIMIT / 2), 200)
    assert {ours for _, _, ours in looks} == {ROOM}


def test_batches_that_come_and_go_do_not_wear_the_cache_away():
    looks = follow(lambda now: 24 * GIB + min(now % 2 * 10, 4) * GIB, 200)
    assert {ours for now, _, ours in looks if now > 30} == {ROOM}


def test_room_is_taken_again_once_it_has_stayed_free():
    looks = list(follow(lambda now: 60 * GIB * (now < 30), 60))
    assert {ours for now, _, ours in looks if 20 < now < 34} == {0} and looks[-1][2] == ROOM


def test_a_little_shortage_costs_a_little_room():
    *_, (_, _, ours) = follow(lambda now: 37 * GIB, 60)
    assert ours == ROOM - ROOM // STEPS
