/* A stand-in for GPUDirect Storage. `register_file` does what libcufile must, through libc. `driver_reads` makes the
 * checks of nvfs_io_init in NVIDIA's nvfs-core.c, and like the kernel it goes round the shim. */
#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/vfs.h>
#include <unistd.h>

typedef struct {
    int fd;
    struct stat status;
    struct statfs system;
} Handle;

static Handle register_file(int fd) {
    Handle handle = {fd};
    fstat(fd, &handle.status), fstatfs(fd, &handle.system);
    return handle;
}

static const char *driver_reads(Handle handle) {
    static char buffer[4096] __attribute__((aligned(4096)));
    Handle real;
    syscall(SYS_fstat, handle.fd, &real.status), syscall(SYS_fstatfs, handle.fd, &real.system);
    long flags = syscall(SYS_fcntl, handle.fd, F_GETFL);
    if ((flags & O_ACCMODE) == O_WRONLY) return "EBADF";
    if (handle.status.st_ino != real.status.st_ino || handle.status.st_dev != real.status.st_dev) return "ESTALE";
    if (!(flags & O_DIRECT)) return "EINVAL";
    if (handle.system.f_type != real.system.f_type) return "another-file-system";
    return syscall(SYS_pread64, handle.fd, buffer, sizeof buffer, 0) == sizeof buffer ? "ok" : "unread";
}

int main(int count, char **words) {
    int early = open(words[1], O_RDONLY | O_DIRECT), early_by_fcntl = open(words[1], O_RDONLY);
    fcntl(early_by_fcntl, F_SETFL, O_DIRECT);
    if (open("/dev/nvidia-fs0", O_RDWR) < 0) return 1;
    int late = open(words[1], O_RDONLY | O_DIRECT), late_by_fcntl = open(words[1], O_RDONLY);
    fcntl(late_by_fcntl, F_SETFL, O_DIRECT);
    for (int *fd = (int[]){early, early_by_fcntl, late, late_by_fcntl, -1}; *fd >= 0; fd++)
        printf("%s ", driver_reads(register_file(*fd)));
}
