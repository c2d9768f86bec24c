/* Follows the mappings that may have to move: a huge file's source, until it has a whole copy; and any copy, which
 * goes back to its source if that changes.
 *
 * With a source, a page of an *interest file* is mapped too. The kernel then tells the agent whether any process still
 * wants the copy, through fork, exec and death. The addresses kept here serve only to forget a mapping early: moving.c
 * asks the kernel what is really mapped, so threads may race on them. */
#include <signal.h>
#include <sys/mman.h>

#include "copies.h"
#include "descriptors.h"
#include "lookup.h"
#include "mappings.h"
#include "session.h"

#define MOST_FOLLOWED 4096
#define LOOK_MS 100
#define MOST_TRIES 8

typedef struct {
    bool is_taken, is_a_copy;
    uint8_t tries;
    uint32_t entry;
    uint64_t device, ino;
    char *start, *end;
    size_t left; /* of its bytes, since there may be holes */
    Watch watch;
    char *interest; /* or MAP_FAILED for none; set last, and taken first */
    bool is_to_be_locked;
} Followed;

static Followed table[MOST_FOLLOWED];
static uint32_t rows; /* This many have ever been taken. */
int followed_mappings;

#define EACH_FOLLOWED(each)                                         \
    for (Followed *each = table; each < table + LOAD(rows); each++) \
        if (LOAD(each->interest))

static void forget(Followed *followed) {
    char *interest = __atomic_exchange_n(&followed->interest, NULL, __ATOMIC_ACQ_REL);
    if (!interest) return;
    if (interest != MAP_FAILED) syscall(SYS_munmap, interest, 1);
    ADD(followed_mappings, -1);
    __atomic_clear(&followed->is_taken, __ATOMIC_RELEASE);
}

static Followed *take_row(void *start, size_t size, int fd, uint32_t id) {
    struct stat status;
    if (start == MAP_FAILED || !id || raw_fstat(fd, &status) < 0) return NULL;
    for (int row = 0; row < MOST_FOLLOWED; row++) {
        Followed *followed = &table[row];
        if (LOAD(followed->is_taken) || __atomic_test_and_set(&followed->is_taken, __ATOMIC_ACQUIRE)) continue;
        raise_to(&rows, row + 1);
        followed->entry = id, followed->device = status.st_dev, followed->ino = status.st_ino, followed->tries = 0;
        followed->is_to_be_locked = false;
        followed->start = start, followed->end = (char *)start + size, followed->left = size;
        followed->is_a_copy = is_a_copys(status.st_mode), followed->watch = start_watching(id);
        return followed;
    }
    return NULL;
}

void follow_mapping(void *start, size_t size, int fd, int interest) {
    KEEP_ERRNO;
    Followed *followed = take_row(start, size, fd, streams[fd].entry);
    char *page = followed ? (char *)syscall(SYS_mmap, NULL, 1, PROT_NONE, MAP_SHARED, interest, 0) : MAP_FAILED;
    if (page != MAP_FAILED)
        ADD(followed_mappings, 1), STORE(followed->interest, page);
    else if (followed)
        __atomic_clear(&followed->is_taken, __ATOMIC_RELEASE);
    raw_close(interest);
}

void follow_mapped_copy(void *start, size_t size, int copy, uint32_t id) {
    KEEP_ERRNO;
    Followed *followed = has_fallback(id) ? take_row(start, size, copy, id) : NULL;
    if (followed) ADD(followed_mappings, 1), STORE(followed->interest, MAP_FAILED);
}

bool stop_following(void *start) {
    KEEP_ERRNO;
    EACH_FOLLOWED(each)
    if (each->start == start) return forget(each), true;
    return false;
}

void after_unmapping(void *address, size_t size) {
    if (!LOAD(followed_mappings)) return;
    KEEP_ERRNO;
    char *start = address, *end = start + size + -size % getpagesize();
    EACH_FOLLOWED(each) {
        char *from = start > each->start ? start : each->start, *to = SMALLER(end, each->end);
        if (from < to) each->left -= SMALLER(each->left, (size_t)(to - from));
        if (start <= each->start && each->start < end) each->start = end;
        if (start < each->end && each->end <= end) each->end = start;
        /* It may lie in a hole that the program took for its own. */
        char *interest = LOAD(each->interest);
        if (start <= interest && interest < end)
            __atomic_compare_exchange_n(&each->interest, &interest, MAP_FAILED, false, __ATOMIC_ACQ_REL,
                                        __ATOMIC_ACQUIRE);
        if (each->start >= each->end || !each->left) forget(each);
    }
}

void after_remapping(void *start, size_t size, void *new_start, size_t new_size) {
    EACH_FOLLOWED(each)
    if (each->start == start && each->end <= (char *)start + size + -size % getpagesize())
        each->start = new_start, each->end = (char *)new_start + new_size, each->left = new_size;
}

