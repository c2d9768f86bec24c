/* A copy never changes, but the file that a program has opened may: it is appended to, or written in place. So the
 * source is looked at whenever a doubt has been raised, once a second, and when a reader comes to the end. If it has
 * changed, the descriptor goes back to it.
 *
 * We do not see `close`: a row of the table is believed only after the descriptor has been checked. */
#include "copies.h"
#include "descriptors.h"
#include "lookup.h"
#include "session.h"

#define READS_A_CHECK 16 /* A descriptor is checked again after this many reads. */

static uint32_t end_of_held;

void hold(int fd, uint32_t id) {
    if ((unsigned)fd >= MAX_FD) return;
    raise_to(&end_of_held, fd + 1);
    streams[fd].entry = 0;
    held[fd] = (Held){has_fallback(id) ? id : 0, .watch = start_watching(id)};
}

/* Notes a copy that is opened by its own name, as by `cp -r $TMPDIR`, which must find it to be a plain file. */
void note_if_a_copys_own_name(int fd, const char *path) {
    const char *name = last_name(path);
    struct stat status;
    KEEP_ERRNO;
    if (strspn(name, "0123456789abcdef") == 32 && !name[32] && (unsigned)fd < MAX_FD && raw_fstat(fd, &status) == 0 &&
        is_a_copys(status.st_mode))
        held[fd] = (Held){.is_by_own_name = true, .copy_ino = status.st_ino};
}

/* Swaps a file's copies for the source before a rename, after which the entry's path would not find that. */
void give_back_sources_of(const struct stat *file) {
    for (uint32_t fd = 0; fd < LOAD(end_of_held); fd++)
        if (may_be_held(fd) && shared.entries[held[fd].entry].ino == file->st_ino && !held[fd].is_shared)
            give_back_source(fd);
}

void give_back_source_with_twin(int fd) {
    int twin = held[fd].twin;
    if (held[fd].is_shared && may_be_held(twin) && held[twin].entry == held[fd].entry) give_back_source(twin);
    give_back_source(fd);
}

/* Returns the entry of a copy's descriptor. Its inode is noted only now, which spares a hit the call. */
uint32_t entry_held_by(int fd, const struct stat *copy) {
    if (!is_a_copys(copy->st_mode)) {
        if (may_be_held(fd)) held[fd].entry = 0;
        return NO_ENTRY;
    }
    if ((unsigned)fd < MAX_FD && !held[fd].entry && held[fd].copy_ino == copy->st_ino && held[fd].is_by_own_name)
        return NO_ENTRY;
    if (may_be_held(fd)) {
        const Entry *entry = &shared.entries[held[fd].entry];
        if (!held[fd].copy_ino && is_stamped(copy, entry->hash, entry->size, cache_owner))
            held[fd].copy_ino = copy->st_ino;
        if (held[fd].copy_ino == copy->st_ino && (uint64_t)copy->st_size == entry->size) return held[fd].entry;
    }
    uint32_t id = version_of_copy(fd, copy);
    if (id != NO_ENTRY && (unsigned)fd < MAX_FD && has_fallback(id))
        held[fd] = (Held){id, true, .copy_ino = copy->st_ino}; /* it was inherited, or duplicated unseen */
    return id;
}

/* Counts a read. The number may have been reused, so it is checked at the file's first read, and at times after. */
void count_held_read(int fd, uint64_t bytes) {
    uint32_t id = held[fd].entry;
    if (shared.entries[id].size < SMALL_FILE) return;
    struct stat status;
    KEEP_ERRNO;
    bool is_due = !(LOAD(shared.uses[id]) & USE_READ) || held[fd].reads++ % READS_A_CHECK == READS_A_CHECK - 1;
    if (!is_due || (raw_fstat(fd, &status) == 0 && entry_held_by(fd, &status) == id)) count_as_surely_read(id, bytes);
}

static uint32_t entry_of_descriptor(int fd) {
    struct stat status;
    if (raw_fstat(fd, &status) < 0) status.st_mode = 0;
    uint32_t id = has_session() ? entry_held_by(fd, &status) : NO_ENTRY;
    return id != NO_ENTRY && has_fallback(id) ? id : NO_ENTRY;
}

