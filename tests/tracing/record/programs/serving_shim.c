/* Stands in for the cache's shim: a peer serves each open, and this node each read at offset 1. */
#include <sys/syscall.h>
#include <fcntl.h>
#include <unistd.h>

void milkweed_trace_served(int origin) __attribute__((weak));

int open64(const char *path, int flags, ...) {
    milkweed_trace_served(2);
    return syscall(SYS_openat, AT_FDCWD, path, flags, 0600);
}

ssize_t pread64(int file, void *data, size_t size, off_t at) {
    if (at == 1)
        milkweed_trace_served(1);
    return syscall(SYS_pread64, file, data, size, at);
}
