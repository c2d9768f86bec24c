/* Listing a directory and reading its entries' attributes, a batch at a time. */
#include <dirent.h>
#include <kernel.h>

#include "pump.h"

/* Fills `names` (NUL-terminated), `types` and `inos`, which have capacity for `capacity` bytes of
 * directory entries. Returns how many there were, or -1. */
BLOCKING long list_some(int directory, size_t capacity, char *names, uint8_t *types, uint64_t *inos,
                        size_t *names_size) {
    char *buffer = malloc(capacity), *end = names;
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

/* Describes the entries that come flagged as known, and clears the flag where it cannot. */
BLOCKING void stat_entries(int directory, const char *names, Entry entries[], uint64_t *devices, size_t entry_count) {
    for (Entry *entry = entries; entry < entries + entry_count; entry++) {
        struct stat status;
        if (!(entry->flags & FLAG_KNOWN)) continue;
        entry->flags &= ~FLAG_KNOWN;
        if (ON_THE_SOURCE(fstatat(directory, names + entry->name_at, &status, AT_SYMLINK_NOFOLLOW)) < 0) continue;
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
    }
}
