/* `read` and its kin, served from chunks where the descriptor is a stream; and the calls that duplicate one. */
#include <stdarg.h>
#include <sys/uio.h>

#include "changes.h"
#include "copies.h"
#include "descriptors.h"
#include "lookup.h"
#include "mappings.h"
#include "session.h"
#include "virtual/virtual.h"

#define MAX_READ 0x7ffff000 /* the most that Linux reads in one call */
#define NOT_OURS (-2)
#define ASKING_MS 500 /* A reader asks the agent at least this often, so that the window keeps its chunk. */

static bool read_fully(int fd, char *out, size_t size, uint64_t offset) {
    for (long got; size; out += got, offset += got, size -= got)
        if ((got = syscall(SYS_pread64, fd, out, size, offset)) <= 0) return false;
    return true;
}

/* Reads a range of one piece. Returns 0, or an errno. */
static int read_piece(uint32_t piece, char *out, size_t size, uint64_t offset, Run run, int64_t *asked_at) {
    Reply reply = {.origin = ORIGIN_NODE, .offset = offset};
    int fd = open_ready_copy(piece, O_CLOEXEC);
    Request request = {OP_READ, 0, piece, offset, .length = size, .run = run};
    /* The agent must hear of a reader that enters or leaves a piece, to fetch the next ones. */
    bool is_in_the_middle = offset >= size && offset + size < piece_size(&shared, piece);
    if (fd < 0 && is_in_the_middle && now_ms() - *asked_at < ASKING_MS) fd = open_shown_in_window(piece);
    if (fd < 0) *asked_at = now_ms(), fd = ask_agent(request, &reply, O_CLOEXEC);
    bool served = fd >= 0 && read_fully(fd, out, size, reply.offset);
    if (fd >= 0) raw_close(fd);
    if (served)
        count_read(reply.origin, size), count_as_surely_read(shared.pieces[piece].entry, size);
    else
        count_source_range(bypass_for(&reply), has_fallback(shared.pieces[piece].entry) ? size : 0);
    return served ? 0 : error_for(&reply);
}

static int read_range(int fd, Stream *stream, char *out, size_t size, uint64_t offset) {
    const Entry *entry = &shared.entries[stream->entry];
    extend_run(stream, offset, size);
    Run run = stream->run;
    bool whole = !(entry->flags & FLAG_HUGE) || is_ready(&shared, whole_piece(entry));
    for (size_t part; size; out += part, offset += part, size -= part) {
        part = SMALLER(size, CHUNK_SIZE - offset % CHUNK_SIZE);
        uint32_t piece = whole ? whole_piece(entry) : entry->link + offset / CHUNK_SIZE;
        run.bytes_to_come = size - part;
        int error = read_piece(piece, out, part, whole ? offset : offset % CHUNK_SIZE, run, &stream->asked_at);
        if (error && !read_fully(fd, out, part, offset)) return error;
    }
    return 0;
}

/* Reads a changed source for a copy's descriptor, whose offset must stay where its duplicates have it. */
static ssize_t read_changed(int fd, int source, const struct iovec *parts, int part_count, off_t offset) {
    off_t at = offset < 0 ? syscall(SYS_lseek, fd, 0, SEEK_CUR) : offset;
    ssize_t done = syscall(SYS_preadv, source, parts, part_count, at, 0);
    KEEP_ERRNO;
    raw_close(source);
    if (done > 0 && offset < 0) syscall(SYS_lseek, fd, done, SEEK_CUR);
    if (done > 0) count_bypass(BYPASS_CHANGED, NULL, done);
    return done;
}

/* Serves a stream's read, or returns NOT_OURS. An offset of -1 means the descriptor's own. */
static ssize_t serve(int fd, const struct iovec *parts, int part_count, off_t offset, int *error) {
    KEEP_ERRNO;
    if (!parts || part_count <= 0 || part_count > UIO_MAXIOV) return NOT_OURS;
    size_t wanted = 0;
    for (int i = 0; i < part_count; i++) {
        if ((ssize_t)parts[i].iov_len < 0) return NOT_OURS;
        wanted = SMALLER(wanted + parts[i].iov_len, (size_t)MAX_READ);
    }
    Stream *stream = stream_of(fd);
    int reason;
    if (!stream && is_left_to_the_source(fd, &reason)) count_bypass(reason, NULL, wanted);
    if (!stream) return NOT_OURS;
    /* Claiming the range in one seek keeps threads that share the offset from reading the same bytes. */
    bool seeks = offset < 0;
    if (seeks && (offset = syscall(SYS_lseek, fd, wanted, SEEK_CUR) - wanted) < 0) return NOT_OURS;
    uint64_t file_size = shared.entries[stream->entry].size;
    size_t total = (uint64_t)offset < file_size ? SMALLER(wanted, file_size - offset) : 0, done = 0;
    if (seeks && offset >= STALE_OFFSET) *error = EIO;
    for (; done < total; parts++) {
        size_t size = SMALLER(parts->iov_len, total - done);
        if ((*error = read_range(fd, stream, parts->iov_base, size, offset + done))) break;
        done += size;
    }
    if (seeks && done < wanted) syscall(SYS_lseek, fd, (off_t)(done - wanted), SEEK_CUR);
    /* The source's own errors, and its end, are had by asking it. */
    if (!done && has_fallback(stream->entry)) return NOT_OURS;
    return done || !*error ? (ssize_t)done : -1;
}

