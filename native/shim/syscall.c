/* libc's syscall(), by which programs make the calls that their libc was too old for: Node's statx, for one. Reads
 * are not cached this way, but what would make the cache wrong is seen. */
#include "changes.h"
#include "copies.h"
#include "descriptors.h"
#include "lookup.h"
#include "mappings.h"
#include "open.h"
#include "programs.h"
#include "session.h"
#include "statx.h"
#include "virtual/virtual.h"

/* Old headers lack these, which are the same on every architecture. */
#define IO_URING_SETUP 425
#define MOVE_MOUNT 429
#define OPENAT2 437
#define FCHMODAT2 452
#define SETXATTRAT 463
#define REMOVEXATTRAT 466
#define FILE_SETATTR 469

#define PATH(word) ((const char *)(word))

typedef enum {
    NOTHING,
    STATUS,
    REMAPS,
    READS_ASYNCHRONOUSLY,
    MOUNTS,
    RIGHTS,
    RIGHTS_FOR_FILES,
    OPENS, /* this and the rest name a file */
    OPENS_BY_STRUCT,
    OPENS_ANEW,
    RUNS,
    CREATES,
    REMOVES,
    REMOVES_A_DIRECTORY,
    RENAMES,
    LINKS,
    ALTERS,
    SETS_MODE,
    SETS_OWNER,
    SETS_KEY,
} Concern;

/* The middle four say which argument is what, counting from 1; 0 is for one that the call lacks. */
typedef struct {
    uint8_t concern;
    uint8_t at, path, flags;
    uint8_t detail; /* a mode, a user, a key, a second path or a program's words */
    bool follows;   /* a last link, unless its flags say otherwise */
} Shape;

