/* Follows the mappings of huge files that have no whole copy yet, and has them moved once they do.
 *
 * For each, a page of a *token* is mapped too. The kernel then tells the agent whether any process still wants the
 * copy, through fork, exec and death. The addresses kept here serve only to drop the token early: moving.c asks the
 * kernel what is really mapped, so threads may race on them. */
#include <signal.h>
#include <sys/mman.h>

#include "shim.h"

#define MOST_FOLLOWED 1024
#define LOOK_MS 100
#define MOST_TRIES 8

typedef struct {
    bool is_taken;
    uint8_t tries;
    uint32_t entry;
    uint64_t device, ino;
    char *start, *end;
    size_t left; /* of its bytes, since there may be holes */
    char *token; /* set last, and taken first */
} Followed;

static Followed table[MOST_FOLLOWED];
static uint32_t rows; /* that have ever been taken */
int followed_mappings;

#define EACH_FOLLOWED(each)                                         \
    for (Followed *each = table; each < table + LOAD(rows); each++) \
        if (LOAD(each->token))

static void forget(Followed *followed) {
    char *token = __atomic_exchange_n(&followed->token, NULL, __ATOMIC_ACQ_REL);
    if (!token) return;
    if (token != MAP_FAILED) syscall(SYS_munmap, token, 1);
    ADD(followed_mappings, -1);
    __atomic_clear(&followed->is_taken, __ATOMIC_RELEASE);
}

void follow_mapping(void *start, size_t size, int fd, int token) {
    KEEP_ERRNO;
    Stream stream = streams[fd];
    struct stat status;
    uint64_t device = raw_fstat(fd, &status) == 0 ? status.st_dev : 0;
    for (int row = 0; row < MOST_FOLLOWED && start != MAP_FAILED && stream.entry && stream.entry != NO_ENTRY; row++) {
        Followed *followed = &table[row];
        if (__atomic_test_and_set(&followed->is_taken, __ATOMIC_ACQUIRE)) continue;
        raise_to(&rows, row + 1);
        followed->entry = stream.entry, followed->device = device, followed->ino = stream.ino, followed->tries = 0;
        followed->start = start, followed->end = (char *)start + size, followed->left = size;
        char *page = (char *)syscall(SYS_mmap, NULL, 1, PROT_NONE, MAP_SHARED, token, 0);
        if (page == MAP_FAILED)
            __atomic_clear(&followed->is_taken, __ATOMIC_RELEASE);
        else
            ADD(followed_mappings, 1), STORE(followed->token, page);
        break;
    }
    raw_close(token);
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
        char *token = LOAD(each->token);
        if (start <= token && token < end)
            __atomic_compare_exchange_n(&each->token, &token, MAP_FAILED, false, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE);
        if (each->start >= each->end || !each->left) forget(each);
    }
}

void after_remapping(void *start, size_t size, void *new_start, size_t new_size) {
    EACH_FOLLOWED(each)
    if (each->start == start && each->end <= (char *)start + size + -size % getpagesize())
        each->start = new_start, each->end = (char *)new_start + new_size, each->left = new_size;
}

static int choose_moves(Move *moves) {
    int count = 0;
    EACH_FOLLOWED(each) {
        if (!is_as_catalogued(each->entry)) forget(each);
        bool is_due = is_as_catalogued(each->entry) && is_ready(&shared, whole_piece(&shared.entries[each->entry]));
        for (int i = 0; is_due && i < count; i++) is_due = moves[i].entry != each->entry;
        if (is_due && count < MOST_MOVES) moves[count++] = (Move){each->entry, each->device, each->ino, false};
    }
    return count;
}

static void move_what_is_ready(void) {
    static Move moves[MOST_MOVES]; /* one thread moves at a time */
    int count = choose_moves(moves);
    if (count) move_mappings(moves, count);
    for (int i = 0; i < count; i++) EACH_FOLLOWED(each)
    if (each->entry == moves[i].entry && (!moves[i].is_left || ++each->tries == MOST_TRIES)) forget(each);
}

void look_for_ready_copies(void) {
    static int64_t next_look;
    int64_t began = now_ms();
    if (began < LOAD(next_look)) return;
    KEEP_ERRNO;
    STORE(next_look, began + LOOK_MS);
    if (!is_serving()) return;
    uint64_t all = -1, mask;
    syscall(SYS_rt_sigprocmask, SIG_SETMASK, &all, &mask, sizeof mask);
    if (begin_moving()) {
        move_what_is_ready();
        end_moving();
        STORE(next_look, began + LOOK_MS + 20 * (now_ms() - began)); /* a large process is slow to list */
    } else {
        STORE(next_look, began + 1);
    }
    syscall(SYS_rt_sigprocmask, SIG_SETMASK, &mask, NULL, sizeof mask);
}
