/* Tells the pool of a change before it is made. Marking what then fails to change costs speed
 * only, so the checks here are for calls that programs make expecting them to fail. */
#include <sched.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <sys/wait.h>

#include "shim.h"
#include "virtual/virtual.h"

#define RESTART_MS 3000 /* how long a dead agent may take to come back */

static bool is_told_everywhere(uint32_t id, int mark) {
    if (id == NO_ENTRY) return true;
    if (mark == MARK_ALTERED_EVERYWHERE && shared.entries[id].flags & FLAG_BRIDGE) return true;
    return LOAD(shared.marks[id]) & (mark | MARK_GONE_EVERYWHERE);
}

static bool is_news(const Note *note, const Resolved *found) {
    if (found->entry == NO_ENTRY && note->shared_ino && shared.catalog->has_hard_links) return true;
    if (note->change == CHANGE_ALTER) return !is_told_everywhere(found->entry, MARK_ALTERED_EVERYWHERE);
    return !is_told_everywhere(found->entry, MARK_GONE_EVERYWHERE) ||
           !is_told_everywhere(found->parent, MARK_ALTERED_EVERYWHERE);
}

static bool write_down(const Note *note, const char *path) {
    struct iovec parts[] = {{(void *)note, sizeof *note}, {(void *)path, note->path_size}};
    int fd = open_in_session("notes", O_WRONLY | O_APPEND);
    if (fd < 0) return false;
    bool written = syscall(SYS_writev, fd, parts, 2) == (long)(sizeof *note + note->path_size);
    raw_close(fd);
    return written;
}

typedef struct {
    const Note *note;
    const char *path;
    int status;
} Telling;

static int close_one_and_tell(void *argument) {
    Telling *telling = argument;
    raw_close(0);
    telling->status = tell_agent(telling->note, telling->path);
    return 0;
}

/* A program with no descriptor left can still unlink. As after vfork, a child that shares our memory
 * but not our descriptors does the talking; it signals nobody when it ends. */
