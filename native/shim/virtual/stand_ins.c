/* A huge virtual file has no descriptor of its own, so the program holds a stand-in: a file of its size,
 * open for writing only and sealed against it. reads.c serves `read`; here the rest is made to fit.
 *
 * To the kernel a stand-in is all zeros, so no program may ever get a descriptor that can read one. */
#include "../copies.h"
#include "../descriptors.h"
#include "../session.h"
#include "virtual.h"

#define OFD_SETLK 37 /* old headers lack these */
#define OFD_SETLKW 38

/* Returns a copy or a stand-in; or -1, with *error set. */
int open_without_fallback(uint32_t id, int flags, int *error) {
    Reply reply;
    int fd = ask_agent((Request){.op = OP_OPEN, .piece = whole_piece(&shared.entries[id])}, &reply, flags & O_CLOEXEC);
    if (fd < 0)
        *error = error_for(&reply);
    else if (reply.status == STATUS_STREAM)
        start_streaming(fd, id), tell_tracer(ORIGIN_SOURCE); /* only the agent can read it there */
    else
        count_open(id, reply.origin);
    if (fd >= 0 && reply.status != STATUS_STREAM && is_in_memory(fd)) take_memory_to_hold(fd, id);
    return fd;
}

/* Returns whether the descriptor is a stand-in, and streams one that has come through exec. */
bool is_stand_in(int fd) {
    KEEP_ERRNO;
    struct stat status;
    if ((unsigned)fd >= MAX_FD || raw_fstat(fd, &status) < 0) return false;
    uint32_t id = entry_of_copy(status.st_mode, status.st_mtim.tv_sec, status.st_mtim.tv_nsec);
    if (id == NO_ENTRY || has_fallback(id) || status.st_mode & S_IRUSR) return false;
    if (streams[fd].entry != id || streams[fd].ino != status.st_ino) start_streaming(fd, id);
    return true;
}

/* Swaps a stand-in for a whole copy, which stdio needs; or returns false, with errno set. Duplicates of the descriptor
 * cannot follow the copy's offset, so theirs is marked as stale: they must seek before they read. */
bool replace_stand_in(int fd) {
    if (syscall(SYS_lseek, fd, 0, SEEK_CUR) >= STALE_OFFSET) return errno = EIO, false;
    int copy = open_whole_copy(fd);
    if (copy < 0) return false;
    /* One seek takes the offset and marks it. It overflows if a duplicate took it while we waited. */
    off_t marked = syscall(SYS_lseek, fd, STALE_OFFSET, SEEK_CUR);
    if (marked < 0 || syscall(SYS_lseek, copy, marked - STALE_OFFSET, SEEK_SET) < 0)
        return raw_close(copy), errno = EIO, false;
    put_in_place_of(fd, copy);
    return true;
}

/* Replaces a stand-in on standard input, which is mostly read through stdio. */
__attribute__((constructor)) static void replace_standard_input(void) {
    KEEP_ERRNO;
    if (has_session() && shared.session->setup.has_virtual_datasets && is_stand_in(STDIN_FILENO))
        replace_stand_in(STDIN_FILENO);
}

/* Replaces a stand-in as a shell redirects it, so that all commands that it then starts share the copy's offset. */
void before_duplicating(int fd, int twin) {
    KEEP_ERRNO;
    if (twin == STDIN_FILENO && may_be_streamed(fd) && is_stand_in(fd)) replace_stand_in(fd);
}

/* Makes a stand-in look open for reading. A read lock succeeds, since nobody can write and it excludes nothing. */
int corrected_fcntl(int result, int fd, int command, void *argument, int errno_before) {
    if (command == F_GETFL) return may_be_streamed(fd) && is_stand_in(fd) ? result & ~O_ACCMODE : result;
    bool locks = command == F_SETLK || command == F_SETLKW || command == OFD_SETLK || command == OFD_SETLKW;
    if (!locks || (result < 0 && errno != EBADF) || all_have_fallbacks() || !is_stand_in(fd)) return result;
    bool excludes = ((const struct flock *)argument)->l_type == F_WRLCK;
    errno = excludes ? EBADF : errno_before;
    return excludes ? -1 : 0;
}

/* Seeks. To the kernel, a stand-in is one long hole, which a sparse-aware reader would take for zeros. */
static off_t seek(off_t (*next)(int, off_t, int), int fd, off_t at, int whence) {
    if ((whence == SEEK_DATA || whence == SEEK_HOLE) && is_stand_in(fd)) {
        uint64_t size = shared.entries[streams[fd].entry].size;
        if ((uint64_t)at >= size) return errno = ENXIO, -1;
        return next(fd, whence == SEEK_DATA ? at : (off_t)size, SEEK_SET);
    }
    int source = whence == SEEK_END && may_be_held(fd) ? follow_source(fd, true) : NO_COPY;
    if (source >= 0) at += syscall(SYS_lseek, source, 0, SEEK_END), whence = SEEK_SET, raw_close(source);
    off_t result = next(fd, at, whence);
    return result >= STALE_OFFSET && is_stand_in(fd) ? result - STALE_OFFSET : result;
}

HOOK(off_t, lseek, (int fd, off_t at, int whence)) { return seek(NEXT(lseek), fd, at, whence); }
HOOK(off_t, lseek64, (int fd, off_t at, int whence)) { return seek(NEXT(lseek64), fd, at, whence); }
