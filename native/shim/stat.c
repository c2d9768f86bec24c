/* stat in both of its generations, statx, access and readlink: answered from the catalog by path,
 * and corrected where the kernel has described a copy. */
#include <sys/sysmacros.h>

#include "shim.h"
#include "statx.h"
#include "virtual/virtual.h"

#ifdef __x86_64__
#define STAT_VERSION 1
#else
#define STAT_VERSION 0
#endif

static struct timespec as_time(int64_t ns) {
    int64_t rest = (ns % NS_PER_S + NS_PER_S) % NS_PER_S;
    return (struct timespec){(ns - rest) / NS_PER_S, rest};
}

static void describe(uint32_t id, struct stat *status) {
    const Entry *entry = &shared.entries[id];
    *status = (struct stat){
        .st_dev = shared.session->devices[entry->device],
        .st_ino = entry->ino,
        .st_mode = entry->mode,
        .st_nlink = entry->nlink,
        .st_uid = entry->uid,
        .st_gid = entry->gid,
        .st_size = entry->size,
        .st_blksize = entry->blksize,
        .st_blocks = entry->blocks == UINT32_MAX ? (entry->size + 511) / 512 : entry->blocks,
        .st_atim = as_time(entry->atime),
        .st_mtim = as_time(entry->mtime),
        .st_ctim = as_time(entry->ctime),
    };
}

static StatxTime as_statx_time(struct timespec time) { return (StatxTime){time.tv_sec, time.tv_nsec, 0}; }

static void as_statx(const struct stat *status, Statx *out) {
    *out = (Statx){
        .mask = BASIC_STATS,
        .blksize = status->st_blksize,
        .nlink = status->st_nlink,
        .uid = status->st_uid,
        .gid = status->st_gid,
        .mode = status->st_mode,
        .ino = status->st_ino,
        .size = status->st_size,
        .blocks = status->st_blocks,
        .atime = as_statx_time(status->st_atim),
        .ctime = as_statx_time(status->st_ctim),
        .mtime = as_statx_time(status->st_mtim),
        .dev_major = major(status->st_dev),
        .dev_minor = minor(status->st_dev),
    };
}

/* Or NO_ENTRY, or ABSENT. */
static uint32_t unchanged_entry(int directory, const char *path, int flags) {
    KEEP_ERRNO;
    uint32_t id = look_up(directory, path, OR_ABSENT | (flags & AT_SYMLINK_NOFOLLOW ? 0 : FOLLOW));
    if (id == ABSENT) return id;
    if (id == NO_ENTRY || !is_as_catalogued(id)) return NO_ENTRY;
    const Entry *entry = &shared.entries[id];
    /* Programs compare these with fstat of a real descriptor. */
    if (!has_fallback(id)) return S_ISDIR(entry->mode) ? NO_ENTRY : id;
    if (shared.session->inodes_differ && (S_ISDIR(entry->mode) || entry->flags & FLAG_HUGE)) return NO_ENTRY;
    if (entry->flags & FLAG_HUGE && !expected_ino(&shared, entry)) return NO_ENTRY;
    return shared.entries[owner_of(id)].flags & FLAG_UNCACHED ? NO_ENTRY : id;
}

static bool answered(void) {
    count(shared.session, COUNTER_STATS_FROM_CATALOG, 1);
    tell_tracer(ORIGIN_NODE);
    return true;
}

#define UNANSWERED 1 /* in place of a call's result */

static int absent(void) { return answered(), errno = ENOENT, -1; }

static int stat_from_catalog(int directory, const char *path, struct stat *status, int flags) {
    if (!status || flags & ~(AT_SYMLINK_NOFOLLOW | AT_NO_AUTOMOUNT | AT_EMPTY_PATH)) return UNANSWERED;
    uint32_t id = unchanged_entry(directory, path, flags);
    if (id == NO_ENTRY) return UNANSWERED;
    if (id == ABSENT) return absent();
    describe(id, status);
    return answered(), 0;
}

/* A copy keeps the old content whatever happens to its source, so newer attributes are shown
 * only while they can be true of that content. */
static void describe_copy(uint32_t id, struct stat *status) {
    describe(id, status);
    if (is_as_catalogued(id)) return;
    KEEP_ERRNO;
    BUFFER(buffer);
    struct stat now;
    const char *path = buffer ? spell_entry(&shared, id, buffer) : NULL;
    if (path && raw_stat(AT_FDCWD, path, &now, 0) == 0 && now.st_ino == status->st_ino &&
        now.st_size == status->st_size)
        *status = now;
}

