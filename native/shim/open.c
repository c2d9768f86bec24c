/* The way of an open to read, from top to bottom. A trusted path leads straight to its entry (paths.c). Any other is
 * first opened at the source, which says what it is (checked.c). Then the entry's copy is opened (copies.c), or else
 * the agent is asked for one (agent.c). Last come open, openat and creat, in their 64-bit and fortified forms. */
#include <stdarg.h>

#include "changes.h"
#include "copies.h"
#include "descriptors.h"
#include "lookup.h"
#include "mappings.h"
#include "open.h"
#include "session.h"
#include "virtual/virtual.h"

/* The flags that mean the same for a copy. */
#define PLAIN_READ \
    (O_CLOEXEC | O_NOCTTY | O_NONBLOCK | O_NOFOLLOW | O_NOATIME | O_SYNC | O_APPEND | O_ASYNC | O_EXCL | 0100000)

static const Opening source = {.way = USE_SOURCE};

static Opening answer(int fd) { return (Opening){.way = ANSWERED, .fd = fd}; }

/* Answers with a descriptor that the agent has opened, and gives it the program's flags. */
static Opening answer_with_flags(int fd, int flags) {
    if (fd >= 0 && flags & (O_NONBLOCK | O_APPEND | O_NOATIME)) syscall(SYS_fcntl, fd, F_SETFL, flags);
    return answer(fd);
}

static Opening from_source(int way, uint32_t id) { return (Opening){.way = way, .found.entry = id}; }

/* Answers with the copy, or streams the source if the copy would hold too much memory. The program is to have it as
 * `number`, or as it is if that is negative. */
static Opening answer_or_stream(int copy, int number, uint32_t id, int origin, bool may_be_in_memory) {
    if (may_be_in_memory && is_in_memory(copy) && !take_memory_to_hold(number < 0 ? copy : number, id))
        return raw_close(copy), from_source(STREAM_SOURCE, id);
    count_open(id, origin);
    return answer(copy);
}

static Opening open_by_agent(uint32_t id, int number, const char *path, int flags) {
    const Entry *entry = &shared.entries[id];
    uint32_t piece = whole_piece(entry);
    Reply reply = {.status = is_serving() ? published_refusal(&shared, piece, ACCESS_OPEN) : STATUS_CLOSED};
    int fd = reply.status ? -1 : ask_agent((Request){.op = OP_OPEN, .piece = piece}, &reply, flags & O_CLOEXEC);
    if (fd >= 0) return answer_or_stream(answer_with_flags(fd, flags).fd, number, id, reply.origin, true);
    switch (reply.status) {
    case STATUS_STREAM: return from_source(STREAM_SOURCE, id);
    case STATUS_FULL:
    case STATUS_SLOWER:
    case STATUS_IN_MEMORY: count_source_file(bypass_for(&reply), path, entry->size); break;
    default: count_bypass(reply.status == STATUS_CHANGED ? BYPASS_CHANGED : BYPASS_FAULT, path, entry->size);
    }
    return from_source(VERIFY_SOURCE, id);
}

/* Opens the copy of a file that is trusted or has been checked. */
static Opening open_entry(uint32_t id, int number, const char *path, int flags, int *error) {
    const Entry *entry = &shared.entries[id];
    note_use(id, USE_OPENED);
    int fd = open_ready_copy(whole_piece(entry), flags & ~O_PATH);
    if (fd < 0 && has_fallback(id)) return open_by_agent(id, number, path, flags);
    if (fd < 0) return answer_with_flags(open_without_fallback(id, flags, error), flags);
    return answer_or_stream(fd, number, id, ORIGIN_NODE, shared.session->places.has_tier_in_memory);
}

static bool may_skip_the_source(uint32_t id, int flags) {
    const Entry *entry = &shared.entries[id];
    if (!has_fallback(id)) return true;
    if (flags & O_PATH || (flags & O_NOATIME && entry->uid != geteuid()) || was_locked(hash_inode(entry->ino)))
        return false;
    return may_be_copied(&shared, owner_of(id)) && is_allowed(own_rights(), id, R_OK);
}

/* Opens a virtual directory, with O_PATH: virtual/directories.c says why. */
static Opening open_directory(int directory, const char *path, int flags, int *error) {
    int fd = syscall(SYS_openat, directory, path, O_PATH | O_DIRECTORY | (flags & O_CLOEXEC));
    if (fd < 0) *error = errno;
    return answer(fd);
}

