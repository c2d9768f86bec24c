/* Ways to read a file, besides mapping it, that do not pass through `read`. They are made on a copy, or on a chunk,
 * which may be on a file system that refuses them. The program's descriptor stays what it is: others may share its
 * offset. */
#include <stdarg.h>
#include <sys/mman.h>

#include "copies.h"
#include "descriptors.h"
#include "session.h"
#include "virtual/virtual.h"

#define MOST_SENT 0x7ffff000 /* by Linux, in one call */

/* Where the next bytes of a stream are to be had. */
typedef struct {
    int from; /* or NO_COPY; or FAILED, with errno set */
    off_t at;
    size_t size;
    int origin;      /* 0 if they have been counted */
    bool is_refused; /* this part is; the next may be in the cache */
    int reason;      /* for that */
} Part;

static Part part_of_huge_file(Stream *stream, off_t offset, size_t size) {
    const Entry *entry = &shared.entries[stream->entry];
    if ((uint64_t)offset >= entry->size) offset = entry->size - 1, size = 0;
    int whole = open_ready_copy(whole_piece(entry), O_CLOEXEC);
    if (whole >= 0) return (Part){whole, offset, size, .origin = ORIGIN_NODE};
    Request request = {OP_READ, 0, entry->link + offset / CHUNK_SIZE, .offset = offset % CHUNK_SIZE};
    request.length = SMALLER(size, piece_size(&shared, request.piece) - request.offset);
    extend_run(stream, offset, request.length);
    request.run = stream->run;
    request.run.bytes_to_come = SMALLER(size, entry->size - offset) - request.length;
    Reply reply = {.origin = ORIGIN_NODE, .offset = request.offset};
    int from = open_ready_copy(request.piece, O_CLOEXEC);
    if (from < 0) from = ask_agent(request, &reply, O_CLOEXEC);
    if (from >= 0) return (Part){from, reply.offset, request.length, .origin = reply.origin};
    if (!has_fallback(stream->entry)) return errno = EINVAL, (Part){.from = FAILED};
    return (Part){.from = NO_COPY, .size = request.length, .is_refused = true, .reason = bypass_for(&reply)};
}

/* Finds the next part. It fails with EINVAL, which tells callers to fall back on `read`. */
static Part find_part(int fd, const off_t *at, size_t size) {
    off_t offset = at ? *at : syscall(SYS_lseek, fd, 0, SEEK_CUR);
    if (offset < 0) return (Part){.from = NO_COPY, .size = size};
    Stream *stream = stream_of(fd);
    if (!stream) {
        Part rest = {.from = NO_COPY, .size = size};
        rest.is_refused = is_left_to_the_source(fd, &rest.reason);
        return rest;
    }
    if (!at && offset >= STALE_OFFSET) return errno = EIO, (Part){.from = FAILED};
    if (shared.entries[stream->entry].flags & FLAG_HUGE) return part_of_huge_file(stream, offset, size);
    Part part = {open_whole_copy(fd), offset, size, .origin = 0};
    return errno = EINVAL, part;
}

static Part next_part(int fd, const off_t *at, size_t size) {
    int before = errno;
    Part part = may_be_streamed(fd) ? find_part(fd, at, size) : (Part){.from = NO_COPY, .size = size};
    if (part.from != FAILED) errno = before;
    return part;
}

static ssize_t moved_on(int fd, ssize_t sent) {
    if (sent > 0) syscall(SYS_lseek, fd, sent, SEEK_CUR);
    return sent;
}

/* Counts a part, and moves the program's offset on as the kernel would have. */
static void after_sending(Part part, int fd, off_t *at, ssize_t sent) {
    KEEP_ERRNO;
    raw_close(part.from);
    if (sent > 0 && part.origin) count_read(part.origin, sent);
    if (sent > 0 && may_be_streamed(fd)) count_as_surely_read(streams[fd].entry, sent);
    if (sent > 0 && at) *at += sent;
    if (!at) moved_on(fd, sent);
}

/* Returns whether it is a pipe, for which the kernel never waits once it has sent something: the caller may be its
 * reader. */
static bool is_a_pipe(int fd) {
    KEEP_ERRNO;
    struct stat status;
    return raw_fstat(fd, &status) == 0 && S_ISFIFO(status.st_mode);
}

/* `call` sends `size` bytes of `from`, at `from_at`, to `to`. It is made for one part after another: programs count on
 * a single call to copy all of a file. */