/* Most reads are none of our business, and for them the hook is a test and a jump.
 * EBADF may come from a stand-in that was inherited, and that we have yet to learn of. */
#define READS(name, parameters, arguments, usual, parts, part_count, offset)                                         \
    __attribute__((noinline)) static ssize_t attend_##name parameters;                                               \
    HOOK(ssize_t, name, parameters) {                                                                                \
        bool is_ours = may_be_streamed(fd) || may_be_held(fd) || !all_have_fallbacks() || LOAD(followed_mappings);   \
        return is_ours ? attend_##name arguments : NEXT(name) arguments;                                             \
    }                                                                                                                \
    static ssize_t attend_##name parameters {                                                                        \
        attend_to_mappings();                                                                                        \
        int error = 0, before = errno;                                                                               \
        ssize_t result = may_be_streamed(fd) && (usual) ? serve(fd, parts, part_count, offset, &error) : NOT_OURS;   \
        if (result == -1) errno = error;                                                                             \
        if (result != NOT_OURS) return result;                                                                       \
        int source = may_be_held(fd) && (usual) ? follow_source(fd, false) : NO_COPY;                                \
        if (source >= 0) return read_changed(fd, source, parts, part_count, offset);                                 \
        result = NEXT(name) arguments;                                                                               \
        if (result > 0 && may_be_held(fd)) count_held_read(fd, result);                                              \
        if (!result && may_be_held(fd) && (usual)) {                                                                 \
            if ((source = follow_source(fd, true)) >= 0) return read_changed(fd, source, parts, part_count, offset); \
            if (!may_be_held(fd)) return NEXT(name) arguments;                                                       \
        }                                                                                                            \
        if (result < 0 && errno == EBADF && fd >= 0 && is_a_virtual_directory(fd, "", FOLLOW)) errno = EISDIR;       \
        if (result >= 0 || errno != EBADF || may_be_streamed(fd) || !is_stand_in(fd)) return result;                 \
        errno = before;                                                                                              \
        return attend_##name arguments;                                                                              \
    }

#define ONE_PART (&(struct iovec){out, size})
#define PARTS const struct iovec *parts, int part_count

READS(read, (int fd, void *out, size_t size), (fd, out, size), true, ONE_PART, 1, -1)
READS(__read_chk, (int fd, void *out, size_t size, size_t capacity), (fd, out, size, capacity), size <= capacity,
      ONE_PART, 1, -1)
READS(readv, (int fd, PARTS), (fd, parts, part_count), true, parts, part_count, -1)

#define PREAD_FAMILY(suffix, v2)                                                                                    \
    READS(pread##suffix, (int fd, void *out, size_t size, off_t at), (fd, out, size, at), at >= 0, ONE_PART, 1, at) \
    READS(__pread##suffix##_chk, (int fd, void *out, size_t size, off_t at, size_t capacity),                       \
          (fd, out, size, at, capacity), at >= 0 && size <= capacity, ONE_PART, 1, at)                              \
    READS(preadv##suffix, (int fd, PARTS, off_t at), (fd, parts, part_count, at), at >= 0, parts, part_count, at)   \
    READS(preadv##v2, (int fd, PARTS, off_t at, int flags), (fd, parts, part_count, at, flags), at >= -1 && !flags, \
          parts, part_count, at)

PREAD_FAMILY(, 2)
PREAD_FAMILY(64, 64v2)

static int twin_of(int fd, int twin) {
    if (twin < 0 || twin >= MAX_FD || twin == fd) return twin;
    if (may_be_streamed(fd)) streams[twin] = streams[fd];
    if (may_be_held(fd)) held[fd].is_shared = true, held[fd].twin = twin, keep_counted(fd, held[fd].entry);
    if (may_be_held(fd) || may_be_held(twin)) held[twin] = may_be_held(fd) ? held[fd] : (Held){0};
    return twin;
}

/* Gives back the source when a shell picks a high number, as for `exec 9< file; flock 9`. The program that locks it
 * could not swap the shell's descriptor. */
static void before_renumbering(int fd, int twin) {
    before_duplicating(fd, twin);
    if (twin > STDERR_FILENO && twin != fd && may_be_held(fd) && !held[fd].is_shared) give_back_source(fd);
}

HOOK(int, dup, (int fd)) { return twin_of(fd, NEXT(dup)(fd)); }

HOOK(int, dup2, (int fd, int twin)) {
    before_renumbering(fd, twin);
    return twin_of(fd, NEXT(dup2)(fd, twin));
}

HOOK(int, dup3, (int fd, int twin, int flags)) {
    before_renumbering(fd, twin);
    return twin_of(fd, NEXT(dup3)(fd, twin, flags));
}

static int control(Controller *next, int fd, int command, void *argument) {
    if (command == F_SETFL) return set_status_flags(next, fd, (int)(intptr_t)argument);
    int before = errno,
        result = corrected_fcntl(lock_by_fcntl(next, fd, command, argument), fd, command, argument, before);
    if (command == F_GETFL) return shown_status_flags(fd, result);
    return command == F_DUPFD || command == F_DUPFD_CLOEXEC ? twin_of(fd, result) : result;
}

#define FCNTL(name)                                        \
    HOOK(int, name, (int fd, int command, ...)) {          \
        va_list rest;                                      \
        va_start(rest, command);                           \
        void *argument = va_arg(rest, void *);             \
        va_end(rest);                                      \
        return control(NEXT(name), fd, command, argument); \
    }

FCNTL(fcntl)
FCNTL(fcntl64)
