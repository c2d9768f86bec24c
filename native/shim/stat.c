/* stat in both of its generations, statx, access and readlink: answered from the catalog for a trusted path,
 * and corrected where the kernel has described a copy. */
#include <sys/sysmacros.h>

#include "copies.h"
#include "descriptors.h"
#include "lookup.h"
#include "open.h"
#include "session.h"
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
        .st_dev = shared.session->findings.devices[entry->device],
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

static Found find_to_describe(int directory, const char *path, int flags) {
    KEEP_ERRNO;
    Found found = look_up(directory, path, OR_ABSENT | (flags & AT_SYMLINK_NOFOLLOW ? 0 : FOLLOW));
    if (found.kind != TRUSTED) return found;
    /* Programs compare these with fstat of a real descriptor. */
    bool is_a_directory = S_ISDIR(shared.entries[found.entry].mode);
    if (!has_fallback(found.entry))
        found.kind = is_a_directory ? OUTSIDE : TRUSTED;
    else if (LOAD(shared.session->findings.inodes_differ))
        found.kind = CHECKED;
    return found;
}

/* Compares the source's answer with the catalog. `status` is NULL if the call gives no attributes. */
static void after_asking_source(Found found, int result, int directory, const char *path, int flags,
                                const struct stat *status) {
    if (found.kind == OUTSIDE || found.kind >= TRUSTED || (result < 0 && errno != ENOENT)) return;
    KEEP_ERRNO;
    struct stat now;
    if (result >= 0 && !status && raw_stat(directory, path, &now, flags & AT_SYMLINK_NOFOLLOW) < 0) return;
    status = result < 0 ? NULL : status ?: &now;
    /* While the datasets are being listed, a moment's wait spares the source the calls that would follow. */
    bool is_early =
        status && found.kind == CHECKED && found.entry == NO_ENTRY && !LOAD(shared.session->status.is_listed);
    if (is_early && await_listing(directory, path, NEED_TO_OPEN_A_FILE))
        found = look_up(directory, path, flags & AT_SYMLINK_NOFOLLOW ? 0 : FOLLOW);
    compare_answer(&found, status);
}

static bool answered(void) {
    count(shared.session, COUNTER_STATS_FROM_CATALOG, 1);
    tell_tracer(ORIGIN_NODE);
    return true;
}

#define UNANSWERED 1 /* in place of a call's result */

static int absent(void) { return answered(), errno = ENOENT, -1; }

static bool is_usual(const void *status, int flags) {
    return status && !(flags & ~(AT_SYMLINK_NOFOLLOW | AT_NO_AUTOMOUNT | AT_EMPTY_PATH));
}

static int stat_from_catalog(Found found, struct stat *status) {
    if (found.kind == ABSENT) return absent();
    if (found.kind != TRUSTED) return UNANSWERED;
    describe(found.entry, status);
    return answered(), 0;
}

/* Replaces a copy's attributes by its source's. `fd` is -1 if it was reached through a link. */
static bool describe_copy(int fd, struct stat *status) {
    uint32_t id = fd >= 0 ? entry_held_by(fd, status) : version_of_copy(fd, status);
    if (id != NO_ENTRY && !describe_source(fd, id, status)) describe(id, status);
    return id != NO_ENTRY;
}

/* Returns whether the call reached a copy by a descriptor, and not by its own name in a tier. */
static bool is_about_a_descriptor(int directory, const char *path) {
    KEEP_ERRNO;
    struct stat status;
    return !path || !*path || (raw_stat(directory, path, &status, AT_SYMLINK_NOFOLLOW) == 0 && S_ISLNK(status.st_mode));
}

/* Gives a virtual directory's attributes, with the real one's device and inode, by which the kernel knows it. */
static bool describe_if_a_virtual_directory(int directory, const char *path, struct stat *status) {
    uint32_t id = find_shown_attributes(directory, path, status->st_mode);
    if (id == NO_ENTRY) return false;
    struct stat real = *status;
    describe(id, status);
    status->st_dev = real.st_dev, status->st_ino = real.st_ino;
    return true;
}

