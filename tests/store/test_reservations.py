"""Whatever is done to a node's reservations, they add up, and a whole copy covers its chunks."""

from hypothesis import given
from hypothesis import strategies as st

from milkweed.store.room.reservations import Reservations

COSTS = [3, 4, 4, 2, 10, 5, 4, 1, 5]
CHUNKS = {4: range(1, 4), 8: range(6, 8)}  # by whole
POOLED = [unit for unit in range(len(COSTS)) if unit not in CHUNKS]
ACTS = st.one_of(
    st.tuples(st.sampled_from(["reserve_spare", "pin", "drop"]), st.sampled_from(POOLED)),
    st.tuples(st.sampled_from(["cover", "drop"]), st.sampled_from(list(CHUNKS))),
    st.tuples(st.just("resize"), st.integers(0, 16)),
)


@given(st.lists(ACTS, max_size=30))
def test_they_add_up(acts):
    room = Reservations([16, 7], COSTS)
    for act, number in acts:
        before = list(room.table)
        if act == "cover":
            could = room.tier_for_whole(number, CHUNKS[number]) is not None
            assert room.reserve_whole(number, CHUNKS[number]) == could
        elif act == "resize":
            for unit in room.resize(0, number):
                room.drop(unit)
        else:
            getattr(room, act)(number)

        wholes = [whole for whole in CHUNKS if room.table[whole]]
        covered = {chunk: room.table[whole] for whole in wholes for chunk in CHUNKS[whole]}
        assert all(room.table[chunk] == tier for chunk, tier in covered.items())
        assert room.whole_cost == sum(COSTS[whole] for whole in wholes)
        for tier, limit in enumerate(room.limits):
            here = [u for u, t in enumerate(room.table) if t == tier + 1 and u not in covered]
            assert room.used(tier) == sum(COSTS[unit] for unit in here) <= limit
        gone = {unit for unit, tier in enumerate(before) if tier and not room.table[unit]}
        assert set(room.take_evicted()) == gone
