/* Calls that add, remove or move a name. */
#include "changes.h"
#include "copies.h"
#include "lookup.h"
#include "virtual/virtual.h"

#define CREATES(type, name, parameters, arguments, directory) \
    HOOK(type, name, parameters) {                            \
        if (!before_create(directory, path)) return -1;       \
        return NEXT(name) arguments;                          \
    }

CREATES(int, mkdir, (const char *path, mode_t mode), (path, mode), AT_FDCWD)
CREATES(int, mkdirat, (int at, const char *path, mode_t mode), (at, path, mode), at)
CREATES(int, mkfifo, (const char *path, mode_t mode), (path, mode), AT_FDCWD)
CREATES(int, mkfifoat, (int at, const char *path, mode_t mode), (at, path, mode), at)
CREATES(int, symlink, (const char *target, const char *path), (target, path), AT_FDCWD)
CREATES(int, symlinkat, (const char *target, int at, const char *path), (target, at, path), at)

/* Like stat, mknod comes in two generations, and each glibc offers dlsym only one. */
#define MAKES_A_NODE(name, parameters, arguments, directory, device)                                        \
    HOOK(int, name, parameters) {                                                                           \
        if (!before_create(directory, path)) return -1;                                                     \
        return HAS_NEXT(name) ? NEXT(name) arguments : syscall(SYS_mknodat, directory, path, mode, device); \
    }

MAKES_A_NODE(mknod, (const char *path, mode_t mode, dev_t device), (path, mode, device), AT_FDCWD, device)
MAKES_A_NODE(mknodat, (int at, const char *path, mode_t mode, dev_t device), (at, path, mode, device), at, device)
MAKES_A_NODE(__xmknod, (int version, const char *path, mode_t mode, dev_t *device), (version, path, mode, device),
             AT_FDCWD, *device)
MAKES_A_NODE(__xmknodat, (int version, int at, const char *path, mode_t mode, dev_t *device),
             (version, at, path, mode, device), at, *device)

/* A temporary's name is known only afterwards, but nobody else can know it any sooner. */
#define MAKES_A_TEMPORARY(type, name, parameters, arguments, failure)            \
    HOOK(type, name, parameters) {                                               \
        if (!may_write(AT_FDCWD, path, 0)) return failure;                       \
        type result = NEXT(name) arguments;                                      \
        if (result != failure) before_change(CHANGE_REPLACE, AT_FDCWD, path, 0); \
        return result;                                                           \
    }

#define MKSTEMP_FAMILY(suffix)                                                           \
    MAKES_A_TEMPORARY(int, mkstemp##suffix, (char *path), (path), -1)                    \
    MAKES_A_TEMPORARY(int, mkostemp##suffix, (char *path, int flags), (path, flags), -1) \
    MAKES_A_TEMPORARY(int, mkstemps##suffix, (char *path, int kept), (path, kept), -1)   \
    MAKES_A_TEMPORARY(int, mkostemps##suffix, (char *path, int kept, int flags), (path, kept, flags), -1)

MKSTEMP_FAMILY()
MKSTEMP_FAMILY(64)
MAKES_A_TEMPORARY(char *, mkdtemp, (char *path), (path), NULL)

/* Removing a directory differs from replacing it: it can only work on an empty one. */
#define REMOVES(name, parameters, arguments, directory, may_be_a_directory)                    \
    HOOK(int, name, parameters) {                                                              \
        if (!before_losing(CHANGE_REMOVE, directory, path)) return -1;                         \
        int result = NEXT(name) arguments;                                                     \
        /* Somebody outside the job may have emptied it. */                                    \
        if (result == 0 && may_be_a_directory) before_losing(CHANGE_REPLACE, directory, path); \
        return result;                                                                         \
    }

REMOVES(unlink, (const char *path), (path), AT_FDCWD, false)
REMOVES(rmdir, (const char *path), (path), AT_FDCWD, true)
REMOVES(remove, (const char *path), (path), AT_FDCWD, true)
REMOVES(unlinkat, (int at, const char *path, int flags), (at, path, flags), at, flags &AT_REMOVEDIR)

HOOK(int, rename, (const char *from, const char *to)) {
    return before_rename(AT_FDCWD, from, AT_FDCWD, to, 0) ? NEXT(rename)(from, to) : -1;
}

HOOK(int, renameat, (int from_at, const char *from, int to_at, const char *to)) {
    return before_rename(from_at, from, to_at, to, 0) ? NEXT(renameat)(from_at, from, to_at, to) : -1;
}

HOOK(int, renameat2, (int from_at, const char *from, int to_at, const char *to, unsigned flags)) {
    return before_rename(from_at, from, to_at, to, flags) ? NEXT(renameat2)(from_at, from, to_at, to, flags) : -1;
}

HOOK(int, link, (const char *from, const char *to)) {
    if (!before_change(CHANGE_ALTER, AT_FDCWD, from, 0) || !before_create(AT_FDCWD, to)) return -1;
    return NEXT(link)(from, to);
}

HOOK(int, linkat, (int from_at, const char *from, int to_at, const char *to, int flags)) {
    BUFFER(buffer);
    if (flags & AT_SYMLINK_FOLLOW) from = source_behind(from_at, from, buffer);
    if (flags & AT_EMPTY_PATH && from && !*from) from = source_of_descriptor(from_at, buffer) ?: from;
    int how = flags & AT_SYMLINK_FOLLOW ? FOLLOW : 0;
    if (!before_change(CHANGE_ALTER, from_at, from, how) || !before_create(to_at, to)) return -1;
    return NEXT(linkat)(from_at, from, to_at, to, flags);
}
