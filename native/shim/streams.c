/* Streams: descriptors of files too large for a copy, whose reads are served from chunks (reads.c).
 *
 * The program holds the source's own descriptor, and its offset stays in the kernel. So a call that we
 * miss is still right, and forgetting a stream is always safe. We do not see `close`: an entry of the table
 * is believed only after stream_of has checked the descriptor. */
#include "copies.h"
#include "descriptors.h"
#include "lookup.h"
#include "session.h"
#include "statx.h"
#include "virtual/virtual.h"

Stream streams[MAX_FD];
Held held[MAX_FD];

Watch start_watching(uint32_t id) {
    Watch watch = {LOAD(shared.session->trust.doubt_count), false, now_ms()};
    uint32_t doubted_at = LOAD(shared.generations[id].doubted_at);
    watch.looks_always =
        (doubted_at && doubted_at >= LOAD(shared.generations[id].seen_at)) || is_displaced(&shared, id);
    return watch;
}

/* Doubts the entry if the descriptor's file differs from it. */
bool check_source(int fd, uint32_t id, struct stat *status) {
    KEEP_ERRNO;
    if (raw_fstat(fd, status) < 0) return false;
    const Entry *entry = &shared.entries[id];
    return !has_fallback(id) || compare_answer(&(Found){CHECKED, id, entry->parent, 0, entry->hash}, status);
}

static uint32_t last_streamed;
static bool reads_asynchronously;

static void keep_path_of(uint32_t id, Example *example) {
    if (LOAD(example->taken)) return;
    BUFFER(buffer);
    keep_example(example, buffer ? format_entry_path(&shared, id, buffer) : NULL);
}

void notice_asynchronous_reads(void) {
    STORE(reads_asynchronously, true);
    if (LOAD(last_streamed)) keep_path_of(LOAD(last_streamed), &shared.session->stats.unseen[UNSEEN_ASYNCHRONOUS_READ]);
}

void start_streaming(int fd, uint32_t id) {
    struct stat status;
    if (fd < MAX_FD && check_source(fd, id, &status))
        streams[fd] = (Stream){.entry = id, .ino = status.st_ino, .watch = start_watching(id)};
    if (fd < MAX_FD) held[fd].entry = 0;
    keep_path_of(id, &shared.session->stats.first_stream);
    STORE(last_streamed, id);
    if (LOAD(reads_asynchronously)) notice_asynchronous_reads();
}

/* Returns whether the descriptor is still that version. Between looks it uses statx, to spare a server's round trip. */
static bool is_still(int fd, Stream *stream) {
    const Entry *entry = &shared.entries[stream->entry];
    struct stat status;
    /* The descriptor is then ours, in memory. A file on disk may have the same inode number, so the tag decides. */
    if (!has_fallback(stream->entry))
        return raw_fstat(fd, &status) == 0 && status.st_ino == stream->ino &&
               entry_of_copy(status.st_mode, status.st_mtim.tv_sec, status.st_mtim.tv_nsec) == stream->entry;
    Statx cached;
    bool is_due = is_due_a_look(&stream->watch);
    if (is_due) stream->watch = start_watching(stream->entry);
    if (!is_due && syscall(SYS_statx, fd, "", AT_EMPTY_PATH | DONT_SYNC, BASIC_STATS, &cached) == 0)
        return cached.ino == stream->ino && cached.size == entry->size &&
               cached.ctime.seconds * NS_PER_S + cached.ctime.nanoseconds == entry->ctime;
    return raw_fstat(fd, &status) == 0 && is_unchanged(entry, stream->ino, &status);
}

Stream *stream_of(int fd) {
    Stream *stream = &streams[fd];
    if (!LOAD(shared.session->stats.has_read_a_stream)) STORE(shared.session->stats.has_read_a_stream, true);
    if (!is_still(fd, stream)) stream->entry = 0;
    bool is_served =
        stream->entry && (!has_fallback(stream->entry) || (is_serving() && may_be_copied(&shared, stream->entry)));
    return is_served ? stream : NULL;
}

/* Returns whether a descriptor that stream_of has refused is still a dataset's file, whose reads must be counted. */
bool is_left_to_the_source(int fd, int *reason) {
    uint32_t id = LOAD(streams[fd].entry);
    if (!id) return false;
    *reason = may_be_copied(&shared, id) ? BYPASS_FAULT : BYPASS_CHANGED;
    return true;
}

void extend_run(Stream *stream, uint64_t offset, uint64_t size) {
    if (offset != stream->end_of_last_read) stream->run = (Run){.bytes_last_time = stream->run.bytes ?: 1};
    stream->run.calls++, stream->run.bytes += size;
    stream->end_of_last_read = offset + size;
}

