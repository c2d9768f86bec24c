/* Huge pages for a nameless file in memory. Allocating, reading and freeing small pages costs several times
 * the transfer itself. Since Linux 6.1 a file in memory can have huge ones, whatever the machine's
 * setting. Clearing one takes as long as filling it, so another core makes them meanwhile. */
#include <sched.h>
#include <sys/mman.h>

#include "pump.h"

#define GET_SEALS 1034 /* F_GET_SEALS, which only files in memory know */
#define COLLAPSE 25    /* MADV_COLLAPSE */

static bool lacks_huge_pages;

static bool is_empty_and_nameless(int fd) {
    struct stat status;
    return fcntl(fd, GET_SEALS) >= 0 && fstat(fd, &status) == 0 && !status.st_nlink && !status.st_size;
}

static bool map(HugePages *pages, uint64_t size) {
    size_t length = size / HUGE_PAGE * HUGE_PAGE;
    if (!length || LOAD(lacks_huge_pages) || !is_empty_and_nameless(pages->fd) || ftruncate(pages->fd, size) < 0)
        return false;
    pages->space = mmap(NULL, length + HUGE_PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages->space == MAP_FAILED) return false;
    pages->length = length;
    pages->start = pages->space + -(uintptr_t)pages->space % HUGE_PAGE;
    return mmap(pages->start, length, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, pages->fd, 0) != MAP_FAILED;
}

/* Writes a byte into the page, and so must come before its content. */
static bool make_page(const HugePages *pages, uint64_t offset) {
    if (offset >= pages->length || pwrite(pages->fd, "", 1, offset) != 1) return false;
    if (madvise(pages->start + offset, HUGE_PAGE, COLLAPSE) == 0) return true;
    if (errno == EINVAL) STORE(lacks_huge_pages, true);
    return false;
}

/* Posts once for each page after the first, and once more when there will be no more. */
static void *make_the_rest(void *argument) {
    HugePages *pages = argument;
    for (uint64_t offset = HUGE_PAGE; !LOAD(pages->ended) && make_page(pages, offset); offset += HUGE_PAGE) {
        STORE(pages->last_made, offset);
        sem_post(&pages->progress);
    }
    sem_post(&pages->progress);
    return NULL;
}

/* Left to itself, the scheduler keeps so brief a thread on our core, where it gains nothing. */
static bool start_helper(HugePages *pages) {
    cpu_set_t others;
    pthread_attr_t attributes;
    int ours = sched_getcpu();
    if (ours < 0 || sched_getaffinity(0, sizeof others, &others) < 0 || CPU_COUNT(&others) < 2) return false;
    CPU_CLR(ours, &others);
    if (sem_init(&pages->progress, 0, 0) || pthread_attr_init(&attributes)) return false;
    bool started = !pthread_attr_setaffinity_np(&attributes, sizeof others, &others) &&
                   !pthread_create(&pages->helper, &attributes, make_the_rest, pages);
    pthread_attr_destroy(&attributes);
    return started;
}

char *first_huge_page(HugePages *pages, int fd, uint64_t size) {
    *pages = (HugePages){.fd = fd};
    if (!map(pages, size)) return NULL;
    pages->has_helper = pages->length > HUGE_PAGE && start_helper(pages);
    return make_page(pages, 0) ? pages->start : NULL;
}

char *next_huge_page(HugePages *pages) {
    pages->offset += HUGE_PAGE;
    while (pages->has_helper && sem_wait(&pages->progress) < 0) {}
    bool made = pages->has_helper ? LOAD(pages->last_made) >= pages->offset : make_page(pages, pages->offset);
    return made ? pages->start + pages->offset : NULL;
}

void end_huge_pages(HugePages *pages) {
    STORE(pages->ended, true);
    if (pages->has_helper) pthread_join(pages->helper, NULL);
    if (pages->length) munmap(pages->space, pages->length + HUGE_PAGE);
}

/* Before a copy is written. Does nothing unless it is an empty, nameless file in memory. */
BLOCKING void give_huge_pages(int fd, uint64_t size) {
    HugePages pages;
    for (char *page = first_huge_page(&pages, fd, size); page; page = next_huge_page(&pages)) {}
    end_huge_pages(&pages);
}
