/* A huge object in a bucket has no descriptor of its own, so the program holds a stand-in: a file of
 * its size that cannot be read. streams.c serves `read`; here the rest is made to fit. */
#include "shim.h"

/* One that came through exec is not yet known as a stream. */
bool is_stand_in(int fd) {
    KEEP_ERRNO;
    struct stat status;
    if ((unsigned)fd >= MAX_FD || raw_fstat(fd, &status) < 0) return false;
    uint32_t id = entry_of_copy(status.st_mode, status.st_mtim.tv_sec, status.st_mtim.tv_nsec);
    if (id == NO_ENTRY || !is_virtual(id) || !(syscall(SYS_fcntl, fd, F_GETFL) & O_ACCMODE)) return false;
    if (streams[fd].entry != id || streams[fd].ino != status.st_ino) start_streaming(fd, id);
    return true;
}

/* For stdio, which can read only a copy. Duplicates of the descriptor cannot follow the copy's offset,
 * so theirs is marked as stale: they must seek before they read. Returns false and sets errno if not. */
bool replace_stand_in(int fd) {
    if (syscall(SYS_lseek, fd, 0, SEEK_CUR) >= STALE_OFFSET) return errno = EIO, false;
    int copy = open_whole_copy(fd);
    if (copy < 0) return false;
    /* One seek takes the offset and marks it. It overflows if a duplicate took it while we waited. */
    off_t marked = syscall(SYS_lseek, fd, STALE_OFFSET, SEEK_CUR);
    if (marked < 0 || syscall(SYS_lseek, copy, marked - STALE_OFFSET, SEEK_SET) < 0) return raw_close(copy), errno = EIO, false;
    put_in_place_of(fd, copy);
    return true;
}

/* To the kernel, a stand-in is one long hole, which a sparse-aware reader would take for zeros. */
static off_t seek(off_t (*next)(int, off_t, int), int fd, off_t at, int whence) {
    if ((whence == SEEK_DATA || whence == SEEK_HOLE) && is_stand_in(fd)) {
        uint64_t size = shared.entries[streams[fd].entry].size;
        if ((uint64_t)at >= size) return errno = ENXIO, -1;
        return next(fd, whence == SEEK_DATA ? at : (off_t)size, SEEK_SET);
    }
    off_t result = next(fd, at, whence);
    return result >= STALE_OFFSET && is_stand_in(fd) ? result - STALE_OFFSET : result;
}

HOOK(off_t, lseek, (int fd, off_t at, int whence)) { return seek(NEXT(lseek), fd, at, whence); }
HOOK(off_t, lseek64, (int fd, off_t at, int whence)) { return seek(NEXT(lseek64), fd, at, whence); }
