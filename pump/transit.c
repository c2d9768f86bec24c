/* Copies in transit. Each is a file in memory, with no name: it cannot be left behind. */
#include <kernel.h>
#include <stdio.h>

#include "pump.h"

EXPORT int create_transit(void) { return syscall(SYS_memfd_create, "milkweed", 1 /* MFD_CLOEXEC */); }

/* Returns a read-only descriptor with an offset of its own, or -1. */
EXPORT int reopen(int fd) {
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
    return open(path, O_RDONLY | O_CLOEXEC);
}

EXPORT int finish_transit(const View *view, uint32_t piece, int fd) {
    return seal_copy(view, piece, fd) < 0 ? -1 : reopen(fd);
}