/* Rather than about a copy by its own name in a tier. */
static bool is_about_a_descriptor(int directory, const char *path) {
    KEEP_ERRNO;
    struct stat status;
    return !path || !*path || (raw_stat(directory, path, &status, AT_SYMLINK_NOFOLLOW) == 0 && S_ISLNK(status.st_mode));
}

static int corrected(int result, int directory, const char *path, struct stat *status) {
    if (result != 0) return explained(result, directory, path, EINVAL);
    if (!is_a_copys(status->st_mode) || !is_about_a_descriptor(directory, path)) return result;
    if (recall_early_copy(status, status, NULL)) return 0;
    uint32_t id = entry_of_copy(status->st_mode, status->st_mtim.tv_sec, status->st_mtim.tv_nsec);
    struct stat own; /* A later preload, such as libfaketime, may have moved the mtime that has the tag. */
    if (id == NO_ENTRY && raw_stat(directory, path ?: "", &own, AT_EMPTY_PATH) == 0)
        id = entry_of_copy(own.st_mode, own.st_mtim.tv_sec, own.st_mtim.tv_nsec);
    if (id != NO_ENTRY) describe_copy(id, status);
    if (!path || !*path) show_own_inode_to_gpudirect(directory, status);
    return 0;
}

/* Each glibc offers only one of the two generations to dlsym, so the other goes to the kernel. */
#define BY_PATH(name, parameters, arguments, usual, directory, flags)                              \
    HOOK(int, name, parameters) {                                                                  \
        int result = usual ? stat_from_catalog(directory, path, status, flags) : UNANSWERED;       \
        if (result != UNANSWERED) return result;                                                   \
        result = HAS_NEXT(name) ? NEXT(name) arguments : raw_stat(directory, path, status, flags); \
        return corrected(result, directory, path, status);                                         \
    }

#define BY_DESCRIPTOR(name, parameters, arguments)                                                         \
    HOOK(int, name, parameters) {                                                                          \
        return corrected(HAS_NEXT(name) ? NEXT(name) arguments : raw_fstat(fd, status), fd, NULL, status); \
    }

