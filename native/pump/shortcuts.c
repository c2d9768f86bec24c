/* Gets a small file without entering Python, by the plan that Python has published for
 * its unit. Whatever goes wrong, the request goes on to Python, which plans again. */
#include "pump.h"

#define WORTH_AN_INODE (32 << 10)

static Store *store; /* NULL until there may be shortcuts */

/* Where a disk's page cache has large pages, a file that lives for a moment is cheaper there than in
 * memory, and is gone before it would be written out. Python measures whether that is so. */
static int quick_directory = -1;

QUICK void start_shortcuts(Store *new_store, int directory) {
    STORE(quick_directory, directory);
    STORE(store, new_store);
}

static int create_quickest_nameless(uint64_t size) {
    int directory = size >= WORTH_AN_INODE ? LOAD(quick_directory) : -1;
    int fd = directory < 0 ? -1 : openat(directory, ".", O_TMPFILE | O_RDWR | O_CLOEXEC, 0600);
    return fd < 0 ? create_nameless() : fd;
}

/* The last to close a file pays for freeing it. That should be us, while we wait for a peer. */
void close_later(int fd) {
    static int kept = -1;
    int earlier = __atomic_exchange_n(&kept, fd, __ATOMIC_ACQ_REL);
    if (earlier >= 0) close(earlier);
}

static int fetch_nameless(uint32_t piece, int connection, int *copy) {
    Request request = {.piece = piece, .length = piece_size(store->view, piece)};
    Reply reply = {0};
    int status = begin_fetches(store->view, connection, &request, 1);
    if (status != STATUS_OK) return status;
    close_later(-1);
    int writable = create_quickest_nameless(request.length);
    if (writable < 0) return STATUS_UNWRITABLE;
    int readable = reopen(writable); /* now, while the peer is at work */
    status = complete_fetch(store->view, connection, &request, writable, 0, &reply);
    if (status == STATUS_UNWRITABLE) STORE(quick_directory, -1);
    if (status == STATUS_OK && stamp_copy(store->view, piece, writable) == 0)
        *copy = readable;
    else if (readable >= 0)
        close(readable);
    close(writable);
    return status;
}

static int fetch_spare(uint32_t piece, int connection, int *copy) {
    int status = fill_spare(store, piece, connection);
    if (status == STATUS_OK) *copy = open_any_copy(store->view, piece);
    return status;
}

static void be_done_with(int connection, uint32_t peer, int status) {
    if (status < STATUS_CLOSED)
        keep_connection(peer, connection);
    else
        close(connection);
}

/* From the source. Returns the copy's Origin, or 0 if there is none. */
int fill_by_shortcut(uint32_t piece) {
    if (!LOAD(store) || LOAD(store->view->shortcuts[store->view->pieces[piece].unit]) != SHORTCUT_SOURCE_TO_TIER)
        return 0;
    return fill_pinned(store, piece);
}

/* From a peer. Returns a descriptor, or -1. A silent peer is named, so that Python need not wait for it again. */
int fetch_by_shortcut(uint32_t piece, uint16_t *silent_peer) {
    if (!LOAD(store)) return -1;
    uint32_t published = LOAD(store->view->shortcuts[store->view->pieces[piece].unit]);
    uint32_t peer = published >> PEER_SHIFT, shortcut = published - (peer << PEER_SHIFT);
    if (shortcut == SHORTCUT_UNIT_TO_TIER) shortcut = SHORTCUT_PEER_TO_TIER;
    if (shortcut != SHORTCUT_PEER_TO_TIER && shortcut != SHORTCUT_PEER_TO_NAMELESS) return -1;
    int copy = -1, connection = take_connection(peer);
    if (connection < 0) return -1;
    int status = (shortcut == SHORTCUT_PEER_TO_TIER ? fetch_spare : fetch_nameless)(piece, connection, &copy);
    if (status == STATUS_SILENT) *silent_peer = peer + 1;
    be_done_with(connection, peer, status);
    return copy;
}

/* After the shim has had its answer. */
void fetch_rest_of_unit(uint32_t piece) {
    uint32_t number = store->view->pieces[piece].unit, *cell = &store->view->shortcuts[number];
    uint32_t peer = LOAD(*cell) >> PEER_SHIFT, planned = peer << PEER_SHIFT | SHORTCUT_UNIT_TO_TIER;
    if (!__atomic_compare_exchange_n(cell, &planned, peer << PEER_SHIFT | SHORTCUT_PEER_TO_TIER, false,
                                     __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE))
        return;
    const Unit *unit = &store->view->units[number];
    int connection = take_connection(peer);
    if (connection >= 0)
        be_done_with(connection, peer, fill_spares(store, unit->first, unit->first + unit->count, connection));
}
