/* What differs for a dataset in S3. Its directories are real and empty, so the kernel answers ENOENT
 * for every file, and that must never reach the program as "not found". */
#include "shim.h"

int error_for(const Reply *reply) {
    switch (reply->status) {
    case STATUS_CHANGED: return ESTALE;
    case STATUS_FULL: return ENOSPC;
    case STATUS_NO_DESCRIPTORS: return EMFILE;
    default: return EIO;
    }
}

/* *file says that the path comes to a file, and *beyond that it goes on from there. */
static bool find_in_bucket(int directory, const char *path, bool *file, bool *beyond) {
    KEEP_ERRNO;
    if (!path || !*path || !has_session() || !shared.session->has_virtual_datasets) return false;
    BUFFER(resolved_path);
    Resolved found = {NO_ENTRY, NO_ENTRY, false};
    if (!resolved_path) return false;
    *resolved_path = '\0';
    *beyond = !resolve(directory, path, FOLLOW, resolved_path, &found);
    *file = found.entry != NO_ENTRY && S_ISREG(shared.entries[found.entry].mode);
    return root_of(resolved_path) == ROOT_VIRTUAL;
}

/* The agent makes them once it has the catalog. */
void await_directories(int directory, const char *path) {
    KEEP_ERRNO;
    if (has_session() && shared.session->has_virtual_datasets && LOAD(shared.session->phase) < PHASE_LIVE)
        look_up(directory, path, FOLLOW);
}

/* There is no catalog, and will be none. Sets errno if so. */
bool is_in_a_lost_bucket(int directory, const char *path) {
    bool file, beyond;
    if (!find_in_bucket(directory, path, &file, &beyond)) return false;
    {
        KEEP_ERRNO;
        if (has_catalog()) return false;
    }
    errno = EIO;
    return true;
}

/* Corrects the errno of a call that went to the kernel. */
long explained(long result, int directory, const char *path, int error_for_a_file) {
    bool file, beyond;
    if (result >= 0 || errno != ENOENT || !find_in_bucket(directory, path, &file, &beyond)) return result;
    errno = !has_catalog() ? EIO : !file ? ENOENT : beyond ? ENOTDIR : error_for_a_file;
    return result;
}
