/* Calls that set attributes, and calls that would otherwise show a copy's own. Given a copy's
 * descriptor, each acts on the source by path instead. */
#include "changes.h"
#include "copies.h"
#include "lookup.h"
#include "session.h"
#include "virtual/virtual.h"

static int how_of(int flags) { return flags & AT_SYMLINK_NOFOLLOW ? 0 : FOLLOW; }

static bool is_a_directory(int directory, const char *path, struct stat *status) {
    KEEP_ERRNO;
    return path && raw_stat(directory, path, status, AT_EMPTY_PATH) == 0 && S_ISDIR(status->st_mode);
}

/* Returns the kind of a change. Rights to search are remembered (rights.c), so a directory that may come to bar
 * somebody counts as replaced, which doubts all below it. Above a virtual dataset it does not, or the files would
 * vanish. */
static int change_if(bool may_bar, int directory, const char *path) {
    KEEP_ERRNO;
    if (!may_bar || !has_session()) return CHANGE_ALTER;
    BUFFER(resolved);
    if (all_have_fallbacks() || !resolve(directory, path, FOLLOW, resolved, &(Resolved){0})) return CHANGE_REPLACE;
    return is_above_a_virtual_dataset(resolved) ? CHANGE_ALTER : CHANGE_REPLACE;
}

static bool may_have_an_acl(int directory, const char *path) {
    KEEP_ERRNO;
    int fd = syscall(SYS_openat, directory, *path ? path : ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (fd < 0) return true;
    bool has_one =
        syscall(SYS_fgetxattr, fd, "system.posix_acl_access") > 0 || syscall(SYS_fgetxattr, fd, "system.nfs4_acl") > 0;
    raw_close(fd);
    return has_one;
}

/* Returns the kind of a chmod. A new mode rewrites an ACL, in ways that its bits do not show. */
int change_for_mode(mode_t mode, int directory, const char *path) {
    struct stat old;
    if (!is_a_directory(directory, path, &old)) return CHANGE_ALTER;
    bool may_bar = old.st_mode & ~mode & (S_IXUSR | S_IXGRP | S_IXOTH) ||
                   ((old.st_mode ^ mode) & ACCESSPERMS && may_have_an_acl(directory, path));
    return change_if(may_bar, directory, path);
}

int change_for_owner(uid_t user, gid_t group, int directory, const char *path) {
    struct stat old;
    if (!is_a_directory(directory, path, &old)) return CHANGE_ALTER;
    bool differs = (user != (uid_t)-1 && user != old.st_uid) || (group != (gid_t)-1 && group != old.st_gid);
    const mode_t by_all = S_IXUSR | S_IXGRP | S_IXOTH;
    return change_if(differs && ((old.st_mode & by_all) != by_all || may_have_an_acl(directory, path)), directory,
                     path);
}

int change_for_key(const char *key, int directory, const char *path) {
    bool is_an_acl = key && !strncmp(key, "system.", 7) && !strstr(key, "default");
    return change_if(is_an_acl && is_a_directory(directory, path, &(struct stat){0}), directory, path);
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

/* Defines a hook that, with an empty or null path, means the descriptor itself. */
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
             change_for_owner(user, group, AT_FDCWD, path), AT_FDCWD, FOLLOW)
SETS_BY_PATH(lchown, (const char *path, uid_t user, gid_t group), (path, user, group),
             change_for_owner(user, group, AT_FDCWD, path), AT_FDCWD, 0)
SETS_AT(fchownat, (int at, const char *path, uid_t user, gid_t group, int flags), (at, path, user, group, flags),
        change_for_owner(user, group, at, path), flags)
SETS_BY_DESCRIPTOR(fchown, (int fd, uid_t user, gid_t group), (fd, user, group), change_for_owner(user, group, fd, ""),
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

/* Defines a hook that asks the source by its path. If that has gone by now, the copy answers after all. */
#define GETS_BY_DESCRIPTOR(type, name, parameters, arguments, is_the_copys, by_path) \
    HOOK(type, name, parameters) {                                                   \
        BUFFER(buffer);                                                              \
        const char *path = is_the_copys ? NULL : source_of_descriptor(fd, buffer);   \
        if (path) {                                                                  \
            int before = errno;                                                      \
            type result = by_path;                                                   \
            if (result >= 0 || errno != ENOENT) return result;                       \
            errno = before;                                                          \
        }                                                                            \
        return NEXT(name) arguments;                                                 \
    }

int libc_statvfs(const char *path, void *status) __asm__("statvfs");

GETS_BY_DESCRIPTOR(ssize_t, fgetxattr, (int fd, const char *key, void *value, size_t size), (fd, key, value, size),
                   false, syscall(SYS_getxattr, path, key, value, size))
GETS_BY_DESCRIPTOR(ssize_t, flistxattr, (int fd, char *keys, size_t size), (fd, keys, size), false,
                   syscall(SYS_listxattr, path, keys, size))

/* libcufile chooses its way by the file system that the descriptor is really on. */
GETS_BY_DESCRIPTOR(int, fstatfs, (int fd, void *status), (fd, status), LOAD(uses_gpudirect),
                   syscall(SYS_statfs, path, status))
GETS_BY_DESCRIPTOR(int, fstatfs64, (int fd, void *status), (fd, status), LOAD(uses_gpudirect),
                   syscall(SYS_statfs, path, status))
GETS_BY_DESCRIPTOR(int, fstatvfs, (int fd, void *status), (fd, status), LOAD(uses_gpudirect),
                   libc_statvfs(path, status))
GETS_BY_DESCRIPTOR(int, fstatvfs64, (int fd, void *status), (fd, status), LOAD(uses_gpudirect),
                   libc_statvfs(path, status))
