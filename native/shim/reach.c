/* Whether the kernel would copy or clone from a copy's source into a given file. The tier's file system must have no
 * say in that: where the source gives EXDEV, `cat` falls back on `write`, which processes can share an offset by. */
#include <sys/vfs.h>

#include "copies.h"

/* Returns whether the file system is of a kind that copies between its subvolumes, or its separate mounts. */
static bool copies_between_devices(int fd) {
    static const uint32_t kinds[] = {
        0x9123683e /* Btrfs */,   0x2fc12fc1 /* ZFS */,  0xca451a4e /* bcachefs */,
        0x794c7630 /* overlay */, 0x6969 /* NFS */,      0xff534d42 /* CIFS */,
        0xfe534d42 /* SMB2 */,    0x00c36400 /* Ceph */, 0x65735546 /* FUSE */,
    };
    struct statfs system;
    if (syscall(SYS_fstatfs, fd, &system) < 0) return false;
    for (size_t i = 0; i < sizeof kinds / sizeof *kinds; i++)
        if ((uint32_t)system.f_type == kinds[i]) return true;
    return false;
}

/* Returns whether an empty copy works, for which the kernel still makes all its checks. Closes `from`. */
static bool accepts_nothing_from(RangeCopier *copy, int from, int to) {
    if (from < 0) return false;
    bool accepts = copy(from, &(off_t){0}, to, &(off_t){0}, 0, 0) == 0;
    return raw_close(from), accepts;
}

/* Asks the source, and remembers the last answer, since asking costs it an open. */
static bool source_itself_reaches(RangeCopier *copy, int fd, int to, uint64_t devices) {
    static uint64_t last;
    uint64_t known = LOAD(last);
    if ((known | 1) != (devices | 1))
        STORE(last, known = (devices & ~1ull) | accepts_nothing_from(copy, open_source_of(fd), to));
    return known & 1;
}

bool source_can_copy_to(RangeCopier *copy, int fd, uint64_t device, int to) {
    KEEP_ERRNO;
    struct stat target;
    if (raw_fstat(to, &target) < 0 || target.st_dev == device) return true;
    /* Linux 5.3 to 5.18 copy between any two file systems. */
    if (accepts_nothing_from(copy, raw_open("/proc/version", O_RDONLY | O_CLOEXEC), to)) return true;
    return copies_between_devices(to) && source_itself_reaches(copy, fd, to, mix(mix(1, device), target.st_dev));
}

Reach reach_of_clone(uint64_t device, int to) {
    KEEP_ERRNO;
    struct stat target;
    if (raw_fstat(to, &target) < 0 || target.st_dev == device) return WITHIN_REACH;
    return copies_between_devices(to) ? ASK_THE_SOURCE : OUT_OF_REACH;
}
