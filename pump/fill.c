/* Fills a small file's copy where Python has already decided everything: the unit has its room, and
 * nothing has gone wrong. Whatever this declines or fails at, agent/fills.py does again with care. */
#include "pump.h"

#define FROM_THE_SOURCE (-1) /* as a connection */

static uint8_t room_of(const Store *store, uint32_t piece) {
    return __atomic_load_n(&store->rooms[store->view->pieces[piece].unit], __ATOMIC_SEQ_CST);
}

static bool is_routine(const Store *store, uint32_t piece) {
    const View *view = store->view;
    bool may_be_lent = LOAD(store->lenders[piece]) || now_ms() >= LOAD(store->lenders_known_until);
    return !may_be_lent && !LOAD(view->places[piece]) && !LOAD(view->marks[view->pieces[piece].entry]) &&
           piece_size(view, piece) < SMALL_FILE;
}

static int write_copy(Store *store, uint32_t piece, int tier, int connection) {
    int fd = begin_draft(store, piece, tier);
    if (fd < 0) return STATUS_REFUSED;
    Request request = {.piece = piece, .length = piece_size(store->view, piece)};
    Reply reply;
    int status = connection == FROM_THE_SOURCE ? copy_from_source(store->view, piece, fd, 0, &reply.checksum)
                                               : fetch(store->view, connection, &request, fd, 0, &reply);
    if (status != STATUS_OK) return discard_draft(store, piece, tier, fd), status;
    if (connection == FROM_THE_SOURCE) count(store->view->session, COUNTER_BYTES_FROM_SOURCE, request.length);
    return publish_draft(store, piece, tier, fd, reply.checksum) < 0 ? STATUS_REFUSED : STATUS_OK;
}

/* Needs the piece's lock. Pinned copies come from the source, and spare ones from a peer. */
static int fill(Store *store, uint32_t piece, int connection) {
    uint8_t room = room_of(store, piece);
    bool is_pinned = room & LASTING;
    if (!room || is_pinned != (connection == FROM_THE_SOURCE) || !is_routine(store, piece)) return STATUS_REFUSED;
    int tier = (room & ~LASTING) - 1;
    Shelving *shelf = store->shelves[tier];
    int64_t cost = cost_of_copy(store->view, piece);
    if (!take_room(shelf, cost, LOAD(shelf->vacant))) return STATUS_REFUSED;
    int status = write_copy(store, piece, tier, connection);
    if (status != STATUS_OK) return return_room(shelf, cost), status;
    /* The unit may have been evicted while this piece was on its way. */
    if ((room_of(store, piece) & ~LASTING) != tier + 1) delete_copy(store, piece);
    return STATUS_OK;
}

int fill_spare(Store *store, uint32_t piece, int connection) {
    if (!try_lock_piece(store, piece)) return STATUS_REFUSED;
    int status = fill(store, piece, connection);
    unlock_piece(store, piece);
    return status;
}

/* Passes over pieces that are ready or on their way. Returns the first that it leaves to Python. */
EXPORT uint32_t fill_pinned(Store *store, uint32_t piece, uint32_t end, Work *work) {
    for (; piece < end; piece++) {
        if (is_ready(store->view, piece) || !try_lock_piece(store, piece)) continue;
        int status = fill(store, piece, FROM_THE_SOURCE);
        unlock_piece(store, piece);
        if (status != STATUS_OK) break;
        work->files++;
        work->bytes += piece_size(store->view, piece);
    }
    return piece;
}