static bool swap_for_source(int fd, uint32_t id) {
    int source = open_same_source(id, syscall(SYS_fcntl, fd, F_GETFL) & (O_NONBLOCK | O_APPEND));
    if (source < 0) return false;
    syscall(SYS_lseek, source, syscall(SYS_lseek, fd, 0, SEEK_CUR), SEEK_SET);
    /* Closing the spare descriptor would drop this process's locks on the file, so then it stays open. */
    if (was_locked(hash_inode(shared.entries[id].ino)))
        syscall(SYS_dup3, source, fd, syscall(SYS_fcntl, fd, F_GETFD) & FD_CLOEXEC ? O_CLOEXEC : 0);
    else
        put_in_place_of(fd, source);
    if (may_be_held(fd)) held[fd].entry = 0;
    return true;
}

bool give_back_source(int fd) {
    KEEP_ERRNO;
    uint32_t id = entry_of_descriptor(fd);
    if (id == NO_ENTRY || !swap_for_source(fd, id)) return false;
    struct stat status;
    if (raw_fstat(fd, &status) == 0 && matches_source(id, &status)) start_streaming(fd, id);
    return true;
}

/* Returns whether the source is still that file, and no longer what the copy is of. */
static bool has_changed_in_place(uint32_t id, struct stat *status) {
    const Entry *entry = &shared.entries[id];
    return stat_source(id, status) && !compare_answer(&(Found){CHECKED, id, entry->parent, 0, entry->hash}, status);
}

static bool keeps_its_offset(int fd, uint32_t id) {
    return may_be_held(fd) && held[fd].is_shared && !was_locked(hash_inode(shared.entries[id].ino));
}

/* Returns NO_COPY if `fd` itself is to be read, which may be the source by now. A descriptor whose offset is shared
 * stays the copy's; for that, this returns one of the source, to read from and close. */
int follow_source(int fd, bool is_at_end) {
    Watch *watch = &held[fd].watch;
    bool is_due = is_due_a_look(watch);
    if (!is_due && !is_at_end) return NO_COPY;
    KEEP_ERRNO;
    uint32_t id = held[fd].entry;
    /* A reader that comes back to the end of a bulk file is waiting for more. */
    bool has_waited =
        is_at_end && now_ms() - watch->at >= RECHECK_MS && !is_promised(&shared, shared.entries[id].parent);
    if (!id || (!has_waited && is_trusted(id))) {
        if (id && is_due) count_hit(id), watch->doubt_count = LOAD(shared.session->trust.doubt_count);
        return NO_COPY;
    }
    if ((id = entry_of_descriptor(fd)) == NO_ENTRY) return NO_COPY;
    *watch = start_watching(id);
    if (!has_changed_in_place(id, &(struct stat){0})) return NO_COPY;
    if (!keeps_its_offset(fd, id)) return swap_for_source(fd, id), NO_COPY;
    watch->looks_always = true;
    int source = open_same_source(id, 0);
    return source < 0 ? NO_COPY : source;
}

void catch_up_with_source(int fd) {
    KEEP_ERRNO;
    int source = may_be_held(fd) ? follow_source(fd, true) : NO_COPY;
    if (source >= 0) raw_close(source), give_back_source(fd);
}

bool describe_source(int fd, uint32_t id, struct stat *status) {
    KEEP_ERRNO;
    if (!has_fallback(id) || (is_trusted(id) && (count_hit(id), true))) return false;
    struct stat now;
    if (!stat_source(id, &now)) return false;
    const Entry *entry = &shared.entries[id];
    if (!compare_answer(&(Found){CHECKED, id, entry->parent, 0, entry->hash}, &now) && may_be_held(fd)) {
        held[fd].watch.looks_always = true;
        if (!keeps_its_offset(fd, id)) swap_for_source(fd, id);
    }
    return *status = now, true;
}

/* Follows a copy on standard input: after `program < file`, it is the shell that has opened the file. */
__attribute__((constructor)) static void hold_standard_input(void) {
    KEEP_ERRNO;
    if (has_session()) entry_of_descriptor(STDIN_FILENO);
}
