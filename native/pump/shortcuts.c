/* Takes the step that Python has published for a piece's unit, without entering Python.
 *
 * Nothing is chosen here. Whatever goes wrong, the request goes on to Python, which plans again. */
#include "pump.h"

ShortcutState *shortcuts;

QUICK void start_shortcuts(ShortcutState *state) { STORE(shortcuts, state); }

/* One request on its way. */
typedef struct {
    Incoming *incoming;
    Request wanted; /* of the peer */
    uint32_t peer;
    int copy;
    uint64_t checksum;
} ShortcutRead;

static int fetch_nameless(ShortcutRead *task, int connection) {
    const View *view = shortcuts->store->view;
    Request *wanted = &task->wanted;
    Reply reply = {0};
    int status = begin_fetches(view, connection, wanted, 1);
    if (status != STATUS_OK) return status;
    close_later(-1);
    int writable = begin_nameless(view, wanted->piece, wanted->length);
    if (writable < 0) return STATUS_UNWRITABLE;
    int readable = reopen(writable); /* now, while the peer is at work */
    status = complete_fetch(view, connection, wanted, writable, 0, &reply);
    if (status == STATUS_OK && stamp_copy(view, wanted->piece, writable) == 0)
        task->copy = readable, task->checksum = reply.checksum;
    else if (readable >= 0)
        close(readable);
    close(writable);
    return status;
}

static int fetch_spare(ShortcutRead *task, int connection) {
    int status = fill_spare(shortcuts->store, task->wanted.piece, connection);
    if (status == STATUS_OK) task->copy = open_any_copy(shortcuts->store->view, task->wanted.piece);
    return status;
}

static int fetch_spares(ShortcutRead *task, int connection) {
    const View *view = shortcuts->store->view;
    const Unit *unit = &view->units[view->pieces[task->wanted.piece].unit];
    return fill_spares(shortcuts->store, unit->first, unit->first + unit->count, connection);
}

/* Runs a transfer on an idle connection. A silent peer is named, so that Python need not wait for it again. */
static void ask_peer(ShortcutRead *task, int (*transfer)(ShortcutRead *, int)) {
    int connection = take_connection(task->peer);
    if (connection < 0) return;
    int status = transfer(task, connection);
    if (status == STATUS_SILENT) task->incoming->silent_peer = task->peer + 1;
    if (status < STATUS_CLOSED)
        keep_connection(task->peer, connection);
    else
        close(connection);
}

/* Loads a piece. Returns whether it had to wait for another thread, which has then loaded it or failed to. */
static bool load_into_window(ShortcutRead *task) {
    uint32_t piece = task->wanted.piece;
    int64_t cost = cost_of_copy(shortcuts->store->view, piece);
    bool has_waited = !try_lock_piece(shortcuts->store, piece);
    if (has_waited) lock_piece(shortcuts->store, piece);
    if (!has_waited && !is_in_window(shortcuts->window, piece) && reserve_in_window(shortcuts->window, cost)) {
        ask_peer(task, fetch_nameless);
        if (task->copy >= 0)
            add_to_window(shortcuts->window, piece, task->copy, cost, task->checksum);
        else
            release_in_window(shortcuts->window, cost);
    }
    unlock_piece(shortcuts->store, piece);
    return has_waited;
}

/* Returns the Shortcut, or 0 if what it was planned for no longer holds. */
static int begin_read(ShortcutRead *task, Incoming *incoming, int access) {
    const View *view = shortcuts->store->view;
    uint32_t piece = incoming->request.piece, cell = LOAD(*shortcuts_of(view, piece));
    *task = (ShortcutRead){incoming, {.piece = piece, .length = piece_size(view, piece)}, cell >> PEER_SHIFT, -1, 0};
    int shortcut = shortcut_in(cell, access);
    bool is_for_no_room = shortcut == SHORTCUT_PEER_TO_NAMELESS || shortcut == SHORTCUT_PEER_TO_WINDOW;
    if (is_for_no_room && LOAD(shortcuts->store->reserved[view->pieces[piece].unit])) return 0;
    return may_be_copied(view, view->pieces[piece].entry) ? shortcut : 0;
}

