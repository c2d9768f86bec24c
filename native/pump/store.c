/* Copies on disk: who is working on one, the space that it takes, and its way from a draft to a copy.
 *
 * `copy_tiers` is what the shims read without a lock, so it is set after a copy is whole and cleared
 * before it is unlinked. One thread at a time may make a piece's copy, which its lock ensures. */
#include <stdio.h>

#include "pump.h"

#define STRIPES 64

static struct {
    pthread_mutex_t lock;
    pthread_cond_t released;
} stripes[STRIPES] = {[0 ... STRIPES - 1] = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER}};

static uid_t owner;

__attribute__((constructor)) static void learn_owner(void) { owner = geteuid(); }

QUICK bool try_lock_piece(Store *store, uint32_t piece) {
    return !__atomic_exchange_n(&store->locked[piece], true, __ATOMIC_ACQUIRE);
}

BLOCKING void lock_piece(Store *store, uint32_t piece) {
    pthread_mutex_lock(&stripes[piece % STRIPES].lock);
    while (!try_lock_piece(store, piece))
        pthread_cond_wait(&stripes[piece % STRIPES].released, &stripes[piece % STRIPES].lock);
    pthread_mutex_unlock(&stripes[piece % STRIPES].lock);
}

QUICK void unlock_piece(Store *store, uint32_t piece) {
    pthread_mutex_lock(&stripes[piece % STRIPES].lock);
    STORE(store->locked[piece], false);
    pthread_cond_broadcast(&stripes[piece % STRIPES].released);
    pthread_mutex_unlock(&stripes[piece % STRIPES].lock);
}

QUICK bool take_space(TierState *state, int64_t cost, int64_t limit) {
    for (int64_t used = LOAD(state->used); used + cost <= limit;)
        if (__atomic_compare_exchange_n(&state->used, &used, used + cost, false, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE))
            return true;
    return false;
}

QUICK void return_space(TierState *state, int64_t cost) { ADD(state->used, -cost); }

QUICK int64_t cost_of_copy(const View *view, uint32_t piece) {
    uint64_t size = piece_size(view, piece);
    return (size + DISK_BLOCK - 1) / DISK_BLOCK * DISK_BLOCK + (size < SMALL_FILE ? BOOKKEEPING : 0);
}

BLOCKING int64_t cost_of_copies(const View *view, const uint32_t pieces[], size_t piece_count) {
    int64_t total = 0;
    for (size_t i = 0; i < piece_count; i++) total += cost_of_copy(view, pieces[i]);
    return total;
}

/* A copy's name and its draft's. Both are relative to the job's directory in the tier. Nobody takes a file for a copy
 * before it is stamped, so a draft needs a name of its own only if the next job may resume it. A rename costs as much
 * as creating a file. */
typedef struct {
    char copy[COPY_NAME_SIZE], draft[COPY_NAME_SIZE + sizeof ".part"];
} Names;

static Names names_of(const Store *store, uint32_t piece) {
    char absolute[COPY_NAME_SIZE];
    Names names;
    format_copy_name(absolute, copy_name(store->view, piece));
    bool may_be_resumed = entry_of(store->view, piece)->flags & FLAG_HUGE && !part_of(store->view, piece);
    strcpy(stpcpy(names.draft, strcpy(names.copy, absolute + 1)), may_be_resumed ? ".part" : "");
    return names;
}

/* Creates a draft. Returns a descriptor, or -1. */
BLOCKING int begin_draft(Store *store, uint32_t piece, int tier) {
    int directory = LOAD(store->tiers[tier]->directory), flags = O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC;
    Names names = names_of(store, piece);
    int fd = openat(directory, names.draft, flags, 0600);
    if (fd >= 0 || errno != EEXIST || unlinkat(directory, names.draft, 0) < 0) return fd;
    return openat(directory, names.draft, flags, 0600); /* an earlier job had begun it as it ended */
}

/* Deletes a draft, and closes the descriptor unless it is negative. Keeps errno. */
BLOCKING void discard_draft(Store *store, uint32_t piece, int tier, int fd) {
    int error = errno;
    if (fd >= 0) close(fd);
    unlinkat(LOAD(store->tiers[tier]->directory), names_of(store, piece).draft, 0);
    errno = error;
}

BLOCKING void record_checksum(Store *store, uint32_t piece, uint64_t checksum, int tier) {
    int ledger = LOAD(store->tiers[tier]->ledger);
    if (ledger >= 0) {
        Record record;
        make_record(store->view, piece, checksum, &record);
        if (write(ledger, &record, sizeof record) < 0) {} /* it is only the next job that will miss this copy */
    }
    STORE(store->view->checksums[piece], checksum);
}

