/* The way of an open to read, from top to bottom: find the entry (paths.c), open its copy (copies.c), or else
 * ask the agent (agent.c). Then open, openat and creat, in their 64-bit and fortified forms. */
#include <stdarg.h>

#include "shim.h"
#include "virtual/virtual.h"

/* The flags that mean the same for a copy. */
#define PLAIN_READ \
    (O_CLOEXEC | O_NOCTTY | O_NONBLOCK | O_NOFOLLOW | O_NOATIME | O_SYNC | O_APPEND | O_ASYNC | O_EXCL | 0100000)

/* STATUS_OK if there is none. A few files are asked for all the same, so that the agent can revise its plan. */
static int published_refusal(uint32_t piece) {
    if (piece % WINDOW_SAMPLE == 0 && !LOAD(shared.session->needs_no_samples)) return STATUS_OK;
    switch (LOAD(shared.shortcuts[shared.pieces[piece].unit])) {
    case SHORTCUT_POOL_FULL: return STATUS_FULL;
    case SHORTCUT_STEP_ASIDE: return STATUS_SLOWER;
    case SHORTCUT_LEAVE_IN_MEMORY: return STATUS_IN_MEMORY;
    default: return STATUS_OK;
    }
}

static const Opening source = {.way = USE_SOURCE};

static Opening bypass(int reason, const char *path, const Entry *entry) {
    count_bypass(reason, path, entry->size);
    return source;
}

/* The catalog's size is out of date. */
static Opening bypass_changed(int directory, const char *path) {
    struct stat status;
    uint64_t size = raw_stat(directory, path, &status, 0) == 0 ? status.st_size : 0;
    if (size >= LEAST_CHECKPOINT) return (Opening){.way = CHECKPOINT, .entry = BYPASS_CHANGED};
    count_bypass(BYPASS_CHANGED, path, size);
    return source;
}

static Opening answer(int fd) { return (Opening){.way = ANSWERED, .fd = fd}; }

/* The agent opened this descriptor, without the program's flags. */
static Opening answer_with_flags(int fd, int flags) {
    if (fd >= 0 && flags & (O_NONBLOCK | O_APPEND | O_NOATIME)) syscall(SYS_fcntl, fd, F_SETFL, flags);
    return answer(fd);
}

static Opening open_by_agent(uint32_t id, int directory, const char *path, int flags) {
    const Entry *entry = &shared.entries[id];
    uint32_t piece = whole_piece(entry);
    Reply reply = {.status = published_refusal(piece)};
    int fd = reply.status ? -1 : ask_agent((Request){.op = OP_OPEN, .piece = piece}, &reply, flags & O_CLOEXEC);
    if (fd >= 0) {
        count_read(reply.origin, entry->size);
        return answer_with_flags(fd, flags);
    }
    switch (reply.status) {
    case STATUS_STREAM: return (Opening){.way = STREAM_SOURCE, .entry = id};
    case STATUS_FULL:
    case STATUS_SLOWER:
    case STATUS_IN_MEMORY:
        count_source_file(bypass_for(&reply), path, entry->size);
        return (Opening){.way = CHECK_SOURCE, .entry = id};
    case STATUS_CHANGED: return bypass_changed(directory, path);
    default: return bypass(BYPASS_FAULT, path, entry);
    }
}

static Opening find_and_open(int directory, const char *path, int flags, int *error) {
    if (flags & O_DIRECTORY) await_directories(directory, path);
    if (flags & ~(PLAIN_READ | O_PATH)) return source;
    int early = open_early_copy(directory, path, flags);
    if (early >= 0 || (early = open_own_maps(path, flags)) >= 0) return answer(early);
    int how = OR_ABSENT | (flags & O_PATH ? 0 : TO_OPEN) | (flags & O_NOFOLLOW ? 0 : FOLLOW);
    uint32_t id = look_up(directory, path, how);
    if (id == ABSENT) return *error = ENOENT, answer(-1);
    if (id == LARGE_AND_UNLISTED) return (Opening){.way = CHECKPOINT, .entry = BYPASS_NOT_IN_CATALOG};
    if (id == LARGE_AND_REPLACED) return (Opening){.way = CHECKPOINT, .entry = BYPASS_CHANGED};
    if (id == NO_ENTRY || !S_ISREG(shared.entries[id].mode)) return source;
    const Entry *entry = &shared.entries[owner_of(id)];
    if (has_fallback(id)) {
        if (flags & O_PATH || (flags & O_NOATIME && entry->uid != geteuid())) return source;
        if (!is_as_catalogued(id)) return bypass_changed(directory, path);
        if (entry->flags & FLAG_UNCACHED) return bypass(BYPASS_JOURNALED, path, entry);
        if (!is_allowed(own_rights(), id, R_OK)) return source;
    }
    note_use(owner_of(id), USE_OPENED);
    int fd = open_ready_copy(whole_piece(entry), flags & ~O_PATH);
    if (fd < 0 && has_fallback(id)) return open_by_agent(owner_of(id), directory, path, flags);
    if (fd < 0) return answer_with_flags(open_without_fallback(owner_of(id), flags, error), flags);
    count_read(ORIGIN_NODE, entry->size);
    return answer(fd);
}

