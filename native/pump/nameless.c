/* Files in memory that have no name, and so cannot be left behind. */
#include <kernel.h>
#include <stdio.h>

#include "pump.h"

BLOCKING int create_nameless(void) { return syscall(SYS_memfd_create, "milkweed", 1 /* MFD_CLOEXEC */); }

/* Returns a read-only descriptor with an offset of its own, or -1. */
BLOCKING int reopen(int fd) {
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
    return open(path, O_RDONLY | O_CLOEXEC);
}

BLOCKING int finish_nameless(const View *view, uint32_t piece, int fd) {
    return stamp_copy(view, piece, fd) < 0 ? -1 : reopen(fd);
}
