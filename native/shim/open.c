/* open, openat and creat, in their 64-bit and fortified forms. */
#include <stdarg.h>

#include "shim.h"

static bool needs_mode(int flags) { return flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE; }

/* `call` opens the source, and reads `path`, which may have been pointed elsewhere by then. */
#define OPEN(directory, flags, call)                                         \
    if (opens_to_write(flags)) {                                             \
        BUFFER(buffer);                                                      \
        path = source_behind(path, buffer);                                  \
        return before_open_to_write(directory, path, flags) ? call : -1;     \
    }                                                                        \
    if (is_plainly_outside(path)) return call;                               \
    Opening opening = open_cached(directory, path, flags);                   \
    if (opening.way == ANSWERED) return opening.fd;                          \
    int fd = call;                                                           \
    if (fd >= 0) after_opening_source(fd, opening);                          \
    return fd >= 0 ? fd : explained(fd, directory, path, ENOTDIR)

#define TAKE_MODE()                      \
    mode_t mode = 0;                     \
    if (needs_mode(flags)) {             \
        va_list rest;                    \
        va_start(rest, flags);           \
        mode = va_arg(rest, mode_t);     \
        va_end(rest);                    \
    }

#define OPEN_FAMILY(suffix)                                                                       \
    HOOK(int, open##suffix, (const char *path, int flags, ...)) {                                 \
        TAKE_MODE();                                                                              \
        OPEN(AT_FDCWD, flags, NEXT(open##suffix)(path, flags, mode));                             \
    }                                                                                             \
    HOOK(int, __open##suffix, (const char *path, int flags, ...)) {                               \
        TAKE_MODE();                                                                              \
        OPEN(AT_FDCWD, flags, NEXT(__open##suffix)(path, flags, mode));                           \
    }                                                                                             \
    HOOK(int, openat##suffix, (int directory, const char *path, int flags, ...)) {                \
        TAKE_MODE();                                                                              \
        OPEN(directory, flags, NEXT(openat##suffix)(directory, path, flags, mode));               \
    }                                                                                             \
    HOOK(int, __open##suffix##_2, (const char *path, int flags)) {                                \
        OPEN(AT_FDCWD, flags, NEXT(__open##suffix##_2)(path, flags));                             \
    }                                                                                             \
    HOOK(int, __openat##suffix##_2, (int directory, const char *path, int flags)) {               \
        OPEN(directory, flags, NEXT(__openat##suffix##_2)(directory, path, flags));               \
    }                                                                                             \
    HOOK(int, creat##suffix, (const char *path, mode_t mode)) {                                   \
        OPEN(AT_FDCWD, O_WRONLY | O_CREAT | O_TRUNC, NEXT(creat##suffix)(path, mode));            \
    }

OPEN_FAMILY()
OPEN_FAMILY(64)

/* libc opens these in the child, out of our sight. */
HOOK(int, posix_spawn_file_actions_addopen, (void *actions, int fd, const char *path, int flags, mode_t mode)) {
    if (opens_to_write(flags) && !before_open_to_write(AT_FDCWD, path, flags)) return errno;
    return NEXT(posix_spawn_file_actions_addopen)(actions, fd, path, flags, mode);
}