static Opening find_and_open(int directory, const char *path, int flags, int *error) {
    int follows = flags & O_NOFOLLOW ? 0 : FOLLOW;
    if ((flags & O_TMPFILE) == O_TMPFILE)
        return may_write(directory, path, FOLLOW) ? source : (*error = EROFS, answer(-1));
    if (flags & O_DIRECTORY && path && *path && is_a_virtual_directory(directory, path, follows))
        return open_directory(directory, path, flags, error);
    if (flags & ~(PLAIN_READ | O_PATH)) return source;
    int maps = open_own_maps(path, flags);
    if (maps >= 0) return answer(maps);
    Found found = look_up(directory, path, OR_ABSENT | (flags & O_PATH ? 0 : TO_OPEN) | follows);
    if (found.kind == TRUSTED && !has_fallback(found.entry) && S_ISDIR(shared.entries[found.entry].mode))
        return open_directory(directory, path, flags, error);
    if (found.kind == ABSENT) return *error = ENOENT, answer(-1);
    if (found.kind == OUTSIDE || (found.kind == TRUSTED && !S_ISREG(shared.entries[found.entry].mode))) return source;
    if (found.kind != TRUSTED || !may_skip_the_source(found.entry, flags)) {
        if (found.kind == TRUSTED) found.kind = CHECKED;
        return flags & O_PATH ? source : (Opening){.way = CHECK_SOURCE, .found = found};
    }
    Opening opening = open_entry(owner_of(found.entry), -1, path, flags, error);
    if (opening.way == ANSWERED) count(shared.session, COUNTER_OPENS_FROM_CATALOG, 1);
    if (opening.way == ANSWERED && opening.fd >= 0 && has_fallback(found.entry))
        hold(opening.fd, owner_of(found.entry));
    return opening;
}

Opening open_cached(int directory, const char *path, int flags) {
    attend_to_mappings();
    int error = errno;
    Opening opening = find_and_open(directory, path, flags & ~O_DIRECT, &error);
    if (opening.way <= CHECK_SOURCE && !all_have_fallbacks() && !(flags & (O_NOFOLLOW | O_DIRECTORY))) {
        BUFFER(buffer);
        const char *behind = source_behind(directory, path, buffer); /* a stand-in must not be reopened */
        if (behind != path) opening = find_and_open(directory, behind, flags & ~O_DIRECT, &error);
    }
    if ((flags & (O_DIRECT | O_PATH)) == O_DIRECT && opening.way == ANSWERED && !make_direct(opening.fd))
        raw_close(opening.fd), opening = source;
    errno = error;
    return opening;
}

/* Checks the open source, and puts its copy under the same number, which the program has yet to see. */
static Opening check_and_swap(int fd, Found found, int directory, const char *path, int flags) {
    struct stat status;
    int reason, error;
    if (raw_fstat(fd, &status) < 0) return source;
    uint32_t id = entry_of_source(fd, &status, found, directory, path, &reason);
    if (id == NO_ENTRY && reason != NOT_OURS_TO_COUNT) count_bypass(reason, path, status.st_size);
    if (id == NO_ENTRY) return source;
    if (was_locked(hash_inode(status.st_ino))) return from_source(STREAM_SOURCE, owner_of(id));
    Opening opening = open_entry(owner_of(id), fd, path, (flags & ~O_DIRECT) | O_CLOEXEC, &error);
    if (opening.way == ANSWERED && flags & O_DIRECT && !make_direct(opening.fd)) return raw_close(opening.fd), source;
    if (opening.way == ANSWERED) put_in_place_of(fd, opening.fd), hold(fd, owner_of(id));
    return opening.way == STREAM_SOURCE ? opening : source;
}

bool after_opening_source(int fd, Opening opening, int directory, const char *path, int flags) {
    if (may_be_held(fd)) held[fd].entry = 0, refund_memory(fd);
    if (opening.way == USE_SOURCE && fd >= 0 && path) note_if_a_copys_own_name(fd, path);
    if (opening.way == USE_SOURCE) return false;
    KEEP_ERRNO;
    if (fd < 0) {
        if (errno == ENOENT && opening.way == CHECK_SOURCE) compare_answer(&opening.found, NULL);
        return false;
    }
    if (opening.way == CHECK_SOURCE) opening = check_and_swap(fd, opening.found, directory, path, flags);
    if (opening.way == STREAM_SOURCE) start_streaming(fd, opening.found.entry);
    if (opening.way == VERIFY_SOURCE) check_source(fd, opening.found.entry, &(struct stat){0});
    return opening.way == STREAM_SOURCE;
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
    after_opening_source(fd, opening, directory, path, flags);                                            \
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
