/* Files in memory that have no name, and so cannot be left behind. Python makes them through us too, since one
 * that was built for glibc 2.17 lacks these calls. */
#include <kernel.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/statvfs.h>

#include "pump.h"

/* The headers of glibc 2.17 lack the kernel's names for these. */
enum { CLOSE_ON_EXEC = 1, ALLOW_SEALING = 2 };
enum { ADD_SEALS = 1033, SEAL_SHRINK = 2, SEAL_GROW = 4, SEAL_WRITE = 8 };
enum { COLLAPSE = 25 };

BLOCKING int create_nameless(void) { return syscall(SYS_memfd_create, "milkweed", CLOSE_ON_EXEC); }

static int own_tmpfs = -1, spare_disk = -1;

static void mount_own_tmpfs(void) {
    STORE(own_tmpfs, open_private_tmpfs((uint64_t)sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE)));
}

/* Returns the device on which nameless copies lie, or 0 while they are memfds. */
QUICK uint64_t device_of_nameless(void) {
    struct stat status;
    return fstat(LOAD(own_tmpfs), &status) == 0 ? status.st_dev : 0;
}

QUICK void use_as_spare_disk(int directory) { STORE(spare_disk, directory); }

/* Gives a memfd huge pages, which works since Linux 6.1 whatever the machine's setting. */
static void give_huge_pages(int fd, uint64_t size) {
    size_t length = size / HUGE_PAGE * HUGE_PAGE;
    char *space = mmap(NULL, length + HUGE_PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (space == MAP_FAILED) return;
    char *start = space + -(uintptr_t)space % HUGE_PAGE;
    if (mmap(start, length, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd, 0) != MAP_FAILED)
        for (size_t at = 0; at < length && pwrite(fd, "", 1, at) == 1; at += HUGE_PAGE)
            if (madvise(start + at, HUGE_PAGE, COLLAPSE) < 0) break;
    munmap(space, length + HUGE_PAGE);
}

/* Returns whether a virtual file must lie on disk. For any other, the program would be given the source instead. */
static bool is_too_much_for_memory(const View *view, uint32_t piece, uint64_t size) {
    const Session *session = view->session;
    return entry_of(view, piece)->device == VIRTUAL_DEVICE && !part_of(view, piece) &&
           LOAD(session->memory.held_in_memory) + (int64_t)size > LOAD(session->memory.most_held_in_memory);
}

static bool fits_on_disk(uint64_t size) {
    struct statvfs disk;
    return fstatvfs(LOAD(spare_disk), &disk) == 0 && disk.f_bavail * disk.f_frsize > 2 * size;
}

/* Returns a descriptor into which `size` bytes of the piece are to be written, or -1. */
BLOCKING int begin_nameless(const View *view, uint32_t piece, uint64_t size) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    int flags = O_TMPFILE | O_RDWR | O_CLOEXEC;
    bool is_too_much = is_too_much_for_memory(view, piece, size);
    int fd = is_too_much && fits_on_disk(size) ? openat(LOAD(spare_disk), ".", flags, 0600) : -1;
    if (fd >= 0) return fd;
    if (is_too_much && size > HUGE_FILE) return errno = ENOSPC, -1;
    pthread_once(&once, mount_own_tmpfs);
    bool is_a_memfd = (fd = openat(own_tmpfs, ".", flags, 0600)) < 0;
    if (is_a_memfd) fd = create_nameless();
    /* A file gets huge pages only within its size. */
    if (fd >= 0 && size >= HUGE_PAGE && ftruncate(fd, size) == 0 && is_a_memfd) give_huge_pages(fd, size);
    return fd;
}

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

/* Closes the descriptor at the next call, so that we pay for freeing its file while we wait for a peer anyway. */
void close_later(int fd) {
    static int kept = -1;
    int earlier = __atomic_exchange_n(&kept, fd, __ATOMIC_ACQ_REL);
    if (earlier >= 0) close(earlier);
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
