/* A virtual dataset's directories are real, for chdir and for descriptors, but they are empty. So their owner may not
 * read them (sources/mount_point.py), and a program that we cannot reach gets an error rather than no files. Ours get
 * an O_PATH descriptor, on which the kernel lists nothing either, and listing.c answers from the catalog. */
#include "../copies.h"
#include "../lookup.h"
#include "../session.h"
#include "virtual.h"

static uint32_t find_directory(int directory, const char *path, int how) {
    KEEP_ERRNO;
    if (!has_session() || all_have_fallbacks()) return NO_ENTRY;
    Found found = look_up(directory, path && *path ? path : ".", how);
    bool is_one = found.kind >= CHECKED && found.entry != NO_ENTRY && !has_fallback(found.entry) &&
                  S_ISDIR(shared.entries[found.entry].mode);
    return is_one ? found.entry : NO_ENTRY;
}

bool is_a_virtual_directory(int directory, const char *path, int how) {
    return find_directory(directory, path, how) != NO_ENTRY;
}

/* Returns the entry with a virtual directory's attributes. That is its ".", as the top one's own entry is real. */
uint32_t find_shown_attributes(int directory, const char *path, mode_t real_mode) {
    uint32_t id = S_ISDIR(real_mode) && !(real_mode & S_IRUSR) ? find_directory(directory, path, FOLLOW) : NO_ENTRY;
    if (id == NO_ENTRY || !is_listed(&shared, id)) return NO_ENTRY;
    return shared.members[LOAD(directory_of(&shared, id)->members) >> 32];
}

/* Calls fdopendir. Newer glibcs refuse an O_PATH descriptor, so its number leads to another directory meanwhile. */
DIR *open_virtual_listing(DIR *(*next_fdopendir)(int), int fd) {
    int kept = syscall(SYS_fcntl, fd, F_DUPFD_CLOEXEC, 0);
    if (kept < 0) return NULL;
    int readable = raw_open("/", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (readable >= 0) put_in_place_of(fd, readable);
    DIR *stream = next_fdopendir(fd);
    KEEP_ERRNO;
    put_in_place_of(fd, kept);
    return stream;
}
