/* A virtual dataset's directories are real and empty, so the kernel answers ENOENT for every file. That must
 * never reach the program as "not found". */
#include "../lookup.h"
#include "../session.h"
#include "virtual.h"

int error_for(const Reply *reply) {
    switch (reply->status) {
    case STATUS_CHANGED: return ESTALE;
    case STATUS_FULL: return ENOSPC;
    case STATUS_NO_DESCRIPTORS: return EMFILE;
    default: return EIO;
    }
}

/* Returns whether the path is in one. It sets *file if the path comes to a file, and *beyond if it goes on from
 * there. */
static bool is_in_a_virtual_dataset(int directory, const char *path, bool *file, bool *beyond) {
    KEEP_ERRNO;
    if (!path || !*path || !has_session() || !shared.session->setup.has_virtual_datasets) return false;
    BUFFER(resolved_path);
    Resolved found = {NO_ENTRY, NO_ENTRY, false};
    if (!resolved_path) return false;
    *resolved_path = '\0';
    *beyond = !resolve(directory, path, FOLLOW, resolved_path, &found);
    *file = found.entry != NO_ENTRY && S_ISREG(shared.entries[found.entry].mode);
    return root_of(resolved_path) == ROOT_VIRTUAL;
}

bool has_virtual_listing(void) { return has_catalog() && LOAD(shared.session->findings.devices[VIRTUAL_DEVICE]); }

/* Waits for a virtual dataset's directories, which the agent makes once it has their listing. */
void await_directories(int directory, const char *path) {
    KEEP_ERRNO;
    if (!has_session() ||
        (shared.session->setup.has_virtual_datasets && LOAD(shared.session->status.phase) < PHASE_LIVE))
        look_up(directory, path, FOLLOW);
}

/* Returns false if there is no listing and will be none, since the directory would seem empty. */
bool may_list(int directory, const char *path) {
    bool file, beyond;
    await_directories(directory, path);
    if (!is_in_a_virtual_dataset(directory, path, &file, &beyond)) return true;
    int before = errno;
    bool is_known = has_virtual_listing();
    errno = is_known ? before : EIO;
    return is_known;
}

static bool ends_in_a_virtual_dataset(int directory, const char *path, int how) {
    BUFFER(resolved_path);
    Resolved found;
    return resolve(directory, path, how, resolved_path, &found) && root_of(resolved_path) == ROOT_VIRTUAL;
}

/* Returns false for a path in a virtual dataset, unless the call is bound to fail by itself. */
bool may_write(int directory, const char *path, int how) {
    int error = errno;
    bool writable = true;
    if (path && has_session() && shared.session->setup.has_virtual_datasets) {
        await_directories(directory, path);
        /* The kernel lacks an archive's link that leads outside or nowhere, and would make a file of its name. */
        writable = !ends_in_a_virtual_dataset(directory, path, how) &&
                   !(how & FOLLOW && ends_in_a_virtual_dataset(directory, path, how & ~FOLLOW));
    }
    errno = writable ? error : EROFS;
    return writable;
}

/* Returns whether the path is in a virtual dataset, or above one. It is for walks.c, in a library of its own. */
EXPORT bool milkweed_is_near_virtual(const char *path) {
    KEEP_ERRNO;
    BUFFER(real_path);
    if (!has_session() || !real_path) return false;
    await_directories(AT_FDCWD, path);
    if (!resolve(AT_FDCWD, path, FOLLOW, real_path, &(Resolved){0})) return false;
    return root_of(real_path) == ROOT_VIRTUAL || is_above_a_virtual_dataset(real_path);
}

bool is_above_a_virtual_dataset(const char *real_path) {
    for (const char *root = (char *)shared.session->setup.roots; *root; root += strlen(root) + 1)
        if (*root == ROOT_VIRTUAL && lies_within(root + 1, real_path)) return true;
    return false;
}

/* Corrects the errno of a call that went to the kernel. */
long explained(long result, int directory, const char *path, int error_for_a_file) {
    bool file, beyond;
    if (result >= 0 || errno != ENOENT || !is_in_a_virtual_dataset(directory, path, &file, &beyond)) return result;
    errno = !has_virtual_listing() ? EIO : !file ? ENOENT : beyond ? ENOTDIR : error_for_a_file;
    return result;
}