/* Returns whether the shard trial (reading/policy/trials.py) still allows a load. */
static bool take_from_allowance(const Request *wanted) {
    if (entry_of(shortcuts->store->view, wanted->piece)->device == VIRTUAL_DEVICE) return true;
    return ADD(shortcuts->shard_allowance, -(int64_t)wanted->length) > 0;
}

/* Fills a pinned piece from the source. Returns the copy's Origin, or 0 if there is none. */
int fill_by_shortcut(uint32_t piece) {
    if (!LOAD(shortcuts)) return 0;
    int shortcut = shortcut_in(LOAD(*shortcuts_of(shortcuts->store->view, piece)), ACCESS_OPEN);
    return shortcut == SHORTCUT_SOURCE_TO_TIER ? fill_pinned(shortcuts->store, piece) : 0;
}

static int open_window_for(const ShortcutRead *task) {
    const Request *request = &task->incoming->request;
    bool is_the_end = request->op == OP_OPEN || request->offset + request->length == task->wanted.length;
    return open_in_window_to(shortcuts->window, request->piece, is_the_end, &(uint64_t){0});
}

/* Serves a program's OP_OPEN or OP_READ. Returns a descriptor; or -1, and then `reply` may have a refusal. */
int read_by_shortcut(Incoming *incoming, Reply *reply) {
    if (!LOAD(shortcuts)) return -1;
    const View *view = shortcuts->store->view;
    const Request *request = &incoming->request;
    ShortcutRead task;
    int access = access_of(view, request), shortcut = begin_read(&task, incoming, access);
    *reply = (Reply){.origin = ORIGIN_NODE, .offset = request->offset};
    if (access != ACCESS_OPEN || shortcut == SHORTCUT_PEER_TO_WINDOW) {
        int copy = may_be_copied(view, view->pieces[request->piece].entry) ? open_window_for(&task) : -1;
        if (copy >= 0) return copy;
    }
    switch (shortcut) {
    case SHORTCUT_SOURCE_TO_TIER:
        return (reply->origin = fill_pinned(shortcuts->store, request->piece)) ? open_any_copy(view, request->piece)
                                                                               : -1;
    case SHORTCUT_UNIT_TO_TIER:
    case SHORTCUT_PEER_TO_TIER: ask_peer(&task, fetch_spare); break;
    case SHORTCUT_PEER_TO_NAMELESS:
        if (access != ACCESS_OPEN) task.wanted.offset = request->offset, task.wanted.length = request->length;
        reply->offset = 0;
        ask_peer(&task, fetch_nameless);
        break;
    case SHORTCUT_PEER_TO_WINDOW:
        if (access == ACCESS_OPEN && !take_from_allowance(&task.wanted)) return -1;
        if (load_into_window(&task)) return open_window_for(&task);
        break;
    default: reply->status = published_refusal(view, request->piece, access);
    }
    reply->origin = ORIGIN_PEER;
    return task.copy;
}

/* Serves an OP_AHEAD. Returns false if Python must hear of it. */
bool load_ahead_by_shortcut(Incoming *incoming) {
    ShortcutRead task;
    if (begin_read(&task, incoming, ACCESS_SCAN) != SHORTCUT_PEER_TO_WINDOW) return false;
    if (!can_take_a_chunk_ahead(shortcuts->window) || load_into_window(&task)) return true;
    if (task.copy >= 0) close(task.copy);
    return task.copy >= 0;
}

/* Fetches all else that the peer has ready of the unit, once the shim has had its answer. */
void fetch_rest_of_unit(uint32_t piece) {
    uint32_t *cell = shortcuts_of(shortcuts->store->view, piece), peer = LOAD(*cell) >> PEER_SHIFT;
    uint32_t planned = peer << PEER_SHIFT | SHORTCUT_UNIT_TO_TIER, done = peer << PEER_SHIFT | SHORTCUT_PEER_TO_TIER;
    if (__atomic_compare_exchange_n(cell, &planned, done, false, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE))
        ask_peer(&(ShortcutRead){&(Incoming){.silent_peer = 0}, {.piece = piece}, peer, -1, 0}, fetch_spares);
}
