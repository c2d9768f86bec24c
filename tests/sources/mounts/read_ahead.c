/* Preloaded into an agent, this stands in for the read-ahead of Lustre before 2.17 (ll_ras_enter, in llite/rw.c). That
 * ignores POSIX_FADV_RANDOM, and opens its window once a descriptor has had two consecutive reads from its start, or three
 * from elsewhere. Each read of a file named "*.tokens" adds a line to the file READS: its size, and "ahead" or "alone". */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

static struct {
    off_t end;
    int consecutive;
} files[4096];

static ssize_t note(int fd, off_t at, ssize_t size) {
    char link[32], path[4096] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    if (size <= 0 || readlink(link, path, sizeof path - 1) <= 0 || !strstr(path, ".tokens")) return size;
    files[fd].consecutive = at == files[fd].end ? files[fd].consecutive + 1 : 0;
    files[fd].end = at + size;
    int log = open(getenv("READS"), O_WRONLY | O_APPEND | O_CREAT, 0600);
    dprintf(log, "%zd %s\n", size, files[fd].consecutive > 1 ? "ahead" : "alone");
    return close(log), size;
}

int close(int fd) {
    if ((unsigned)fd < 4096) files[fd].end = files[fd].consecutive = 0;
    return syscall(SYS_close, fd);
}

ssize_t pread(int fd, void *out, size_t size, off_t at) { return note(fd, at, syscall(SYS_pread64, fd, out, size, at)); }

ssize_t preadv(int fd, const struct iovec *parts, int count, off_t at) {
    return note(fd, at, syscall(SYS_preadv, fd, parts, count, at, 0));
}
