/* Listings from the catalog. The stream stays libc's own, with a real descriptor, so that dirfd and
 * everything relative to it work; only readdir is answered here. */
#include <dirent.h>
#include <stdlib.h>

#include "shim.h"
#include "virtual/virtual.h"

typedef struct {
    DIR *stream;
    uint32_t directory, next;
    struct dirent current;
} Cursor;

static Cursor *cursors[MAX_FD];

static Cursor **cursor_for_fd_of(DIR *stream) {
    unsigned fd = stream ? dirfd(stream) : -1;
    return fd < MAX_FD ? &cursors[fd] : NULL;
}

static Cursor *cursor_of(DIR *stream) {
    Cursor **kept = cursor_for_fd_of(stream);
    return kept && *kept && (*kept)->stream == stream ? *kept : NULL;
}

static void forget(DIR *stream) {
    Cursor **kept = cursor_for_fd_of(stream);
    if (kept && *kept) free(__atomic_exchange_n(kept, NULL, __ATOMIC_ACQ_REL));
}

static DIR *serve(DIR *stream, int directory, const char *path) {
    KEEP_ERRNO;
    Cursor **kept = cursor_for_fd_of(stream);
    if (!kept) return stream;
    forget(stream);
    uint32_t id = look_up(directory, path, FOLLOW | TO_LIST);
    if (id == NO_ENTRY || !(shared.entries[id].flags & FLAG_LISTED) || !is_as_catalogued(id)) return stream;
    /* With timestamps in whole seconds, a name added in the scan's second would not show. */
    if (has_fallback(id) && shared.entries[id].flags & FLAG_FRESH && shared.entries[id].ctime % NS_PER_S == 0)
        return stream;
    struct stat status;
    if (has_fallback(id) && (raw_fstat(dirfd(stream), &status) < 0 ||
                             !is_unchanged(&shared.entries[id], expected_ino(&shared, &shared.entries[id]), &status))) {
        __atomic_fetch_or(&shared.marks[id], MARK_ALTERED, __ATOMIC_RELEASE);
        return stream;
    }
    /* A descriptor given to fdopendir may have been read from already. */
    if (directory != AT_FDCWD && syscall(SYS_lseek, directory, 0, SEEK_CUR) != 0) return stream;
    Cursor *cursor = malloc(sizeof *cursor);
    if (!cursor) return stream;
    *cursor = (Cursor){.stream = stream, .directory = id, .next = shared.entries[id].link};
    *kept = cursor;
    count(shared.session, COUNTER_LISTINGS_FROM_CATALOG, 1);
    return stream;
}

static struct dirent *advance(Cursor *cursor, struct dirent *out) {
    if (cursor->next >= shared.catalog->entry_count || !cursor->next) return NULL;
    const Entry *entry = &shared.entries[cursor->next];
    if (entry->parent != cursor->directory) return NULL;
    out->d_ino = entry->ino;
    out->d_off = ++cursor->next;
    out->d_reclen = (offsetof(struct dirent, d_name) + entry->name_length + 8) & ~7;
    out->d_type = entry->type;
    memcpy(out->d_name, shared.names + entry->name_at, entry->name_length + 1);
    return out;
}

HOOK(DIR *, opendir, (const char *path)) {
    if (!may_list(AT_FDCWD, path)) return NULL;
    DIR *stream = NEXT(opendir)(path);
    if (!stream) explained(-1, AT_FDCWD, path, ENOTDIR);
    return serve(stream, AT_FDCWD, path);
}

HOOK(DIR *, fdopendir, (int fd)) { return may_list(fd, ".") ? serve(NEXT(fdopendir)(fd), fd, ".") : NULL; }

HOOK(int, chdir, (const char *path)) {
    await_directories(AT_FDCWD, path);
    return explained(NEXT(chdir)(path), AT_FDCWD, path, ENOTDIR);
}

#define READDIR_FAMILY(suffix)                                                                       \
    HOOK(struct dirent *, readdir##suffix, (DIR * stream)) {                                         \
        Cursor *cursor = cursor_of(stream);                                                          \
        return cursor ? advance(cursor, &cursor->current) : NEXT(readdir##suffix)(stream);           \
    }                                                                                                \
    HOOK(int, readdir##suffix##_r, (DIR * stream, struct dirent * space, struct dirent * *result)) { \
        Cursor *cursor = cursor_of(stream);                                                          \
        if (!cursor) return NEXT(readdir##suffix##_r)(stream, space, result);                        \
        *result = advance(cursor, space);                                                            \
        return 0;                                                                                    \
    }

READDIR_FAMILY()
READDIR_FAMILY(64)

HOOK(long, telldir, (DIR *stream)) {
    Cursor *cursor = cursor_of(stream);
    return cursor ? cursor->next : NEXT(telldir)(stream);
}

HOOK(void, seekdir, (DIR *stream, long position)) {
    Cursor *cursor = cursor_of(stream);
    if (cursor)
        cursor->next = position ?: shared.entries[cursor->directory].link;
    else
        NEXT(seekdir)(stream, position);
}

/* A rewound stream must show the directory as it is now. */
HOOK(void, rewinddir, (DIR *stream)) {
    NEXT(rewinddir)(stream);
    if (cursor_of(stream)) serve(stream, dirfd(stream), ".");
}

HOOK(int, closedir, (DIR *stream)) {
    forget(stream);
    return NEXT(closedir)(stream);
}
