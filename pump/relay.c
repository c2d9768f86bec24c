/* Fetches a small file for a shim from the peer that Python has routed its unit to: as a spare copy
 * if the unit has room, and otherwise as a nameless file. */
#include "pump.h"

#define WORTH_AN_INODE (32 << 10)

static Store *store; /* NULL until there may be routes */

/* Where a disk's page cache has large pages, a file that lives for a moment is cheaper there than in
 * memory, and is gone before it would be written out. Python measures whether that is so. */
static int quick_directory = -1;

EXPORT void start_relaying(Store *new_store, int directory) {
    STORE(quick_directory, directory);
    STORE(store, new_store);
}

static int create_short_lived(uint64_t size) {
    int directory = size >= WORTH_AN_INODE ? LOAD(quick_directory) : -1;
    int fd = directory < 0 ? -1 : openat(directory, ".", O_TMPFILE | O_RDWR | O_CLOEXEC, 0600);
    return fd < 0 ? create_transit() : fd;
}

/* The last to close a file pays for freeing it. That should be us, while we wait for a peer. */
void close_later(int fd) {
    static int kept = -1;
    int earlier = __atomic_exchange_n(&kept, fd, __ATOMIC_ACQ_REL);
    if (earlier >= 0) close(earlier);
}

static int fetch_nameless(uint32_t piece, int connection, int *copy) {
    Request request = {.piece = piece, .length = piece_size(store->view, piece)};
    Reply reply;
    int status = begin_fetch(store->view, connection, &request);
    if (status != STATUS_OK) return status;
    close_later(-1);
    int transit = create_short_lived(request.length);
    if (transit < 0) return STATUS_UNWRITABLE;
    int readable = reopen(transit); /* now, while the peer is at work */
    status = complete_fetch(store->view, connection, &request, transit, 0, &reply);
    if (status == STATUS_UNWRITABLE) STORE(quick_directory, -1);
    if (status == STATUS_OK && seal_copy(store->view, piece, transit) == 0)
        *copy = readable;
    else if (readable >= 0)
        close(readable);
    close(transit);
    return status;
}

static int fetch_spare(uint32_t piece, int connection, int *copy) {
    int status = fill_spare(store, piece, connection);
    if (status == STATUS_OK) *copy = open_any_copy(store->view, piece);
    return status;
}

/* Returns a descriptor, or -1. A silent peer is named, since the unit may have another route by now. */
int fetch_for_a_shim(uint32_t piece, uint16_t *silent_route) {
    if (!LOAD(store) || piece_size(store->view, piece) >= SMALL_FILE) return -1;
    uint32_t unit = store->view->pieces[piece].unit;
    uint16_t route = LOAD(store->view->routes[unit]);
    int copy = -1, connection = route && route != NOBODY ? take_connection(route - 1) : -1;
    if (connection < 0) return -1;
    int status = (LOAD(store->rooms[unit]) ? fetch_spare : fetch_nameless)(piece, connection, &copy);
    if (status == STATUS_SILENT) *silent_route = route;
    if (status < STATUS_CLOSED)
        keep_connection(route - 1, connection);
    else
        close(connection);
    return copy;
}
