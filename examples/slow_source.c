/* Preloaded by demo.py, to make a local directory as slow as a busy shared file system: each open of
 * a file below SLOW_SOURCE waits for as long as fetching it would take. It works alike in the job and
 * in milkweed's agent, and needs neither FUSE nor root. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define LATENCY_US 1000
#define BYTES_A_US 100

/* By what was really opened. That takes libc's own readlink, since the shim's shows a copy as its source. */
static void wait_if_on_the_source(int fd) {
    static ssize_t (*real_readlink)(const char *, char *, size_t);
    if (!real_readlink) real_readlink = dlsym(dlopen("libc.so.6", RTLD_LAZY), "readlink");
    const char *source = getenv("SLOW_SOURCE");
    char link[32], path[PATH_MAX] = {0};
    struct stat status;
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    if (!source || real_readlink(link, path, sizeof path - 1) < 0 || strncmp(path, source, strlen(source))) return;
    if (fstat(fd, &status) == 0 && S_ISREG(status.st_mode)) usleep(LATENCY_US + status.st_size / BYTES_A_US);
}

#define DELAYED(name)                                                                 \
    int name(const char *path, int flags, ...) {                                      \
        static int (*next)(const char *, int, ...);                                   \
        if (!next) next = dlsym(RTLD_NEXT, #name);                                    \
        va_list rest;                                                                 \
        va_start(rest, flags);                                                        \
        int fd = next(path, flags, __OPEN_NEEDS_MODE(flags) ? va_arg(rest, int) : 0); \
        va_end(rest);                                                                 \
        if (fd >= 0 && !(flags & O_PATH)) wait_if_on_the_source(fd);                  \
        return fd;                                                                    \
    }

DELAYED(open)
DELAYED(open64)
