/* Reading the source, and writing and stamping copies. */
#include <sys/resource.h>
#include <sys/uio.h>

#include <kernel.h>

#include "pump.h"

#define SOURCE_BUFFER (1 << 20) /* a parallel file system's usual request */

bool write_fully(int fd, const char *data, size_t size, uint64_t offset) {
    for (ssize_t done; size; data += done, offset += done, size -= done)
        if ((done = pwrite(fd, data, size, offset)) < 0) return false;
    return true;
}

int read_fully(int fd, char *data, size_t size, uint64_t offset) {
    for (ssize_t done; size; data += done, offset += done, size -= done)
        if ((done = pread(fd, data, size, offset)) <= 0) return done ? STATUS_REFUSED : STATUS_CHANGED;
    return STATUS_OK;
}

/* Buffers are kept, since fresh memory costs a fault a page; and aligned, or a file system that reads
 * straight into them splits each request in two. */
static char *idle_buffers[32];
#define EACH_IDLE(idle) for (char **idle = idle_buffers; idle < idle_buffers + 32; idle++)

char *take_buffer(void) {
    void *buffer = NULL;
    EACH_IDLE (idle)
        if (LOAD(*idle) && (buffer = __atomic_exchange_n(idle, NULL, __ATOMIC_ACQ_REL))) return buffer;
    return posix_memalign(&buffer, sysconf(_SC_PAGESIZE), SOURCE_BUFFER) ? NULL : buffer;
}

void return_buffer(char *buffer) {
    int error = errno;
    EACH_IDLE (idle)
        if (!LOAD(*idle) && !(buffer = __atomic_exchange_n(idle, buffer, __ATOMIC_ACQ_REL))) return;
    free(buffer);
    errno = error;
}

#define MOST_BUFFERS (CHUNK_SIZE / SOURCE_BUFFER)

/* How a source is to be read. */
typedef struct {
    int64_t patience; /* see patience_for */
    bool in_one_call; /* for each chunk's worth */
} ReadOptions;

static int fill_parts(int fd, struct iovec *parts, int part_count, uint64_t offset) {
    ssize_t got = part_count > 1 ? preadv(fd, parts, part_count, offset) : 0;
    int status = got < 0 ? STATUS_REFUSED : STATUS_OK;
    for (struct iovec *part = parts; part < parts + part_count && status == STATUS_OK; offset += part++->iov_len) {
        size_t had = SMALLER((size_t)got, part->iov_len);
        status = read_fully(fd, (char *)part->iov_base + had, part->iov_len - had, offset + had);
        got -= had;
    }
    return status;
}

/* Copies a range, and gives its checksum. `source` is NULL for a file of our own. */
static int transfer(int from, uint64_t offset, uint64_t length, int to, uint64_t to_offset, uint64_t *checksum,
                    const ReadOptions *source) {
    size_t capacity = to < 0 ? TRANSFER_BUFFER : SOURCE_BUFFER;
    struct iovec parts[MOST_BUFFERS] = {0};
    int status = STATUS_OK, most = source && source->in_one_call ? MOST_BUFFERS : 1;
    Checksum sum = {0};
    for (uint64_t done = 0; done < length && status == STATUS_OK;) {
        int used = 0;
        for (uint64_t end = done; used < most && end < length; end += parts[used++].iov_len) {
            parts[used] = (struct iovec){parts[used].iov_base ?: take_buffer(), SMALLER(capacity, length - end)};
            if (!parts[used].iov_base) status = STATUS_REFUSED;
        }
        if (status != STATUS_OK) break;
        status = source ? WITH_PATIENCE(source->patience, fill_parts(from, parts, used, offset + done))
                        : fill_parts(from, parts, used, offset + done);
        for (struct iovec *part = parts; part < parts + used && status == STATUS_OK; done += part++->iov_len) {
            checksum_add(&sum, part->iov_base, part->iov_len);
            if (to >= 0 && !write_fully(to, part->iov_base, part->iov_len, to_offset + done))
                status = STATUS_UNWRITABLE;
        }
    }
    for (int i = 0; i < MOST_BUFFERS && parts[i].iov_base; i++) return_buffer(parts[i].iov_base);
    *checksum = checksum_value(&sum);
    return status;
}

/* Copies a range of one of our files. With `to` negative, it only takes the checksum. */
BLOCKING int copy_range(int from, uint64_t offset, uint64_t length, int to, uint64_t to_offset, uint64_t *checksum) {
    return transfer(from, offset, length, to, to_offset, checksum, NULL);
}

BLOCKING int copy_source_range(int from, uint64_t offset, uint64_t length, int to, uint64_t to_offset,
                               int64_t patience) {
    return transfer(from, offset, length, to, to_offset, &(uint64_t){0}, &(ReadOptions){.patience = patience});
}

/* Compares an open file with its entry. Here and below, an entry's inode is 0 if it is not to be compared. */
static int compare(const Entry *entry, int fd, struct stat *status) {
    if (ON_THE_SOURCE(fstat(fd, status)) < 0)
        return errno == ESTALE || errno == ENOENT ? STATUS_CHANGED : STATUS_REFUSED;
    return is_unchanged(entry, entry->ino, status) ? STATUS_OK : STATUS_CHANGED;
}

