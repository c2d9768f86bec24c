/* What the client of a source's file system may be hiding: old pages, old attributes, or a file that is on tape. */
#include <kernel.h>
#include <sys/resource.h>
#include <sys/vfs.h>

#include "../shim/statx.h"
#include "pump.h"

typedef enum { LOCAL = 1, COHERENT, FUSE, CACHING } Client;

/* Returns how a file system caches. A kind that we do not know may be the client of any server. */
static Client client_of_kind(uint32_t magic) {
    switch (magic) {
    case 0xef53:     /* ext2 to ext4 */
    case 0x58465342: /* XFS */
    case 0x9123683e: /* Btrfs */
    case 0x2fc12fc1: /* ZFS */
    case 0xf2f52010: /* F2FS */
    case 0xca451a4e: /* bcachefs */
    case 0x794c7630: /* overlay */
    case 0x73717368: /* SquashFS */
    case 0xe0f5e1e2: /* EROFS */
    case 0x01021994: /* tmpfs */
    case 0x858458f6: /* ramfs */ return LOCAL;
    /* These keep nothing without a lock, which the server takes back before a change. */
    case 0x0bd00bd0: /* Lustre */
    case 0x47504653: /* GPFS */
    case 0x00c36400: /* Ceph */ return COHERENT;
    case 0x65735546: return FUSE;
    default: return CACHING;
    }
}

static Client ask_for_client(int fd) {
    struct statfs system;
    return client_of_kind(ON_THE_SOURCE(fstatfs(fd, &system)) == 0 ? system.f_type : 0);
}

/* Returns how a device's file system caches. It is remembered, since fstatfs may ask the server. */
static Client client_of(int fd, uint64_t device) {
    static uint64_t remembered[64];
    uint64_t *cell = &remembered[mix(1, device) % 64], known = LOAD(*cell);
    if (!known || known >> 8 != device) STORE(*cell, known = device << 8 | ask_for_client(fd));
    return known & 0xff;
}

BLOCKING bool is_on_a_server(int fd) { return ask_for_client(fd) != LOCAL; }

/* Returns whether the mount is FUSE's, as gcsfuse, rclone and plain libfuse renumber a forgotten inode. */
BLOCKING bool may_renumber_inodes(int fd) { return ask_for_client(fd) == FUSE; }

/* Drops a range's cached pages. A client may give old pages with a file's new attributes, as GlusterFS does once after
 * an overwrite. A copy would make those bytes last, and spread them to nodes whose own clients have the new. The kernel
 * drops only pages that are clean and lie wholly in the range, and a page may be a huge one. */
BLOCKING void forget_doubtful_pages(int fd, uint64_t device, uint64_t offset, uint64_t length) {
    if (!length || client_of(fd, device) < FUSE) return;
    uint64_t start = offset & -HUGE_PAGE, size = (offset + length - start + HUGE_PAGE - 1) & -HUGE_PAGE;
    int and_wait = SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WRITE | SYNC_FILE_RANGE_WAIT_AFTER;
    ON_THE_SOURCE(sync_file_range(fd, start, size, and_wait));
    posix_fadvise(fd, start, size, POSIX_FADV_DONTNEED);
}

/* Returns how much longer than usual a read may take before the mount counts as hung. A file on tape must first be
 * restored; Lustre reports one block for such a file, and others none. */
QUICK int64_t patience_for(uint64_t size, uint64_t blocks) { return blocks <= 1 && size > 512 ? RESTORE_MS : 0; }

BLOCKING void refresh_attributes(int directory, const char *name) {
    ON_THE_SOURCE(syscall(SYS_statx, directory, name, FORCE_SYNC, BASIC_STATS, &(Statx){0}));
}

static long waits_so_far(void) {
    struct rusage usage;
    return getrusage(RUSAGE_THREAD, &usage), usage.ru_nvcsw;
}

/* Gets attributes from the server. A client believes them for up to a minute, but a catalog does for a whole job. An
 * answer that came with no wait came from the client's cache, and only then is the server asked. */
int stat_afresh(int directory, uint64_t device, const char *name, struct stat *status) {
    bool may_be_old = client_of(directory, device) >= FUSE;
    long waits = may_be_old ? waits_so_far() : 0;
    int result = ON_THE_SOURCE(fstatat(directory, name, status, AT_SYMLINK_NOFOLLOW));
    if (result < 0 || !may_be_old || S_ISLNK(status->st_mode) || waits_so_far() != waits) return result;
    refresh_attributes(directory, name);
    return ON_THE_SOURCE(fstatat(directory, name, status, AT_SYMLINK_NOFOLLOW));
}
