/* O_DIRECT on a copy, by the source's rules. The tier may refuse the flag, or want reads aligned where the source does
 * not. So the kernel gets the flag only if it would be no stricter than at the source; otherwise we just report it.
 *
 * GPUDirect Storage is the exception. Its driver needs the real flag, and gives ESTALE unless the inode and the device
 * that libcufile has from fstat are the descriptor's own. */
#include <signal.h>
#include <sys/sysmacros.h>

#include "copies.h"
#include "session.h"

/* What reads must be aligned to, from the least strict up. */
typedef enum { ANY_BYTE, SECTORS, PAGES, IS_REFUSED, UNKNOWN } Rule;

bool uses_gpudirect;

/* Returns a descriptor's rule. The alignment is checked before the buffer is, so this reads nothing. */
static Rule rule_of(int fd) {
    if (syscall(SYS_pread64, fd, 1, 1, 0) == 0) return UNKNOWN; /* it is empty */
    if (errno != EINVAL) return ANY_BYTE;
    return syscall(SYS_pread64, fd, 512, 512, 0) < 0 && errno == EINVAL ? PAGES : SECTORS;
}

static bool set_in_kernel(int fd, bool is_direct) {
    long flags = syscall(SYS_fcntl, fd, F_GETFL);
    return syscall(SYS_fcntl, fd, F_SETFL, is_direct ? flags | O_DIRECT : flags & ~O_DIRECT) == 0;
}

/* Returns the source's rule, for which each node asks each mount once. */
static Rule rule_at_source(int fd, uint64_t device) {
    uint64_t question = mix(O_DIRECT, device);
    for (Rule rule = ANY_BYTE; rule < UNKNOWN; rule++)
        if (was_noted_on_node(mix(question, rule))) return rule;
    int source = open_source_of(fd);
    if (source < 0) return ANY_BYTE;
    Rule rule = set_in_kernel(source, true) ? rule_of(source) : IS_REFUSED;
    raw_close(source);
    if (rule == UNKNOWN) return ANY_BYTE;
    return is_first_on_node(mix(question, rule)), rule;
}

/* Marks an open file as direct, in a way that follows it through dup, fork and exec. Naming SIGIO as its signal changes
 * nothing else, since that is the default. */
static void mark(int fd, bool is_direct) { syscall(SYS_fcntl, fd, F_SETSIG, is_direct ? SIGIO : 0); }

static bool is_marked(int fd) {
    return syscall(SYS_fcntl, fd, F_GETSIG) == SIGIO && device_of_source(fd, &(uint64_t){0});
}

/* Swaps a copy in memory for its source, since the driver reads only from block devices and some file servers. */
static void give_way_to_source(int fd, uint64_t size) {
    BUFFER(buffer);
    const char *path = source_of_descriptor(fd, buffer);
    int source = path ? raw_open(path, syscall(SYS_fcntl, fd, F_GETFL) | O_DIRECT | O_CLOEXEC) : -1;
    if (source < 0) return;
    syscall(SYS_lseek, source, syscall(SYS_lseek, fd, 0, SEEK_CUR), SEEK_SET);
    put_in_place_of(fd, source);
    count_bypass(BYPASS_NOT_BY_READ, path, size);
}

static void prepare_for_gpudirect(int fd) {
    struct stat copy;
    if (raw_fstat(fd, &copy) < 0 || !is_a_copys(copy.st_mode)) return;
    if (!(syscall(SYS_fcntl, fd, F_GETFL) & O_DIRECT) && !is_marked(fd)) return;
    if (!major(copy.st_dev) || !set_in_kernel(fd, true)) give_way_to_source(fd, copy.st_size);
}

bool make_direct(int fd) {
    KEEP_ERRNO;
    uint64_t device;
    if (!device_of_source(fd, &device)) return true;
    Rule rule = rule_at_source(fd, device);
    if (rule == IS_REFUSED) return false;
    bool is_real = rule != ANY_BYTE && set_in_kernel(fd, true) && (rule == PAGES || rule_of(fd) <= rule);
    if (!is_real) set_in_kernel(fd, false), mark(fd, true);
    if (LOAD(uses_gpudirect)) prepare_for_gpudirect(fd);
    return true;
}

int set_status_flags(Controller *control, int fd, long flags) {
    int before = errno;
    bool is_direct = flags & O_DIRECT;
    if (!is_direct && is_marked(fd)) mark(fd, false);
    errno = before;
    if (!is_direct || !device_of_source(fd, &(uint64_t){0})) return control(fd, F_SETFL, flags);
    if (!make_direct(fd)) return errno = EINVAL, -1;
    return control(fd, F_SETFL, (flags & ~O_DIRECT) | (syscall(SYS_fcntl, fd, F_GETFL) & O_DIRECT));
}

int shown_status_flags(int fd, int flags) {
    KEEP_ERRNO;
    if (flags < 0 || flags & (O_DIRECT | O_ACCMODE) || !is_marked(fd)) return flags;
    if (LOAD(uses_gpudirect)) prepare_for_gpudirect(fd);
    return flags | O_DIRECT;
}

/* Notices libcufile, which opens /dev/nvidia-fs0 and its kin before it looks at any file. */
int notice_gpudirect(int fd, const char *path) {
    if (fd >= 0 && !strncmp(path, "/dev/nvidia-fs", 14)) STORE(uses_gpudirect, true);
    return fd;
}

void show_own_inode_to_gpudirect(int fd, struct stat *status) {
    if (!LOAD(uses_gpudirect)) return;
    KEEP_ERRNO;
    struct stat own;
    prepare_for_gpudirect(fd);
    if (raw_fstat(fd, &own) == 0) status->st_dev = own.st_dev, status->st_ino = own.st_ino;
}