BLOCKING int check_source(const Entry *entry, int fd) { return compare(entry, fd, &(struct stat){0}); }

/* Opens a file without moving its access time, if we are its owner, since the job may never open it
 * (agent/access_times.py). It may have become a FIFO, which would block. */
static int open_unnoticed(const char *path, const Entry *entry) {
    int flags = O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY;
    uid_t user = geteuid();
    if (entry->uid == user || !user) {
        int fd = ON_THE_SOURCE(open(path, flags | O_NOATIME));
        if (fd >= 0 || errno != EPERM) return fd;
    }
    return ON_THE_SOURCE(open(path, flags));
}

static int open_and_compare(const char *path, const Entry *entry, uint64_t offset, uint64_t length, struct stat *file) {
    count_own_calls(1);
    int fd = open_unnoticed(path, entry);
    if (fd < 0) return errno == ENOENT || errno == ENOTDIR || errno == EACCES ? -STATUS_CHANGED : -STATUS_REFUSED;
    int status = compare(entry, fd, file);
    if (status == STATUS_OK) return forget_doubtful_pages(fd, file->st_dev, offset, length), fd;
    close(fd);
    return -status;
}

/* Opens the source to read that range. Returns a descriptor, or a negated Status. */
BLOCKING int open_source(const char *path, const Entry *entry, uint64_t offset, uint64_t length) {
    return open_and_compare(path, entry, offset, length, &(struct stat){0});
}

static SmallReads small_reads;

QUICK void count_small_reads(SmallReads *so_far) {
    *so_far = (SmallReads){LOAD(small_reads.all), LOAD(small_reads.from_memory), LOAD(small_reads.waited)};
}

/* Counts a read. A thread that has kept its processor all along cannot have waited for a server or a disk. */
static void count_small_read(const struct rusage *before) {
    struct rusage now;
    getrusage(RUSAGE_THREAD, &now);
    ADD(small_reads.all, 1);
    if (now.ru_nvcsw != before->ru_nvcsw)
        ADD(small_reads.waited, 1);
    else if (now.ru_nivcsw == before->ru_nivcsw)
        ADD(small_reads.from_memory, 1);
}

/* Opens, copies and checks the source in one call, since each return to Python waits for the GIL. */
BLOCKING int copy_from_source(const char *path, const Entry *entry, uint64_t offset, uint64_t length, int to,
                              uint64_t to_offset, uint64_t *checksum) {
    struct rusage before;
    getrusage(RUSAGE_THREAD, &before);
    struct stat file;
    int from = open_and_compare(path, entry, offset, length, &file);
    if (from < 0) return -from;
    /* What a client would read ahead is most likely another node's to read. Lustre before 2.17 ignores the advice, but
     * reads ahead only for a descriptor that has been read from already. */
    ReadOptions options = {patience_for(file.st_size, file.st_blocks), .in_one_call = length < entry->size};
    if (options.in_one_call) posix_fadvise(from, 0, 0, POSIX_FADV_RANDOM);
    int status = transfer(from, offset, length, to, to_offset, checksum, &options);
    if (status == STATUS_OK) status = check_source(entry, from);
    int error = errno;
    ON_THE_SOURCE(close(from));
    if (status == STATUS_OK && entry->size < SMALL_FILE) count_small_read(&before);
    errno = error;
    return status;
}

static struct timespec next_seal(const View *view) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME_COARSE, &now);
    int64_t seal = as_ns(now) + view->session->setup.seal_ns;
    return (struct timespec){seal / NS_PER_S, seal % NS_PER_S};
}

static int stamp(const View *view, uint32_t piece, int fd, struct timespec seal) {
    if (fchmod(fd, COPY_MODE & ~S_IFMT) < 0) return -1;
    int64_t now = kernel_time_ns(CLOCK_REALTIME_COARSE) / NS_PER_S - 1;
    return futimens(fd, (struct timespec[]){seal, tag_as_time(entry_of(view, piece)->hash, now)});
}

/* Gives a copy the mode and mtime by which it is known, and seals it. Returns 0 or -1. */
BLOCKING int stamp_copy(const View *view, uint32_t piece, int fd) { return stamp(view, piece, fd, next_seal(view)); }

/* Renews a stamp of version 1, which was sticky, and had 58 bits of the hash as a time from 2004 on. The copy stays
 * sealed only if it was. */
void renew_stamp(const View *view, uint32_t piece, int fd, struct stat *status) {
    uint64_t tag = entry_of(view, piece)->hash >> 6;
    if (status->st_mode != (S_IFREG | S_ISVTX | S_IRUSR) || status->st_mtim.tv_sec != (1 << 30) + (time_t)(tag >> 29) ||
        status->st_mtim.tv_nsec != (long)(tag & ((1 << 29) - 1)))
        return;
    stamp(view, piece, fd, is_sealed(view->session, status) ? next_seal(view) : (struct timespec){0, UTIME_NOW});
    fstat(fd, status);
}

BLOCKING void seal_copy(const View *view, int fd) {
    futimens(fd, (struct timespec[]){next_seal(view), {0, UTIME_OMIT}});
}