static void count_as_not_by_read(const Stream *stream, int status) {
    BUFFER(buffer);
    const Entry *entry = &shared.entries[stream->entry];
    if (status == STATUS_FULL) STORE(shared.session->stats.lacked_room_for, entry->size);
    count_bypass(status == STATUS_SLOWER ? BYPASS_PEERS_SLOWER : BYPASS_NOT_BY_READ,
                 buffer ? format_entry_path(&shared, stream->entry, buffer) : NULL,
                 is_first_on_node(entry->hash) ? entry->size : 0);
}

static void give_up_on_a_copy(Stream *stream, int status) {
    stream->gave_up_on_a_copy = true;
    count_as_not_by_read(stream, status);
}

static int ask_for_whole(const Stream *stream, Request request, Reply *reply) {
    request.piece = whole_piece(&shared.entries[stream->entry]);
    int copy = open_ready_copy(request.piece, O_CLOEXEC);
    *reply = (Reply){.origin = ORIGIN_NODE};
    return copy >= 0 ? copy : ask_agent(request, reply, O_CLOEXEC);
}

/* Returns a whole copy; or NO_COPY if the descriptor itself is to be read, as when the copy has only been begun. With
 * nothing to fall back on, it returns FAILED instead, and sets errno. */
static int open_whole(int fd, int op, int *interest) {
    if (!may_be_streamed(fd)) return NO_COPY;
    int error = errno;
    Stream *stream = stream_of(fd);
    if (!stream || stream->gave_up_on_a_copy) return errno = error, NO_COPY;
    Reply reply;
    int copy = ask_for_whole(stream, (Request){.op = op}, &reply);
    if (copy >= 0 && reply.status == STATUS_COMING) {
        count_as_not_by_read(stream, reply.status);
        *interest = copy, copy = NO_COPY;
    } else if (copy >= 0) {
        if (!stream->counted_whole)
            count_read(reply.origin, shared.entries[stream->entry].size);
        else if (reply.origin != ORIGIN_NODE && has_fallback(stream->entry))
            give_up_on_a_copy(stream, STATUS_FULL); /* the window does not keep it, and each call would load it again */
        stream->counted_whole = true;
        tell_tracer(reply.origin);
    } else if (!has_fallback(stream->entry)) {
        error = error_for(&reply), copy = FAILED;
    } else {
        give_up_on_a_copy(stream, reply.status);
    }
    errno = error;
    return copy;
}

int open_whole_copy(int fd) { return open_whole(fd, OP_COPY_WHOLE, &(int){0}); }
int open_copy_to_map(int fd, int *interest) { return open_whole(fd, OP_MAP, interest); }

void want_whole_copy_later(int fd) {
    KEEP_ERRNO;
    Stream *stream = stream_of(fd);
    if (!stream || stream->gave_up_on_a_copy) return;
    Reply reply;
    int copy = ask_for_whole(stream, (Request){.op = OP_COPY_WHOLE, .flags = WANT_FOR_LATER}, &reply);
    if (copy >= 0) raw_close(copy);
    give_up_on_a_copy(stream, reply.status);
}

/* Tells the agent that standard input may be read by stdio, so that it answers no later open with a stream. */
static void warn_of_stdio(uint32_t id) {
    if (shared.entries[id].flags & FLAG_HUGE) return;
    Request request = {.op = OP_COPY_WHOLE, .flags = WANT_FOR_LATER, .piece = whole_piece(&shared.entries[id])};
    int copy = ask_agent(request, &(Reply){0}, O_CLOEXEC);
    if (copy >= 0) raw_close(copy);
}

/* Streams standard input: after `program < huge`, it is the shell that has opened the file. */
__attribute__((constructor)) static void adopt_standard_input(void) {
    KEEP_ERRNO;
    struct stat status;
    if (!has_session() || raw_fstat(0, &status) < 0 || !S_ISREG(status.st_mode) || status.st_size < SMALL_FILE) return;
    if (is_a_copys(status.st_mode) || syscall(SYS_fcntl, 0, F_GETFL) & O_ACCMODE || !is_serving()) return;
    BUFFER(path);
    Resolved found;
    if (!resolve(0, "", 0, path, &found) || found.entry == NO_ENTRY ||
        !is_known_as(&shared.entries[found.entry], S_IFREG))
        return;
    uint32_t id = owner_of(found.entry);
    if (has_fallback(id) && may_be_copied(&shared, id) && matches_source(id, &status))
        start_streaming(0, id), warn_of_stdio(id);
}
