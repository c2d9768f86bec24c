/* Hooks stat, access and extended attributes. Programs built before glibc 2.33 call the __xstat
 * family, later ones stat itself, and one process often holds both. */
#include <sys/stat.h>

#include "tracer.h"

#define BY_PATH(type, name, kind, at, bytes, parameters, arguments) \
    HOOK(type, name, parameters) {                                  \
        struct traced call;                                         \
        if (!tracing()) return CALL_NEXT(name, -1, arguments);      \
        begin(&call, kind);                                         \
        type result = CALL_NEXT(name, -1, arguments);               \
        end(&call, result);                                         \
        if (kind == CALL_STAT && result == 0 && (!path || !*path))  \
            name_by_descriptor(&call, at);                          \
        else                                                        \
            name_call(&call, at, path);                             \
        call.record.size = bytes;                                   \
        finish(&call);                                              \
        return result;                                              \
    }

#define BY_DESCRIPTOR(type, name, kind, bytes, parameters, arguments)            \
    HOOK(type, name, parameters) {                                               \
        struct traced call;                                                      \
        if (!begin_on(&call, kind, file)) return CALL_NEXT(name, -1, arguments); \
        type result = CALL_NEXT(name, -1, arguments);                            \
        end(&call, result);                                                      \
        call.record.size = bytes;                                                \
        finish(&call);                                                           \
        return result;                                                           \
    }

/* Records the call as an fstat, which is what AT_EMPTY_PATH makes of it. */
static void name_by_descriptor(struct traced *call, int descriptor) {
    struct file file = file_of(descriptor);
    call->record.call = CALL_FSTAT;
    call->record.name = file.name;
    call->record.origin = file.origin;
    call->record.descriptor = descriptor;
}

#define SIZE (result == 0 ? found->st_size : 0)
#define STAT(name) BY_PATH(int, name, CALL_STAT, AT_FDCWD, SIZE, (const char *path, struct stat *found), (path, found))
#define XSTAT(name)                                                                                    \
    BY_PATH(int, name, CALL_STAT, AT_FDCWD, SIZE, (int version, const char *path, struct stat *found), \
            (version, path, found))
#define STAT_FAMILY(bits)                                                                                              \
    STAT(stat##bits)                                                                                                   \
    STAT(lstat##bits)                                                                                                  \
    XSTAT(__xstat##bits)                                                                                               \
    XSTAT(__lxstat##bits)                                                                                              \
    BY_PATH(int, fstatat##bits, CALL_STAT, at, SIZE, (int at, const char *path, struct stat *found, int flags),        \
            (at, path, found, flags))                                                                                  \
    BY_PATH(int, __fxstatat##bits, CALL_STAT, at, SIZE,                                                                \
            (int version, int at, const char *path, struct stat *found, int flags), (version, at, path, found, flags)) \
    BY_DESCRIPTOR(int, fstat##bits, CALL_FSTAT, SIZE, (int file, struct stat *found), (file, found))                   \
    BY_DESCRIPTOR(int, __fxstat##bits, CALL_FSTAT, SIZE, (int version, int file, struct stat *found),                  \
                  (version, file, found))

STAT_FAMILY()
STAT_FAMILY(64)

/* This is the start of struct statx, which old headers lack. */
struct statx_start {
    uint64_t before_size[5];
    int64_t st_size;
};

BY_PATH(int, statx, CALL_STAT, at, SIZE,
        (int at, const char *path, int flags, unsigned mask, struct statx_start *found), (at, path, flags, mask, found))

BY_PATH(int, access, CALL_ACCESS, AT_FDCWD, 0, (const char *path, int mode), (path, mode))
BY_PATH(int, faccessat, CALL_ACCESS, at, 0, (int at, const char *path, int mode, int flags), (at, path, mode, flags))

#define XATTR_FAMILY(type, name, kind, bytes, parameters, arguments)                                               \
    BY_PATH(type, name, kind, AT_FDCWD, bytes, (const char *path, SPREAD parameters), (path, SPREAD arguments))    \
    BY_PATH(type, l##name, kind, AT_FDCWD, bytes, (const char *path, SPREAD parameters), (path, SPREAD arguments)) \
    BY_DESCRIPTOR(type, f##name, kind, bytes, (int file, SPREAD parameters), (file, SPREAD arguments))
#define SPREAD(...) __VA_ARGS__

XATTR_FAMILY(ssize_t, getxattr, CALL_GETXATTR, size, (const char *key, void *value, size_t size), (key, value, size))
XATTR_FAMILY(int, setxattr, CALL_SETXATTR, size, (const char *key, const void *value, size_t size, int flags),
             (key, value, size, flags))
XATTR_FAMILY(ssize_t, listxattr, CALL_LISTXATTR, size, (char *keys, size_t size), (keys, size))
XATTR_FAMILY(int, removexattr, CALL_REMOVEXATTR, 0, (const char *key), (key))
