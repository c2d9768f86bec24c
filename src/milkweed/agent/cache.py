"""Everything that needs the catalog, put together."""

import resource
from collections.abc import Sequence

from milkweed.abi import pump
from milkweed.abi.layout import Status
from milkweed.abi.settings import Settings
from milkweed.abi.transfer_errors import TransferError
from milkweed.agent.access_times import AccessTimes
from milkweed.agent.checkpoints import Checkpoints
from milkweed.agent.handover import hand_over, take_over
from milkweed.agent.joining import Joining
from milkweed.agent.pressure import Pressure
from milkweed.agent.reading import Executor, SourceReader, keep_timing
from milkweed.agent.spooled import Spooled
from milkweed.agent.used_files import UsedFiles
from milkweed.agent.warm import adopt_copies
from milkweed.base.threads import start_thread
from milkweed.catalog import Catalog
from milkweed.coherence.changes import Changes
from milkweed.errors import Warn
from milkweed.pool import Placer, Stage, require_encryption
from milkweed.pool.messages import (
    Admit,
    Answer,
    Changed,
    GetCheckpointChunk,
    Placing,
    TakeOver,
    WasRead,
)
from milkweed.sources.combined import Sources
from milkweed.store import MOST_COPIES, OpenTier, Window


def descriptors_allowed() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def _window_size(settings: Settings, tiers: Sequence[OpenTier]) -> int:
    """It needs no file system, so it takes the room that a temporary tier could not find on one."""
    wanted = sum(tier.size for tier in settings.tiers if tier.is_temporary)
    return settings.memory + max(wanted - sum(tier.size for tier in tiers), 0)


class Cache:
    def __init__(
        self,
        settings: Settings,
        catalog: Catalog,
        sources: Sources,
        tiers: Sequence[OpenTier],
        joining: Joining,
        changes: Changes,
        warn: Warn,
    ) -> None:
        self.catalog, self.changes = catalog, changes
        if not settings.protected_devices.isdisjoint(catalog.view.session.contents.devices):
            require_encryption()  # a link in a dataset leads there
        self._membership, self._peers = membership, peers = joining.membership, joining.peers
        self.placer = placer = Placer(catalog, tiers, membership, peers, warn)
        self.copies = placer.copies
        self.whole_units, self.partial_units = adopt_copies(catalog, placer)

        # Each of these may use an eighth of the descriptors.
        share = max(descriptors_allowed() // 8, 2)
        pump.limit_idle_connections(share)
        window = Window(catalog, _window_size(settings, tiers), min(share, MOST_COPIES))
        self._source = source = SourceReader(catalog, sources, placer, peers, share // 2)
        self.throttle = source.throttle
        self.executor = Executor(
            catalog, placer, peers, window, source, min(share, MOST_COPIES), warn
        )
        self.spooled = Spooled(catalog, sources, placer, self.executor.fill_ahead)
        if settings.pool and not settings.strict:
            start_thread(keep_timing, catalog, source, placer)
        self.copies.start_shortcuts(has_peers=settings.pool is not None)
        self.checkpoints = Checkpoints(settings, catalog, sources, tiers, placer, peers, source)
        self.access_times = AccessTimes(UsedFiles(catalog, sources), membership, peers)
        Pressure(tiers, window, placer, self.checkpoints, warn).start()

    def hear(
        self, message: Placing | TakeOver | GetCheckpointChunk | WasRead | Admit | Changed
    ) -> Answer:
        match message:
            case Placing():
                self.placer.hear(message)
            case TakeOver():
                take_over(message, self.catalog, self.placer, self._source)
            case GetCheckpointChunk():
                return self.checkpoints.answer(message)
            case WasRead():
                return self.access_times.answer(message)
            case _ if message.catalog != self.catalog.id:
                raise TransferError(Status.STRANGER)
            case Admit():
                return self.changes.admit(message.member)
            case Changed():
                return self.changes.hear(message)
        return None

    def hand_over(self) -> None:
        # Or the job's other nodes would be offered what they must then hand over too.
        self._membership.await_stage(Stage.LEAVING, None)
        hand_over(self.catalog, self.placer, self._peers)
