/* fopen and freopen, which reach the kernel without calling the `open` that we interpose. */
#include <stdio.h>

#include "changes.h"
#include "copies.h"
#include "descriptors.h"
#include "mappings.h"
#include "open.h"
#include "session.h"
#include "virtual/virtual.h"

#define UNUSUAL O_PATH /* for a mode that is left to libc */

static int flags_of(const char *mode) {
    if (!mode || !*mode || !strchr("rwa", *mode)) return UNUSUAL;
    int flags = *mode == 'r' ? O_RDONLY : O_WRONLY | O_CREAT | (*mode == 'w' ? O_TRUNC : O_APPEND);
    for (mode++; *mode && *mode != ','; mode++) {
        if (*mode == '+') flags = (flags & ~O_ACCMODE) | O_RDWR;
        if (*mode == 'e') flags |= O_CLOEXEC;
        if (*mode == 'x' && flags & O_CREAT) flags |= O_EXCL;
    }
    /* fdopen would ignore a ",ccs=" encoding. */
    return *mode == ',' && !opens_to_write(flags) ? UNUSUAL : flags;
}

/* Puts a whole copy in the place of a descriptor that was opened just now, and so has no duplicates. */
static bool make_readable_by_stdio(int fresh) {
    int copy = open_whole_copy(fresh);
    if (copy >= 0) put_in_place_of(fresh, copy);
    return copy != FAILED;
}

/* Follows an open FILE like a mapping, at its own address, so that the copy is made while it lasts. stdio's reads are
 * as unseen as page faults, and may be few: py-lmdb reads only a header so. */
static void follow_file(FILE *stream) {
    int fd = fileno(stream), interest = -1;
    if (may_be_streamed(fd) && was_locked(hash_inode(streams[fd].ino))) return;
    int copy = open_copy_to_map(fd, &interest);
    uint32_t id = may_be_streamed(fd) ? streams[fd].entry : 0;
    if (copy >= 0 && is_in_memory(copy) && !take_memory_to_hold(fd, id))
        return raw_close(copy), count_as_lacking_memory(id);
    if (copy >= 0) put_in_place_of(fd, copy), hold(fd, id);
    if (interest >= 0) follow_mapping(stream, 1, fd, interest);
}

/* Has the copy finished if the file has been read far into, since it will most likely be read again. */
static void before_closing(FILE *stream) {
    if (!LOAD(followed_mappings) || !stop_following(stream)) return;
    KEEP_ERRNO;
    int fd = fileno(stream);
    Stream *file = may_be_streamed(fd) && syscall(SYS_lseek, fd, 0, SEEK_CUR) > CHUNK_SIZE ? stream_of(fd) : NULL;
    if (!file) return;
    Request request = {
        .op = OP_COPY_WHOLE, .flags = WANT_FOR_LATER, .piece = whole_piece(&shared.entries[file->entry])};
    int copy = ask_agent(request, &(Reply){0}, O_CLOEXEC);
    if (copy >= 0) raw_close(copy);
}

HOOK(int, fclose, (FILE *stream)) {
    before_closing(stream);
    return NEXT(fclose)(stream);
}

/* stdio reads unseen. These are the calls by which a program comes back to a file that may have grown. */
#define READS_AGAIN(type, name, parameters, arguments)    \
    HOOK(type, name, parameters) {                        \
        int before = errno, fd = fileno_unlocked(stream); \
        errno = before;                                   \
        catch_up_with_source(fd);                         \
        return NEXT(name) arguments;                      \
    }

READS_AGAIN(void, clearerr, (FILE * stream), (stream))
READS_AGAIN(void, rewind, (FILE * stream), (stream))

/* Defines the seeks, which come too often for a look at the source each time. */
#define SEEKS(name, parameters, arguments)                                               \
    HOOK(int, name, parameters) {                                                        \
        int before = errno, fd = fileno_unlocked(stream);                                \
        errno = before;                                                                  \
        if (may_be_held(fd) && is_due_a_look(&held[fd].watch)) catch_up_with_source(fd); \
        return NEXT(name) arguments;                                                     \
    }

SEEKS(fseek, (FILE * stream, long offset, int whence), (stream, offset, whence))
SEEKS(fseeko, (FILE * stream, off_t offset, int whence), (stream, offset, whence))
SEEKS(fseeko64, (FILE * stream, off_t offset, int whence), (stream, offset, whence))

