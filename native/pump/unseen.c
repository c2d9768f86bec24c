/* The look, at the end of a job, for cached files that have changed without any shim saying so. */
#include <kernel.h>

#include "pump.h"

static bool has_changed_unseen(const View *view, uint32_t id, const char *path) {
    const Entry *entry = &view->entries[id];
    struct stat status;
    /* Not by libc: `run` may have a preload, such as libfaketime, that moves the times of files. */
    bool differs = syscall(SYS_newfstatat, AT_FDCWD, path, &status, 0) < 0
                       ? errno == ENOENT
                       : (uint64_t)status.st_size != entry->size || as_ns(status.st_mtim) != entry->mtime;
    /* Only now, since a mark comes before its change. Without a lease, this node is not told of changes. */
    return differs && !LOAD(view->marks[id]) && LOAD(view->session->phase) == PHASE_LIVE &&
           now_ms() < LOAD(view->session->lease_until);
}

/* Tries at most `most` of this node's copies, evenly spread, and leaves what it finds in the session. */
BLOCKING void find_unseen_change(const View *view, uint32_t most, int64_t deadline) {
    uint64_t copies = 0, passed = 0;
    for (uint32_t piece = 0; piece < view->catalog->piece_count; piece++) copies += is_ready(view, piece);
    uint64_t stride = (copies + most - 1) / most ?: 1;
    for (uint32_t piece = 0; piece < view->catalog->piece_count; piece++) {
        uint32_t id = view->pieces[piece].entry;
        if (!is_ready(view, piece) || passed++ % stride) continue;
        if (now_ms() > deadline) return;
        if (LOAD(view->marks[id]) || view->entries[id].device == VIRTUAL_DEVICE) continue;
        char buffer[PATH_SIZE];
        const char *path = spell_entry(view, id, buffer);
        if (path && has_changed_unseen(view, id, path))
            return keep_example(&view->session->unseen[UNSEEN_CHANGE], path);
    }
}