/* Returns the source if a mapped copy must go back to it, or -1. A process may map thousands of files, so those that
 * nobody doubts are left to the sweep. */
static int open_changed_source(Followed *followed) {
    uint32_t id = followed->entry;
    if (followed->is_to_be_locked) return open_same_source(id, 0);
    if (!followed->tries && !is_due_a_look(&followed->watch)) return -1;
    followed->watch = start_watching(id);
    struct stat status;
    if (!is_in_doubt(id)) return count_hit(id), -1;
    if (!stat_source(id, &status) || was_locked(hash_inode(status.st_ino))) return -1;
    /* A file with a doubt of its own may be about to change through another mapping, which no call would show. */
    return followed->watch.looks_always || !matches_source(id, &status) ? open_same_source(id, 0) : -1;
}

/* Returns a descriptor of what should be mapped instead, or -1. */
static int open_replacement(Followed *followed) {
    if (followed->is_a_copy) return open_changed_source(followed);
    uint32_t id = followed->entry, piece = whole_piece(&shared.entries[id]);
    if (!may_be_copied(&shared, id)) return forget(followed), -1;
    if (!is_ready(&shared, piece)) return -1;
    struct stat status;
    if (!is_trusted(id) && !(stat_source(id, &status) && matches_source(id, &status))) return forget(followed), -1;
    return open_ready_copy(piece, O_CLOEXEC);
}

static bool is_moved_by(const Followed *followed, const Move *move) {
    return followed->device == move->device && followed->ino == move->ino;
}

static int choose_moves(Move *moves) {
    int count = 0;
    EACH_FOLLOWED(each) {
        bool is_new = count < MOST_MOVES;
        for (int i = 0; is_new && i < count; i++) is_new = !is_moved_by(each, &moves[i]);
        int fd = is_new ? open_replacement(each) : -1;
        if (fd >= 0) moves[count++] = (Move){each->entry, each->device, each->ino, fd, false};
    }
    return count;
}

/* Follows a mapping on after it has moved to a copy, without its interest file. An open FILE has nothing to move. */
static void after_move(Followed *followed, const Move *move) {
    struct stat status;
    if (move->is_left && ++followed->tries < MOST_TRIES) return;
    if (move->is_left || followed->is_a_copy || followed->left == 1 || raw_fstat(move->fd, &status) < 0)
        return forget(followed);
    char *interest = LOAD(followed->interest);
    followed->is_a_copy = true, followed->device = status.st_dev, followed->ino = status.st_ino, followed->tries = 0;
    if (interest && interest != MAP_FAILED &&
        __atomic_compare_exchange_n(&followed->interest, &interest, MAP_FAILED, false, __ATOMIC_ACQ_REL,
                                    __ATOMIC_ACQUIRE))
        syscall(SYS_munmap, interest, 1);
}

static void move_what_is_due(void) {
    static Move moves[MOST_MOVES]; /* one thread moves at a time */
    int count = choose_moves(moves);
    if (count) move_mappings(moves, count);
    for (const Move *move = moves; move < moves + count; move++) {
        EACH_FOLLOWED(each)
        if (is_moved_by(each, move)) after_move(each, move);
        raw_close(move->fd);
    }
}

void look_at_mappings(void) {
    static int64_t next_look;
    static uint32_t doubts_seen;
    int64_t began = now_ms();
    uint32_t doubts = LOAD(shared.session->trust.doubt_count);
    if (began < LOAD(next_look) && doubts == LOAD(doubts_seen)) return;
    KEEP_ERRNO;
    STORE(next_look, began + LOOK_MS);
    uint64_t all = -1, mask;
    syscall(SYS_rt_sigprocmask, SIG_SETMASK, &all, &mask, sizeof mask);
    if (begin_moving()) {
        move_what_is_due();
        end_moving();
        STORE(doubts_seen, doubts);
        STORE(next_look, began + LOOK_MS + 20 * (now_ms() - began)); /* a large process is slow to list */
    } else {
        STORE(next_look, began + 1);
    }
    syscall(SYS_rt_sigprocmask, SIG_SETMASK, &mask, NULL, sizeof mask);
}

/* Moves a copy's mappings to the source now, since under a POSIX lock we could not open and close that. */
void map_source_before_locking(uint64_t ino) {
    EACH_FOLLOWED(each)
    if (each->is_a_copy && shared.entries[each->entry].ino == ino && !was_locked(hash_inode(ino)))
        each->is_to_be_locked = true, ADD(shared.session->trust.doubt_count, 1); /* This makes a look due. */
    attend_to_mappings();
    EACH_FOLLOWED(each) each->is_to_be_locked = false;
}