static FILE *from_source(FILE *stream, const char *path, int flags, Opening opening) {
    bool is_a_stream = after_opening_source(stream ? fileno(stream) : -1, opening, AT_FDCWD, path, flags);
    if (!stream) return explained(-1, AT_FDCWD, path, EINVAL), NULL;
    if (is_a_stream) follow_file(stream);
    return stream;
}

/* Prepares a descriptor that may have duplicates, and so must stay the source's if it is that. Returns false, with
 * errno set, if stdio cannot read it. */
static bool hand_to_stdio(int fd) {
    if (!may_be_streamed(fd)) return true;
    if (is_stand_in(fd)) return replace_stand_in(fd);
    want_whole_copy_later(fd);
    return true;
}

HOOK(FILE *, fdopen, (int fd, const char *mode)) { return hand_to_stdio(fd) ? NEXT(fdopen)(fd, mode) : NULL; }

static Opening open_for_stdio(const char *path, int flags) {
    Opening opening = flags == UNUSUAL ? (Opening){.way = USE_SOURCE} : open_cached(AT_FDCWD, path, flags);
    if (opening.way == ANSWERED && !make_readable_by_stdio(opening.fd)) {
        raw_close(opening.fd);
        opening.fd = -1;
    }
    return opening;
}

static FILE *open_stream(FILE *(*next)(const char *, const char *), const char *path, const char *mode) {
    int flags = flags_of(mode);
    if (opens_to_write(flags)) {
        BUFFER(buffer);
        return before_open_to_write(AT_FDCWD, &path, flags, buffer) ? next(path, mode) : NULL;
    }
    Opening opening = open_for_stdio(path, flags);
    if (opening.way == ANSWERED) {
        if (opening.fd < 0) return NULL;
        KEEP_ERRNO;
        FILE *stream = NEXT(fdopen)(opening.fd, mode);
        if (stream) return stream;
        raw_close(opening.fd);
    }
    return from_source(next(path, mode), path, flags, opening);
}

/* Returns whether the link can be opened. A failed freopen closes the stream, so it must not be tried in vain. */
static bool can_reopen(const char *link) {
    KEEP_ERRNO;
    int fd = raw_open(link, O_RDONLY | O_CLOEXEC);
    if (fd >= 0) raw_close(fd);
    return fd >= 0;
}

static FILE *reopen_stream(FILE *(*next)(const char *, const char *, FILE *), const char *path, const char *mode,
                           FILE *stream) {
    int flags = flags_of(mode);
    char name[FD_PATH_SIZE];
    before_closing(stream);
    if (opens_to_write(flags)) {
        BUFFER(buffer);
        const char *given = path ?: format_descriptor_path(name, fileno(stream));
        const char *source = given;
        if (!before_open_to_write(AT_FDCWD, &source, flags, buffer)) return NULL;
        return next(source == given ? path : source, mode, stream);
    }
    if (!path && !hand_to_stdio(fileno(stream))) return NULL;
    Opening opening = open_for_stdio(path, flags);
    if (opening.way != ANSWERED) return from_source(next(path, mode, stream), path, flags, opening);
    int fd = opening.fd;
    if (fd < 0) return NULL;
    /* With the stream's descriptor closed already, ours has taken the number that it will get. */
    if (fd == fileno(stream) || !can_reopen(format_descriptor_path(name, fd))) {
        raw_close(fd);
        return next(path, mode, stream);
    }
    stream = next(format_descriptor_path(name, fd), mode, stream);
    if (stream && may_be_held(fd)) hold(fileno(stream), held[fd].entry);
    raw_close(fd);
    return stream;
}

#define STDIO_FAMILY(suffix)                                                            \
    HOOK(FILE *, fopen##suffix, (const char *path, const char *mode)) {                 \
        return open_stream(NEXT(fopen##suffix), path, mode);                            \
    }                                                                                   \
    HOOK(FILE *, freopen##suffix, (const char *path, const char *mode, FILE *stream)) { \
        return reopen_stream(NEXT(freopen##suffix), path, mode, stream);                \
    }

STDIO_FAMILY()
STDIO_FAMILY(64)
