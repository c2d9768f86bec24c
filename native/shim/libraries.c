/* Counts, for the summary, the programs of a dataset, which the kernel reads from the source, and those of its
 * libraries that the auditor has not served. */
#include <link.h>

#include "descriptors.h"
#include "lookup.h"
#include "programs.h"
#include "session.h"

static void count_if_in_a_dataset(const char *path) {
    struct stat status;
    if (strchr(path, '/') && is_literally_in_a_dataset(AT_FDCWD, path) && root_of(path) != ROOT_VIRTUAL &&
        is_first_on_node(hash_name(1, path, strlen(path))) && raw_stat(AT_FDCWD, path, &status, 0) == 0)
        count_bypass(BYPASS_LIBRARY, path, status.st_size);
}

static int count_one(struct dl_phdr_info *library, size_t size, void *unused) {
    (void)size, (void)unused;
    count_if_in_a_dataset(library->dlpi_name);
    if (!strncmp(last_name(library->dlpi_name), "liburing", 8)) notice_asynchronous_reads(); /* it needs no libc */
    return 0;
}

static long loaded_by;

/* Counts the loaded libraries; but not in a child of fork, where a vanished thread may have the loader's lock. */
void count_libraries(void) {
    KEEP_ERRNO;
    if (has_session() && loaded_by == syscall(SYS_getpid)) dl_iterate_phdr(count_one, NULL);
}

/* Counts at the start, as before each dlopen, since a program may end with no destructor run. */
__attribute__((constructor)) static void count_at_the_start(void) {
    KEEP_ERRNO;
    loaded_by = syscall(SYS_getpid);
    if (!has_session()) return;
    BUFFER(program);
    long length = program ? syscall(SYS_readlinkat, AT_FDCWD, "/proc/self/exe", program, PATH_SIZE - 1) : -1;
    if (length > 0) program[length] = '\0', count_if_in_a_dataset(program);
    count_libraries();
}

__attribute__((destructor)) static void count_at_the_end(void) { count_libraries(); }
