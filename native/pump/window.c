/* The window: recent copies in memory, of pieces that have no room on a tier. Each is a nameless file.
 *
 * So that a stream need not ask at each read, the session shows shims the agent's descriptor of each copy, which they
 * open through /proc. That is only a hint, which they check.
 *
 * Only the thread that has a piece's lock adds its copy. */
#include "pump.h"

#define AWAITED_MS 1000 /* After this long a reader is taken to have gone elsewhere. */

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

#define EACH_SLOT(window, slot) for (WindowSlot *slot = window->slots; slot < window->slots + window->count; slot++)

static WindowSlot *slot_of(WindowState *window, uint32_t piece) {
    EACH_SLOT (window, slot)
        if (slot->piece == piece) return slot;
    return NULL;
}

QUICK bool is_in_window(WindowState *window, uint32_t piece) {
    pthread_mutex_lock(&lock);
    bool is_there = slot_of(window, piece);
    pthread_mutex_unlock(&lock);
    return is_there;
}

int open_in_window_to(WindowState *window, uint32_t piece, bool is_the_end, uint64_t *checksum) {
    pthread_mutex_lock(&lock);
    WindowSlot *slot = slot_of(window, piece);
    int fd = slot ? reopen(slot->descriptor) : -1, error = slot ? errno : ENOENT;
    if (slot) {
        slot->turn = ++window->turns, slot->awaited_until = is_the_end ? 0 : now_ms() + AWAITED_MS;
        *checksum = slot->checksum;
    }
    pthread_mutex_unlock(&lock);
    errno = error;
    return fd;
}

/* Returns a descriptor; or -1, with ENOENT if the piece is not there. */
BLOCKING int open_in_window(WindowState *window, uint32_t piece, uint64_t *checksum) {
    return open_in_window_to(window, piece, true, checksum);
}

/* Returns whether a chunk can be loaded ahead without pushing out what readers are still in the middle of. */
QUICK bool can_take_a_chunk_ahead(WindowState *window) {
    pthread_mutex_lock(&lock);
    int64_t awaited = window->used, now = now_ms();
    EACH_SLOT (window, slot)
        if (slot->awaited_until < now) awaited -= slot->cost;
    bool can = awaited + CHUNK_SIZE <= window->limit / 2;
    pthread_mutex_unlock(&lock);
    return can;
}

/* Returns whether anybody else has the file open or mapped, by asking for a lease. Nobody may open it meanwhile. */
BLOCKING bool is_open_elsewhere(int fd) {
    if (fcntl(fd, F_SETLEASE, F_WRLCK) < 0) return errno == EAGAIN;
    fcntl(fd, F_SETLEASE, F_UNLCK);
    return false;
}

/* Takes out the least recently used copy whose closing would free its memory. Returns its descriptor, or -1. */
static int take_out_oldest(WindowState *window) {
    for (uint32_t tries = window->count; tries; tries--) {
        WindowSlot *oldest = window->slots;
        EACH_SLOT (window, slot)
            if (slot->turn < oldest->turn) oldest = slot;
        int fd = oldest->descriptor;
        oldest->turn = ++window->turns;
        if (is_open_elsewhere(fd)) continue;
        uint64_t *shown = &window->session->places.window[oldest->piece % MOST_IN_WINDOW];
        if (LOAD(*shown) % (1 << DESCRIPTOR_BITS) == (uint64_t)fd) STORE(*shown, 0);
        ADD(window->used, -oldest->cost);
        *oldest = window->slots[--window->count];
        return fd;
    }
    return -1;
}

/* Returns whether there is room, which is then taken. */
BLOCKING bool reserve_in_window(WindowState *window, int64_t cost) {
    close_later(-1); /* A file that is still open cannot be evicted. */
    for (;;) {
        pthread_mutex_lock(&lock);
        bool fits = window->used + cost <= window->limit && (!cost || window->count < window->most_copies);
        int evicted = fits || cost > window->limit ? -1 : take_out_oldest(window);
        if (fits) ADD(window->used, cost);
        pthread_mutex_unlock(&lock);
        if (evicted < 0) return fits;
        close(evicted); /* This frees its pages, and so takes long. */
    }
}

QUICK void release_in_window(WindowState *window, int64_t cost) {
    pthread_mutex_lock(&lock);
    ADD(window->used, -cost);
    pthread_mutex_unlock(&lock);
}

BLOCKING void resize_window(WindowState *window, int64_t limit) {
    pthread_mutex_lock(&lock);
    window->limit = limit;
    pthread_mutex_unlock(&lock);
    reserve_in_window(window, 0);
}

/* Keeps a copy for which room has been reserved. The caller's descriptor stays its own. */
BLOCKING void add_to_window(WindowState *window, uint32_t piece, int copy, int64_t cost, uint64_t checksum) {
    int kept = reopen(copy);
    struct stat status;
    if (!(kept >> DESCRIPTOR_BITS) && fstat(kept, &status) == 0)
        STORE(window->session->places.window[piece % MOST_IN_WINDOW], window_mark(piece, &status) | kept);
    pthread_mutex_lock(&lock);
    bool has_a_slot = kept >= 0 && window->count < MOST_IN_WINDOW;
    if (has_a_slot)
        window->slots[window->count++] =
            (WindowSlot){piece, kept, cost, checksum, ++window->turns, now_ms() + AWAITED_MS};
    else
        ADD(window->used, -cost);
    pthread_mutex_unlock(&lock);
    if (!has_a_slot && kept >= 0) close(kept);
}
