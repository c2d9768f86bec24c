/* From a piece to a descriptor of its copy, and from such a descriptor back to the source. */
#include "copies.h"
#include "lookup.h"
#include "session.h"

static int open_below(const char *directory, CopyName name, int flags) {
    size_t length = strlen(directory);
    char path[length + COPY_NAME_SIZE];
    format_copy_name(mempcpy(path, directory, length), name);
    return raw_open(path, flags);
}

static int open_in_tier(int tier, CopyName name, int flags, struct stat *status) {
    static bool door_comes_first; /* it has worked where the agent's path did not */
    const char *ways[] = {shared.session->places.tiers[tier], door_to_tier()};
    bool has_door = !tier && *ways[1], first = has_door && LOAD(door_comes_first);
    int fd = open_below(ways[first], name, flags);
    if (fd < 0 && has_door && (fd = open_below(ways[!first], name, flags)) >= 0) STORE(door_comes_first, !first);
    if (fd < 0 || raw_fstat(fd, status) == 0) return fd;
    raw_close(fd);
    return -1;
}

int open_ready_copy(uint32_t piece, int flags) {
    uint8_t number = LOAD(shared.copy_tiers[piece]);
    struct stat status;
    int fd = number ? open_in_tier((number & ~UNVERIFIED) - 1, copy_name(&shared, piece), flags, &status) : -1;
    if (fd < 0) return -1;
    if (is_intact_copy(&shared, piece, &status, cache_owner) &&
        (!(number & UNVERIFIED) || verify_by_seal(&shared, piece, &status)))
        return fd;
    raw_close(fd);
    return -1;
}

static char *format_number(char *end, unsigned number) {
    do *--end = '0' + number % 10;
    while (number /= 10);
    return end;
}

/* Opens a copy in the agent's window, but to read only once it is known to be that: closing any other file could drop
 * our locks on it. */
int open_shown_in_window(uint32_t piece) {
    uint64_t shown = LOAD(shared.session->places.window[piece % MOST_IN_WINDOW]);
    if (!shown) return -1;
    char path[2 * FD_PATH_SIZE] = {0}, *start = format_number(path + sizeof path - 1, shown % (1 << DESCRIPTOR_BITS));
    start = format_number(memcpy(start - 4, "/fd/", 4), LOAD(shared.session->places.agent_pid));
    int place = raw_open(memcpy(start - 6, "/proc/", 6), O_PATH | O_CLOEXEC);
    if (place < 0) return -1;
    struct stat status;
    bool is_it = raw_fstat(place, &status) == 0 && !((window_mark(piece, &status) ^ shown) >> DESCRIPTOR_BITS) &&
                 is_stamped(&status, entry_of(&shared, piece)->hash, piece_size(&shared, piece), cache_owner);
    int copy = is_it ? raw_open(format_descriptor_path(path, place), O_RDONLY | O_CLOEXEC) : -1;
    raw_close(place);
    return copy;
}

uint32_t entry_of_copy(mode_t mode, int64_t mtime_s, int64_t mtime_ns) {
    if (!is_a_copys(mode)) return NO_ENTRY;
    KEEP_ERRNO;
    return find_by_hash(time_as_tag(mtime_s, mtime_ns));
}

/* Returns the entry of a copy's very version. All versions share its tag, but a name on a tier has the version. */
uint32_t version_of_copy(int fd, const struct stat *status) {
    uint32_t newest = entry_of_copy(status->st_mode, status->st_mtim.tv_sec, status->st_mtim.tv_nsec), alike = NO_ENTRY;
    if (newest == NO_ENTRY || !shared.earlier[newest]) return newest;
    KEEP_ERRNO;
    BUFFER(path);
    char link[FD_PATH_SIZE], name[COPY_NAME_SIZE];
    long length =
        path && fd >= 0 ? syscall(SYS_readlinkat, AT_FDCWD, format_descriptor_path(link, fd), path, PATH_SIZE) : 0;
    for (uint32_t id = newest; id; id = shared.earlier[id]) {
        const Entry *entry = &shared.entries[id];
        if (!is_known_as(entry, S_IFREG) || entry->size != (uint64_t)status->st_size) continue;
        format_copy_name(name, name_of_part(entry, 0, STORE_FORMAT));
        if (length > 0 && memmem(path, length, name, COPY_NAME_SIZE - 1)) return id;
        if (alike == NO_ENTRY) alike = id;
    }
    return alike;
}

