/* A lock is taken on the source, since one on a copy would exclude nobody. And whoever takes one may be waiting for
 * a writer outside the job, so all below the file's directory is then doubted. */
#include <sys/file.h>

#include "changes.h"
#include "copies.h"
#include "descriptors.h"
#include "lookup.h"
#include "mappings.h"
#include "session.h"

enum { OFD_GETLK = 36, OFD_SETLK, OFD_SETLKW }; /* old headers lack these */

static uint64_t hash_of_directory(char *path) {
    *strrchr(path, '/') = '\0';
    return hash_path(path);
}

void before_locking(int fd, bool is_posix) {
    if (!has_session()) return;
    KEEP_ERRNO;
    give_back_source(fd);
    BUFFER(path);
    struct stat status;
    if (!is_posix || raw_fstat(fd, &status) < 0 || !read_real_path(fd, path) || !is_near_a_dataset(path)) return;
    map_source_before_locking(status.st_ino);
    note_as_locked(hash_inode(status.st_ino));
    uint32_t id = find_by_hash(hash_path(path));
    if (id != NO_ENTRY) note_as_locked(hash_inode(shared.entries[id].ino)); /* this node may number it otherwise */
    note_as_locked(hash_of_directory(path));
}

/* Doubts the files near a lock. A shared lock on a file with content guards only that file, which is now the source's
 * own; on anything else it can only be there to guard others. */
void after_locking(int fd, bool is_exclusive) {
    if (!has_session() || LOAD(shared.session->status.phase) == PHASE_OVER) return;
    KEEP_ERRNO;
    if (may_be_streamed(fd)) streams[fd].watch.at = 0;
    BUFFER(path);
    struct stat status;
    if (shared.session->setup.is_immutable || raw_fstat(fd, &status) < 0) return;
    if (!is_exclusive && S_ISREG(status.st_mode) && status.st_size) return;
    if (!read_real_path(fd, path) || !is_near_a_dataset(path)) return;
    uint64_t hash = S_ISDIR(status.st_mode) ? hash_path(path) : hash_of_directory(path);
    uint32_t id = find_by_hash(hash);
    bool is_elsewhere = id != NO_ENTRY && is_known_as(&shared.entries[id], S_IFDIR) && !root_of(path) &&
                        LOAD(shared.session->status.is_listed) &&
                        !(LOAD(directory_of(&shared, id)->traits) & (TRAIT_LISTED | TRAIT_ABOVE_DATA));
    if (hash && !is_elsewhere) raise_doubts(&(Doubt){hash, SCOPE_FLAGGED}, 1);
}

int lock_by_fcntl(Controller *next, int fd, int command, void *argument) {
    bool is_posix = command == F_SETLK || command == F_SETLKW;
    bool sets = is_posix || command == OFD_SETLK || command == OFD_SETLKW;
    if (!argument || !(sets || command == F_GETLK || command == OFD_GETLK)) return next(fd, command, argument);
    int kind = ((const struct flock *)argument)->l_type;
    if (kind != F_UNLCK) before_locking(fd, is_posix);
    int result = next(fd, command, argument);
    if (result == 0 && sets && kind != F_UNLCK) after_locking(fd, kind == F_WRLCK);
    return result;
}

HOOK(int, flock, (int fd, int operation)) {
    bool takes = operation & (LOCK_SH | LOCK_EX);
    if (takes) before_locking(fd, false);
    int result = NEXT(flock)(fd, operation);
    if (result == 0 && takes) after_locking(fd, operation & LOCK_EX);
    return result;
}

#define LOCKF(name)                                                                            \
    HOOK(int, name, (int fd, int command, off_t size)) {                                       \
        if (command != F_ULOCK) before_locking(fd, command != F_TEST);                         \
        int result = NEXT(name)(fd, command, size);                                            \
        if (result == 0 && (command == F_LOCK || command == F_TLOCK)) after_locking(fd, true); \
        return result;                                                                         \
    }

LOCKF(lockf)
LOCKF(lockf64)
