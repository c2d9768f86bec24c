/* The kernel runs only a real file, and the loader finds $ORIGIN by that file's path. So a virtual program is written
 * into its own directory before it runs, and sources/mount_point.py deletes it after the job.
 *
 * Nodes and jobs may share that directory, and may have other versions of the file. So a copy has a name that stands
 * for its version, and is never replaced. The first version to come also gets the file's own name, as a hard link. */
#include "../copies.h"
#include "../lookup.h"
#include "../session.h"
#include "virtual.h"

#define PREFIX ".milkweed-copy-"
#define DIGITS 16

uint32_t find_virtual_file(int directory, const char *path, char *real_path) {
    Resolved found;
    *real_path = '\0';
    if (!resolve(directory, path, FOLLOW, real_path, &found) || found.entry == NO_ENTRY) return NO_ENTRY;
    return !has_fallback(found.entry) && S_ISREG(shared.entries[found.entry].mode) ? found.entry : NO_ENTRY;
}

int open_virtual_file(uint32_t id) {
    uint32_t piece = whole_piece(&shared.entries[owner_of(id)]);
    int fd = open_ready_copy(piece, O_CLOEXEC);
    return fd >= 0 ? fd : ask_agent((Request){.op = OP_MAP, .piece = piece}, &(Reply){0}, O_CLOEXEC);
}

static void format_name_beside(char *out, const char *path, uint64_t number) {
    out = stpcpy(mempcpy(out, path, last_name(path) - path), PREFIX);
    for (int digit = 0; digit < DIGITS; digit++, number >>= 4) *out++ = "0123456789abcdef"[number & 15];
    *out = '\0';
}

static bool link_to(const char *from, const char *to) {
    return syscall(SYS_linkat, AT_FDCWD, from, AT_FDCWD, to, 0) == 0;
}

static void write_copy(uint32_t id, const char *path) {
    char draft[strlen(path) + 1];
    format_name_beside(draft, path, mix(syscall(SYS_gettid), kernel_time_ns(CLOCK_REALTIME)));
    int from = open_virtual_file(id), to = from < 0 ? -1 : raw_open(draft, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC);
    off_t done = 0, size = shared.entries[id].size;
    while (to >= 0 && done < size && syscall(SYS_sendfile, to, from, &done, size - done) > 0) {}
    if (from >= 0) raw_close(from);
    if (to < 0) return;
    bool is_whole = done == size && syscall(SYS_fchmod, to, 0555) == 0;
    if (syscall(SYS_close, to) == 0 && is_whole && !link_to(draft, path) && errno != EEXIST)
        syscall(SYS_renameat, AT_FDCWD, draft, AT_FDCWD, path); /* this file system has no hard links */
    syscall(SYS_unlinkat, AT_FDCWD, draft, 0);
}

bool make_real(uint32_t id, char *path) {
    const Entry *entry = &shared.entries[id];
    char versioned[strlen(path) + sizeof PREFIX + DIGITS];
    struct stat ours, named;
    format_name_beside(versioned, path, mix(mix(entry->ino, entry->ctime), entry->size));
    if (raw_stat(AT_FDCWD, versioned, &ours, 0) < 0) write_copy(id, versioned);
    if (raw_stat(AT_FDCWD, versioned, &ours, 0) < 0 || (uint64_t)ours.st_size != entry->size) return false;
    link_to(versioned, path);
    if (raw_stat(AT_FDCWD, path, &named, 0) < 0 || named.st_ino != ours.st_ino) strcpy(path, versioned);
    return true;
}