/* Returns whether a file is the entry's. Where inodes cannot be compared, one that has changed is taken for another. */
static bool is_the_inode_of(uint32_t id, const struct stat *status) {
    return S_ISREG(status->st_mode) &&
           (status->st_ino == shared.entries[id].ino ||
            (shared.session->findings.inodes_differ && is_unchanged(&shared.entries[id], 0, status)));
}

bool stat_source(uint32_t id, struct stat *status) {
    BUFFER(buffer);
    const char *path = buffer ? format_entry_path(&shared, id, buffer) : NULL;
    return path && raw_stat(AT_FDCWD, path, status, 0) == 0 && is_the_inode_of(id, status);
}

int open_same_source(uint32_t id, int flags) {
    BUFFER(buffer);
    const char *path = buffer ? format_entry_path(&shared, id, buffer) : NULL;
    struct stat status;
    int fd = path && stat_source(id, &status) ? raw_open(path, O_RDONLY | O_CLOEXEC | flags) : -1;
    if (fd < 0 || (raw_fstat(fd, &status) == 0 && is_the_inode_of(id, &status))) return fd;
    raw_close(fd);
    return -1;
}

static const char *source_of(int fd, const struct stat *status, char *buffer) {
    uint32_t id = version_of_copy(fd, status);
    const char *path = id == NO_ENTRY || !buffer ? NULL : format_entry_path(&shared, id, buffer);
    if (!path || !has_fallback(id) || (check_mounts() == SAME_MOUNTS && is_trusted(id))) return path;
    /* The name may be another file's by now, and we cannot tell where ours went. */
    return stat_source(id, &(struct stat){0}) ? path : "/proc/self/fd/(deleted)";
}

/* Returns the path of a copy's source, or NULL for any other descriptor. */
const char *source_of_descriptor(int fd, char *buffer) {
    KEEP_ERRNO;
    struct stat status;
    return has_session() && raw_fstat(fd, &status) == 0 ? source_of(fd, &status, buffer) : NULL;
}

/* Opens the source of a copy, or returns -1 for any other descriptor. Does not keep errno. */
int open_source_of(int fd) {
    BUFFER(buffer);
    const char *path = source_of_descriptor(fd, buffer);
    return path ? raw_open(path, O_RDONLY | O_CLOEXEC) : -1;
}

bool device_of_source(int fd, uint64_t *device) {
    KEEP_ERRNO;
    struct stat status;
    if (!has_session() || raw_fstat(fd, &status) < 0) return false;
    uint32_t id = entry_of_copy(status.st_mode, status.st_mtim.tv_sec, status.st_mtim.tv_nsec);
    if (id != NO_ENTRY) *device = shared.session->findings.devices[shared.entries[id].device];
    return id != NO_ENTRY;
}

/* Returns the source's path if `path` is a link that leads to a copy, as /proc/self/fd/N may; or else `path`. */
const char *source_behind(int directory, const char *path, char *buffer) {
    KEEP_ERRNO;
    struct stat status;
    if (!path || !has_session() || raw_stat(directory, path, &status, AT_SYMLINK_NOFOLLOW) < 0 ||
        !S_ISLNK(status.st_mode))
        return path;
    return raw_stat(directory, path, &status, 0) < 0 ? path : source_of(-1, &status, buffer) ?: path;
}

/* Makes `fd` lead where `other` does, and closes `other`. Leaves `streams` alone, which after vfork is the parent's. */
void put_in_place_of(int fd, int other) {
    syscall(SYS_dup3, other, fd, syscall(SYS_fcntl, fd, F_GETFD) & FD_CLOEXEC ? O_CLOEXEC : 0);
    raw_close(other);
}
