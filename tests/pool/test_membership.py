"""The real roster, meeting and choice of job, with no sockets."""

import math
import random

import pytest
from churn import UNIT, ChurningPool, run_with_churn

from milkweed.pool import Address, Member, Milestone, choose_job, roster


@pytest.mark.parametrize("seed", range(30))
def test_rosters_agree_after_any_comings_goings_and_false_alarms(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(roster, "REMEMBERED", 2)  # so that logs get shortened
    chance, pool = random.Random(seed), ChurningPool(tmp_path, units=1)
    for _ in range(150):
        node_ids, luck = list(pool.rosters), chance.random()
        if luck < 0.3 or len(node_ids) < 2:
            pool.join(UNIT)
        elif luck < 0.45:
            pool.kill(chance.choice(node_ids))
        elif luck < 0.55:
            accuser, accused = chance.sample(node_ids, 2)
            pool.rosters[accuser].declare_dead(accused)
        elif luck < 0.7:
            pool.rosters[chance.choice(node_ids)].change(capacity=chance.randrange(99))
        else:
            pool.play_round(is_poll=luck > 0.95)
    pool.gossip()
    for _ in range(20):
        pool.play_round(is_poll=False)
    truth = {node_id: its.me for node_id, its in pool.rosters.items()}
    for its in pool.rosters.values():
        assert {node_id: its.members[node_id] for node_id in its.live} == truth


def test_churn_costs_what_left_and_a_node_s_work_grows_with_the_logarithm(tmp_path):
    small, large = (run_with_churn(tmp_path / str(nodes), nodes, 1.0, 3) for nodes in (32, 256))
    for outcome in (small, large):
        assert 1 < outcome.passes <= 1 + 1.2 * outcome.passes_that_left
    growth = math.log(256) / math.log(32)
    assert large.messages.mean() <= growth * small.messages.mean()
    assert large.directory_calls.mean() <= growth * small.directory_calls.mean()


def member(node_id, **fields):
    return Member(
        node_id, 1, node_id, Address("", 0), **{"machine": node_id, "name_digest": 7} | fields
    )


ME = member(5)


@pytest.mark.parametrize(
    "others, most, expected",
    [
        ([], None, 5),
        ([member(1, job=1)], None, 1),
        ([member(9, job=9)], None, 9),
        ([member(1, job=1, name_digest=8)], None, 5),
        ([member(1, job=1, is_dead=True)], None, 5),
        ([member(1, job=1, milestone=Milestone.LEFT), member(2, job=1)], None, 1),
        # An older node has yet to choose.
        ([member(1)], None, 0),
        ([member(9)], None, 5),
        # With no name, a job that is complete is another.
        ([member(1, job=1), member(2, job=1)], 2, 5),
        ([member(1, job=1), member(2, job=1, is_dead=True)], 2, 1),
        # The last job of this name has ended on this machine, and lingers on another.
        ([member(1, job=1), member(2, job=1, machine=5, is_finished=True)], None, 5),
    ],
)
def test_which_job_a_newcomer_belongs_to(others, most, expected):
    assert choose_job(ME, [ME, *others], (), most, may_wait=True) == expected
