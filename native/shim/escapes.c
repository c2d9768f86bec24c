/* Ways to read a streamed file that do not pass through `read`, and so need a whole copy. The
 * program's descriptor stays what it is: its offset and its locks may be shared with others. */
#include <sys/mman.h>

#include "shim.h"

static void count_escape(Stream *stream) {
    BUFFER(buffer);
    stream->reads_source = true;
    count_bypass(BYPASS_NOT_BY_READ, buffer ? spell_entry(&shared, stream->entry, buffer) : NULL);
}

static int ask_for_whole(const Stream *stream, int wants, Reply *reply) {
    uint32_t piece = whole_piece(&shared.entries[stream->entry]);
    int copy = open_ready_copy(piece, O_CLOEXEC);
    *reply = (Reply){.origin = ORIGIN_NODE};
    return copy >= 0 ? copy : ask_agent((Request){.op = OP_COPY_WHOLE, .flags = wants, .piece = piece}, reply, O_CLOEXEC);
}

/* Returns NO_COPY if the descriptor itself is to be read: a huge file's copy is only begun, for later
 * opens. An object's is needed now, and without it this returns FAILED. */
int open_whole_copy(int fd) {
    if (!may_be_streamed(fd)) return NO_COPY;
    int error = errno, copy = NO_COPY;
    Stream *stream = stream_of(fd);
    if (stream && !stream->reads_source) {
        Reply reply;
        if ((copy = ask_for_whole(stream, 0, &reply)) >= 0) {
            if (!stream->counted_whole)
                count_read(reply.origin, shared.entries[stream->entry].size);
            else if (reply.origin != ORIGIN_NODE && !is_virtual(stream->entry))
                count_escape(stream); /* the window does not keep it, and each call would load it again */
            stream->counted_whole = true;
        } else if (is_virtual(stream->entry)) {
            error = error_for(&reply), copy = FAILED;
        } else {
            count_escape(stream);
        }
    }
    errno = error;
    return copy;
}

/* Closes the copy's own number. Leaves `streams` alone, which after vfork is the parent's. */
void put_in_place_of(int fd, int copy) {
    syscall(SYS_dup3, copy, fd, syscall(SYS_fcntl, fd, F_GETFD) & FD_CLOEXEC ? O_CLOEXEC : 0);
    raw_close(copy);
}

/* For a descriptor that may have duplicates. Returns false, with errno set, if stdio cannot read it. */
bool hand_to_stdio(int fd) {
    if (!may_be_streamed(fd)) return true;
    if (is_stand_in(fd)) return replace_stand_in(fd);
    KEEP_ERRNO;
    Stream *stream = stream_of(fd);
    if (!stream || stream->reads_source) return true;
    int copy = ask_for_whole(stream, WANT_FOR_LATER, &(Reply){0});
    if (copy >= 0) raw_close(copy);
    count_escape(stream);
    return true;
}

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
#define SEND(call)                                                                  \
    int from = open_whole_copy(fd);                                                 \
    if (from == FAILED) return errno = EINVAL, -1;                                  \
    if (from == NO_COPY) return from = fd, call;                                    \
    ssize_t sent = at ? call : take_offset(from, fd) ? moved_on(fd, call) : -1;     \
    raw_close(from);                                                                \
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
