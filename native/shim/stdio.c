/* fopen and freopen, which reach the kernel without calling the `open` that we interpose. */
#include <stdio.h>

#include "shim.h"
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

/* Nothing shares a descriptor that was opened just now, so a whole copy can take its place. */
static bool make_readable_by_stdio(int fresh) {
    int copy = open_whole_copy(fresh);
    if (copy >= 0) put_in_place_of(fresh, copy);
    return copy != FAILED;
}

static FILE *from_source(FILE *stream, const char *path, Opening opening) {
    if (!stream) return explained(-1, AT_FDCWD, path, EINVAL), NULL;
    after_opening_source(fileno(stream), opening);
    if (is_a_checkpoint(fileno(stream))) count_bypass(BYPASS_NOT_BY_READ, path, UNSIZED);
    if (opening.way == STREAM_SOURCE) make_readable_by_stdio(fileno(stream));
    return stream;
}

/* For a descriptor that may have duplicates, and so must stay the source's if it is that. Returns false, with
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
    return from_source(next(path, mode), path, opening);
}

/* A failed freopen closes the stream, so the copy is tried only when nothing can go wrong. */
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
    if (opens_to_write(flags)) {
        BUFFER(buffer);
        const char *given = path ?: spell_descriptor(name, fileno(stream));
        const char *source = given;
        if (!before_open_to_write(AT_FDCWD, &source, flags, buffer)) return NULL;
        return next(source == given ? path : source, mode, stream);
    }
    if (!path && !hand_to_stdio(fileno(stream))) return NULL;
    Opening opening = open_for_stdio(path, flags);
    if (opening.way != ANSWERED) return from_source(next(path, mode, stream), path, opening);
    int fd = opening.fd;
    if (fd < 0) return NULL;
    /* With the stream's descriptor closed already, ours has taken the number that it will get. */
    if (fd == fileno(stream) || !can_reopen(spell_descriptor(name, fd))) {
        raw_close(fd);
        return next(path, mode, stream);
    }
    stream = next(spell_descriptor(name, fd), mode, stream);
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
