/* Copies in transit. Each is a file in memory, with no name: it cannot be left behind. */
#include <kernel.h>
#include <stdio.h>
#include <sys/mman.h>

#include "pump.h"

#define GET_SEALS 1034 /* F_GET_SEALS, which only files in memory know */
#define COLLAPSE 25    /* MADV_COLLAPSE */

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

/* Allocating, reading and freeing small pages costs several times the transfer itself. Since Linux
 * 6.1 a file in memory can have huge ones, whatever the machine's setting. */
static bool lacks_huge_pages;

static bool is_in_transit(int fd) {
    struct stat status;
    return fcntl(fd, GET_SEALS) >= 0 && fstat(fd, &status) == 0 && !status.st_nlink;
}

HugeMapping map_huge(int fd, uint64_t size) {
    HugeMapping none = {0}, mapping = {.fd = fd, .length = size / HUGE_PAGE * HUGE_PAGE};
    if (!mapping.length || LOAD(lacks_huge_pages) || !is_in_transit(fd) || ftruncate(fd, size) < 0) return none;
    mapping.space = mmap(NULL, mapping.length + HUGE_PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping.space == MAP_FAILED) return none;
    mapping.start = mapping.space + -(uintptr_t)mapping.space % HUGE_PAGE;
    if (mmap(mapping.start, mapping.length, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd, 0) != MAP_FAILED) return mapping;
    unmap_huge(&mapping);
    return none;
}

char *make_huge_page(const HugeMapping *mapping, uint64_t offset) {
    if (offset >= mapping->length || pwrite(mapping->fd, "", 1, offset) != 1) return NULL;
    if (madvise(mapping->start + offset, HUGE_PAGE, COLLAPSE) == 0) return mapping->start + offset;
    if (errno == EINVAL) STORE(lacks_huge_pages, true);
    return NULL;
}

void unmap_huge(const HugeMapping *mapping) {
    if (mapping->length) munmap(mapping->space, mapping->length + HUGE_PAGE);
}

/* Before a copy is written. Does nothing unless it is one in transit. */
EXPORT void give_huge_pages(int fd, uint64_t size) {
    HugeMapping mapping = map_huge(fd, size);
    for (uint64_t offset = 0; make_huge_page(&mapping, offset); offset += HUGE_PAGE) {}
    unmap_huge(&mapping);
}
