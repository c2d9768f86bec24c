/* Files in memory that have no name, and so cannot be left behind. Python makes them through us too, since one
 * that was built for glibc 2.17 lacks these calls. */
#include <kernel.h>
#include <stdio.h>

#include "pump.h"

/* The headers of glibc 2.17 lack the kernel's names for these. */
enum { CLOSE_ON_EXEC = 1, ALLOW_SEALING = 2 };
enum { ADD_SEALS = 1033, SEAL_SHRINK = 2, SEAL_GROW = 4, SEAL_WRITE = 8 };

BLOCKING int create_nameless(void) { return syscall(SYS_memfd_create, "milkweed", CLOSE_ON_EXEC); }

/* Returns a descriptor of `size` zeros that nobody can change, or -1. */
BLOCKING int create_unchangeable(uint64_t size) {
    int fd = syscall(SYS_memfd_create, "milkweed", CLOSE_ON_EXEC | ALLOW_SEALING);
    if (fd < 0 || (ftruncate(fd, size) == 0 && fcntl(fd, ADD_SEALS, SEAL_SHRINK | SEAL_GROW | SEAL_WRITE) == 0))
        return fd;
    int error = errno;
    close(fd);
    errno = error;
    return -1;
}

/* Returns a read-only descriptor with an offset of its own, or -1. */
BLOCKING int reopen(int fd) {
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
    return open(path, O_RDONLY | O_CLOEXEC);
}

BLOCKING int finish_nameless(const View *view, uint32_t piece, int fd) {
    return stamp_copy(view, piece, fd) < 0 ? -1 : reopen(fd);
}
