/* Tells the pool of a change before it is made: the shim's half of src/milkweed/coherence/protocol.py.
 *
 * Invariants that an edit must keep:
 * - A call that may change an entry goes ahead only once no node can serve that entry.
 * - Python's bytecode is the one exception.
 * - An entry is in question if either the path or an inode leads to it (targets.c).
 * - Marking what then fails to change costs speed only. So calls are checked only for the failures that
 *   programs expect. */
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

static bool is_name_told_everywhere(uint32_t id, uint32_t parent) {
    return is_told_everywhere(id, MARK_GONE_EVERYWHERE) && is_told_everywhere(parent, MARK_ALTERED_EVERYWHERE);
}

/* Whether `marks_for`, in src/milkweed/coherence/protocol.py, could give a mark that some node lacks. */
static bool is_news(const Note *note, const char *path, const Resolved *found) {
    bool alters = note->change == CHANGE_ALTER;
    if (alters ? !is_told_everywhere(found->entry, MARK_ALTERED_EVERYWHERE)
               : !is_name_told_everywhere(found->entry, found->parent))
        return true;
    uint32_t ids[MOST_NAMES];
    for (int i = find_inode(&shared, &note->file, false, ids); i--;) {
        bool goes = !alters && S_ISDIR(shared.entries[ids[i]].mode);
        if (!is_told_everywhere(ids[i], goes ? MARK_GONE_EVERYWHERE : MARK_ALTERED_EVERYWHERE)) return true;
    }
    const char *name = last_name(path);
    for (int i = find_inode(&shared, &note->directory, true, ids); i--;)
        if (!is_name_told_everywhere(find_child(&shared, ids[i], name, strlen(name)), ids[i])) return true;
    return false;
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

static bool does_anybody_listen(const Target *target) {
    return target->given && target->path && has_session() && LOAD(shared.session->phase) != PHASE_OVER;
}

/* Python checks bytecode against its source, so other nodes lose nothing by not hearing of it. And a listing looks
 * for itself whether its directory has changed. */
static bool note_if_bytecode(const Target *target) {
    if (!target->indexed || !is_in_a_bytecode_cache(target->path) || !root_of(target->path)) return false;
    if (target->exists && !S_ISREG(target->status.st_mode)) return false;
    uint32_t id = target->found.entry;
    if (id != NO_ENTRY) {
        __atomic_fetch_or(&shared.marks[id], MARK_GONE, __ATOMIC_RELEASE);
        __atomic_fetch_or(&shared.marks[owner_of(id)], MARK_ALTERED, __ATOMIC_RELEASE);
    }
    if (!LOAD(shared.session->has_new_bytecode)) {
        char *slash = strrchr(target->path, '/');
        *slash = '\0';
        if (syscall(SYS_faccessat, AT_FDCWD, target->path, W_OK) == 0) STORE(shared.session->has_new_bytecode, true);
        *slash = '/';
    }
    return true;
}

static bool announce(int change, const Target *target) {
    if (note_if_bytecode(target)) return true;
    Note note = {.change = change};
    if (target->exists) note.file = inode_of(&target->status);
    if (change != CHANGE_ALTER) note.directory = target->parent_inode;
    note.path_size = strlen(target->path) + 1;
    if (target->indexed ? !is_news(&note, target->path, &target->found) : !strncmp(target->path, "/proc/", 6))
        return true;
    if (LOAD(shared.session->phase) == PHASE_STARTING && root_of(target->path) && !hold_everyone_back())
        return fence_everyone(target->path);
    /* The agent leaves this phase before it reads the notes, so none is missed. */
    if (LOAD(shared.session->phase) == PHASE_STARTING && write_down(&note, target->path) &&
        LOAD(shared.session->phase) == PHASE_STARTING)
        return true;
    if (!target->indexed && !has_catalog() && !root_of(target->path)) return true;
    return make_agent_hear(&note, target->path) || fence_everyone(target->path);
}

/* zarr, LMDB and os.makedirs call mkdir on directories that exist, hence `only_if_absent`. */
static bool note_change(int change, int directory, const char *path, int how, bool only_if_absent) {
    KEEP_ERRNO;
    BUFFER(buffer);
    Target target = {.directory = directory, .given = path, .path = buffer};
    if (!does_anybody_listen(&target)) return true;
    look_at(&target, how);
    if (only_if_absent && target.exists) return true;
    find_in_catalog(&target);
    return announce(change, &target);
}

static bool looks_like_a_reader(const Target *target, int flags) {
    return target->found.entry != NO_ENTRY && shared.entries[target->found.entry].flags & FLAG_KNOWN &&
           (flags & (O_ACCMODE | O_TRUNC | O_APPEND)) == O_RDWR && target->status.st_size;
}

/* SQLite tries to write first, and reads if it may not. */
static bool is_read_only(const Target *target) {
    return !(own_rights() & REAL_IDS_DIFFER) && syscall(SYS_faccessat, target->directory, target->given, W_OK) < 0 &&
           (errno == EROFS || errno == EACCES);
}

static bool is_exclusive(int flags) { return (flags & (O_CREAT | O_EXCL)) == (O_CREAT | O_EXCL); }

static bool note_open_to_write(Target *target, int flags) {
    KEEP_ERRNO;
    if (!does_anybody_listen(target)) return true;
    if (target->exists ? is_exclusive(flags) || !S_ISREG(target->status.st_mode) : !(flags & O_CREAT)) return true;
    find_in_catalog(target);
    if (!target->exists) return announce(CHANGE_REPLACE, target);
    Note note = {.change = CHANGE_ALTER, .file = inode_of(&target->status)};
    bool is_elsewhere =
        target->indexed && target->found.entry == NO_ENTRY && !is_news(&note, target->path, &target->found);
    if (is_elsewhere || (flags & O_ACCMODE && is_read_only(target))) return true;
    if (looks_like_a_reader(target, flags))
        count_bypass(BYPASS_OPENED_FOR_WRITING, target->path, target->status.st_size);
    return announce(CHANGE_ALTER, target);
}

/* A change that some node might miss is refused. */
static bool or_refuse(bool is_known) {
    if (!is_known) errno = EIO;
    return is_known;
}

static void await_a_listener(int directory, const char *path, int how, bool only_if_absent) {
    const char *lines = path ? awaited_listener() : NULL;
    if (!lines) return;
    KEEP_ERRNO;
    if (only_if_absent && raw_stat(directory, path, &(struct stat){0}, AT_SYMLINK_NOFOLLOW) == 0) return;
    if (is_in_an_awaited_root(lines, directory, path, how)) await_session_to_change(lines);
}

bool before_change(int change, int directory, const char *path, int how) {
    await_a_listener(directory, path, how, false);
    if (!may_write(directory, path, how)) return false;
    return or_refuse(note_change(change, directory, path, how, false));
}

bool before_create(int directory, const char *path) {
    struct stat status;
    int error = errno;
    await_a_listener(directory, path, 0, true);
    if (may_write(directory, path, 0)) return or_refuse(note_change(CHANGE_REPLACE, directory, path, 0, true));
    /* As on any read-only file system, a name that exists gets EEXIST. */
    bool taken = raw_stat(directory, path, &status, AT_SYMLINK_NOFOLLOW) == 0;
    errno = taken ? error : EROFS;
    return taken;
}

static void look_before_opening(Target *target, int flags, char *buffer) {
    KEEP_ERRNO;
    look_at(target, is_exclusive(flags) || flags & O_NOFOLLOW ? 0 : FOLLOW);
    if (!target->exists || !target->is_a_followed_link || !is_a_copys(target->status.st_mode)) return;
    target->given = source_behind(target->directory, target->given, buffer);
    look_at(target, FOLLOW);
}

bool before_open_to_write(int directory, const char **path, int flags, char *buffer) {
    if (!*path || !**path) return true;
    await_a_listener(directory, *path, FOLLOW, false);
    if (!has_session()) return true;
    BUFFER(resolved_path);
    Target target = {.directory = directory, .given = *path, .path = resolved_path};
    look_before_opening(&target, flags, buffer);
    *path = target.given;
    return may_write(directory, *path, FOLLOW) && or_refuse(note_open_to_write(&target, flags));
}

bool before_losing(int change, int directory, const char *path) {
    return !path || !*path || before_change(change, directory, path, 0);
}

/* `mv x dir/` first tries to rename x to dir itself, which must not cost dir its cache. */
bool before_rename(int from_at, const char *from, int to_at, const char *to, unsigned flags) {
    const unsigned no_replace = 1, exchange = 2;
    if (!before_losing(CHANGE_REPLACE, from_at, from)) return false;
    return flags & no_replace ? before_create(to_at, to)
                              : before_losing(flags & exchange ? CHANGE_REPLACE : CHANGE_REMOVE, to_at, to);
}
