/* Calls that set attributes, and calls that would otherwise show a copy's own. Given a copy's
 * descriptor, each acts on the source by path instead. */
#include "shim.h"

static int how_of(int flags) { return flags & AT_SYMLINK_NOFOLLOW ? 0 : FOLLOW; }

/* A directory that we may no longer search hides all that lies below it. */
static int change_if(bool may_bar_us, int directory, const char *path) {
    KEEP_ERRNO;
    struct stat status;
    /* Only root can change another user's directory, and there any change may bar a process with fewer rights. */
    bool is_root = geteuid() == 0;
    if (!(may_bar_us || is_root) || !path || raw_stat(directory, path, &status, AT_EMPTY_PATH) < 0) return CHANGE_ALTER;
    return S_ISDIR(status.st_mode) && (may_bar_us || status.st_uid) ? CHANGE_REPLACE : CHANGE_ALTER;
}

static int change_for_mode(mode_t mode, int directory, const char *path) {
    return change_if(!(mode & S_IXUSR), directory, path);
}

static int change_for_owner(uid_t user, int directory, const char *path) {
    return change_if(user != (uid_t)-1 && user != geteuid(), directory, path);
}

static int change_for_key(const char *key, int directory, const char *path) {
    return key && !strncmp(key, "system.", 7) && !strstr(key, "default") ? change_if(true, directory, path)
                                                                         : CHANGE_ALTER;
}

#define SETS_BY_PATH(name, parameters, arguments, change, directory, how)             \
    HOOK(int, name, parameters) {                                                     \
        BUFFER(buffer);                                                               \
        if (how) path = source_behind(directory, path, buffer);                       \
        if (path && *path && !before_change(change, directory, path, how)) return -1; \
        return NEXT(name) arguments;                                                  \
    }

#define SETS_BY_DESCRIPTOR(name, parameters, arguments, change, by_path) \
    HOOK(int, name, parameters) {                                        \
        BUFFER(buffer);                                                  \
        const char *path = source_of_descriptor(fd, buffer);             \
        if (path) return by_path;                                        \
        if (fd >= 0 && !before_change(change, fd, "", 0)) return -1;     \
        return NEXT(name) arguments;                                     \
    }

/* With an empty or null path, these mean the descriptor itself. */
#define SETS_AT(name, parameters, arguments, change, flags)                                     \
    HOOK(int, name, parameters) {                                                               \
        BUFFER(buffer);                                                                         \
        bool by_descriptor = !path || (!*path && (flags) & AT_EMPTY_PATH);                      \
        if (by_descriptor)                                                                      \
            path = source_of_descriptor(at, buffer) ?: path;                                    \
        else if (how_of(flags))                                                                 \
            path = source_behind(at, path, buffer);                                             \
        int how = path && *path ? how_of(flags) : 0;                                            \
        if ((by_descriptor || *path) && !before_change(change, at, path ?: "", how)) return -1; \
        return NEXT(name) arguments;                                                            \
    }

#define ALTER CHANGE_ALTER

SETS_BY_PATH(truncate, (const char *path, off_t size), (path, size), ALTER, AT_FDCWD, FOLLOW)
SETS_BY_PATH(truncate64, (const char *path, off_t size), (path, size), ALTER, AT_FDCWD, FOLLOW)

SETS_BY_PATH(chmod, (const char *path, mode_t mode), (path, mode), change_for_mode(mode, AT_FDCWD, path), AT_FDCWD,
             FOLLOW)
SETS_BY_PATH(lchmod, (const char *path, mode_t mode), (path, mode), change_for_mode(mode, AT_FDCWD, path), AT_FDCWD, 0)
SETS_AT(fchmodat, (int at, const char *path, mode_t mode, int flags), (at, path, mode, flags),
        change_for_mode(mode, at, path), flags)
SETS_BY_DESCRIPTOR(fchmod, (int fd, mode_t mode), (fd, mode), change_for_mode(mode, fd, ""), hook_chmod(path, mode))

SETS_BY_PATH(chown, (const char *path, uid_t user, gid_t group), (path, user, group),
             change_for_owner(user, AT_FDCWD, path), AT_FDCWD, FOLLOW)
