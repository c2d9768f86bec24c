/* Makes small files' copies on a tier, for a plan that Python has already made. It gives up at the
 * first difficulty, and the executor (reading/executor.py) then does that piece with care. */
#include "pump.h"

#define AT_ONCE 256 /* So many requests fit a socket's buffer, as they must: nobody reads answers meanwhile. */

/* Where a copy's content comes from. */
typedef struct {
    int connection;    /* -1 for the source */
    Request *underway; /* a request that has been sent already; NULL once its answer has been taken */
} Supply;

static Request request_for(const Store *store, uint32_t piece, int flags) {
    return (Request){.flags = flags, .piece = piece, .length = piece_size(store->view, piece)};
}

static int reserved_tier(const Store *store, uint32_t piece) {
    return __atomic_load_n(&store->reserved[store->view->pieces[piece].unit], __ATOMIC_SEQ_CST) - 1;
}

/* Returns whether Python has a copy to verify, one to link from another job, or a change to deal with. */
static bool needs_a_new_plan(const Store *store, uint32_t piece) {
    const View *view = store->view;
    return LOAD(view->copy_tiers[piece]) || !may_be_copied(view, view->pieces[piece].entry) ||
           LOAD(store->other_stores[piece]);
}

static bool knows_other_stores(const Store *store) { return now_ms() < LOAD(store->other_stores_known_until); }

static int read_source(const View *view, uint32_t piece, int to, uint64_t *checksum) {
    char buffer[PATH_SIZE];
    const char *path = format_entry_path(view, view->pieces[piece].entry, buffer);
    Entry entry = *entry_of(view, piece);
    entry.ino = expected_ino(view, &entry);
    int status = path ? copy_from_source(path, &entry, 0, entry.size, to, 0, checksum) : STATUS_REFUSED;
    if (status == STATUS_OK) count(view->session, COUNTER_BYTES_FROM_SOURCE, entry.size);
    return status;
}

static int write_copy(Store *store, uint32_t piece, int tier, Supply *supply) {
    int fd = begin_draft(store, piece, tier);
    if (fd < 0) return STATUS_REFUSED;
    Request request = request_for(store, piece, 0), *underway = supply->underway;
    supply->underway = NULL;
    Reply reply = {0};
    int status = underway                  ? complete_fetch(store->view, supply->connection, underway, fd, 0, &reply)
                 : supply->connection >= 0 ? fetch(store->view, supply->connection, &request, fd, 0, &reply)
                                           : read_source(store->view, piece, fd, &reply.checksum);
    if (status != STATUS_OK) return discard_draft(store, piece, tier, fd), status;
    return publish_draft(store, piece, tier, fd, reply.checksum) < 0 ? STATUS_REFUSED : STATUS_OK;
}

/* Makes one copy. The caller must have the piece's lock. */
static int fill(Store *store, uint32_t piece, Supply *supply) {
    int tier = reserved_tier(store, piece);
    if (tier < 0 || needs_a_new_plan(store, piece) || !(supply->underway || knows_other_stores(store)))
        return STATUS_REFUSED;
    TierState *state = store->tiers[tier];
    int64_t cost = cost_of_copy(store->view, piece);
    if (!take_space(state, cost, LOAD(state->vacant))) return STATUS_REFUSED;
    int status = write_copy(store, piece, tier, supply);
    if (status != STATUS_OK) return return_space(state, cost), status;
    /* The unit may have been evicted while this piece was on its way. */
    if (reserved_tier(store, piece) != tier) delete_copy(store, piece);
    return STATUS_OK;
}

int fill_spare(Store *store, uint32_t piece, int connection) {
    if (!try_lock_piece(store, piece)) return STATUS_REFUSED;
    int status = fill(store, piece, &(Supply){connection, NULL});
    unlock_piece(store, piece);
    return status;
}

/* Makes a pinned copy, or waits for whoever else is making it. Returns its Origin, or 0 if there is none. */
int fill_pinned(Store *store, uint32_t piece) {
    if (!LOAD(store->view->pins[store->view->pieces[piece].unit])) return 0;
    if (!try_lock_piece(store, piece)) lock_piece(store, piece);
    int origin = is_ready(store->view, piece)                           ? ORIGIN_NODE
                 : fill(store, piece, &(Supply){-1, NULL}) == STATUS_OK ? ORIGIN_SOURCE
                                                                        : 0;
    unlock_piece(store, piece);
    return origin;
}

static int take_answer(Store *store, Request *request, int connection) {
    Supply supply = {connection, request};
    int status = fill(store, request->piece, &supply);
    return supply.underway ? complete_fetch(store->view, connection, request, -1, 0, &(Reply){0}) : status;
}

/* Asks at once for all that are missing here, and ready there. Returns how the connection has fared. */
int fill_spares(Store *store, uint32_t piece, uint32_t end, int connection) {
    Request requests[AT_ONCE];
    size_t asked = 0;
    for (; piece < end && asked < AT_ONCE; piece++)
        if (reserved_tier(store, piece) >= 0 && !needs_a_new_plan(store, piece) && try_lock_piece(store, piece))
            requests[asked++] = request_for(store, piece, WANT_IF_READY);
    int status = begin_fetches(store->view, connection, requests, asked);
    for (Request *request = requests; request < requests + asked; request++) {
        if (status < STATUS_CLOSED) status = take_answer(store, request, connection);
        unlock_piece(store, request->piece);
    }
    return status;
}

/* Copies whole files of a directory dataset, but for those that are ready or on their way. Returns the first piece that
 * it leaves to Python. */
BLOCKING uint32_t fill_from_source(Store *store, uint32_t piece, uint32_t end, Work *work) {
    for (; piece < end; piece++) {
        if (is_ready(store->view, piece) || !try_lock_piece(store, piece)) continue;
        int status = fill(store, piece, &(Supply){-1, NULL});
        unlock_piece(store, piece);
        if (status != STATUS_OK) break;
        work->files++;
        work->bytes += piece_size(store->view, piece);
    }
    return piece;
}