static const Shape shapes[] = {
#ifdef __x86_64__
    [SYS_open] = {.concern = OPENS, .path = 1, .flags = 2},
    [SYS_creat] = {.concern = OPENS_ANEW, .path = 1},
    [SYS_mkdir] = {.concern = CREATES, .path = 1},
    [SYS_mknod] = {.concern = CREATES, .path = 1},
    [SYS_symlink] = {.concern = CREATES, .path = 2},
    [SYS_unlink] = {.concern = REMOVES, .path = 1},
    [SYS_rmdir] = {.concern = REMOVES_A_DIRECTORY, .path = 1},
    [SYS_rename] = {.concern = RENAMES, .path = 1, .detail = 2},
    [SYS_link] = {.concern = LINKS, .path = 1, .detail = 2},
    [SYS_utime] = {.concern = ALTERS, .path = 1, .follows = true},
    [SYS_utimes] = {.concern = ALTERS, .path = 1, .follows = true},
    [SYS_futimesat] = {.concern = ALTERS, .at = 1, .path = 2, .follows = true},
    [SYS_chmod] = {.concern = SETS_MODE, .path = 1, .detail = 2, .follows = true},
    [SYS_chown] = {.concern = SETS_OWNER, .path = 1, .detail = 2, .follows = true},
    [SYS_lchown] = {.concern = SETS_OWNER, .path = 1, .detail = 2},
#endif
    [SYS_openat] = {.concern = OPENS, .at = 1, .path = 2, .flags = 3},
    [OPENAT2] = {.concern = OPENS_BY_STRUCT, .at = 1, .path = 2, .flags = 3},
    [SYS_execve] = {.concern = RUNS, .path = 1, .detail = 2},
    [SYS_execveat] = {.concern = RUNS, .at = 1, .path = 2, .detail = 3},
    [SYS_mkdirat] = {.concern = CREATES, .at = 1, .path = 2},
    [SYS_mknodat] = {.concern = CREATES, .at = 1, .path = 2},
    [SYS_symlinkat] = {.concern = CREATES, .at = 2, .path = 3},
    [SYS_unlinkat] = {.concern = REMOVES, .at = 1, .path = 2, .flags = 3},
    [SYS_renameat] = {.concern = RENAMES, .at = 1, .path = 2, .detail = 4},
    [SYS_renameat2] = {.concern = RENAMES, .at = 1, .path = 2, .flags = 5, .detail = 4},
    [SYS_linkat] = {.concern = LINKS, .at = 1, .path = 2, .flags = 5, .detail = 4},
    [SYS_truncate] = {.concern = ALTERS, .path = 1, .follows = true},
    [SYS_utimensat] = {.concern = ALTERS, .at = 1, .path = 2, .flags = 4, .follows = true},
    [FILE_SETATTR] = {.concern = ALTERS, .at = 1, .path = 2, .flags = 5, .follows = true},
    [SYS_fchmod] = {.concern = SETS_MODE, .at = 1, .detail = 2},
    [SYS_fchmodat] = {.concern = SETS_MODE, .at = 1, .path = 2, .detail = 3, .follows = true},
    [FCHMODAT2] = {.concern = SETS_MODE, .at = 1, .path = 2, .flags = 4, .detail = 3, .follows = true},
    [SYS_fchown] = {.concern = SETS_OWNER, .at = 1, .detail = 2},
    [SYS_fchownat] = {.concern = SETS_OWNER, .at = 1, .path = 2, .flags = 5, .detail = 3, .follows = true},
    [SYS_setxattr] = {.concern = SETS_KEY, .path = 1, .detail = 2, .follows = true},
    [SYS_lsetxattr] = {.concern = SETS_KEY, .path = 1, .detail = 2},
    [SYS_fsetxattr] = {.concern = SETS_KEY, .at = 1, .detail = 2},
    [SETXATTRAT] = {.concern = SETS_KEY, .at = 1, .path = 2, .flags = 3, .detail = 4, .follows = true},
    [SYS_removexattr] = {.concern = SETS_KEY, .path = 1, .detail = 2, .follows = true},
    [SYS_lremovexattr] = {.concern = SETS_KEY, .path = 1, .detail = 2},
    [SYS_fremovexattr] = {.concern = SETS_KEY, .at = 1, .detail = 2},
    [REMOVEXATTRAT] = {.concern = SETS_KEY, .at = 1, .path = 2, .flags = 3, .detail = 4, .follows = true},
    [SYS_statx] = {.concern = STATUS},
    [SYS_mmap] = {.concern = REMAPS},
    [SYS_munmap] = {.concern = REMAPS},
    [SYS_mremap] = {.concern = REMAPS},
    [SYS_mprotect] = {.concern = REMAPS},
    [SYS_io_setup] = {.concern = READS_ASYNCHRONOUSLY},
    [IO_URING_SETUP] = {.concern = READS_ASYNCHRONOUSLY},
    [SYS_mount] = {.concern = MOUNTS},
    [MOVE_MOUNT] = {.concern = MOUNTS},
    [SYS_umount2] = {.concern = MOUNTS},
    [SYS_pivot_root] = {.concern = MOUNTS},
    [SYS_chroot] = {.concern = MOUNTS},
    [SYS_setns] = {.concern = MOUNTS},
    [SYS_setuid] = {.concern = RIGHTS},
    [SYS_setreuid] = {.concern = RIGHTS},
    [SYS_setresuid] = {.concern = RIGHTS},
    [SYS_setgid] = {.concern = RIGHTS},
    [SYS_setregid] = {.concern = RIGHTS},
    [SYS_setresgid] = {.concern = RIGHTS},
    [SYS_setgroups] = {.concern = RIGHTS},
    [SYS_capset] = {.concern = RIGHTS},
    [SYS_unshare] = {.concern = RIGHTS},
    [SYS_setfsuid] = {.concern = RIGHTS_FOR_FILES},
    [SYS_setfsgid] = {.concern = RIGHTS_FOR_FILES},
};

static inline Concern concern_of(long number) {
    return (unsigned long)number < sizeof shapes / sizeof *shapes ? shapes[number].concern : NOTHING;
}

static bool before_open(int directory, const char **path, int flags, char *buffer) {
    if (opens_to_write(flags)) return before_open_to_write(directory, path, flags, buffer);
    if ((flags & O_TMPFILE) == O_TMPFILE) return may_write(directory, *path, FOLLOW);
    KEEP_ERRNO;
    if (!(flags & (O_PATH | O_DIRECTORY)) && is_literally_in_a_dataset(directory, *path))
        notice_unseen(UNSEEN_RAW_CALL, *path);
    return true;
}

static int change_for(Shape shape, const long call[7], int at, const char *path) {
    const long *detail = &call[shape.detail];
    switch (shape.concern) {
    case SETS_MODE: return change_for_mode(*detail, at, path);
    case SETS_OWNER: return change_for_owner(detail[0], detail[1], at, path);
    case SETS_KEY: return change_for_key(PATH(*detail), at, path);
    default: return CHANGE_ALTER;
    }
}

/* Announces a change of attributes. As in attributes.c, *path is pointed at the source if it leads to a copy. */
static bool before_altering(Shape shape, const long call[7], int at, const char **path, int flags, char *buffer) {
    bool follows = shape.concern == LINKS ? flags & AT_SYMLINK_FOLLOW : shape.follows && !(flags & AT_SYMLINK_NOFOLLOW);
    bool by_descriptor = *path ? !**path && flags & AT_EMPTY_PATH : at >= 0;
    if (by_descriptor)
        *path = source_of_descriptor(at, buffer) ?: *path;
    else if (!*path || !**path)
        return true;
    else if (follows)
        *path = source_behind(at, *path, buffer);
    const char *name = *path ?: "";
    return before_change(change_for(shape, call, at, name), at, name, *name && follows ? FOLLOW : 0);
}

