"""Sends what this node has surveyed to the job's nodes, and then their objections as the outcome."""

import os
import threading
from collections.abc import Collection
from dataclasses import dataclass

from milkweed.agent.listings.intake import PART_SIZE, Intake
from milkweed.catalog import Survey, make_survey
from milkweed.errors import Warn
from milkweed.pool import Job, Membership, Peers
from milkweed.pool.messages import (
    Begin,
    ClaimRest,
    End,
    Replies,
    ScannedPart,
    ScanPart,
    SurveyOutcome,
    SurveyPart,
    SurveyWord,
)
from milkweed.sources.combined import Sources
from milkweed.sources.tree import Helper, Tree


@dataclass(frozen=True)
class _Helper:
    peers: Peers
    node: int

    def __call__(self, order: bytes) -> bytes | None:
        answer = self.peers.ask_once(self.node, ScanPart(order))
        return answer.result if isinstance(answer, ScannedPart) else None


class Publisher:
    """Sends surveys to the job's nodes. With `alone`, a method tells only this node."""

    def __init__(
        self,
        sources: Sources,
        job: Job,
        membership: Membership,
        peers: Peers,
        intake: Intake,
        warn: Warn,
    ) -> None:
        self._sources, self._job, self._membership = sources, job, membership
        self._peers, self._intake, self._warn = peers, intake, warn
        self.is_ready = threading.Event()  # the nodes that start together have met

    def helpers(self) -> list[Helper]:
        reachable = filter(self._job.is_reachable, self._audience()[1:])
        return [_Helper(self._peers, node) for node in reachable]

    def largest_tier(self) -> int:
        self.is_ready.wait()
        return self._membership.me.cut_for

    def begin(self, is_first: bool = False, alone: bool = False) -> int:
        """Returns a number for the scan. `is_first` says that the job begins with it."""
        self.is_ready.wait()
        scan = int.from_bytes(os.urandom(7))
        self._spread(Begin(scan, is_first), self._audience(alone))
        return scan

    def end(self, end: End, alone: bool = False) -> None:
        self._spread(end, self._audience(alone))

    def publish(self, scan: int, tree: Tree, alone: bool = False) -> None:
        for warning in self._sources.prune(tree):
            self._warn(warning)
        self.publish_survey(scan, make_survey(tree, self.largest_tier()), alone=alone)

    def publish_survey(
        self, scan: int, survey: Survey, is_kept: bool = False, alone: bool = False
    ) -> None:
        self._intake.expect_own(survey)
        told, replies = set[int](), Replies()
        # A node that comes meanwhile may copy a catalog that has the survey but not its outcome.
        while audience := [node for node in self._audience(alone) if node not in told]:
            told.update(audience)
            replies |= self._send_parts(scan, survey, is_kept, audience)
            audience = [node for node in audience if node not in replies.silent]
            if replies.yes:
                self._spread(ClaimRest(survey.id), audience)
            writers = {m.node_id for m in self._job.job_nodes() if m.is_live and m.may_write}
            objections = sorted(replies.doubts), sorted(replies.being_written)
            is_trusted = writers <= told - replies.silent
            self._spread(SurveyOutcome(survey.id, *objections, is_trusted), audience)

    def _send_parts(self, scan: int, survey: Survey, is_kept: bool, audience: list[int]) -> Replies:
        replies, size, travels = Replies(), len(survey.content), audience != [self._job.me]
        step = PART_SIZE if travels else size
        for at in range(0, size, step):
            content = bytes(survey.content[at : at + step]) if travels else b""
            part = SurveyPart(scan, survey.id, at, content, at + step >= size, is_kept)
            replies |= self._spread(part, [n for n in audience if n not in replies.silent])
        return replies

    def _audience(self, alone: bool = False) -> list[int]:
        """Returns the nodes with the same datasets and paths. Others have their own leader."""
        paths, me = self._membership.me.paths, self._job.me
        job_nodes = [] if alone else self._job.job_nodes()
        return [
            me,
            *(m.node_id for m in job_nodes if m.is_live and m.paths == paths and m.node_id != me),
        ]

    def _spread(self, word: SurveyWord, audience: Collection[int]) -> Replies:
        return self._job.spread(word, audience, self._intake.hear)