static int corrected(int result, int directory, const char *path, struct stat *status) {
    if (result != 0) return explained(result, directory, path, EINVAL);
    describe_if_a_virtual_directory(directory, path, status);
    if (!is_a_copys(status->st_mode) || !is_about_a_descriptor(directory, path)) return result;
    int fd = path && *path ? -1 : directory;
    struct stat own; /* A later preload, such as libfaketime, may have moved the mtime that has the tag. */
    if (!describe_copy(fd, status) && raw_stat(directory, path ?: "", &own, AT_EMPTY_PATH) == 0 &&
        describe_copy(fd, &own))
        *status = own;
    if (!path || !*path) show_own_inode_to_gpudirect(directory, status);
    return 0;
}

/* Defines a stat by path. Each glibc offers only one of the two generations to dlsym; the other goes to the kernel. */
#define BY_PATH(name, parameters, arguments, usual, directory, flags)                                           \
    HOOK(int, name, parameters) {                                                                               \
        Found found = usual && is_usual(status, flags) ? find_to_describe(directory, path, flags) : (Found){0}; \
        int result = stat_from_catalog(found, status);                                                          \
        if (result != UNANSWERED) return result;                                                                \
        result = HAS_NEXT(name) ? NEXT(name) arguments : raw_stat(directory, path, status, flags);              \
        after_asking_source(found, result, directory, path, flags, status);                                     \
        return corrected(result, directory, path, status);                                                      \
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

/* Returns whether the catalog, which has no birth times, can answer. Rust asks for one with every stat, and accepts a
 * mask without it; a caller that asks for little else, or for more still, must mean it. */
static bool catalog_suffices(unsigned mask) { return !(mask & ~BASIC_STATS) || mask == (BASIC_STATS | BIRTH_TIME); }

static struct timespec from_statx_time(StatxTime time) { return (struct timespec){time.seconds, time.nanoseconds}; }

/* Returns only what tells one version of a file from another. */
static struct stat as_stat(const Statx *given) {
    return (struct stat){
        .st_dev = makedev(given->dev_major, given->dev_minor),
        .st_ino = given->ino,
        .st_mode = given->mode,
        .st_uid = given->uid,
        .st_size = given->size,
        .st_mtim = from_statx_time(given->mtime),
        .st_ctim = from_statx_time(given->ctime),
    };
}

typedef int StatxCall(int, const char *, int, unsigned, Statx *);

static int answer_statx(StatxCall *next, int directory, const char *path, int flags, unsigned mask, Statx *out) {
    struct stat status;
    Found found =
        is_usual(out, flags & ~(DONT_SYNC | FORCE_SYNC)) ? find_to_describe(directory, path, flags) : (Found){0};
    bool is_virtual = found.kind == TRUSTED && !has_fallback(found.entry);
    bool suffices = is_virtual || (catalog_suffices(mask) && !(flags & FORCE_SYNC));
    int result = suffices ? stat_from_catalog(found, &status) : UNANSWERED;
    if (result == 0) as_statx(&status, out);
    if (result != UNANSWERED) return result;
    result = next(directory, path, flags, mask, out);
    bool is_whole = result == 0 && (out->mask & BASIC_STATS) == BASIC_STATS;
    if (is_whole) status = as_stat(out);
    after_asking_source(found, result, directory, path, flags, is_whole ? &status : NULL);
    if (result != 0) return explained(result, directory, path, EINVAL);
    status = as_stat(out);
    if (describe_if_a_virtual_directory(directory, path, &status)) as_statx(&status, out);
    if (!is_a_copys(out->mode) || !is_about_a_descriptor(directory, path)) return 0;
    /* The kernel may leave out the mtime unless it is asked for. */
    if (next(directory, path, flags, mask | BASIC_STATS, out) != 0) return -1;
    status = as_stat(out);
    if (describe_copy(path && *path ? -1 : directory, &status)) as_statx(&status, out);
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

/* Answers `access`, or returns UNANSWERED. Where there is a source, only that ever refuses. */
static int access_from_catalog(Found found, int mode, int flags) {
    if (found.kind != OTHER_MOUNT && found.entry != NO_ENTRY && !has_fallback(found.entry) &&
        !(mode & ~(R_OK | X_OK))) {
        bool may = !(mode & X_OK) || shared.entries[found.entry].mode & S_IXUSR;
        return answered(), may ? 0 : (errno = EACCES, -1);
    }
    if (found.kind < TRUSTED || mode & ~R_OK || flags & ~(AT_EACCESS | AT_SYMLINK_NOFOLLOW)) return UNANSWERED;
    uint32_t id = found.entry;
    int before = errno;
    Rights rights = own_rights();
    bool by_other_ids = rights & REAL_IDS_DIFFER && !(flags & AT_EACCESS);
    if (found.kind == ABSENT) return errno = before, by_other_ids ? UNANSWERED : absent();
    bool is_sure = !S_ISLNK(shared.entries[id].mode) && !(by_other_ids && has_fallback(id)) &&
                   (mode == F_OK || is_allowed(rights, id, R_OK));
    errno = before;
    return is_sure ? (answered(), 0) : UNANSWERED;
}

#define ACCESSES(name, parameters, arguments, directory, flags)                                  \
    HOOK(int, name, parameters) {                                                                \
        Found found = find_to_describe(directory, path, flags);                                  \
        int result = access_from_catalog(found, mode, flags);                                    \
        if (result != UNANSWERED) return result;                                                 \
        if (mode & W_OK && !may_write(directory, path, FOLLOW)) return -1;                       \
        after_asking_source(found, result = NEXT(name) arguments, directory, path, flags, NULL); \
        return explained(result, directory, path, EACCES);                                       \
    }

ACCESSES(access, (const char *path, int mode), (path, mode), AT_FDCWD, 0)
ACCESSES(eaccess, (const char *path, int mode), (path, mode), AT_FDCWD, 0)
ACCESSES(euidaccess, (const char *path, int mode), (path, mode), AT_FDCWD, 0)
ACCESSES(faccessat, (int directory, const char *path, int mode, int flags), (directory, path, mode, flags), directory,
         flags)

/* Reads a link from the catalog. Returns the length, or 0 to leave it to the kernel. */
static ssize_t read_link(int directory, const char *path, char *out, size_t size, Found *found) {
    if (!out || (int)size <= 0) return 0;
    BUFFER(buffer);
    const char *target = names_a_descriptor(path) ? source_behind(directory, path, buffer) : path;
    if (target == path || !strstr(path, "/fd/")) {
        uint32_t id = (*found = find_to_describe(directory, path, AT_SYMLINK_NOFOLLOW)).entry;
        if (found->kind != TRUSTED || !S_ISLNK(shared.entries[id].mode) || !answered()) return 0;
        target = shared.names + shared.entries[id].name_at + shared.entries[id].name_length + 1;
    }
    size = strnlen(target, size);
    memcpy(out, target, size);
    return size;
}

static ssize_t from_source(ssize_t length, Found found, int directory, const char *path) {
    after_asking_source(found, length < 0 ? -1 : 0, directory, path, AT_SYMLINK_NOFOLLOW, NULL);
    return explained(length, directory, path, EINVAL);
}

HOOK(ssize_t, readlink, (const char *path, char *out, size_t size)) {
    Found found = {0};
    ssize_t length = read_link(AT_FDCWD, path, out, size, &found);
    /* jemalloc calls this while it starts, when dlsym must not. */
    if (!length && !NEXT_IF_FOUND(readlink)) return syscall(SYS_readlinkat, AT_FDCWD, path, out, size);
    return length ?: from_source(NEXT(readlink)(path, out, size), found, AT_FDCWD, path);
}

HOOK(ssize_t, readlinkat, (int directory, const char *path, char *out, size_t size)) {
    Found found = {0};
    ssize_t length = read_link(directory, path, out, size, &found);
    return length ?: from_source(NEXT(readlinkat)(directory, path, out, size), found, directory, path);
}
