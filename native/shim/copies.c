/* From a piece to a descriptor of its copy, and from such a descriptor back to the source. */
#include "shim.h"

static int open_below(const char *directory, CopyName name, int flags) {
    size_t length = strlen(directory);
    char path[length + COPY_NAME_SIZE];
    spell_copy(mempcpy(path, directory, length), name);
    return raw_open(path, flags);
}

int open_in_tier(int tier, CopyName name, int flags, struct stat *status) {
    static bool door_comes_first; /* it has worked where the agent's path did not */
    const char *ways[] = {shared.session->tiers[tier], door_to_tier()};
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

#define REMEMBERED 256

/* What fstat and its kin need of a copy that early.c has opened, until the catalog has it. */
static struct {
    uint64_t tag; /* 0 while the rest is being written */
    uint64_t copy_ino;
    struct stat status;
    char path[LONGEST_EARLY_PATH];
} remembered[REMEMBERED];
static uint32_t next_to_forget;

void remember_early_copy(uint64_t hash, uint64_t copy_ino, const struct stat *status, const char *path) {
    __typeof__(&remembered[0]) row = &remembered[ADD(next_to_forget, 1) % REMEMBERED];
    __atomic_store_n(&row->tag, 0, __ATOMIC_SEQ_CST);
    row->copy_ino = copy_ino, row->status = *status;
    strcpy(row->path, path);
    STORE(row->tag, hash >> TAG_SHIFT);
}

bool recall_early_copy(const struct stat *copy, struct stat *source, char *path) {
    if (!LOAD(next_to_forget) || !is_a_copys(copy->st_mode)) return false;
    uint64_t tag = time_as_tag(copy->st_mtim.tv_sec, copy->st_mtim.tv_nsec) >> TAG_SHIFT;
    for (uint32_t age = 1, next = LOAD(next_to_forget); age <= REMEMBERED; age++) {
        __typeof__(&remembered[0]) row = &remembered[(next - age) % REMEMBERED];
        /* The tag is the path's, so a later version's copy has it too. */
        if (LOAD(row->tag) != tag || row->copy_ino != copy->st_ino || row->status.st_size != copy->st_size) continue;
        struct stat status = row->status;
        if (path) memcpy(path, row->path, LONGEST_EARLY_PATH);
        __atomic_thread_fence(__ATOMIC_ACQUIRE);
        if (LOAD(row->tag) == tag) return *source = status, true;
    }
    return false;
}

uint32_t entry_of_copy(mode_t mode, int64_t mtime_s, int64_t mtime_ns) {
    if (!is_a_copys(mode)) return NO_ENTRY;
    KEEP_ERRNO;
    await_catalog_for_a_copy();
    return has_catalog() ? find_tag(&shared, time_as_tag(mtime_s, mtime_ns)) : NO_ENTRY;
}

static bool is_reached_by_its_path(uint32_t id) {
    if (!is_as_catalogued(id) || !check_mounts()) return !has_fallback(id);
    while (id && !is_covered(id)) id = shared.entries[id].parent;
    return !id;
}

static const char *source_of(const struct stat *status, char *buffer) {
    if (buffer && is_a_copys(status->st_mode) && !has_catalog()) {
        BUFFER(spelled);
        if (spelled && recall_early_copy(status, &(struct stat){0}, spelled) &&
            resolve(AT_FDCWD, spelled, 0, buffer, &(Resolved){0}))
            return buffer;
    }
    uint32_t id = entry_of_copy(status->st_mode, status->st_mtim.tv_sec, status->st_mtim.tv_nsec);
    const char *path = id == NO_ENTRY || !buffer ? NULL : spell_entry(&shared, id, buffer);
    struct stat now;
    if (!path || is_reached_by_its_path(id)) return path;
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

/* Returns a new descriptor, or -1 unless `fd` is a copy's. Does not keep errno. */
int open_source_of(int fd) {
    BUFFER(buffer);
    const char *path = source_of_descriptor(fd, buffer);
    return path ? raw_open(path, O_RDONLY | O_CLOEXEC) : -1;
}

bool device_of_source(int fd, uint64_t *device) {
    KEEP_ERRNO;
    struct stat status;
    if (!has_session() || raw_fstat(fd, &status) < 0) return false;
    if (recall_early_copy(&status, &status, NULL)) return *device = status.st_dev, true;
    uint32_t id = entry_of_copy(status.st_mode, status.st_mtim.tv_sec, status.st_mtim.tv_nsec);
    if (id != NO_ENTRY) *device = shared.session->devices[shared.entries[id].device];
    return id != NO_ENTRY;
}

/* /proc/self/fd/N reopens whatever N is, and so does any link to it. Returns the path itself unless that is a copy. */
const char *source_behind(int directory, const char *path, char *buffer) {
    KEEP_ERRNO;
    struct stat status;
    if (!path || !has_session() || raw_stat(directory, path, &status, AT_SYMLINK_NOFOLLOW) < 0 ||
        !S_ISLNK(status.st_mode))
        return path;
    return raw_stat(directory, path, &status, 0) < 0 ? path : source_of(&status, buffer) ?: path;
}

/* Makes `fd` lead where `other` does, and closes `other`. Leaves `streams` alone, which after vfork is the parent's. */
void put_in_place_of(int fd, int other) {
    syscall(SYS_dup3, other, fd, syscall(SYS_fcntl, fd, F_GETFD) & FD_CLOEXEC ? O_CLOEXEC : 0);
    raw_close(other);
}
