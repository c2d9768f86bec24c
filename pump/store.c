/* Copies on disk: who is working on one, the room that it takes, and its way from a draft to its name.
 *
 * `places` is what the shims read without a lock, so it is set after a copy is whole and cleared
 * before it is unlinked. One thread at a time may make a piece's copy, which its lock ensures. */
#include <pthread.h>
#include <stdio.h>

#include "pump.h"

#define STRIPES 64

static struct {
    pthread_mutex_t lock;
    pthread_cond_t released;
} stripes[STRIPES] = {[0 ... STRIPES - 1] = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER}};

static uid_t owner;

__attribute__((constructor)) static void learn_owner(void) { owner = geteuid(); }

EXPORT bool try_lock_piece(Store *store, uint32_t piece) {
    return !__atomic_exchange_n(&store->locked[piece], true, __ATOMIC_ACQUIRE);
}

EXPORT void lock_piece(Store *store, uint32_t piece) {
    pthread_mutex_lock(&stripes[piece % STRIPES].lock);
    while (!try_lock_piece(store, piece)) pthread_cond_wait(&stripes[piece % STRIPES].released, &stripes[piece % STRIPES].lock);
    pthread_mutex_unlock(&stripes[piece % STRIPES].lock);
}

EXPORT void unlock_piece(Store *store, uint32_t piece) {
    pthread_mutex_lock(&stripes[piece % STRIPES].lock);
    STORE(store->locked[piece], false);
    pthread_cond_broadcast(&stripes[piece % STRIPES].released);
    pthread_mutex_unlock(&stripes[piece % STRIPES].lock);
}

EXPORT bool take_room(Shelving *shelf, int64_t cost, int64_t limit) {
    for (int64_t used = LOAD(shelf->used); used + cost <= limit;)
        if (__atomic_compare_exchange_n(&shelf->used, &used, used + cost, false, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE)) return true;
    return false;
}

EXPORT void return_room(Shelving *shelf, int64_t cost) { ADD(shelf->used, -cost); }

EXPORT int64_t cost_of_copy(const View *view, uint32_t piece) {
    uint64_t size = piece_size(view, piece);
    return (size + DISK_BLOCK - 1) / DISK_BLOCK * DISK_BLOCK + (size < SMALL_FILE ? BOOKKEEPING : 0);
}

/* Both are relative to the slot. */
typedef struct {
    char copy[COPY_NAME_SIZE], draft[COPY_NAME_SIZE + sizeof ".part"];
} Names;

static Names names_of(const Store *store, uint32_t piece) {
    char absolute[COPY_NAME_SIZE];
    Names names;
    spell_copy(absolute, copy_name(store->view, piece));
    strcpy(stpcpy(names.draft, strcpy(names.copy, absolute + 1)), ".part");
    return names;
}

/* Returns a descriptor, or -1. */
EXPORT int begin_draft(Store *store, uint32_t piece, int tier) {
    return openat(LOAD(store->shelves[tier]->directory), names_of(store, piece).draft, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
}

/* Closes the descriptor, unless it is negative. Keeps errno. */
EXPORT void discard_draft(Store *store, uint32_t piece, int tier, int fd) {
    int error = errno;
    if (fd >= 0) close(fd);
    unlinkat(LOAD(store->shelves[tier]->directory), names_of(store, piece).draft, 0);
    errno = error;
}

EXPORT void record_copy(Store *store, uint32_t piece, uint64_t checksum, uint8_t place) {
    int ledger = LOAD(store->shelves[(place & ~PLACE_UNVERIFIED) - 1]->ledger);
    if (ledger >= 0 && !(entry_of(store->view, piece)->flags & FLAG_FRESH)) {
        Record record;
        make_record(store->view, piece, checksum, &record);
        if (write(ledger, &record, sizeof record) < 0) {} /* it is only the next job that will miss this copy */
    }
    store->view->checksums[piece] = checksum;
    __atomic_store_n(&store->view->places[piece], place, __ATOMIC_SEQ_CST);
}

/* Closes the descriptor, and leaves no draft either way. Returns 0 or -1. */
EXPORT int publish_draft(Store *store, uint32_t piece, int tier, int fd, uint64_t checksum) {
    if (seal_copy(store->view, piece, fd) < 0) return discard_draft(store, piece, tier, fd), -1;
    int directory = LOAD(store->shelves[tier]->directory);
    Names names = names_of(store, piece);
    if (close(fd) < 0 || renameat(directory, names.draft, directory, names.copy) < 0)
        return discard_draft(store, piece, tier, -1), -1;
    record_copy(store, piece, checksum, tier + 1);
    return 0;
}

/* Returns whether the copy is still there. */
EXPORT bool mark_verified(Store *store, uint32_t piece) {
    return __atomic_and_fetch(&store->view->places[piece], (uint8_t)~PLACE_UNVERIFIED, __ATOMIC_SEQ_CST);
}

/* Returns whether there was one. */
EXPORT bool delete_copy(Store *store, uint32_t piece) {
    uint8_t place = __atomic_exchange_n(&store->view->places[piece], 0, __ATOMIC_SEQ_CST) & ~PLACE_UNVERIFIED;
    if (!place) return false;
    Shelving *shelf = store->shelves[place - 1];
    unlinkat(LOAD(shelf->directory), names_of(store, piece).copy, 0);
    return_room(shelf, cost_of_copy(store->view, piece));
    return true;
}

/* Returns a descriptor of the piece's copy on disk, verified or not, or -1. */
EXPORT int open_any_copy(const View *view, uint32_t piece) {
    uint8_t place = LOAD(view->places[piece]) & ~PLACE_UNVERIFIED;
    errno = ENOENT;
    if (!place) return -1;
    /* By the shims' own path: a copy that they cannot reach is lost. */
    char path[PATH_SIZE + COPY_NAME_SIZE];
    spell_copy(stpcpy(path, view->session->tiers[place - 1]), copy_name(view, piece));
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    struct stat status;
    if (fd < 0 || (fstat(fd, &status) == 0 && is_intact_copy(view, piece, &status, owner))) return fd;
    close(fd);
    errno = EBADMSG;
    return -1;
}