/* Announces a call. Returns false, with errno set, if it must not be made. */
static bool before_call(Shape shape, const long call[7], int at, const char **path, char *buffer) {
    long flags = shape.flags ? call[shape.flags] : 0;
    const long *detail = &call[shape.detail];
    int second_at = shape.at && shape.detail ? detail[-1] : AT_FDCWD;
    switch (shape.concern) {
    case OPENS: return before_open(at, path, flags, buffer);
    case OPENS_BY_STRUCT: return !flags || before_open(at, path, *(const uint64_t *)flags, buffer);
    case OPENS_ANEW: return before_open(at, path, O_WRONLY | O_CREAT | O_TRUNC, buffer);
    case RUNS: return before_exec((Program){at, *path, false}, (Words)detail[0], (Words)detail[1]);
    case CREATES: return before_create(at, *path);
    case REMOVES:
    case REMOVES_A_DIRECTORY: return before_losing(CHANGE_REMOVE, at, *path);
    case RENAMES: return before_rename(at, *path, second_at, PATH(*detail), flags);
    case LINKS: return before_altering(shape, call, at, path, flags, buffer) && before_create(second_at, PATH(*detail));
    default: return before_altering(shape, call, at, path, flags, buffer);
    }
}

static long call_on_source(Shape shape, long call[7], const char *path) {
    switch (call[0]) {
    case SYS_fchmod: return syscall(SYS_fchmodat, AT_FDCWD, path, call[2]);
    case SYS_fchown: return syscall(SYS_fchownat, AT_FDCWD, path, call[2], call[3], 0);
    case SYS_fsetxattr: return syscall(SYS_setxattr, path, call[2], call[3], call[4], call[5]);
    case SYS_fremovexattr: return syscall(SYS_removexattr, path, call[2]);
    }
    call[shape.path] = (long)path;
    return syscall(call[0], call[1], call[2], call[3], call[4], call[5], call[6]);
}

static long call_on_file(long call[7]) {
    Shape shape = shapes[call[0]];
    int at = shape.at ? call[shape.at] : AT_FDCWD;
    const char *given = shape.path ? PATH(call[shape.path]) : NULL, *path = given;
    { /* An exec after vfork would never give the buffer back. */
        BUFFER(buffer);
        if (!before_call(shape, call, at, &path, buffer)) return -1;
        if (path != given) return call_on_source(shape, call, path);
    }
    long result = syscall(call[0], call[1], call[2], call[3], call[4], call[5], call[6]);
    bool of_a_directory = shape.concern == REMOVES_A_DIRECTORY || (call[0] == SYS_unlinkat && call[3] & AT_REMOVEDIR);
    if (result == 0 && of_a_directory) before_losing(CHANGE_REPLACE, at, path); /* as in names.c */
    return result;
}

__attribute__((noinline)) static long attend(long number, long a, long b, long c, long d, long e, long f) {
    Concern concern = concern_of(number);
    if (concern == STATUS) return statx_without_libc(a, PATH(b), c, d, (void *)e);
    if (concern >= OPENS) return call_on_file((long[]){number, a, b, c, d, e, f});
    if (concern == REMAPS) begin_remapping();
    long result = syscall(number, a, b, c, d, e, f);
    if (concern == REMAPS && number == SYS_munmap && result == 0) after_unmapping((void *)a, b);
    if (concern == REMAPS) end_remapping();
    if (concern == READS_ASYNCHRONOUSLY && result >= 0) notice_asynchronous_reads();
    if (concern >= MOUNTS) after_rights_changed(concern == RIGHTS_FOR_FILES);
    if (concern == MOUNTS) after_mounting();
    return result;
}

/* This leaves no frame, since a child of clone or vfork returns through here too. */
EXPORT FRAMELESS long hook_syscall(long number, long a, long b, long c, long d, long e, long f) __asm__("syscall");

HOOK(long, syscall, (long number, long a, long b, long c, long d, long e, long f)) {
    __typeof__(&hook_syscall) next =
        NEXT_IF_FOUND(syscall); /* allocators call this while they start, when dlsym must not */
    if (concern_of(number) != NOTHING || !next) next = attend;
    JUMP_TO next(number, a, b, c, d, e, f);
}
