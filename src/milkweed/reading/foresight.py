"""Learns from the requests that come how the job reads, and starts the prefetch that suits it."""

from milkweed.abi.layout import Op, Request, Want
from milkweed.catalog import Catalog, Weights
from milkweed.reading.plan import Need
from milkweed.reading.policy.patterns import chunks_ahead, run_before, scans_a_chunk, scans_a_shard
from milkweed.reading.prefetch import Prefetch
from milkweed.reading.source_reader import SourceReader
from milkweed.reading.trials import ShardTrial


class Foresight:
    def __init__(
        self, catalog: Catalog, source: SourceReader, prefetch: Prefetch, weights: Weights
    ) -> None:
        self._catalog, self._source, self._prefetch, self._weights = (
            catalog,
            source,
            prefetch,
            weights,
        )
        self.shard_trial = ShardTrial()
        self.scanned_in_window: set[int] = set()  # shards, now or earlier
        self._answers_early = True

    def take_in(self, request: Request) -> Need:
        need = self._need_of(request)
        self._foresee(need, request)
        if need == Need.SCAN and self._was_loaded_for_this_scan(request):
            return Need.RANGE  # streams that crowd the window would each reload at every read
        return need

    def _need_of(self, request: Request) -> Need:
        if request.op != Op.READ:
            return _need_by_op(request)
        if self._catalog.is_chunk(request.piece):
            is_a_scan = scans_a_chunk(request, self._source.is_virtual(request.piece))
        else:
            is_a_scan = scans_a_shard(request.run, self._catalog.size_of(request.piece))
        return Need.SCAN if is_a_scan else Need.RANGE

    def _was_loaded_for_this_scan(self, request: Request) -> bool:
        piece = request.piece
        return piece in self.scanned_in_window and scans_a_shard(
            run_before(request), self._catalog.size_of(piece)
        )

    def _foresee(self, need: Need, request: Request) -> None:
        """Start prefetch, and learn how the job reads shards."""
        piece = request.piece
        reads_it_all = need in (Need.SCAN, Need.MAP, Need.WHOLE_NOW, Need.WHOLE_LATER)
        if reads_it_all and self._catalog.is_chunk(piece):
            self._prefetch.next_chunks(piece, chunks_ahead(request.run))
        elif reads_it_all and not self._catalog.is_whole_huge_file(piece):
            self.shard_trial.saw_one_read_whole(self._catalog.size_of(piece))
            self._answers_early &= need != Need.WHOLE_LATER  # such a reader could not use a stream
        self._prefetch.rest_of_unit(piece)

    def is_read_by_calls(self, piece: int) -> bool:
        """As far as we can tell. Others would read the source behind a stream's back."""
        if not self._answers_early or self._weights.by_name(piece):
            return False
        return not self._catalog.name_of(self._catalog.entry_of(piece)).endswith(b".npy")


def _need_by_op(request: Request) -> Need:
    op, flags = request.op, request.flags
    if op == Op.OPEN:
        return Need.FILE
    if op == Op.MAP:
        return Need.MAP
    if op == Op.COPY_WHOLE:
        return Need.WHOLE_LATER if flags & Want.FOR_LATER else Need.WHOLE_NOW
    if flags & Want.AS_GROUP_READER:
        return Need.AS_GROUP_READER
    if flags & Want.AS_SPARE:
        return Need.AS_SPARE
    return Need.AS_ARBITER if flags & Want.AS_ARBITER else Need.AS_HOLDER