#define SEND(call)                                                                                      \
    if (!may_be_streamed(fd)) {                                                                         \
        int from = fd;                                                                                  \
        off_t *from_at = at;                                                                            \
        ssize_t sent = call;                                                                            \
        if (sent > 0 && may_be_held(fd)) count_held_read(fd, sent);                                     \
        return sent;                                                                                    \
    }                                                                                                   \
    int before = errno;                                                                                 \
    for (size_t wanted = SMALLER(size, (size_t)MOST_SENT), done = 0;; done += size) {                   \
        Part part = next_part(fd, at, wanted - done);                                                   \
        int from = part.from == NO_COPY ? fd : part.from;                                               \
        off_t *from_at = part.from == NO_COPY ? at : &part.at;                                          \
        size = part.size;                                                                               \
        ssize_t sent = part.from == FAILED ? -1 : call;                                                 \
        if (part.from >= 0) after_sending(part, fd, at, sent);                                          \
        if (part.is_refused && sent > 0) count_source_range(part.reason, sent);                         \
        if (sent < 0) return done ? errno = before, (ssize_t)done : -1;                                 \
        if (!sent || (size_t)sent < size || done + sent == wanted || is_a_pipe(to)) return done + sent; \
    }

HOOK(ssize_t, sendfile, (int to, int fd, off_t *at, size_t size)) {
    catch_up_with_source(fd);
    SEND(NEXT(sendfile)(to, from, from_at, size));
}
HOOK(ssize_t, sendfile64, (int to, int fd, off_t *at, size_t size)) {
    catch_up_with_source(fd);
    SEND(NEXT(sendfile64)(to, from, from_at, size));
}

HOOK(ssize_t, splice, (int fd, off_t *at, int to, off_t *to_at, size_t size, unsigned flags)) {
    catch_up_with_source(fd);
    SEND(NEXT(splice)(from, from_at, to, to_at, size, flags));
}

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

/* Copies a range, once the source has been found to allow it. The kernel copies only within a file system, which the
 * tier need not share; and it does not lock a descriptor's own offset, so two processes would write at the same one. */
static ssize_t copy_range(RangeCopier *next, bool is_ours, int from, off_t *at, int to, off_t *to_at, size_t size) {
    if (!is_ours) return next(from, at, to, to_at, size, 0);
    int before = errno;
    ssize_t result = to_at ? next(from, at, to, to_at, size, 0) : (errno = EXDEV, -1);
    if (result >= 0 || (errno != EXDEV && errno != EOPNOTSUPP)) return result;
    errno = before;
    return copy_through_memory(from, at, to, to_at, size);
}

HOOK(ssize_t, copy_file_range, (int fd, off_t *at, int to, off_t *to_at, size_t size, unsigned flags)) {
    RangeCopier *next = NEXT(copy_file_range);
    if (may_be_streamed(fd) && is_stand_in(fd)) return errno = EXDEV, -1; /* `read` needs no whole copy */
    catch_up_with_source(fd);
    uint64_t device;
    bool is_a_copy = device_of_source(fd, &device);
    if (!is_a_copy && !may_be_streamed(fd)) return next(fd, at, to, to_at, size, flags);
    /* With nothing to copy, the kernel still makes all its checks. For a copy, that of the file system is the wrong
     * one. */
    int earlier = errno;
    if (next(fd, at, to, to_at, 0, flags) < 0 && !(is_a_copy && errno == EXDEV)) return -1;
    if (is_a_copy && !source_can_copy_to(next, fd, device, to)) return errno = EXDEV, -1;
    errno = earlier;
    SEND(copy_range(next, is_a_copy || from != fd, from, from_at, to, to_at, size));
}

/* FICLONE and FICLONERANGE, which old headers lack. */
#define CLONE_FILE 0x40049409u
#define CLONE_RANGE 0x4020940du

typedef struct {
    int64_t from;
    uint64_t offset, length, to_offset;
} ClonedRange;

/* Clones a copy's blocks only where its source's could be; and where a copy's cannot be, tries the source's. */
HOOK(int, ioctl, (int fd, unsigned long request, ...)) {
    va_list rest;
    va_start(rest, request);
    void *argument = va_arg(rest, void *);
    va_end(rest);
    bool is_range = (unsigned)request == CLONE_RANGE && argument;
    if (!is_range && (unsigned)request != CLONE_FILE) return NEXT(ioctl)(fd, request, argument);
    ClonedRange range = is_range ? *(ClonedRange *)argument : (ClonedRange){.from = (int)(intptr_t)argument};
    uint64_t device;
    if (!device_of_source(range.from, &device)) return NEXT(ioctl)(fd, request, argument);
    Reach reach = reach_of_clone(device, fd);
    if (reach == OUT_OF_REACH) return errno = EXDEV, -1;
    int before = errno, result = reach == WITHIN_REACH ? NEXT(ioctl)(fd, request, argument) : (errno = EXDEV, -1);
    if (result >= 0 || errno != EXDEV) return result;
    if ((range.from = open_source_of(range.from)) < 0) return errno = EXDEV, -1;
    errno = before;
    result = NEXT(ioctl)(fd, request, is_range ? &range : (void *)range.from);
    raw_close(range.from);
    return result;
}
