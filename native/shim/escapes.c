/* Ways to read a streamed file that do not pass through `read`, and so need a whole copy. The
 * program's descriptor stays what it is: its offset and its locks may be shared with others. */
#include <sys/mman.h>

#include "shim.h"
#include "virtual/virtual.h"

typedef void *Mapper(void *, size_t, int, int, int, off_t);

static void *map(Mapper *next, void *address, size_t size, int protection, int flags, int fd, off_t at) {
    /* Allocators call this while they start, when dlsym must not. */
    if (!next) return (void *)syscall(SYS_mmap, address, size, protection, flags, fd, at);
    int copy = flags & MAP_ANONYMOUS ? NO_COPY : open_whole_copy(fd);
    if (copy == FAILED) return MAP_FAILED;
    void *mapping = next(address, size, protection, flags, copy >= 0 ? copy : fd, at);
    if (copy >= 0) raw_close(copy);
    return mapping;
}

/* The copy is read from the descriptor's offset, which then moves on as the kernel would move it. */
static bool take_offset(int copy, int fd) {
    off_t offset = syscall(SYS_lseek, fd, 0, SEEK_CUR);
    if (offset >= STALE_OFFSET) return errno = EIO, false;
    return syscall(SYS_lseek, copy, offset, SEEK_SET) >= 0;
}

static ssize_t moved_on(int fd, ssize_t sent) {
    if (sent > 0) syscall(SYS_lseek, fd, sent, SEEK_CUR);
    return sent;
}

/* `call` reads `from`. Callers take EINVAL for a sign to fall back on `read`. */
#define SEND(call)                                                              \
    int from = open_whole_copy(fd);                                             \
    if (from == FAILED) return errno = EINVAL, -1;                              \
    if (from == NO_COPY) return from = fd, call;                                \
    ssize_t sent = at ? call : take_offset(from, fd) ? moved_on(fd, call) : -1; \
    raw_close(from);                                                            \
    return sent

#define ESCAPE_FAMILY(suffix)                                                                               \
    HOOK(void *, mmap##suffix, (void *address, size_t size, int protection, int flags, int fd, off_t at)) { \
        return map(NEXT_IF_FOUND(mmap##suffix), address, size, protection, flags, fd, at);                  \
    }                                                                                                       \
    HOOK(ssize_t, sendfile##suffix, (int to, int fd, off_t *at, size_t size)) {                             \
        SEND(NEXT(sendfile##suffix)(to, from, at, size));                                                   \
    }

ESCAPE_FAMILY()
ESCAPE_FAMILY(64)

HOOK(ssize_t, copy_file_range, (int fd, off_t *at, int to, off_t *to_at, size_t size, unsigned flags)) {
    if (may_be_streamed(fd) && is_stand_in(fd)) return errno = EXDEV, -1; /* `read` needs no whole copy */
    SEND(NEXT(copy_file_range)(from, at, to, to_at, size, flags));
}
