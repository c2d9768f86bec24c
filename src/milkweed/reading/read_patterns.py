"""Learns from the requests that come how the job reads, and so what each one needs."""

from milkweed.abi import pump
from milkweed.abi.layout import Op, Request, Run, Want
from milkweed.catalog import Catalog, Weights
from milkweed.reading.plan import NEEDS, Need
from milkweed.reading.trials import Trials


class ReadPatterns:
    def __init__(self, catalog: Catalog, weights: Weights, trials: Trials) -> None:
        self._catalog, self._weights, self._trials = catalog, weights, trials
        self._answers_early = True

    def take_in(self, request: Request) -> Need:
        need = self._need_of(request)
        self._learn_from(need, request)
        if need == Need.SCAN and self._was_loaded_for_this_scan(request):
            return Need.RANGE  # streams that crowd the window would each reload at every read
        return need

    def _need_of(self, request: Request) -> Need:
        if request.op in (Op.OPEN, Op.READ):
            return NEEDS[pump.access_of(self._catalog.view, request)]
        return _need_by_op(request)

    def _was_loaded_for_this_scan(self, request: Request) -> bool:
        """Returns whether the reads before this one made a scan too, and the shard was loaded."""
        if request.piece not in self._trials.scanned_in_window:
            return False
        run = request.run
        so_far = Run(max(run.calls - 1, 0), max(run.bytes - request.length - run.bytes_to_come, 0))
        return self._need_of(Request(Op.READ, piece=request.piece, run=so_far)) == Need.SCAN

    def _learn_from(self, need: Need, request: Request) -> None:
        """Learns how the job reads shards."""
        piece = request.piece
        reads_it_all = need in (Need.SCAN, Need.MAP, Need.WHOLE_NOW, Need.WHOLE_LATER)
        is_huge = self._catalog.is_chunk(piece) or self._catalog.is_whole_huge_file(piece)
        if reads_it_all and not is_huge:
            self._trials.shards.saw_one_read_whole(self._catalog.size_of(piece))
            self._answers_early &= need != Need.WHOLE_LATER  # such a reader could not use a stream

    def is_read_by_calls(self, piece: int) -> bool:
        """Returns whether the file is likely to be read by `read`, which a stream serves."""
        if not self._answers_early or self._weights.by_name(piece):
            return False
        return not self._catalog.name_of(self._catalog.entry_of(piece)).endswith(b".npy")


def _need_by_op(request: Request) -> Need:
    op, flags = request.op, request.flags
    if op == Op.MAP:
        return Need.MAP
    if op == Op.COPY_WHOLE:
        return Need.WHOLE_LATER if flags & Want.FOR_LATER else Need.WHOLE_NOW
    if flags & Want.AS_GROUP_READER:
        return Need.AS_GROUP_READER
    if flags & Want.AS_SPARE:
        return Need.AS_SPARE
    return Need.AS_ARBITER if flags & Want.AS_ARBITER else Need.AS_HOLDER
