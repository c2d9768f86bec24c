"""Whether the source's small files are in this node's memory already. No I/O.

Then a read of one troubles no server, and a copy or a peer costs many times what it does.
"""

REMEMBERED = 64  # reads of the source
MOSTLY = 0.75  # of them; some of the rest were only interrupted
PATIENCE = 8192  # misses, which cost about a second. A job that has fewer keeps all its copies


class Residence:
    def __init__(self) -> None:
        self.is_in_memory = False  # and has been for long enough to step aside
        self.is_in_doubt = False  # one of the latest reads has waited
        self._share, self._wasted = 0.0, 0
        self._reads = self._from_memory = self._from_peers = 0

    def look(self, reads: int, from_memory: int, from_peers: int, has_peers: bool) -> None:
        """Takes totals, of files. A node that is alone pays for each only once, so it goes on."""
        new, new_from_memory = reads - self._reads, from_memory - self._from_memory
        if new:
            weight = min(new / REMEMBERED, 1)
            self._share += weight * (new_from_memory / new - self._share)
            self.is_in_doubt = new_from_memory < MOSTLY * new
        misses = new + from_peers - self._from_peers
        self._wasted = self._wasted + misses if has_peers and self._share >= MOSTLY else 0
        self.is_in_memory = self._wasted >= PATIENCE
        self._reads, self._from_memory, self._from_peers = reads, from_memory, from_peers
