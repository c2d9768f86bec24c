/* Listing a directory and reading its entries' attributes, a batch at a time. */
#include <dirent.h>
#include <kernel.h>
#include <stdio.h>
#include <sys/xattr.h>

#include "pump.h"

/* Fills `names` (NUL-terminated), `types` and `inos`, which have capacity for `capacity` bytes of
 * directory entries. Returns how many there were, or -1. */
BLOCKING long list_some(int directory, size_t capacity, char *names, uint8_t *types, uint64_t *inos,
                        size_t *names_size) {
    char *buffer = malloc(capacity), *end = names;
    count_own_calls(1);
    long size = buffer ? ON_THE_SOURCE(syscall(SYS_getdents64, directory, buffer, capacity)) : -1, found = 0;
    for (long at = 0; at < size; found++) {
        const struct dirent64 *entry = (void *)(buffer + at);
        end = stpcpy(end, buffer + at + offsetof(struct dirent64, d_name)) + 1;
        types[found] = entry->d_type;
        inos[found] = entry->d_ino;
        at += entry->d_reclen;
    }
    free(buffer);
    *names_size = end - names;
    return size < 0 ? -1 : found;
}

static bool fits(struct timespec time) { return llabs(time.tv_sec) < INT64_MAX / NS_PER_S; }

/* Returns a hash of a file's ACL, and moves *kind past the kinds that its file system lacks. An ACL that cannot be read
 * is like no other. */
static uint64_t hash_acl(int directory, const char *name, const struct stat *status, int *kind) {
    static const char *const kinds[] = {"system.posix_acl_access", "system.nfs4_acl", NULL};
    char path[PATH_SIZE], acl[4096];
    snprintf(path, sizeof path, "/proc/self/fd/%d/%s", directory, name);
    for (; kinds[*kind]; ++*kind) {
        count_own_calls(1);
        ssize_t size = ON_THE_SOURCE(lgetxattr(path, kinds[*kind], acl, sizeof acl));
        if (size >= 0) return hash_name(1, acl, size);
        if (errno != ENOTSUP) return errno == ENODATA ? 0 : hash_inode(status->st_ino);
    }
    return 0;
}

/* Returns `Entry.permissions`, but for the device, which Python adds since each node numbers it in its own way. */
static uint64_t hash_permissions(const struct stat *status, uint64_t acl) {
    return mix(mix(mix(acl, status->st_uid), status->st_gid), status->st_mode) | 1;
}

/* Describes the entries that come flagged as known, and clears the flag where it cannot. */
BLOCKING void stat_entries(int directory, const char *names, Entry entries[], uint64_t *devices, size_t entry_count) {
    uid_t user = geteuid();
    struct {
        dev_t device;
        int kind;
    } acls = {0};
    struct stat own = {0};
    ON_THE_SOURCE(fstat(directory, &own));
    for (Entry *entry = entries; entry < entries + entry_count; entry++) {
        struct stat status;
        if (!(entry->flags & FLAG_KNOWN)) continue;
        entry->flags &= ~FLAG_KNOWN;
        count_own_calls(1);
        if (stat_afresh(directory, own.st_dev, names + entry->name_at, &status) < 0) continue;
        if (!S_ISREG(status.st_mode) && !S_ISDIR(status.st_mode) && !S_ISLNK(status.st_mode)) continue;
        if (!fits(status.st_atim) || !fits(status.st_mtim) || !fits(status.st_ctim)) continue;
        entry->flags |= FLAG_KNOWN;
        entry->ino = status.st_ino;
        entry->size = status.st_size;
        entry->atime = as_ns(status.st_atim);
        entry->mtime = as_ns(status.st_mtim);
        entry->ctime = as_ns(status.st_ctim);
        entry->blocks = SMALLER((uint64_t)status.st_blocks, UINT32_MAX);
        entry->uid = status.st_uid;
        entry->gid = status.st_gid;
        entry->nlink = status.st_nlink;
        entry->blksize = status.st_blksize;
        entry->mode = status.st_mode;
        devices[entry - entries] = status.st_dev;
        if (acls.device != status.st_dev) acls.device = status.st_dev, acls.kind = 0;
        /* The mode says all that an ACL can say of the owner. */
        bool acl_matters = status.st_uid != user && !S_ISLNK(status.st_mode);
        entry->permissions = hash_permissions(
            &status, acl_matters ? hash_acl(directory, names + entry->name_at, &status, &acls.kind) : 0);
    }
}
