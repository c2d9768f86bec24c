/* Hooks every way to open a file. libc's fopen and opendir don't go through its public open. */
#include <dirent.h>
#include <stdarg.h>

#include "tracer.h"

static void opened(struct traced *call, int directory, const char *path, int flags, int result) {
    end(call, result);
    name_call(call, directory, path);
    call->record.descriptor = result;
    call->record.flags = flags;
    set_file(result, (struct file){call->record.name, call->record.origin});
    finish(call);
}

#define PASS_OPEN(name, directory, flags, arguments)       \
    if (!tracing()) return CALL_NEXT(name, -1, arguments); \
    struct traced call;                                    \
    begin(&call, CALL_OPEN);                               \
    int result = CALL_NEXT(name, -1, arguments);           \
    opened(&call, directory, path, flags, result);         \
    return result;

/* Without O_CREAT or O_TMPFILE this is a register's stale value, which nothing will look at. */
#define MODE()                               \
    ({                                       \
        va_list rest;                        \
        va_start(rest, flags);               \
        mode_t given = va_arg(rest, mode_t); \
        va_end(rest);                        \
        given;                               \
    })

#define OPEN_FAMILY(bits)                                                                                             \
    HOOK(int, open##bits, (const char *path, int flags, ...)){PASS_OPEN(                                              \
        open##bits, AT_FDCWD, flags, (path, flags, MODE()))} HOOK(int, openat##bits,                                  \
                                                                  (int at, const char *path, int flags, ...)){        \
        PASS_OPEN(openat##bits, at, flags, (at, path, flags, MODE()))} HOOK(int, __open##bits##_2,                    \
                                                                            (const char *path, int flags)){PASS_OPEN( \
        __open##bits##_2, AT_FDCWD, flags, (path, flags))} HOOK(int, __openat##bits##_2,                              \
                                                                (int at, const char *path, int flags)){PASS_OPEN(     \
        __openat##bits##_2, at, flags, (at, path, flags))} HOOK(int, creat##bits, (const char *path, mode_t mode)) {  \
        PASS_OPEN(creat##bits, AT_FDCWD, O_WRONLY | O_CREAT | O_TRUNC, (path, mode))                                  \
    }

OPEN_FAMILY()
OPEN_FAMILY(64)

static int flags_of(const char *mode) {
    int access = strchr(mode, '+') ? O_RDWR : *mode == 'r' ? O_RDONLY : O_WRONLY;
    return access | (*mode == 'w' ? O_CREAT | O_TRUNC : *mode == 'a' ? O_CREAT | O_APPEND : 0);
}

#define PASS_FOPEN(name, arguments)                                       \
    if (!tracing()) return CALL_NEXT(name, NULL, arguments);              \
    struct traced call;                                                   \
    begin(&call, CALL_FOPEN);                                             \
    FILE *result = CALL_NEXT(name, NULL, arguments);                      \
    opened(&call, AT_FDCWD, path, flags_of(mode), descriptor_of(result)); \
    return result;

#define FOPEN_FAMILY(bits)                                                                                       \
    HOOK(FILE *, fopen##bits, (const char *path, const char *mode)){PASS_FOPEN(fopen##bits, (path, mode))} HOOK( \
        FILE *, freopen##bits, (const char *path, const char *mode, FILE *stream)) {                             \
        if (!path) /* The file stays, and only its mode changes. */                                              \
            return CALL_NEXT(freopen##bits, NULL, (path, mode, stream));                                         \
        set_file(descriptor_of(stream), (struct file){0});                                                       \
        PASS_FOPEN(freopen##bits, (path, mode, stream))                                                          \
    }

FOPEN_FAMILY()
FOPEN_FAMILY(64)

HOOK(DIR *, opendir, (const char *path)) {
    if (!tracing()) return CALL_NEXT(opendir, NULL, (path));
    struct traced call;
    begin(&call, CALL_OPENDIR);
    DIR *result = CALL_NEXT(opendir, NULL, (path));
    opened(&call, AT_FDCWD, path, O_DIRECTORY, result ? dirfd(result) : -1);
    return result;
}
