/* Hooks reads and writes on descriptors. */
#include <sys/uio.h>

#include "tracer.h"

#define HERE -1 /* As an offset, this means the descriptor's own position. */

static int64_t total(const struct iovec *parts, int count, ssize_t result) {
    int64_t bytes = 0;
    for (int index = 0; result >= 0 && index < count; index++) /* After a failure, `parts` may be unreadable. */
        bytes += parts[index].iov_len;
    return bytes;
}

/* The kernel is asked for the position, since dup, fork and O_APPEND move it behind our back. */
static void transferred(struct traced *call, int64_t size, int64_t offset) {
    if (offset == HERE) {
        long after = syscall(SYS_lseek, call->record.descriptor, 0L, SEEK_CUR);
        int64_t moved = call->record.result > 0 ? call->record.result : 0;
        offset = after >= moved ? after - moved : -1;
    }
    call->record.size = size;
    call->record.offset = offset;
    finish(call);
}

#define TRANSFER(name, kind, size, offset, parameters, arguments)                \
    HOOK(ssize_t, name, parameters) {                                            \
        struct traced call;                                                      \
        if (!begin_on(&call, kind, file)) return CALL_NEXT(name, -1, arguments); \
        ssize_t result = CALL_NEXT(name, -1, arguments);                         \
        end(&call, result);                                                      \
        transferred(&call, size, offset);                                        \
        return result;                                                           \
    }

#define PLAIN(name, kind) TRANSFER(name, kind, size, HERE, (int file, void *data, size_t size), (file, data, size))
#define PLACED(name, kind) \
    TRANSFER(name, kind, size, at, (int file, void *data, size_t size, off_t at), (file, data, size, at))
#define PLACED_CHECKED(name)                                                                         \
    TRANSFER(name, CALL_PREAD, size, at, (int file, void *data, size_t size, off_t at, size_t room), \
             (file, data, size, at, room))
#define VECTOR(name, kind)                                                                                    \
    TRANSFER(name, kind, total(parts, count, result), HERE, (int file, const struct iovec *parts, int count), \
             (file, parts, count))
#define PLACED_VECTOR(name, kind)                                                                                     \
    TRANSFER(name, kind, total(parts, count, result), at, (int file, const struct iovec *parts, int count, off_t at), \
             (file, parts, count, at))
#define FLAGGED_VECTOR(name, kind)                        \
    TRANSFER(name, kind, total(parts, count, result), at, \
             (int file, const struct iovec *parts, int count, off_t at, int flags), (file, parts, count, at, flags))

PLAIN(read, CALL_READ)
TRANSFER(__read_chk, CALL_READ, size, HERE, (int file, void *data, size_t size, size_t room), (file, data, size, room))
VECTOR(readv, CALL_READ)
PLACED(pread, CALL_PREAD)
PLACED(pread64, CALL_PREAD)
PLACED_CHECKED(__pread_chk)
PLACED_CHECKED(__pread64_chk)
PLACED_VECTOR(preadv, CALL_PREAD)
PLACED_VECTOR(preadv64, CALL_PREAD)
FLAGGED_VECTOR(preadv2, CALL_PREAD)
FLAGGED_VECTOR(preadv64v2, CALL_PREAD)

PLAIN(write, CALL_WRITE)
VECTOR(writev, CALL_WRITE)
PLACED(pwrite, CALL_PWRITE)
PLACED(pwrite64, CALL_PWRITE)
PLACED_VECTOR(pwritev, CALL_PWRITE)
PLACED_VECTOR(pwritev64, CALL_PWRITE)
FLAGGED_VECTOR(pwritev2, CALL_PWRITE)
FLAGGED_VECTOR(pwritev64v2, CALL_PWRITE)

/* Copies inside the kernel count as reads of the file that they copy from. */
#define BEFORE(at) ((at) && result >= 0 ? *(at) - result : HERE)
#define SENDFILE(name) \
    TRANSFER(name, CALL_SENDFILE, size, BEFORE(at), (int to, int file, off_t *at, size_t size), (to, file, at, size))

SENDFILE(sendfile)
SENDFILE(sendfile64)
TRANSFER(copy_file_range, CALL_SENDFILE, size, BEFORE(at),
         (int file, off_t *at, int to, off_t *to_at, size_t size, unsigned flags), (file, at, to, to_at, size, flags))
