"""A job of 4,096 simulated nodes, with the real surveyor and the real tree that spreads its words."""

import os
from collections import Counter
from concurrent.futures import Future
from types import SimpleNamespace

from testbed import wait_until

from milkweed.abi.layout import AgentStatus, Session
from milkweed.abi.settings import Dataset, Settings
from milkweed.agent.listings import Publisher, Surveyor, publisher
from milkweed.pool import Address, Job, Member, Milestone, job
from milkweed.pool.messages import End, Replies, SurveyOutcome, SurveyPart, Want
from milkweed.sources.combined import Sources
from milkweed.sources.directory import scan

NODES = 4096


class AtOnce:
    def __init__(self, _):
        pass

    def submit(self, work, *arguments):
        (future := Future()).set_result(work(*arguments))
        return future


def test_each_directory_is_listed_once_and_no_node_sends_it_more_than_twice(tmp_path, monkeypatch):
    directories = [os.fsencode(tmp_path / "data" / name) for name in "abc"]
    for directory in directories:
        os.makedirs(directory)
        for number in range(300):
            open(b"%s/%d" % (directory, number), "w").close()
    listings, sent, received, verdicts, ends = Counter(), Counter(), Counter(), set(), []

    def list_names(descriptor, original=scan.list_names):
        listings[os.readlink(b"/proc/self/fd/%d" % descriptor)] += 1
        return original(descriptor)

    monkeypatch.setattr(scan, "list_names", list_names)
    monkeypatch.setattr(job, "Workers", AtOnce)
    monkeypatch.setattr(publisher, "PART_SIZE", 16 << 10)  # as a million names would take many
    monkeypatch.setattr(Publisher, "helpers", lambda _: [])
    members = [
        Member(
            node_id, 1, node_id, Address("", 0), job=1, milestone=Milestone.READY, cut_for=1 << 30
        )
        for node_id in range(1, NODES + 1)
    ]

    def hearing(node_id):
        def hear(word):
            received[node_id] += len(word.content) if isinstance(word, SurveyPart) else 0
            if node_id == 1 and isinstance(word, SurveyOutcome):
                verdicts.update(listings)
            if node_id == 1 and isinstance(word, End):
                ends.append(word)
            return Replies()

        return hear

    def node(me):
        def call(other, spread):
            sent[me.node_id] += (
                len(spread.word.content) if isinstance(spread.word, SurveyPart) else 0
            )
            return nodes[other][0].relay(spread, hearing(other))

        membership = SimpleNamespace(
            me=me, all=lambda: members, is_reachable=lambda _: True, merge=lambda _: None
        )
        return Job(membership, SimpleNamespace(me=me.node_id, call=call)), membership

    nodes = {member.node_id: node(member) for member in members}
    settings = Settings(datasets=(Dataset(tmp_path / "data"),), tiers=(), memory=0)
    session = SimpleNamespace(
        settings=settings,
        state=Session(),
        status=AgentStatus(is_listed=True),
        path=tmp_path / "s/s",
    )
    intake = SimpleNamespace(
        hear=hearing(1), expect_own=lambda _: None, has_listing=verdicts.__contains__, failure=None
    )
    sources = Sources(settings.datasets)
    spreader = Publisher(sources, *nodes[1], None, intake, print)
    spreader.is_ready.set()
    leader = Surveyor(session, sources, spreader, intake, None, print)
    for directory in directories:
        before = len(ends)
        for member in members:
            leader.take(Want(member, directories=[directory]))
        wait_until(lambda: len(ends) > before, "the listing")  # noqa: B023
    assert listings == dict.fromkeys(directories, 1)
    assert len(received) == NODES and len(set(received.values())) == 1
    assert 3 * (16 << 10) < max(sent.values()) <= 2 * received[1]
