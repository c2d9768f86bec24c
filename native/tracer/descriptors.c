/* Keeps the table of traced descriptors, and knows which process it belongs to. */
#include "tracer.h"

#define DESCRIPTORS (1 << 20) /* This is Linux's default ceiling. Untouched pages cost nothing. */

static struct file files[DESCRIPTORS];
static int highest;
uint32_t process;

/* Returns true after vfork, where a change to our tables would be a change to the parent's. */
bool borrows_memory(void) { return syscall(SYS_getpid) != process; }

struct file file_of(int descriptor) {
    struct file file = {0};
    if (descriptor >= 0 && descriptor < DESCRIPTORS) __atomic_load(&files[descriptor], &file, __ATOMIC_ACQUIRE);
    return file;
}

void set_file(int descriptor, struct file file) {
    if (descriptor < 0 || descriptor >= DESCRIPTORS || !(file.name || file_of(descriptor).name) || borrows_memory())
        return;
    __atomic_store(&files[descriptor], &file, __ATOMIC_RELEASE);
    int seen = LOAD(highest);
    while (seen < descriptor &&
           !__atomic_compare_exchange_n(&highest, &seen, descriptor, true, __ATOMIC_RELEASE, __ATOMIC_RELAXED)) {}
}

void forget_range(unsigned first, unsigned last) {
    for (unsigned at = first; at <= last && at <= (unsigned)LOAD(highest); at++) set_file(at, (struct file){0});
}