static void tell_from_a_child(Telling *telling) {
    const size_t size = 64 << 10;
    uint64_t all = -1, mask;
    char *stack = (char *)syscall(SYS_mmap, NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (stack == MAP_FAILED) return;
    syscall(SYS_rt_sigprocmask, SIG_SETMASK, &all, &mask, sizeof mask);
    int child = clone(close_one_and_tell, stack + size, CLONE_VM | CLONE_VFORK, telling);
    if (child > 0) syscall(SYS_wait4, child, NULL, __WCLONE, NULL);
    syscall(SYS_rt_sigprocmask, SIG_SETMASK, &mask, NULL, sizeof mask);
    syscall(SYS_munmap, stack, size);
}

static bool make_agent_hear(const Note *note, const char *path) {
    for (int64_t deadline = now_ms() + RESTART_MS; LOAD(shared.session->phase) < PHASE_BROKEN; pause_ms(20)) {
        Telling telling = {note, path, tell_agent(note, path)};
        if (telling.status == STATUS_NO_DESCRIPTORS) tell_from_a_child(&telling);
        if (telling.status == STATUS_OK) return true;
        if (now_ms() > deadline) break;
    }
    return false;
}

/* A path, resolved, and what is there now. */
typedef struct {
    char *path;
    Resolved found;
    bool indexed; /* whether `found` comes from the catalog */
} Target;

static bool find_target(int directory, const char *path, int how, Target *target) {
    if (!path || !has_session() || LOAD(shared.session->phase) == PHASE_OVER) return false;
    target->indexed = has_catalog();
    if (!resolve(directory, path, how, target->path, &target->found)) return false;
    if (target->indexed || !root_of(target->path)) return true;
    await_catalog(ROOT_REAL);
    target->indexed = has_catalog();
    return resolve(directory, path, how, target->path, &target->found);
}

/* Spares the rest of the file system our extra stat. */
static bool is_of_no_concern(const Target *target) {
    if (!target->indexed) return !strncmp(target->path, "/proc/", 6) || !strcmp(target->path, "/dev/null");
    return target->found.entry == NO_ENTRY && !shared.catalog->has_hard_links &&
           is_told_everywhere(target->found.parent, MARK_ALTERED_EVERYWHERE);
}

static bool announce(int change, const Target *target, const struct stat *status) {
    bool shared_inode = status && !S_ISDIR(status->st_mode) && status->st_nlink > 1;
    Note note = {change, strlen(target->path) + 1, shared_inode ? status->st_ino : 0};
    if (target->indexed && !is_news(&note, &target->found)) return true;
    /* The other nodes may be serving already, and will not wait for this one's notes. */
    if (!target->indexed && LOAD(shared.session->outsider) && root_of(target->path))
        return fence_everyone(target->path);
    /* The agent leaves this phase before it reads the notes, so none is missed. */
    if (LOAD(shared.session->phase) == PHASE_STARTING && write_down(&note, target->path) &&
        LOAD(shared.session->phase) == PHASE_STARTING)
        return true;
    if (!target->indexed && !has_catalog() && !root_of(target->path)) return true;
    return make_agent_hear(&note, target->path) || fence_everyone(target->path);
}

static bool exists(const Target *target, struct stat *status) {
    return raw_stat(AT_FDCWD, *target->path ? target->path : "/", status, AT_SYMLINK_NOFOLLOW) == 0;
}

static bool note_change(int change, int directory, const char *path, int how) {
    KEEP_ERRNO;
    BUFFER(buffer);
    Target target = {.path = buffer};
    struct stat status;
    if (!find_target(directory, path, how, &target) || is_of_no_concern(&target)) return true;
    return announce(change, &target, exists(&target, &status) ? &status : NULL);
}

/* zarr, LMDB and os.makedirs call mkdir on directories that exist. */
static bool note_creation(int directory, const char *path) {
    KEEP_ERRNO;
    BUFFER(buffer);
    Target target = {.path = buffer};
    struct stat status;
    if (!find_target(directory, path, 0, &target) || is_of_no_concern(&target) || exists(&target, &status)) return true;
    return announce(CHANGE_REPLACE, &target, NULL);
}

static bool looks_like_a_reader(const Target *target, int flags) {
    const char *name = strrchr(target->path, '/');
    return target->found.entry != NO_ENTRY && shared.entries[target->found.entry].flags & FLAG_KNOWN &&
           (flags & (O_ACCMODE | O_TRUNC | O_APPEND)) == O_RDWR && strcmp(name, "/lock.mdb");
}

/* SQLite tries to write first, and reads if it may not. */
static bool is_read_only(const char *path) {
    return getuid() == geteuid() && getgid() == getegid() && syscall(SYS_faccessat, AT_FDCWD, path, W_OK) < 0 &&
           (errno == EROFS || errno == EACCES);
}

static bool note_open_to_write(int directory, const char *path, int flags) {
    KEEP_ERRNO;
    BUFFER(buffer);
    Target target = {.path = buffer};
    struct stat status;
    bool exclusive = (flags & (O_CREAT | O_EXCL)) == (O_CREAT | O_EXCL);
    int how = exclusive || flags & O_NOFOLLOW ? 0 : FOLLOW;
    if (!path || !*path || !find_target(directory, path, how, &target) || is_of_no_concern(&target)) return true;
    if (!exists(&target, &status)) return !(flags & O_CREAT) || announce(CHANGE_REPLACE, &target, NULL);
    if (exclusive || !S_ISREG(status.st_mode) || (flags & O_ACCMODE && is_read_only(target.path))) return true;
    if (looks_like_a_reader(&target, flags)) count_bypass(BYPASS_OPENED_FOR_WRITING, target.path);
    return announce(CHANGE_ALTER, &target, &status);
}

/* A change that some node might miss is refused. */
static bool or_refuse(bool is_known) {
    if (!is_known) errno = EIO;
    return is_known;
}

bool before_change(int change, int directory, const char *path, int how) {
    if (!may_write(directory, path, how)) return false;
    return or_refuse(note_change(change, directory, path, how));
}

bool before_create(int directory, const char *path) {
    struct stat status;
    int error = errno;
    if (may_write(directory, path, 0)) return or_refuse(note_creation(directory, path));
    /* As on any read-only file system, a name that exists gets EEXIST. */
    bool taken = raw_stat(directory, path, &status, AT_SYMLINK_NOFOLLOW) == 0;
    errno = taken ? error : EROFS;
    return taken;
}

bool before_open_to_write(int directory, const char *path, int flags) {
    if (!may_write(directory, path, FOLLOW)) return false;
    return or_refuse(note_open_to_write(directory, path, flags));
}
