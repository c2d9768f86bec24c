/* Reading the source, and writing and sealing copies. */
#include "pump.h"

#define SOURCE_BUFFER (1 << 20) /* a parallel file system's usual request */

bool write_fully(int fd, const char *data, size_t size, uint64_t offset) {
    for (ssize_t done; size; data += done, offset += done, size -= done)
        if ((done = pwrite(fd, data, size, offset)) < 0) return false;
    return true;
}

static int read_fully(int fd, char *data, size_t size, uint64_t offset) {
    for (ssize_t done; size; data += done, offset += done, size -= done)
        if ((done = pread(fd, data, size, offset)) <= 0) return done ? STATUS_REFUSED : STATUS_CHANGED;
    return STATUS_OK;
}

/* Buffers are kept, since fresh memory costs a fault a page; and aligned, or a file system that reads
 * straight into them splits each request in two. */
static char *spare_buffers[32];
#define EACH_SPARE(spare) for (char **spare = spare_buffers; spare < spare_buffers + 32; spare++)

char *take_buffer(void) {
    void *buffer = NULL;
    EACH_SPARE(spare) if (LOAD(*spare) && (buffer = __atomic_exchange_n(spare, NULL, __ATOMIC_ACQ_REL))) return buffer;
    return posix_memalign(&buffer, sysconf(_SC_PAGESIZE), SOURCE_BUFFER) ? NULL : buffer;
}

void return_buffer(char *buffer) {
    int error = errno;
    EACH_SPARE(spare) if (!LOAD(*spare) && !(buffer = __atomic_exchange_n(spare, buffer, __ATOMIC_ACQ_REL))) return;
    free(buffer);
    errno = error;
}

/* A reader of a SQLite file in WAL mode would mix the copy's pages with the live log's. */
static bool is_a_database_with_a_log(const char *start, size_t size) {
    return size > 18 && !memcmp(start, "SQLite format 3", 16) && start[18] == 2;
}

static int transfer(int from, uint64_t offset, uint64_t length, int to, uint64_t to_offset, uint64_t *checksum, bool is_source) {
    size_t room = SMALLER(length, to < 0 ? TRANSFER_BUFFER : SOURCE_BUFFER);
    char *buffer = take_buffer();
    int status = buffer ? STATUS_OK : STATUS_REFUSED;
    Checksum sum = {0};
    for (uint64_t done = 0, size; done < length && status == STATUS_OK; done += size) {
        size = SMALLER(room, length - done);
        if ((status = read_fully(from, buffer, size, offset + done)) != STATUS_OK) break;
        if (is_source && offset + done == 0 && is_a_database_with_a_log(buffer, size)) status = STATUS_CHANGED;
        checksum_add(&sum, buffer, size);
        if (to >= 0 && !write_fully(to, buffer, size, to_offset + done)) status = STATUS_UNWRITABLE;
    }
    return_buffer(buffer);
    *checksum = checksum_value(&sum);
    return status;
}

/* With `to` negative, only the checksum is taken. */
EXPORT int copy_range(int from, uint64_t offset, uint64_t length, int to, uint64_t to_offset, uint64_t *checksum) {
    return transfer(from, offset, length, to, to_offset, checksum, false);
}

EXPORT int copy_source_range(int from, uint64_t offset, uint64_t length, int to, uint64_t to_offset) {
    return transfer(from, offset, length, to, to_offset, &(uint64_t){0}, true);
}

EXPORT int check_source(const View *view, uint32_t piece, int fd) {
    struct stat status;
    if (fstat(fd, &status) < 0) return errno == ESTALE || errno == ENOENT ? STATUS_CHANGED : STATUS_REFUSED;
    return is_unchanged(entry_of(view, piece), &status) ? STATUS_OK : STATUS_CHANGED;
}

/* Returns a descriptor, or a negated Status. */
EXPORT int open_source(const View *view, uint32_t piece) {
    char buffer[PATH_SIZE];
    const char *path = spell_entry(view, view->pieces[piece].entry, buffer);
    if (!path) return -STATUS_REFUSED;
    /* It may have become a FIFO, which would block. */
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
    if (fd < 0) return errno == ENOENT || errno == ENOTDIR || errno == EACCES ? -STATUS_CHANGED : -STATUS_REFUSED;
    int status = check_source(view, piece, fd);
    if (status == STATUS_OK) return fd;
    close(fd);
    return -status;
}

/* The three steps above in one call, since each return to Python waits for the GIL. */
EXPORT int copy_from_source(const View *view, uint32_t piece, int to, uint64_t to_offset, uint64_t *checksum) {
    int from = open_source(view, piece);
    if (from < 0) return -from;
    uint64_t part = part_of(view, piece), start = part ? (part - 1) * CHUNK_SIZE : 0;
    int status = transfer(from, start, piece_size(view, piece), to, to_offset, checksum, true);
    if (status == STATUS_OK) status = check_source(view, piece, from);
    int error = errno;
    close(from);
    errno = error;
    return status;
}

/* Returns 0 or -1. */
EXPORT int seal_copy(const View *view, uint32_t piece, int fd) {
    struct timespec times[] = {{0, UTIME_NOW}, tag_as_time(entry_of(view, piece)->hash)};
    return fchmod(fd, COPY_MODE & ~S_IFMT) < 0 ? -1 : futimens(fd, times);
}
