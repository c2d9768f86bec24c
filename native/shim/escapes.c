/* Ways to read a file that do not pass through `read`. A stream needs a whole copy for them, and a copy may be on
 * a file system that refuses them. The program's descriptor stays what it is: others may share its offset. */
#include <stdarg.h>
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
    if (mapping != MAP_FAILED || errno != EPERM || !(protection & PROT_EXEC)) return mapping;
    /* The tier may be mounted noexec. */
    int source = copy >= 0 ? fd : open_source_of(fd);
    if (source < 0) return errno = EPERM, MAP_FAILED;
    mapping = next(address, size, protection, flags, source, at);
    if (source != fd) raw_close(source);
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

/* Returns as copy_file_range does, and moves the offsets only by what was written. */
static ssize_t copy_through_memory(int from, off_t *at, int to, off_t *to_at, size_t size) {
    const size_t capacity = 1 << 20;
    off_t start = at ? *at : syscall(SYS_lseek, from, 0, SEEK_CUR);
    char *buffer =
        (char *)syscall(SYS_mmap, NULL, capacity, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (buffer == MAP_FAILED) return -1;
    ssize_t done = 0, part = 0;
    for (; (size_t)done < size; done += part) {
        part = syscall(SYS_pread64, from, buffer, SMALLER(capacity, size - done), start + done);
        if (part > 0)
            part =
                to_at ? syscall(SYS_pwrite64, to, buffer, part, *to_at + done) : syscall(SYS_write, to, buffer, part);
        if (part <= 0) break;
    }
    syscall(SYS_munmap, buffer, capacity);
    if (to_at) *to_at += done;
    if (at) *at += done;
    return done ? at ? done : moved_on(from, done) : part;
}

static bool is_a_copy(int fd) {
    KEEP_ERRNO;
    struct stat status;
    return raw_fstat(fd, &status) == 0 &&
           entry_of_copy(status.st_mode, status.st_mtim.tv_sec, status.st_mtim.tv_nsec) != NO_ENTRY;
}

typedef ssize_t RangeCopier(int, off_t *, int, off_t *, size_t, unsigned);

/* The kernel copies only within a file system, and the source may well have been on the right one. */
static ssize_t copy_range(RangeCopier *next, int from, off_t *at, int to, off_t *to_at, size_t size, unsigned flags) {
    int before = errno;
    ssize_t result = next(from, at, to, to_at, size, flags);
    if (result >= 0 || (errno != EXDEV && errno != EOPNOTSUPP) || !is_a_copy(from)) return result;
    errno = before;
    return copy_through_memory(from, at, to, to_at, size);
}

HOOK(ssize_t, copy_file_range, (int fd, off_t *at, int to, off_t *to_at, size_t size, unsigned flags)) {
    if (may_be_streamed(fd) && is_stand_in(fd)) return errno = EXDEV, -1; /* `read` needs no whole copy */
    SEND(copy_range(NEXT(copy_file_range), from, at, to, to_at, size, flags));
}

/* FICLONE and FICLONERANGE, which old headers lack. */
#define CLONE_FILE 0x40049409u
#define CLONE_RANGE 0x4020940du

typedef struct {
    int64_t from;
    uint64_t offset, length, to_offset;
} ClonedRange;

/* Where a copy's blocks cannot be shared, the source's may. */
HOOK(int, ioctl, (int fd, unsigned long request, ...)) {
    va_list rest;
    va_start(rest, request);
    void *argument = va_arg(rest, void *);
    va_end(rest);
    int before = errno, result = NEXT(ioctl)(fd, request, argument);
    bool is_range = (unsigned)request == CLONE_RANGE;
    if (result >= 0 || (!is_range && (unsigned)request != CLONE_FILE) || errno != EXDEV) return result;
    ClonedRange range = is_range ? *(ClonedRange *)argument : (ClonedRange){.from = (int)(intptr_t)argument};
    if ((range.from = open_source_of(range.from)) < 0) return errno = EXDEV, -1;
    errno = before;
    result = NEXT(ioctl)(fd, request, is_range ? &range : (void *)range.from);
    raw_close(range.from);
    return result;
}