#define STAT_FAMILY(suffix)                                                                                     \
    BY_PATH(stat##suffix, (const char *path, struct stat *status), (path, status), true, AT_FDCWD, 0)           \
    BY_PATH(lstat##suffix, (const char *path, struct stat *status), (path, status), true, AT_FDCWD,             \
            AT_SYMLINK_NOFOLLOW)                                                                                \
    BY_PATH(fstatat##suffix, (int directory, const char *path, struct stat *status, int flags),                 \
            (directory, path, status, flags), true, directory, flags)                                           \
    BY_DESCRIPTOR(fstat##suffix, (int fd, struct stat *status), (fd, status))                                   \
    BY_PATH(__xstat##suffix, (int version, const char *path, struct stat *status), (version, path, status),     \
            version == STAT_VERSION, AT_FDCWD, 0)                                                               \
    BY_PATH(__lxstat##suffix, (int version, const char *path, struct stat *status), (version, path, status),    \
            version == STAT_VERSION, AT_FDCWD, AT_SYMLINK_NOFOLLOW)                                             \
    BY_PATH(__fxstatat##suffix, (int version, int directory, const char *path, struct stat *status, int flags), \
            (version, directory, path, status, flags), version == STAT_VERSION, directory, flags)               \
    BY_DESCRIPTOR(__fxstat##suffix, (int version, int fd, struct stat *status), (version, fd, status))

STAT_FAMILY()
STAT_FAMILY(64)

/* The catalog has no birth times. Rust asks for one with every stat, and accepts a mask without
 * it; a caller that asks for little else, or for more still, must mean it. */
static bool catalog_suffices(unsigned mask) { return !(mask & ~BASIC_STATS) || mask == (BASIC_STATS | BIRTH_TIME); }

static bool lacks_a_fallback(int directory, const char *path) {
    uint32_t id = unchanged_entry(directory, path, 0);
    return id != NO_ENTRY && id != ABSENT && !has_fallback(id);
}

typedef int StatxCall(int, const char *, int, unsigned, Statx *);

static int answer_statx(StatxCall *next, int directory, const char *path, int flags, unsigned mask, Statx *out) {
    struct stat status;
    bool suffices = catalog_suffices(mask) && !(flags & FORCE_SYNC);
    int before = errno;
    int result = out && suffices ? stat_from_catalog(directory, path, &status, flags & ~DONT_SYNC) : UNANSWERED;
    if (result == 0) as_statx(&status, out);
    if (result != UNANSWERED) return result;
    result = next(directory, path, flags, mask, out);
    if (result != 0 && errno == ENOENT && !suffices && lacks_a_fallback(directory, path)) {
        errno = before;
        return answer_statx(next, directory, path, flags & ~FORCE_SYNC, BASIC_STATS, out);
    }
    if (result != 0) return explained(result, directory, path, EINVAL);
    if (!is_a_copys(out->mode) || !is_about_a_descriptor(directory, path)) return 0;
    /* The kernel may leave out the mtime unless it is asked for. */
    if (next(directory, path, flags, mask | BASIC_STATS, out) != 0) return -1;
    status = (struct stat){.st_mode = out->mode, .st_ino = out->ino, .st_size = out->size};
    status.st_mtim = (struct timespec){out->mtime.seconds, out->mtime.nanoseconds};
    if (recall_early_copy(&status, &status, NULL)) return as_statx(&status, out), 0;
    uint32_t id = entry_of_copy(out->mode, out->mtime.seconds, out->mtime.nanoseconds);
    if (id == NO_ENTRY) return 0;
    describe_copy(id, &status);
    as_statx(&status, out);
    return 0;
}

HOOK(int, statx, (int directory, const char *path, int flags, unsigned mask, Statx *out)) {
    return answer_statx(NEXT(statx), directory, path, flags, mask, out);
}

static int raw_statx(int directory, const char *path, int flags, unsigned mask, Statx *out) {
    return syscall(SYS_statx, directory, path, flags, mask, out);
}

int statx_without_libc(int directory, const char *path, int flags, unsigned mask, void *out) {
    return answer_statx(raw_statx, directory, path, flags, mask, out);
}

/* Only the source ever refuses. */
static int access_from_catalog(int directory, const char *path, int mode, int flags) {
    if (mode & ~R_OK || flags & ~(AT_EACCESS | AT_SYMLINK_NOFOLLOW)) return UNANSWERED;
    uint32_t id = unchanged_entry(directory, path, flags);
    if (id == NO_ENTRY) return UNANSWERED;
    int before = errno;
    Rights rights = own_rights();
    bool by_other_ids = rights & REAL_IDS_DIFFER && !(flags & AT_EACCESS);
    if (id == ABSENT) return errno = before, by_other_ids ? UNANSWERED : absent();
    bool is_sure = !S_ISLNK(shared.entries[id].mode) && !(by_other_ids && has_fallback(id)) &&
                   (mode == F_OK || is_allowed(rights, id, R_OK));
    errno = before;
    return is_sure ? (answered(), 0) : UNANSWERED;
}

#define ACCESSES(name, parameters, arguments, directory, flags)            \
    HOOK(int, name, parameters) {                                          \
        int result = access_from_catalog(directory, path, mode, flags);    \
        if (result != UNANSWERED) return result;                           \
        if (mode & W_OK && !may_write(directory, path, FOLLOW)) return -1; \
        return explained(NEXT(name) arguments, directory, path, EACCES);   \
    }

ACCESSES(access, (const char *path, int mode), (path, mode), AT_FDCWD, 0)
ACCESSES(eaccess, (const char *path, int mode), (path, mode), AT_FDCWD, 0)
ACCESSES(euidaccess, (const char *path, int mode), (path, mode), AT_FDCWD, 0)
ACCESSES(faccessat, (int directory, const char *path, int mode, int flags), (directory, path, mode, flags), directory,
         flags)

/* Returns the length, or 0 to leave it to the kernel. */
static ssize_t read_link(int directory, const char *path, char *out, size_t size) {
    if (!out || (int)size <= 0) return 0;
    BUFFER(buffer);
    const char *target = names_a_descriptor(path) ? source_behind(directory, path, buffer) : path;
    if (target == path || !strstr(path, "/fd/")) {
        uint32_t id = unchanged_entry(directory, path, AT_SYMLINK_NOFOLLOW);
        if (id == NO_ENTRY || id == ABSENT || !S_ISLNK(shared.entries[id].mode) || !answered()) return 0;
        target = shared.names + shared.entries[id].name_at + shared.entries[id].name_length + 1;
    }
    size = strnlen(target, size);
    memcpy(out, target, size);
    return size;
}

HOOK(ssize_t, readlink, (const char *path, char *out, size_t size)) {
    ssize_t length = read_link(AT_FDCWD, path, out, size);
    /* jemalloc calls this while it starts, when dlsym must not. */
    if (!length && !NEXT_IF_FOUND(readlink)) return syscall(SYS_readlinkat, AT_FDCWD, path, out, size);
    return length ?: explained(NEXT(readlink)(path, out, size), AT_FDCWD, path, EINVAL);
}

HOOK(ssize_t, readlinkat, (int directory, const char *path, char *out, size_t size)) {
    ssize_t length = read_link(directory, path, out, size);
    return length ?: explained(NEXT(readlinkat)(directory, path, out, size), directory, path, EINVAL);
}
