/* Preloaded into an agent: reads of the dataset never return while the file HANG_FLAG exists. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

ssize_t pread(int fd, void *out, size_t size, off_t at) {
    char link[32], path[4096] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    if (readlink(link, path, sizeof path - 1) > 0 && strstr(path, "/class-"))
        while (access(getenv("HANG_FLAG"), F_OK) == 0) usleep(20000);
    return syscall(SYS_pread64, fd, out, size, at);
}