SETS_BY_PATH(lchown, (const char *path, uid_t user, gid_t group), (path, user, group),
             change_for_owner(user, AT_FDCWD, path), AT_FDCWD, 0)
SETS_AT(fchownat, (int at, const char *path, uid_t user, gid_t group, int flags), (at, path, user, group, flags),
        change_for_owner(user, at, path), flags)
SETS_BY_DESCRIPTOR(fchown, (int fd, uid_t user, gid_t group), (fd, user, group), change_for_owner(user, fd, ""),
                   hook_chown(path, user, group))

SETS_BY_PATH(utime, (const char *path, const void *times), (path, times), ALTER, AT_FDCWD, FOLLOW)
SETS_BY_PATH(utimes, (const char *path, const void *times), (path, times), ALTER, AT_FDCWD, FOLLOW)
SETS_BY_PATH(lutimes, (const char *path, const void *times), (path, times), ALTER, AT_FDCWD, 0)
SETS_AT(futimesat, (int at, const char *path, const void *times), (at, path, times), ALTER, 0)
SETS_AT(utimensat, (int at, const char *path, const void *times, int flags), (at, path, times, flags), ALTER, flags)
SETS_BY_DESCRIPTOR(futimes, (int fd, const void *times), (fd, times), ALTER, hook_utimes(path, times))
SETS_BY_DESCRIPTOR(futimens, (int fd, const void *times), (fd, times), ALTER, hook_utimensat(AT_FDCWD, path, times, 0))

#define XATTR const char *key, const void *value, size_t size, int flags

SETS_BY_PATH(setxattr, (const char *path, XATTR), (path, key, value, size, flags), change_for_key(key, AT_FDCWD, path),
             AT_FDCWD, FOLLOW)
SETS_BY_PATH(lsetxattr, (const char *path, XATTR), (path, key, value, size, flags), change_for_key(key, AT_FDCWD, path),
             AT_FDCWD, 0)
SETS_BY_DESCRIPTOR(fsetxattr, (int fd, XATTR), (fd, key, value, size, flags), change_for_key(key, fd, ""),
                   hook_setxattr(path, key, value, size, flags))
SETS_BY_PATH(removexattr, (const char *path, const char *key), (path, key), change_for_key(key, AT_FDCWD, path),
             AT_FDCWD, FOLLOW)
SETS_BY_PATH(lremovexattr, (const char *path, const char *key), (path, key), change_for_key(key, AT_FDCWD, path),
             AT_FDCWD, 0)
SETS_BY_DESCRIPTOR(fremovexattr, (int fd, const char *key), (fd, key), change_for_key(key, fd, ""),
                   hook_removexattr(path, key))

/* If the source has lost its name by now, the copy answers after all. */
#define GETS_BY_DESCRIPTOR(type, name, parameters, arguments, by_path) \
    HOOK(type, name, parameters) {                                     \
        BUFFER(buffer);                                                \
        const char *path = source_of_descriptor(fd, buffer);           \
        if (path) {                                                    \
            int before = errno;                                        \
            type result = by_path;                                     \
            if (result >= 0 || errno != ENOENT) return result;         \
            errno = before;                                            \
        }                                                              \
        return NEXT(name) arguments;                                   \
    }

int libc_statvfs(const char *path, void *status) __asm__("statvfs");

GETS_BY_DESCRIPTOR(ssize_t, fgetxattr, (int fd, const char *key, void *value, size_t size), (fd, key, value, size),
                   syscall(SYS_getxattr, path, key, value, size))
GETS_BY_DESCRIPTOR(ssize_t, flistxattr, (int fd, char *keys, size_t size), (fd, keys, size),
                   syscall(SYS_listxattr, path, keys, size))
GETS_BY_DESCRIPTOR(int, fstatfs, (int fd, void *status), (fd, status), syscall(SYS_statfs, path, status))
GETS_BY_DESCRIPTOR(int, fstatfs64, (int fd, void *status), (fd, status), syscall(SYS_statfs, path, status))
GETS_BY_DESCRIPTOR(int, fstatvfs, (int fd, void *status), (fd, status), libc_statvfs(path, status))
GETS_BY_DESCRIPTOR(int, fstatvfs64, (int fd, void *status), (fd, status), libc_statvfs(path, status))
