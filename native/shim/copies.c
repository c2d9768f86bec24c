/* From a path to a descriptor of its copy, and from such a descriptor back to the source. */
#include "shim.h"

/* The flags that mean the same for a copy. */
#define PLAIN_READ (O_CLOEXEC | O_NOCTTY | O_NONBLOCK | O_NOFOLLOW | O_DIRECT | O_NOATIME | O_SYNC | O_APPEND | 0100000)

int open_ready_copy(uint32_t piece, int flags) {
    uint8_t place = LOAD(shared.copy_tiers[piece]);
    if (!place || place > MAX_TIERS) return -1;
    const char *tier = shared.session->tiers[place - 1];
    size_t length = strlen(tier);
    char path[length + COPY_NAME_SIZE];
    spell_copy(mempcpy(path, tier, length), copy_name(&shared, piece));
    int fd = raw_open(path, flags);
    struct stat status;
    if (fd < 0 || (raw_fstat(fd, &status) == 0 && is_intact_copy(&shared, piece, &status, cache_owner))) return fd;
    raw_close(fd);
    return -1;
}

/* A sample of the files is asked for all the same, so that the agent can revise its plan. */
static bool is_planned_from_the_source(uint32_t piece) {
    return LOAD(shared.shortcuts[shared.pieces[piece].unit]) == SHORTCUT_POOL_FULL && piece % WINDOW_SAMPLE;
}

static const Opening source = {.way = USE_SOURCE};

static Opening bypass(int reason, const char *path) {
    count_bypass(reason, path);
    return source;
}

static Opening answer(int fd) { return (Opening){.way = ANSWERED, .fd = fd}; }

static Opening answer_with_flags(int fd, int flags) {
    if (flags & (O_NONBLOCK | O_APPEND | O_NOATIME)) syscall(SYS_fcntl, fd, F_SETFL, flags & ~O_DIRECT);
    return answer(fd);
}

static Opening open_file(uint32_t id, const char *path, int flags) {
    const Entry *entry = &shared.entries[id];
    uint32_t piece = whole_piece(entry);
    Reply reply = {.status = STATUS_FULL};
    int fd = is_planned_from_the_source(piece) ? -1 : ask_agent((Request){.op = OP_OPEN, .piece = piece}, &reply, flags & O_CLOEXEC);
    if (fd >= 0) {
        count_read(reply.origin, entry->size);
        return answer_with_flags(fd, flags);
    }
    switch (reply.status) {
    case STATUS_STREAM:
        return (Opening){.way = STREAM_SOURCE, .entry = id};
    case STATUS_FULL:
        count(shared.session, COUNTER_BYTES_FROM_SOURCE, entry->size);
        count_bypass(BYPASS_POOL_FULL, path);
        return (Opening){.way = CHECK_SOURCE, .entry = id};
    case STATUS_CHANGED:
        return bypass(BYPASS_CHANGED, path);
    default:
        return bypass(BYPASS_FAULT, path);
    }
}

/* For a chunked object, the agent sends a stand-in. */
static Opening open_object(uint32_t id, int flags, int *error) {
    Reply reply;
    int fd = ask_agent((Request){.op = OP_OPEN, .piece = whole_piece(&shared.entries[id])}, &reply, flags & O_CLOEXEC);
    if (fd < 0) {
        *error = error_for(&reply);
        return answer(-1);
    }
    if (reply.status == STATUS_STREAM)
        start_streaming(fd, id);
    else
        count_read(reply.origin, shared.entries[id].size);
    return answer_with_flags(fd, flags);
}

static Opening find_and_open(int directory, const char *path, int flags, int *error) {
    if (flags & O_DIRECTORY) await_directories(directory, path);
    if (flags & ~(PLAIN_READ | O_PATH)) return source;
    uint32_t id = look_up(directory, path, (flags & O_PATH ? 0 : TO_OPEN) | (flags & O_NOFOLLOW ? 0 : FOLLOW));
    if (id == NO_ENTRY || !S_ISREG(shared.entries[id].mode)) return source;
    const Entry *entry = &shared.entries[owner_of(id)];
    if (!is_virtual(id)) {
        if (flags & O_PATH || (flags & O_NOATIME && entry->uid != geteuid())) return source;
        if (!is_as_catalogued(id)) return bypass(BYPASS_CHANGED, path);
        if (entry->flags & FLAG_UNCACHED) return bypass(BYPASS_JOURNALED, path);
    }
    int fd = open_ready_copy(whole_piece(entry), flags & ~O_PATH);
    if (fd < 0) return is_virtual(id) ? open_object(id, flags, error) : open_file(owner_of(id), path, flags);
    count_read(ORIGIN_NODE, entry->size);
    return answer(fd);
}

Opening open_cached(int directory, const char *path, int flags) {
    int error = errno;
    Opening opening;
    if (names_a_descriptor(path) && has_session() && shared.session->has_virtual_datasets) {
        BUFFER(buffer); /* a stand-in, reopened, would read as zeros */
        opening = find_and_open(directory, source_behind(path, buffer), flags, &error);
    } else {
        opening = find_and_open(directory, path, flags, &error);
    }
    errno = error;
    return opening;
}

uint32_t entry_of_copy(mode_t mode, int64_t mtime_s, int64_t mtime_ns) {
    if (!is_a_copys(mode)) return NO_ENTRY;
    KEEP_ERRNO;
    return has_catalog() ? find_tag(&shared, time_as_tag(mtime_s, mtime_ns)) : NO_ENTRY;
}

static const char *source_of(const struct stat *status, char *buffer) {
    uint32_t id = entry_of_copy(status->st_mode, status->st_mtim.tv_sec, status->st_mtim.tv_nsec);
    const char *path = id == NO_ENTRY || !buffer ? NULL : spell_entry(&shared, id, buffer);
    struct stat now;
    if (!path || is_as_catalogued(id)) return path;
    /* The name may be another file's by now, and we cannot tell where ours went. */
    bool same = raw_stat(AT_FDCWD, path, &now, 0) == 0 && now.st_ino == shared.entries[id].ino;
    return same ? path : "/proc/self/fd/(deleted)";
}

/* Returns NULL unless the descriptor is a copy's. */
const char *source_of_descriptor(int fd, char *buffer) {
    KEEP_ERRNO;
    struct stat status;
    return has_session() && raw_fstat(fd, &status) == 0 ? source_of(&status, buffer) : NULL;
}

bool names_a_descriptor(const char *path) {
    if (!path || path[0] != '/' || (path[1] != 'p' && path[1] != 'd')) return false;
    return (!strncmp(path, "/proc/", 6) || !strncmp(path, "/dev/fd/", 8) || !strncmp(path, "/dev/std", 8));
}

/* /proc/self/fd/N reopens whatever N is. Returns the path itself unless that is a copy. */
const char *source_behind(const char *path, char *buffer) {
    KEEP_ERRNO;
    struct stat status;
    if (!names_a_descriptor(path) || raw_stat(AT_FDCWD, path, &status, 0) < 0) return path;
    return source_of(&status, buffer) ?: path;
}
