/* libc's syscall(), by which programs make the calls that their libc was too old for: Node's statx, for one. Reads
 * are not cached this way, but what would make the cache wrong is seen. */
#include "shim.h"
#include "statx.h"

/* Old headers lack these, which are the same on every architecture. */
#define MOVE_MOUNT 429
#define OPENAT2 437
#define FCHMODAT2 452

#define PATH(word) ((const char *)(word))

/* The numbers that x86_64 has kept from before the calls that take a directory. */
static void modernise(long call[7]) {
#ifdef __x86_64__
#define AS(...) (void)memcpy(call, (long[7]){__VA_ARGS__}, 7 * sizeof *call)
    switch (call[0]) {
    case SYS_open: return AS(SYS_openat, AT_FDCWD, call[1], call[2], call[3]);
    case SYS_creat: return AS(SYS_openat, AT_FDCWD, call[1], O_WRONLY | O_CREAT | O_TRUNC, call[2]);
    case SYS_rename: return AS(SYS_renameat, AT_FDCWD, call[1], AT_FDCWD, call[2]);
    case SYS_unlink: return AS(SYS_unlinkat, AT_FDCWD, call[1], 0);
    case SYS_mkdir: return AS(SYS_mkdirat, AT_FDCWD, call[1], call[2]);
    case SYS_chmod: return AS(SYS_fchmodat, AT_FDCWD, call[1], call[2]);
    }
#endif
    (void)call;
}

static bool before_open(int directory, const char **path, int flags, char *buffer) {
    if (opens_to_write(flags)) return before_open_to_write(directory, path, flags, buffer);
    KEEP_ERRNO;
    if (!(flags & (O_PATH | O_DIRECTORY)) && is_spelled_in_a_dataset(directory, *path))
        notice_unseen(UNSEEN_RAW_CALL, *path);
    return true;
}

/* Returns false, with errno set, if the call must not be made. */
static bool before_call(const long call[7], const char **path, char *buffer) {
    switch (call[0]) {
    case SYS_openat: return before_open(call[1], path, call[3], buffer);
    case OPENAT2: return !call[3] || before_open(call[1], path, *(const uint64_t *)call[3], buffer);
    case SYS_renameat: return before_rename(call[1], *path, call[3], PATH(call[4]), 0);
    case SYS_renameat2: return before_rename(call[1], *path, call[3], PATH(call[4]), call[5]);
    case SYS_unlinkat: return before_losing(CHANGE_REMOVE, call[1], *path);
    case SYS_mkdirat: return before_create(call[1], *path);
    case SYS_truncate: return before_change(CHANGE_ALTER, AT_FDCWD, PATH(call[1]), FOLLOW);
    case SYS_fchmodat:
    case FCHMODAT2: return before_change(call[3] & S_IXUSR ? CHANGE_ALTER : CHANGE_REPLACE, call[1], *path, FOLLOW);
    case SYS_execveat: return before_execveat(call[1], *path, (void *)call[3], (void *)call[4]), true;
    default: return true;
    }
}

typedef enum { NOTHING, FILES, STATUS, MOUNTS, RIGHTS, RIGHTS_FOR_FILES } Concern;

static inline Concern concern_of(long number) {
    switch (number) {
#ifdef __x86_64__
    case SYS_open:
    case SYS_creat:
    case SYS_rename:
    case SYS_unlink:
    case SYS_mkdir:
    case SYS_chmod:
#endif
    case SYS_openat:
    case OPENAT2:
    case SYS_renameat:
    case SYS_renameat2:
    case SYS_unlinkat:
    case SYS_mkdirat:
    case SYS_truncate:
    case SYS_fchmodat:
    case FCHMODAT2:
    case SYS_execveat: return FILES;
    case SYS_statx: return STATUS;
    case SYS_mount:
    case MOVE_MOUNT:
    case SYS_umount2:
    case SYS_pivot_root:
    case SYS_chroot:
    case SYS_setns: return MOUNTS;
    case SYS_setuid:
    case SYS_setreuid:
    case SYS_setresuid:
    case SYS_setgid:
    case SYS_setregid:
    case SYS_setresgid:
    case SYS_setgroups:
    case SYS_capset:
    case SYS_unshare: return RIGHTS;
    case SYS_setfsuid:
    case SYS_setfsgid: return RIGHTS_FOR_FILES;
    default: return NOTHING;
    }
}

__attribute__((noinline)) static long attend(long number, long a, long b, long c, long d, long e, long f) {
    Concern concern = concern_of(number);
    if (concern == STATUS) return statx_without_libc(a, PATH(b), c, d, (void *)e);
    if (concern == FILES) {
        BUFFER(buffer);
        long call[] = {number, a, b, c, d, e, f};
        modernise(call);
        const char *path = PATH(call[2]);
        if (!before_call(call, &path, buffer)) return -1;
        if (path != PATH(call[2])) return syscall(call[0], call[1], path, call[3], call[4]);
    }
    long result = syscall(number, a, b, c, d, e, f);
    if (concern >= MOUNTS) after_rights_changed(concern == RIGHTS_FOR_FILES);
    if (concern == MOUNTS) after_mounting();
    return result;
}

/* A child of clone or vfork returns through here too. */
EXPORT FRAMELESS long hook_syscall(long number, long a, long b, long c, long d, long e, long f) __asm__("syscall");

HOOK(long, syscall, (long number, long a, long b, long c, long d, long e, long f)) {
    __typeof__(&hook_syscall) next =
        NEXT_IF_FOUND(syscall); /* allocators call this while they start, when dlsym must not */
    if (concern_of(number) != NOTHING || !next) next = attend;
    JUMP_TO next(number, a, b, c, d, e, f);
}
