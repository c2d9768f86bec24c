/* Stands in for a distant file system: each read below a directory `slow` takes a while. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

static void delay(int file) {
    char link[32], path[1024] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", file);
    if (readlink(link, path, sizeof path - 1) > 0 && strstr(path, "/slow/"))
        usleep(atoi(getenv("SLOW_MICROSECONDS")));
}

ssize_t read(int file, void *data, size_t size) {
    delay(file);
    return syscall(SYS_read, file, data, size);
}

ssize_t pread(int file, void *data, size_t size, off_t at) {
    delay(file);
    return syscall(SYS_pread64, file, data, size, at);
}

ssize_t pread64(int file, void *data, size_t size, off_t at) __attribute__((alias("pread")));
