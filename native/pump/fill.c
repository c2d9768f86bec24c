/* Makes small files' copies on a tier, for a plan that Python has already made. It gives up at the
 * first difficulty, and the executor (agent/reading/executor.py) then does that piece with care. */
#include "pump.h"

#define FROM_THE_SOURCE (-1) /* as a connection */

static int reserved_tier(const Store *store, uint32_t piece) {
    return __atomic_load_n(&store->reserved[store->view->pieces[piece].unit], __ATOMIC_SEQ_CST) - 1;
}

/* Python might find a copy to verify, one to link from another job, or a change. */
static bool needs_a_new_plan(const Store *store, uint32_t piece) {
    const View *view = store->view;
    return LOAD(view->copy_tiers[piece]) || LOAD(view->marks[view->pieces[piece].entry]) ||
           LOAD(store->neighbours[piece]) || now_ms() >= LOAD(store->neighbours_known_until);
}

static int read_source(const View *view, uint32_t piece, int to, uint64_t *checksum) {
    char buffer[PATH_SIZE];
    const char *path = spell_entry(view, view->pieces[piece].entry, buffer);
    Entry entry = *entry_of(view, piece);
    entry.ino = expected_ino(view, &entry);
    int status = path ? copy_from_source(path, &entry, 0, entry.size, to, 0, checksum) : STATUS_REFUSED;
    if (status == STATUS_OK) count(view->session, COUNTER_BYTES_FROM_SOURCE, entry.size);
    return status;
}

static int write_copy(Store *store, uint32_t piece, int tier, int connection) {
    int fd = begin_draft(store, piece, tier);
    if (fd < 0) return STATUS_REFUSED;
    Request request = {.piece = piece, .length = piece_size(store->view, piece)};
    Reply reply;
    int status = connection == FROM_THE_SOURCE ? read_source(store->view, piece, fd, &reply.checksum)
                                               : fetch(store->view, connection, &request, fd, 0, &reply);
    if (status != STATUS_OK) return discard_draft(store, piece, tier, fd), status;
    return publish_draft(store, piece, tier, fd, reply.checksum) < 0 ? STATUS_REFUSED : STATUS_OK;
}

/* Needs the piece's lock. */
static int fill(Store *store, uint32_t piece, int connection) {
    int tier = reserved_tier(store, piece);
    if (tier < 0 || needs_a_new_plan(store, piece)) return STATUS_REFUSED;
    TierState *state = store->tiers[tier];
    int64_t cost = cost_of_copy(store->view, piece);
    if (!take_space(state, cost, LOAD(state->vacant))) return STATUS_REFUSED;
    int status = write_copy(store, piece, tier, connection);
    if (status != STATUS_OK) return return_space(state, cost), status;
    /* The unit may have been evicted while this piece was on its way. */
    if (reserved_tier(store, piece) != tier) delete_copy(store, piece);
    return STATUS_OK;
}

int fill_spare(Store *store, uint32_t piece, int connection) {
    if (!try_lock_piece(store, piece)) return STATUS_REFUSED;
    int status = fill(store, piece, connection);
    unlock_piece(store, piece);
    return status;
}

/* For whole files of a directory dataset. Passes over those that are ready or on their way, and
 * returns the first piece that it leaves to Python. */
BLOCKING uint32_t fill_from_source(Store *store, uint32_t piece, uint32_t end, Work *work) {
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