BLOCKING void record_copy(Store *store, uint32_t piece, uint64_t checksum, int tier, bool is_verified) {
    record_checksum(store, piece, checksum, tier);
    __atomic_store_n(&store->view->copy_tiers[piece], (tier + 1) | (is_verified ? 0 : UNVERIFIED), __ATOMIC_SEQ_CST);
}

/* Returns 0, or -1 with ENOENT if it was deleted while it was written. */
static int check_draft(int fd) {
    struct stat status;
    if (fstat(fd, &status) < 0 || status.st_nlink) return 0;
    errno = ENOENT;
    return -1;
}

/* Makes a draft a copy. It closes the descriptor, and leaves no draft either way. Returns 0 or -1. */
BLOCKING int publish_draft(Store *store, uint32_t piece, int tier, int fd, uint64_t checksum) {
    if (check_draft(fd) < 0 || stamp_copy(store->view, piece, fd) < 0) return discard_draft(store, piece, tier, fd), -1;
    int directory = LOAD(store->tiers[tier]->directory);
    Names names = names_of(store, piece);
    if (close(fd) < 0 || (strcmp(names.draft, names.copy) && renameat(directory, names.draft, directory, names.copy)))
        return discard_draft(store, piece, tier, -1), -1;
    record_copy(store, piece, checksum, tier, true);
    return 0;
}

/* Gives each unchanged file that has been entered again its old copy, which keeps its name. The old piece's lock is
 * waited for, so that no two threads write under that name. */
BLOCKING void inherit_copies(Store *store, uint32_t first, uint32_t end) {
    const View *view = store->view;
    for (uint32_t piece = first; piece < end; piece++) {
        uint32_t earlier = view->earlier[view->pieces[piece].entry];
        const Entry *old = &view->entries[earlier];
        if (!is_known_as(old, S_IFREG) || (old->flags | entry_of(view, piece)->flags) & (FLAG_HARD_LINK | FLAG_HUGE) ||
            copy_name(view, old->link).version != copy_name(view, piece).version)
            continue;
        lock_piece(store, old->link);
        uint8_t tier = __atomic_exchange_n(&view->copy_tiers[old->link], 0, __ATOMIC_SEQ_CST), none = 0;
        if (tier) STORE(view->checksums[piece], view->checksums[old->link]);
        if (tier && !__atomic_compare_exchange_n(&view->copy_tiers[piece], &none, tier, false, __ATOMIC_SEQ_CST,
                                                 __ATOMIC_SEQ_CST))
            return_space(store->tiers[(tier & ~UNVERIFIED) - 1], cost_of_copy(view, piece));
        unlock_piece(store, old->link);
    }
}

/* Marks a copy as verified. Returns whether it is still there. */
QUICK bool set_verified(Store *store, uint32_t piece) {
    return __atomic_and_fetch(&store->view->copy_tiers[piece], (uint8_t)~UNVERIFIED, __ATOMIC_SEQ_CST);
}

/* Deletes a piece's copy. Returns whether there was one. */
BLOCKING bool delete_copy(Store *store, uint32_t piece) {
    int tier = (__atomic_exchange_n(&store->view->copy_tiers[piece], 0, __ATOMIC_SEQ_CST) & ~UNVERIFIED) - 1;
    if (tier < 0) return false;
    TierState *state = store->tiers[tier];
    STORE(state->has_deleted, true);
    unlinkat(LOAD(state->directory), names_of(store, piece).copy, 0);
    return_space(state, cost_of_copy(store->view, piece));
    return true;
}

/* Returns a descriptor of the piece's copy on disk, verified or not, or -1. */
BLOCKING int open_any_copy(const View *view, uint32_t piece) {
    int tier = (LOAD(view->copy_tiers[piece]) & ~UNVERIFIED) - 1;
    errno = ENOENT;
    if (tier < 0) return -1;
    /* By the shims' own path: a copy that they cannot reach is lost. */
    char path[PATH_SIZE + COPY_NAME_SIZE];
    format_copy_name(stpcpy(path, view->session->places.tiers[tier]), copy_name(view, piece));
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    struct stat status = {0};
    if (fd < 0) return fd;
    if (fstat(fd, &status) == 0) renew_stamp(view, piece, fd, &status);
    if (is_intact_copy(view, piece, &status, owner)) {
        if (!is_ready(view, piece)) verify_by_seal(view, piece, &status);
        return fd;
    }
    close(fd);
    errno = EBADMSG;
    return -1;
}

QUICK void correct_held_memory(Session *session, int64_t change) { ADD(session->memory.held_in_memory, change); }
