"""The plan of a read, as a table: what is known, and the steps that follow if each one fails."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from testbed import KIB, MIB

from milkweed.abi.layout import Access, Shortcut
from milkweed.reading.plan import Facts, Fault, Holder, Need, Step, plan_read, plan_shortcut

SIZES = {"small": 100 * KIB, "shard": 100 * MIB, "huge": 1024 * MIB, "vast": 8192 * MIB}
WORDS = {
    "here": {"holder": Holder.HERE},
    "peer": {"holder": Holder.PEER},
    "nobody": {"holder": Holder.NOBODY},
    "alone": {"has_peers": False},
    "room": {"has_room": True},
    "copy": {"has_copy": True},
    "unverified": {"has_copy": True, "is_verified": False},
    "windowed": {"is_in_window": True},
    "arbiter": {"is_arbiter": True},
    "pays": {"window_pays": True},
    "sample": {"is_sample": True},
    "glances": {"reads_shards_whole": False},
    "changed": {"has_changed": True},
    "fetching": {"is_fetching": True},
    "virtual": {"is_virtual": True},
    "filtered": {"is_cacheable": False},
    "holder-full": {"holder_is_full": True},
    "weights": {"is_weights": True},
    "data": {"is_weights": False},
    "roomy": {"may_duplicate": True},
    "slower": {"peers_are_slower": True},
    "resident": {"source_is_in_memory": True},
    "untimed": {"wants_source_timed": True},
    "edge": {"is_an_early_end": True},
    "tiny": {"unit_has_tiny_files": True},
    "fault": {"fault": Fault.CACHE},
    "source-failed": {"fault": Fault.SOURCE},
}
TABLE = """
FILE small                           : FIND_HOLDER
FILE small copy                      : OPEN_COPY FIND_HOLDER
FILE small copy changed              : CHANGED
FILE small here room                 : SOURCE_TO_TIER POOL_FULL
FILE small peer room                 : PEER_TO_TIER PEER_TO_NAMELESS STREAM
FILE small peer                      : PEER_TO_NAMELESS STREAM
FILE small peer room holder-full     : POOL_FULL
FILE small peer fault                : PASS_THROUGH
FILE small nobody                    : POOL_FULL
FILE small nobody pays               : ARBITER_TO_WINDOW SOURCE_TO_WINDOW POOL_FULL
FILE small nobody sample arbiter     : SOURCE_TO_WINDOW POOL_FULL
FILE small nobody pays arbiter alone : POOL_FULL
FILE shard peer room                 : PEER_TO_TIER PEER_TO_WINDOW STREAM
FILE shard peer                      : PEER_TO_WINDOW STREAM
FILE shard peer glances              : STREAM
FILE shard peer glances windowed     : OPEN_WINDOW STREAM
FILE shard peer glances room         : PEER_TO_TIER PEER_TO_WINDOW STREAM
FILE shard nobody sample             : ARBITER_TO_WINDOW SOURCE_TO_WINDOW POOL_FULL
FILE shard nobody                    : ARBITER_TO_WINDOW SOURCE_TO_WINDOW POOL_FULL
FILE shard nobody arbiter alone      : SOURCE_TO_WINDOW POOL_FULL
FILE huge                            : STREAM
FILE huge roomy                      : RECOGNISE STREAM
FILE huge roomy data                 : STREAM
FILE huge roomy weights              : AWAIT_WHOLE_COPY STREAM
FILE huge weights                    : STREAM
FILE vast weights room unverified    : AWAIT_WHOLE_COPY START_WHOLE_COPY STREAM
FILE huge unverified                 : OPEN_COPY START_WHOLE_COPY STREAM
FILE vast unverified                 : START_WHOLE_COPY STREAM
FILE huge copy changed               : CHANGED
FILE shard peer slower               : SOURCE_IS_QUICKER
FILE shard peer room slower          : SOURCE_TO_TIER SOURCE_IS_QUICKER
FILE shard peer slower untimed       : SOURCE_TO_WINDOW SOURCE_IS_QUICKER
FILE small peer slower untimed       : SOURCE_TO_NAMELESS SOURCE_IS_QUICKER
FILE shard nobody slower             : POOL_FULL
FILE shard here room slower          : SOURCE_TO_TIER POOL_FULL
FILE small virtual peer slower       : SOURCE_TO_NAMELESS PASS_THROUGH
FILE small resident                  : LEAVE_IN_MEMORY
FILE small resident copy here room   : OPEN_COPY LEAVE_IN_MEMORY
FILE small resident untimed          : SOURCE_TO_NAMELESS LEAVE_IN_MEMORY
FILE small resident virtual          : FIND_HOLDER
FILE shard resident                  : FIND_HOLDER
AS_HOLDER small resident here room   : SOURCE_TO_TIER POOL_FULL
KEEP shard peer room slower          : SOURCE_TO_TIER PASS_THROUGH
RANGE shard here room edge           : OPEN_ENDS SOURCE_TO_TIER POOL_FULL
RANGE shard peer room edge           : PEER_TO_NAMELESS PEER_TO_TIER PEER_TO_WINDOW POOL_FULL
AS_HOLDER shard here room edge       : OPEN_ENDS SOURCE_TO_TIER POOL_FULL
RANGE shard peer                     : PEER_TO_NAMELESS POOL_FULL
RANGE shard peer room                : PEER_TO_TIER PEER_TO_WINDOW PEER_TO_NAMELESS POOL_FULL
RANGE shard nobody                   : POOL_FULL
RANGE shard windowed                 : OPEN_WINDOW FIND_HOLDER
RANGE huge                           : PASS_THROUGH
SCAN shard peer                      : PEER_TO_WINDOW PEER_TO_NAMELESS POOL_FULL
SCAN shard nobody                    : ARBITER_TO_WINDOW SOURCE_TO_WINDOW POOL_FULL
WHOLE_NOW shard peer glances         : PEER_TO_WINDOW STREAM
WHOLE_NOW huge room                  : START_WHOLE_COPY PASS_THROUGH
WHOLE_NOW huge                       : START_WHOLE_COPY POOL_FULL
MAP shard peer glances               : PEER_TO_WINDOW STREAM
MAP huge                             : RECOGNISE COPY_WHILE_MAPPED POOL_FULL
MAP huge weights                     : AWAIT_WHOLE_COPY POOL_FULL
MAP vast data room unverified        : COPY_WHILE_MAPPED POOL_FULL
MAP huge virtual                     : AWAIT_WHOLE_COPY CHUNKS_TO_NAMELESS POOL_FULL
WHOLE_LATER shard peer room          : PASS_THROUGH
KEEP shard                           : FIND_HOLDER
KEEP shard here room                 : SOURCE_TO_TIER PASS_THROUGH
KEEP shard peer room                 : PEER_TO_TIER SOURCE_TO_TIER PASS_THROUGH
KEEP shard peer                      : PASS_THROUGH
KEEP shard virtual filtered room     : SOURCE_TO_TIER PASS_THROUGH
KEEP shard room fault                : SOURCE_TO_TIER PASS_THROUGH
KEEP shard here room source-failed   : PASS_THROUGH
AHEAD small room                     : SOURCE_TO_TIER PASS_THROUGH
AHEAD small virtual                  : PASS_THROUGH
AS_HOLDER small copy                 : OPEN_COPY NOT_THE_HOLDER
AS_HOLDER small here room            : SOURCE_TO_TIER POOL_FULL
AS_HOLDER small copy fetching        : NOT_THE_HOLDER
AS_HOLDER small here virtual fault   : PASS_THROUGH
AS_ARBITER shard                     : SOURCE_TO_WINDOW POOL_FULL
AS_ARBITER shard fetching            : PASS_THROUGH
AS_GROUP_READER small virtual        : SOURCE_TO_NAMELESS PASS_THROUGH
AS_SPARE small here room copy        : OPEN_COPY PASS_THROUGH
FILE small virtual nobody            : SOURCE_TO_NAMELESS PASS_THROUGH
FILE small virtual filtered          : SOURCE_TO_NAMELESS PASS_THROUGH
FILE small virtual fault             : SOURCE_TO_NAMELESS PASS_THROUGH
FILE small virtual source-failed     : PASS_THROUGH
FILE small virtual changed           : CHANGED
FILE shard virtual peer glances      : PEER_TO_WINDOW PEER_TO_NAMELESS SOURCE_TO_NAMELESS PASS_THROUGH
FILE huge virtual copy               : OPEN_COPY STAND_IN PASS_THROUGH
RANGE shard virtual nobody           : SOURCE_TO_NAMELESS PASS_THROUGH
WHOLE_NOW huge virtual               : AWAIT_WHOLE_COPY CHUNKS_TO_NAMELESS POOL_FULL
"""
# After FIND_HOLDER, the facts are those of another row.
LAST = {Step.FIND_HOLDER, *(step for step in Step if step >= Step.STREAM)}


def facts_from(text):
    need, size, *words = text.split()
    known = {"is_whole_huge_file": size in ("huge", "vast"), "has_peers": True}
    for word in words:
        known |= WORDS[word]
    return Facts(Need[need], SIZES[size], **known)


def steps_for(facts):
    while (step := plan_read(facts)) not in LAST:
        assert step not in facts.tried
        facts.tried.add(step)
        yield step
    yield step


@pytest.mark.parametrize("row", [" ".join(row.split()) for row in TABLE.strip().splitlines()])
def test_the_plan(row):
    known, _, expected = row.partition(" : ")
    assert [step.name for step in steps_for(facts_from(known))] == expected.split()


@pytest.mark.parametrize(
    ("known", "shortcut"),
    [
        ("FILE small peer room copy changed", Shortcut.PEER_TO_TIER),
        ("FILE small peer room tiny", Shortcut.UNIT_TO_TIER),
        ("FILE small peer slower untimed", Shortcut.SOURCE_IS_QUICKER),
        ("FILE small peer", Shortcut.PEER_TO_NAMELESS),
        ("FILE small nobody sample", Shortcut.POOL_FULL),
        ("FILE small nobody pays", None),
        ("FILE small nobody room", None),
        ("FILE small nobody virtual", None),
        ("FILE small here room", Shortcut.SOURCE_TO_TIER),
        ("AS_HOLDER small here room copy", Shortcut.SOURCE_TO_TIER),
        ("AS_HOLDER small here room resident untimed", Shortcut.LEAVE_IN_MEMORY),
        ("FILE shard peer room", None),
        ("FILE shard peer", Shortcut.PEER_TO_WINDOW),
        ("FILE shard peer glances", None),
        ("FILE shard peer slower", None),
        ("RANGE shard peer", Shortcut.PEER_TO_NAMELESS),
        ("RANGE shard nobody", Shortcut.POOL_FULL),
        ("RANGE shard nobody virtual", None),
        ("SCAN shard peer", Shortcut.PEER_TO_WINDOW),
    ],
)
def test_what_c_may_do_without_asking(known, shortcut):
    access = Access.__members__.get(known.split()[0], Access.OPEN)
    assert plan_shortcut(facts_from(known), access) == shortcut


@settings(max_examples=1000)
@given(st.sampled_from(Need), st.sampled_from(list(SIZES)), st.lists(st.sampled_from(list(WORDS))))
def test_the_invariants(need, size, words):
    facts = facts_from(" ".join([need.name, size, *words]))
    steps = list(steps_for(facts))
    if need >= Need.AS_HOLDER:
        assert not [step for step in steps if step.name.startswith(("PEER", "ARBITER", "FIND"))]
    elif facts.is_virtual and need < Need.KEEP:
        assert steps[-1] != Step.STREAM
    if facts.has_changed and not (facts.is_whole_huge_file and facts.is_virtual):
        assert Step.OPEN_COPY not in steps
