/* Serves an earlier job's copies while this job's scan is still under way. A copy's name follows from its file's path
 * and attributes, so one look at the source finds it; and its seal stands for its checksum. */
#include <sys/sysmacros.h>

#include "shim.h"
#include "statx.h"

#define DIRECTORIES 1024

/* Of the path without links, as the catalog has it. A wrong one only leads to no copy, so threads may race here. */
static uint64_t hash_of_path(char *path) {
    static struct {
        uint64_t spelled, real;
    } directories[DIRECTORIES];
    char *name = strrchr(path, '/') + 1;
    uint64_t spelled = hash_name(1, path, name - path);
    __typeof__(&directories[0]) known = &directories[spelled % DIRECTORIES];
    if (LOAD(known->spelled) != spelled) {
        BUFFER(real);
        if (!resolve(AT_FDCWD, path, 0, real, &(Resolved){0})) return 0;
        uint64_t hash = 0;
        for (const char *part = real + 1, *end; (end = strchr(part, '/')); part = end + 1)
            hash = hash_name(hash, part, end - part);
        STORE(known->real, hash), STORE(known->spelled, spelled);
    }
    return hash_name(LOAD(known->real), name, strlen(name));
}

static struct timespec as_time(StatxTime time) { return (struct timespec){time.seconds, time.nanoseconds}; }

/* As fresh as `open` would have them: another node of the job may have written the file. */
static bool ask_the_source(const char *path, int flags, struct stat *status) {
    Statx found;
    if (syscall(SYS_statx, AT_FDCWD, path, FORCE_SYNC | flags, BASIC_STATS, &found) < 0) return false;
    *status = (struct stat){
        .st_dev = makedev(found.dev_major, found.dev_minor),
        .st_ino = found.ino,
        .st_mode = found.mode,
        .st_nlink = found.nlink,
        .st_uid = found.uid,
        .st_gid = found.gid,
        .st_size = found.size,
        .st_blksize = found.blksize,
        .st_blocks = found.blocks,
        .st_atim = as_time(found.atime),
        .st_mtim = as_time(found.mtime),
        .st_ctim = as_time(found.ctime),
    };
    return true;
}

static int open_sealed_copy(const Entry *entry, int flags, struct stat *copy) {
    for (int tier = 0; tier < MAX_TIERS && *shared.session->tiers[tier]; tier++) {
        int fd = open_in_tier(tier, name_of_part(entry, 0, STORE_FORMAT), flags, copy);
        if (fd >= 0 && is_stamped(copy, entry->hash, entry->size, cache_owner) && is_sealed(shared.session, copy))
            return fd;
        if (fd >= 0) raw_close(fd);
    }
    return -1;
}

/* Only the scan sees whether it has a journal. */
static bool is_sqlite(int fd) {
    char start[sizeof "SQLite format 3"];
    return syscall(SYS_pread64, fd, start, sizeof start, 0) == sizeof start &&
           !memcmp(start, "SQLite format 3", sizeof start);
}

int open_early_copy(int directory, const char *given, int flags) {
    if (!given || !*given || !has_session() || LOAD(shared.session->phase) >= PHASE_LIVE ||
        flags & (O_PATH | O_NOATIME))
        return -1;
    BUFFER(path);
    struct stat status;
    if (!spell_absolute(directory, given, path) || root_of(path) != ROOT_REAL || !await_warmth()) return -1;
    if (own_rights() & (OF_ANOTHER_USER | REAL_IDS_DIFFER) || !ask_the_source(path, AT_SYMLINK_NOFOLLOW, &status))
        return -1;
    if (S_ISLNK(status.st_mode) && !(flags & O_NOFOLLOW)) {
        BUFFER(target);
        if (!resolve(AT_FDCWD, path, FOLLOW, target, &(Resolved){0}) || !ask_the_source(path, 0, &status)) return -1;
        strcpy(path, target);
    }
    if (!S_ISREG(status.st_mode) || strlen(path) >= LONGEST_EARLY_PATH) return -1;
    if (status.st_atime < time(NULL) - STALE_ACCESS_S) return -1; /* the agent must hear of its use */
    Entry entry = {hash_of_path(path), status.st_ino, status.st_size, .mtime = as_ns(status.st_mtim),
                   .ctime = as_ns(status.st_ctim)};
    struct stat copy;
    int fd = open_sealed_copy(&entry, flags, &copy);
    if (fd < 0) return -1;
    if (is_sqlite(fd) || syscall(SYS_faccessat, directory, given, R_OK) < 0) return raw_close(fd), -1;
    remember_early_copy(entry.hash, copy.st_ino, &status, path);
    count_read(ORIGIN_NODE, entry.size);
    return fd;
}
