/* Hooks the calls that copy or close descriptors. */
#include <dirent.h>
#include <stdarg.h>

#include "tracer.h"

#define RANGE_ONLY_MARKS 4 /* This is CLOSE_RANGE_CLOEXEC, which old headers lack. */

/* The descriptor is forgotten first: once it is closed, another thread may be given its number. */
#define CLOSE(name, type, kind, number)                                           \
    HOOK(int, name, (type handle)) {                                              \
        struct traced call;                                                       \
        if (!begin_on(&call, kind, number)) return CALL_NEXT(name, -1, (handle)); \
        set_file(call.record.descriptor, (struct file){0});                       \
        int result = CALL_NEXT(name, -1, (handle));                               \
        end(&call, result);                                                       \
        finish(&call);                                                            \
        return result;                                                            \
    }

CLOSE(close, int, CALL_CLOSE, handle)
CLOSE(fclose, FILE *, CALL_FCLOSE, descriptor_of(handle))
CLOSE(closedir, DIR *, CALL_CLOSE, handle ? dirfd(handle) : -1)

HOOK(int, close_range, (unsigned first, unsigned last, int flags)) {
    int result = CALL_NEXT(close_range, -1, (first, last, flags));
    if (result == 0 && !(flags & RANGE_ONLY_MARKS)) forget_range(first, last);
    return result;
}

HOOK(void, closefrom, (int first)) {
    forget_range(first < 0 ? 0 : first, UINT32_MAX);
    CALL_NEXT(closefrom, (void)0, (first));
}

static int copied(int original, int copy) {
    set_file(copy, file_of(original));
    return copy;
}

HOOK(int, dup, (int old)) { return copied(old, CALL_NEXT(dup, -1, (old))); }
HOOK(int, dup2, (int old, int new)) { return copied(old, CALL_NEXT(dup2, -1, (old, new))); }
HOOK(int, dup3, (int old, int new, int flags)) { return copied(old, CALL_NEXT(dup3, -1, (old, new, flags))); }

#define FCNTL(name)                                                        \
    HOOK(int, name, (int descriptor, int command, ...)) {                  \
        va_list rest;                                                      \
        va_start(rest, command);                                           \
        void *argument = va_arg(rest, void *);                             \
        va_end(rest);                                                      \
        int result = CALL_NEXT(name, -1, (descriptor, command, argument)); \
        bool copies = command == F_DUPFD || command == F_DUPFD_CLOEXEC;    \
        return copies ? copied(descriptor, result) : result;               \
    }

FCNTL(fcntl)
FCNTL(fcntl64)
