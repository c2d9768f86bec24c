/* Listings from the catalog. The stream stays libc's own, with a real descriptor, so that dirfd and
 * everything relative to it work; only readdir is answered here. That descriptor is also the check: a listing is served
 * only while the directory's times are still the entry's. */
#include <dirent.h>
#include <stdlib.h>

#include "descriptors.h"
#include "lookup.h"
#include "session.h"
#include "virtual/virtual.h"

typedef struct {
    DIR *stream;
    uint32_t directory;
    bool is_served;            /* If not, the source lists it, and we look for names that are new. */
    uint32_t first, next, end; /* in the table of members */
    uint32_t new_names;
    struct dirent current;
} Cursor;

static Cursor *cursors[MAX_FD];

static Cursor **cursor_for_fd_of(DIR *stream) {
    unsigned fd = stream ? dirfd(stream) : -1;
    return fd < MAX_FD ? &cursors[fd] : NULL;
}

static Cursor *any_cursor_of(DIR *stream) {
    Cursor **kept = cursor_for_fd_of(stream);
    return kept && *kept && (*kept)->stream == stream ? *kept : NULL;
}

static Cursor *cursor_of(DIR *stream) {
    Cursor *cursor = any_cursor_of(stream);
    return cursor && cursor->is_served ? cursor : NULL;
}

static void forget(DIR *stream) {
    Cursor **kept = cursor_for_fd_of(stream);
    if (kept && *kept) free(__atomic_exchange_n(kept, NULL, __ATOMIC_ACQ_REL));
}

#define QUIET_SECONDS 3   /* A directory is worth listing once it has not changed for this long. */
#define MOST_NEW_NAMES 64 /* So many new names are asked about one by one; with more, the directory is doubted. */

/* Returns false for a directory that is still being filled, and would only have to be listed again. */
static bool is_worth_listing(const struct stat *status) {
    return !LOAD(shared.session->status.is_listed) ||
           kernel_time_ns(CLOCK_REALTIME_COARSE) - as_ns(status->st_ctim) >= QUIET_SECONDS * NS_PER_S;
}

static bool is_servable(const Found *found, const struct stat *status) {
    const Entry *entry = &shared.entries[found->entry];
    if (!has_fallback(found->entry)) return is_listed(&shared, found->entry);
    /* With timestamps in whole seconds, a name added in the survey's second would not show. */
    bool may_lack_names = entry->flags & FLAG_FRESH && entry->ctime % NS_PER_S == 0;
    return compare_answer(found, status) && is_listing_trusted(found->entry) && !may_lack_names;
}

static DIR *serve(DIR *stream, int directory, const char *path) {
    KEEP_ERRNO;
    Cursor **kept = cursor_for_fd_of(stream);
    if (!kept) return stream;
    forget(stream);
    Found found = look_up(directory, path, FOLLOW);
    struct stat status;
    if (found.kind < CHECKED || raw_fstat(dirfd(stream), &status) < 0) return stream;
    bool has_listing = found.entry != NO_ENTRY && is_listed(&shared, found.entry) &&
                       LOAD(directory_of(&shared, found.entry)->listed_at);
    if (!has_listing && found.kind == CHECKED && is_worth_listing(&status) &&
        await_listing(directory, path, NEED_TO_LIST))
        found = look_up(directory, path, FOLLOW);
    if (found.kind < CHECKED || found.entry == NO_ENTRY || !is_listed(&shared, found.entry))
        return compare_answer(&found, &status), stream;
    uint64_t members = LOAD(directory_of(&shared, found.entry)->members);
    /* A descriptor given to fdopendir may have been read from already. */
    bool is_served =
        has_catalog() && is_servable(&found, &status) && members == LOAD(directory_of(&shared, found.entry)->members) &&
        (directory == AT_FDCWD || !has_fallback(found.entry) || syscall(SYS_lseek, directory, 0, SEEK_CUR) == 0);
    /* The flag may be a name that has gone. */
    if (!is_served && as_ns(status.st_ctim) != shared.entries[found.entry].ctime)
        see_name(found.entry, found.hash, as_ns(status.st_ctim));
    Cursor *cursor = malloc(sizeof *cursor);
    if (!cursor) return stream;
    uint32_t first = members >> 32;
    *cursor = (Cursor){stream, found.entry, is_served, first, first, .end = first + (uint32_t)members};
    *kept = cursor;
    if (is_served) count(shared.session, COUNTER_LISTINGS_FROM_CATALOG, 1);
    return stream;
}

