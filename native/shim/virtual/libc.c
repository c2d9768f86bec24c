/* Preloaded only for virtual datasets. These libc functions reach the kernel without passing the shim,
 * and so would find their directories empty. Here they are rebuilt on the functions that do. */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <kernel.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "hooks.h"

/* Returns whether the shim knows a file that the kernel has just denied. If so, it restores errno. */
static int is_a_virtual_file(const char *path, int errno_before) {
    struct stat status;
    if (errno != ENOENT || stat(path, &status) < 0) return 0;
    if (!S_ISREG(status.st_mode))
        errno = ENOENT;
    else
        errno = errno_before;
    return S_ISREG(status.st_mode);
}

HOOK(char *, realpath, (const char *path, char *resolved)) {
    char own[PATH_MAX], directory[PATH_MAX], *out = resolved ?: own;
    int before = errno;
    access(path, F_OK); /* waits for the directories to be made */
    errno = before;
    if (!NEXT(realpath)(path, out)) {
        if (!is_a_virtual_file(path, before)) return NULL;
        const char *slash = strrchr(path, '/'), *name = slash ? slash + 1 : path;
        char *end = mempcpy(directory, path, name - path);
        ssize_t length = readlink(path, end, directory + PATH_MAX - 1 - end);
        errno = before;
        if (length > 0) { /* a link from elsewhere to a virtual file; stat has shown that the chain ends */
            end[length] = '\0';
            return hook_realpath(*end == '/' ? end : directory, resolved);
        }
        strcpy(end, ".");
        if (!NEXT(realpath)(directory, out)) return NULL;
        if (strlen(out) + strlen(name) + 2 > PATH_MAX) return errno = ENAMETOOLONG, NULL;
        strcat(strcat(out, "/"), name);
    }
    return resolved ?: strdup(own);
}

HOOK(char *, __realpath_chk, (const char *path, char *resolved, size_t capacity)) {
    return capacity < PATH_MAX ? NEXT(__realpath_chk)(path, resolved, capacity) : hook_realpath(path, resolved);
}

HOOK(char *, canonicalize_file_name, (const char *path)) { return hook_realpath(path, NULL); }

static void *open_directory(const char *path) { return opendir(path); }
static struct dirent *read_directory(void *stream) { return readdir(stream); }
static void close_directory(void *stream) { closedir(stream); }

typedef int Glob(const char *, int, int (*)(const char *, int), glob_t *);

static int glob_through_the_shim(Glob *next, const char *pattern, int flags, int (*on_error)(const char *, int),
                                 glob_t *found) {
    if (!(flags & GLOB_ALTDIRFUNC)) {
        found->gl_opendir = open_directory, found->gl_readdir = read_directory, found->gl_closedir = close_directory;
        found->gl_stat = stat, found->gl_lstat = lstat;
    }
    return next(pattern, flags | GLOB_ALTDIRFUNC, on_error, found);
}

typedef int Filter(const struct dirent *);
typedef int Order(const struct dirent **, const struct dirent **);

static int scan_through_the_shim(int at, const char *path, struct dirent ***out, Filter *filter, Order *order) {
    int before = errno, fd = openat(at, path, O_RDONLY | O_DIRECTORY | O_CLOEXEC), count = 0;
    DIR *stream = fd < 0 ? NULL : fdopendir(fd);
    if (!stream) return fd < 0 ? -1 : (close(fd), -1);
    struct dirent **entries = NULL, **grown, *entry;
    while (errno = 0, (entry = readdir(stream))) {
        if (filter && !filter(entry)) continue;
        if (!(count & (count - 1))) {
            if (!(grown = realloc(entries, (2 * count + 1) * sizeof *entries))) break;
            entries = grown;
        }
        if (!(entries[count] = malloc(entry->d_reclen))) break;
        memcpy(entries[count++], entry, entry->d_reclen);
    }
    int error = errno;
    closedir(stream);
    errno = error ?: before;
    if (error) {
        while (count) free(entries[--count]);
        free(entries);
        return -1;
    }
    if (order && count) qsort(entries, count, sizeof *entries, (int (*)(const void *, const void *))order);
    *out = entries;
    return count;
}

/* The older version of glob overlooks dangling links. */
#define LISTING_FAMILY(suffix)                                                                                     \
    HOOK_OF_VERSION(int, glob##suffix, "GLIBC_2.27",                                                               \
                    (const char *pattern, int flags, int (*on_error)(const char *, int), glob_t *found)) {         \
        return glob_through_the_shim(NEXT(glob##suffix), pattern, flags, on_error, found);                         \
    }                                                                                                              \
    HOOK(int, scandir##suffix, (const char *path, struct dirent ***out, Filter *filter, Order *order)) {           \
        return scan_through_the_shim(AT_FDCWD, path, out, filter, order);                                          \
    }                                                                                                              \
    HOOK(int, scandirat##suffix, (int at, const char *path, struct dirent ***out, Filter *filter, Order *order)) { \
        return scan_through_the_shim(at, path, out, filter, order);                                                \
    }

LISTING_FAMILY()
LISTING_FAMILY(64)

/* A virtual file has no extended attributes. */
#define XATTR_FAMILY(prefix)                                                                         \
    HOOK(ssize_t, prefix##getxattr, (const char *path, const char *key, void *value, size_t size)) { \
        ssize_t result = syscall(SYS_##prefix##getxattr, path, key, value, size);                    \
        if (result < 0) is_a_virtual_file(path, ENODATA);                                            \
        return result;                                                                               \
    }                                                                                                \
    HOOK(ssize_t, prefix##listxattr, (const char *path, char *keys, size_t size)) {                  \
        int before = errno;                                                                          \
        ssize_t result = syscall(SYS_##prefix##listxattr, path, keys, size);                         \
        return result < 0 && is_a_virtual_file(path, before) ? 0 : result;                           \
    }

XATTR_FAMILY()
XATTR_FAMILY(l)

/* Describes a file system. A virtual file is on that of its directory. */
static int describe_file_system(int (*next)(const char *, void *), const char *path, void *status) {
    char resolved[PATH_MAX];
    int before = errno, result = next(path, status);
    if (result == 0 || errno != ENOENT) return result;
    errno = before;
    if (!hook_realpath(path, resolved)) return -1;
    if (next(resolved, status) == 0) return 0; /* a directory, which has been made meanwhile */
    errno = before;
    strrchr(resolved, '/')[1] = '\0';
    return next(resolved, status);
}

#define DESCRIBES_FILE_SYSTEM(name) \
    HOOK(int, name, (const char *path, void *status)) { return describe_file_system(NEXT(name), path, status); }

DESCRIBES_FILE_SYSTEM(statfs)
DESCRIBES_FILE_SYSTEM(statfs64)
DESCRIBES_FILE_SYSTEM(statvfs)
DESCRIBES_FILE_SYSTEM(statvfs64)
