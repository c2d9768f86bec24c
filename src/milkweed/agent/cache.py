"""Everything that needs the catalog, put together."""

import resource
from collections.abc import Sequence

from milkweed.abi import pump
from milkweed.abi.layout import Status
from milkweed.abi.settings import Settings
from milkweed.abi.transfer_errors import TransferError
from milkweed.agent.reading import Executor, SourceReader
from milkweed.agent.warm import adopt_copies
from milkweed.catalog import Catalog
from milkweed.coherence.changes import Changes
from milkweed.errors import Warn
from milkweed.pool import Peers, Placer
from milkweed.pool.messages import AboutCatalog, Answer, Changed, HasCopies, Placing
from milkweed.sources.combined import Sources
from milkweed.store import MOST_COPIES, OpenTier, Window


def descriptors_allowed() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


class Cache:
    def __init__(
        self,
        settings: Settings,
        catalog: Catalog,
        sources: Sources,
        tiers: Sequence[OpenTier],
        peers: Peers,
        changes: Changes,
        warn: Warn,
    ) -> None:
        self.catalog, self.peers, self.changes = catalog, peers, changes
        self.placer = placer = Placer(catalog, tiers, peers, warn)
        self.copies = placer.copies
        self.whole_units, self.partial_units = adopt_copies(catalog, placer, peers.me)

        # Each of these may use an eighth of the descriptors.
        share = max(descriptors_allowed() // 8, 2)
        pump.limit_idle_connections(share)
        window = Window(catalog, settings.memory, min(share, MOST_COPIES))
        source = SourceReader(catalog, sources, placer, peers, share // 2)
        self.throttle = source.throttle
        self.executor = Executor(catalog, placer, peers, window, source, warn)
        self.copies.start_shortcuts(has_peers=bool(peers.others))

    def hear(self, message: AboutCatalog) -> Answer:
        if message.catalog != self.catalog.id or message.sender >= self.peers.count:
            raise TransferError(Status.STRANGER)
        if isinstance(message, Placing | HasCopies):
            self.placer.hear(message)
        return self.changes.hear(message) if isinstance(message, Changed) else None