static struct dirent *see_if_new(DIR *stream, struct dirent *shown) {
    Cursor *cursor = shown ? any_cursor_of(stream) : NULL;
    if (!cursor || cursor->new_names > MOST_NEW_NAMES || is_promised(&shared, cursor->directory)) return shown;
    KEEP_ERRNO;
    size_t length = strlen(shown->d_name);
    uint64_t hash = hash_name(shared.entries[cursor->directory].hash, shown->d_name, length);
    uint32_t id = find_hashed_child(&shared, cursor->directory, shown->d_name, length, hash);
    if (id != NO_ENTRY) return see_if_late(id), shown;
    Observation observation = {hash, 0, TIMELESS};
    if (is_own_change(&shared.session->trust, &observation) || was_dealt_with(&observation)) return shown;
    if (++cursor->new_names > MOST_NEW_NAMES)
        raise_doubt_about(cursor->directory, SCOPE_FLAGGED);
    else
        see_name(cursor->directory, hash, TIMELESS);
    return shown;
}

static struct dirent *advance(Cursor *cursor, struct dirent *out) {
    if (cursor->next < cursor->first || cursor->next >= cursor->end) return NULL;
    uint32_t id = shared.members[cursor->next];
    const Entry *entry = &shared.entries[id];
    if (LOAD(shared.marks[id]) & MARK_LATE) {
        KEEP_ERRNO;
        see_if_late(id);
    }
    out->d_ino = entry->ino;
    out->d_off = ++cursor->next - cursor->first;
    out->d_reclen = (offsetof(struct dirent, d_name) + entry->name_length + 8) & ~7;
    out->d_type = entry->type;
    memcpy(out->d_name, shared.names + entry->name_at, entry->name_length + 1);
    return out;
}

HOOK(DIR *, fdopendir, (int fd)) {
    if (!may_list(fd, ".")) return NULL;
    bool is_virtual = fd >= 0 && is_a_virtual_directory(fd, "", FOLLOW);
    return serve(is_virtual ? open_virtual_listing(NEXT(fdopendir), fd) : NEXT(fdopendir)(fd), fd, ".");
}

HOOK(DIR *, opendir, (const char *path)) {
    if (!may_list(AT_FDCWD, path)) return NULL;
    if (path && *path && is_a_virtual_directory(AT_FDCWD, path, FOLLOW)) {
        int fd = raw_open(path, O_PATH | O_DIRECTORY | O_CLOEXEC);
        DIR *stream = fd < 0 ? NULL : open_virtual_listing(NEXT(fdopendir), fd);
        if (!stream && fd >= 0) raw_close(fd);
        return serve(stream, AT_FDCWD, path);
    }
    DIR *stream = NEXT(opendir)(path);
    if (!stream) explained(-1, AT_FDCWD, path, ENOTDIR);
    return serve(stream, AT_FDCWD, path);
}

HOOK(int, chdir, (const char *path)) {
    await_directories(AT_FDCWD, path);
    return explained(NEXT(chdir)(path), AT_FDCWD, path, ENOTDIR);
}

#define READDIR_FAMILY(suffix)                                                                                 \
    HOOK(struct dirent *, readdir##suffix, (DIR * stream)) {                                                   \
        Cursor *cursor = cursor_of(stream);                                                                    \
        return cursor ? advance(cursor, &cursor->current) : see_if_new(stream, NEXT(readdir##suffix)(stream)); \
    }                                                                                                          \
    HOOK(int, readdir##suffix##_r, (DIR * stream, struct dirent * space, struct dirent * *result)) {           \
        Cursor *cursor = cursor_of(stream);                                                                    \
        if (!cursor) return NEXT(readdir##suffix##_r)(stream, space, result);                                  \
        *result = advance(cursor, space);                                                                      \
        return 0;                                                                                              \
    }

READDIR_FAMILY()
READDIR_FAMILY(64)

HOOK(long, telldir, (DIR *stream)) {
    Cursor *cursor = cursor_of(stream);
    return cursor ? cursor->next - cursor->first : NEXT(telldir)(stream);
}

HOOK(void, seekdir, (DIR *stream, long position)) {
    Cursor *cursor = cursor_of(stream);
    if (cursor)
        cursor->next = cursor->first + position;
    else
        NEXT(seekdir)(stream, position);
}

/* Looks at the directory afresh, since a rewound stream must show it as it is now. */
HOOK(void, rewinddir, (DIR *stream)) {
    KEEP_ERRNO;
    NEXT(rewinddir)(stream);
    if (any_cursor_of(stream)) serve(stream, dirfd(stream), ".");
}

HOOK(int, closedir, (DIR *stream)) {
    forget(stream);
    return NEXT(closedir)(stream);
}