Opening open_cached(int directory, const char *path, int flags) {
    attend_to_mappings();
    int error = errno;
    Opening opening = find_and_open(directory, path, flags & ~O_DIRECT, &error);
    if (opening.way == USE_SOURCE && !all_have_fallbacks() && !(flags & (O_NOFOLLOW | O_DIRECTORY))) {
        BUFFER(buffer);
        const char *behind = source_behind(directory, path, buffer); /* a stand-in must not be reopened */
        if (behind != path) opening = find_and_open(directory, behind, flags & ~O_DIRECT, &error);
    }
    if ((flags & (O_DIRECT | O_PATH)) == O_DIRECT && opening.way == ANSWERED && !make_direct(opening.fd))
        raw_close(opening.fd), opening = source;
    errno = error;
    return opening;
}

void after_opening_source(int fd, Opening opening) {
    KEEP_ERRNO;
    if (opening.way == CHECKPOINT) start_reading_checkpoint(fd, opening.entry);
    if (opening.way == STREAM_SOURCE) start_streaming(fd, opening.entry);
    if (opening.way == CHECK_SOURCE) check_source(fd, opening.entry, &(struct stat){0});
}

static bool needs_mode(int flags) { return flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE; }

/* `call` opens the source, and reads `path`, which may have been pointed elsewhere by then. */
#define OPEN(directory, flags, call)                                                                      \
    if (opens_to_write(flags)) {                                                                          \
        BUFFER(buffer);                                                                                   \
        return before_open_to_write(directory, &path, flags, buffer) ? notice_gpudirect(call, path) : -1; \
    }                                                                                                     \
    Opening opening = open_cached(directory, path, flags);                                                \
    if (opening.way == ANSWERED) return opening.fd;                                                       \
    int fd = call;                                                                                        \
    if (fd >= 0) after_opening_source(fd, opening);                                                       \
    return fd >= 0 ? fd : explained(fd, directory, path, ENOTDIR)

#define TAKE_MODE()                  \
    mode_t mode = 0;                 \
    if (needs_mode(flags)) {         \
        va_list rest;                \
        va_start(rest, flags);       \
        mode = va_arg(rest, mode_t); \
        va_end(rest);                \
    }

#define OPEN_FAMILY(suffix)                                                            \
    HOOK(int, open##suffix, (const char *path, int flags, ...)) {                      \
        TAKE_MODE();                                                                   \
        OPEN(AT_FDCWD, flags, NEXT(open##suffix)(path, flags, mode));                  \
    }                                                                                  \
    HOOK(int, __open##suffix, (const char *path, int flags, ...)) {                    \
        TAKE_MODE();                                                                   \
        OPEN(AT_FDCWD, flags, NEXT(__open##suffix)(path, flags, mode));                \
    }                                                                                  \
    HOOK(int, openat##suffix, (int directory, const char *path, int flags, ...)) {     \
        TAKE_MODE();                                                                   \
        OPEN(directory, flags, NEXT(openat##suffix)(directory, path, flags, mode));    \
    }                                                                                  \
    HOOK(int, __open##suffix##_2, (const char *path, int flags)) {                     \
        OPEN(AT_FDCWD, flags, NEXT(__open##suffix##_2)(path, flags));                  \
    }                                                                                  \
    HOOK(int, __openat##suffix##_2, (int directory, const char *path, int flags)) {    \
        OPEN(directory, flags, NEXT(__openat##suffix##_2)(directory, path, flags));    \
    }                                                                                  \
    HOOK(int, creat##suffix, (const char *path, mode_t mode)) {                        \
        OPEN(AT_FDCWD, O_WRONLY | O_CREAT | O_TRUNC, NEXT(creat##suffix)(path, mode)); \
    }

OPEN_FAMILY()
OPEN_FAMILY(64)
