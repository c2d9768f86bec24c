/* A checkpoint is a large file of weights that has appeared or changed since the scan, and so has no entry.
 *
 * The program holds the source's descriptor, as for a stream. Each read looks for a copy under the name that the
 * file's attributes give it at that moment, so one that changes again is simply not found. */
#include "shim.h"

void start_reading_checkpoint(int fd, int reason) {
    BUFFER(path);
    char link[FD_PATH_SIZE];
    struct stat status;
    long length = path ? syscall(SYS_readlinkat, AT_FDCWD, spell_descriptor(link, fd), path, PATH_SIZE - 1) : -1;
    if (length <= 0 || raw_fstat(fd, &status) < 0) return count_bypass(reason, NULL, UNSIZED);
    path[length] = '\0';
    Reply reply;
    if (fd >= MAX_FD || ask_for_checkpoint(path, &reply) != STATUS_OK || reply.offset >= MAX_TIERS)
        return count_bypass(reason, path, status.st_size);
    streams[fd] = (Stream){.entry = NO_ENTRY, .ino = status.st_ino, .tier = reply.offset};
}

int open_checkpoint(int fd, uint64_t *size) {
    struct stat source, copy;
    if (raw_fstat(fd, &source) < 0 || source.st_ino != streams[fd].ino || syscall(SYS_fcntl, fd, F_GETFL) & O_ACCMODE)
        return streams[fd].entry = 0, NO_COPY;
    const char *tier = shared.session->tiers[streams[fd].tier];
    size_t length = strlen(tier);
    char path[length + COPY_NAME_SIZE];
    *size = source.st_size;
    spell_copy(mempcpy(path, tier, length),
               checkpoint_name(source.st_ino, *size, as_ns(source.st_mtim), as_ns(source.st_ctim)));
    int opened = raw_open(path, O_RDONLY | O_CLOEXEC);
    if (opened >= 0 && raw_fstat(opened, &copy) == 0 && copy.st_uid == cache_owner && copy.st_size == source.st_size &&
        !as_ns(copy.st_mtim))
        return opened;
    if (opened >= 0) raw_close(opened);
    streams[fd].entry = 0;
    count_bypass(BYPASS_CHANGED, NULL, *size);
    return NO_COPY;
}
