/* Tests a range of a copy without reading all of it.
 *
 * A waypoint is the state of a piece's checksum at the end of a block of CHECKED_BLOCK bytes, so they cost nothing to
 * take. Each tier has a log of them: for each piece a Heading, and then its waypoints. They are only ever a shortcut to
 * the ledger's checksum. Where they are missing or do not fit, the whole piece is tested, which takes them afresh.
 * A change to the log's format needs a new name for it (store/directory.py). */
#include "pump.h"

#define FD_SHIFT 44 /* `View.waypoints` has a log's descriptor above this many bits, and an offset in them */

typedef struct {
    Record record;
    uint64_t size; /* of the piece */
} Heading;

static pthread_mutex_t log_lock = PTHREAD_MUTEX_INITIALIZER;

static uint64_t count_for(uint64_t size) { return (size + CHECKED_BLOCK - 1) / CHECKED_BLOCK; }

static uint64_t size_of_entry(uint64_t size) { return sizeof(Heading) + count_for(size) * sizeof(Waypoint); }

static bool read_entry(const View *view, uint32_t piece, void *into, size_t size, uint64_t offset) {
    uint64_t place = LOAD(view->waypoints[piece]);
    return place && read_fully(place >> FD_SHIFT, into, size, place % (1ull << FD_SHIFT) + offset) == STATUS_OK;
}

/* Finds the waypoints of the copies that are here. Cuts off a torn end, and all of a log that is mostly outdated. */
BLOCKING void load_waypoints(const View *view, int log) {
    char *buffer = take_buffer();
    if (!buffer) return;
    uint64_t end = lseek(log, 0, SEEK_END), at = 0, useful = 0, buffered_from = 0, buffered_to = 0;
    for (Heading heading; at + sizeof heading <= end;) {
        if (at + sizeof heading > buffered_to) {
            buffered_from = at, buffered_to = SMALLER(end, at + TRANSFER_BUFFER);
            if (read_fully(log, buffer, buffered_to - at, at) != STATUS_OK) break;
        }
        memcpy(&heading, buffer + (at - buffered_from), sizeof heading);
        if (heading.size <= CHECKED_BLOCK || heading.size >> FD_SHIFT || size_of_entry(heading.size) > end - at) break;
        uint32_t piece;
        match_records(view, STORE_FORMAT, &heading.record, 1, &piece);
        if (piece != NO_ENTRY && heading.record.checksum == LOAD(view->checksums[piece]) &&
            !__atomic_exchange_n(&view->waypoints[piece], (uint64_t)log << FD_SHIFT | at, __ATOMIC_ACQ_REL))
            useful += size_of_entry(heading.size);
        at += size_of_entry(heading.size);
    }
    return_buffer(buffer);
    if (ftruncate(log, useful < at / 2 ? 0 : at) < 0) {} /* what is appended is then of use to this job only */
}

/* Has waypoints taken of whatever checksum this thread computes, until end_waypoints. */
BLOCKING void begin_waypoints(const View *view, uint32_t piece) {
    uint64_t size = piece_size(view, piece);
    free(trail.waypoints);
    trail = (Trail){calloc(count_for(size), sizeof(Waypoint)), size, {{0}, 0}};
}

static bool is_in_the_log(const View *view, uint32_t piece, const char *entry, size_t size) {
    char *logged = malloc(size);
    bool is_there = logged && read_entry(view, piece, logged, size, 0) && !memcmp(logged, entry, size);
    free(logged);
    return is_there;
}

static void append(const View *view, uint32_t piece, int log, const char *entry, size_t size) {
    pthread_mutex_lock(&log_lock);
    off_t at = lseek(log, 0, SEEK_END);
    if (at >= 0 && write_fully(log, entry, size, at))
        STORE(view->waypoints[piece], (uint64_t)log << FD_SHIFT | at);
    else if (ftruncate(log, at) < 0) {} /* the next job cuts the torn end off */
    pthread_mutex_unlock(&log_lock);
}

/* Logs the waypoints if the last checksum was of the whole piece. They count only while that is the copy's. */
BLOCKING void end_waypoints(const View *view, uint32_t piece, int log) {
    Heading heading = {.size = trail.size};
    size_t size = size_of_entry(trail.size);
    char *entry = log >= 0 && trail.waypoints && trail.last.length == trail.size ? malloc(size) : NULL;
    if (entry) {
        make_record(view, piece, checksum_value(&trail.last), &heading.record);
        memcpy(mempcpy(entry, &heading, sizeof heading), trail.waypoints, size - sizeof heading);
        if (!is_in_the_log(view, piece, entry, size)) append(view, piece, log, entry, size);
    }
    free(entry), free(trail.waypoints);
    trail = (Trail){0};
}

static bool read_waypoint(const View *view, uint32_t piece, uint64_t offset, Waypoint waypoint) {
    memset(waypoint, 0, sizeof(Waypoint));
    uint64_t at = sizeof(Heading) + (count_for(offset) - 1) * sizeof(Waypoint);
    return !offset || read_entry(view, piece, waypoint, sizeof(Waypoint), at);
}

/* Reads from one waypoint to another. A range's own blocks need not be the piece's, so what is left of the last one
 * waits in front of the next bytes. */
static bool add_up(int fd, uint64_t base, uint64_t end, Checksum *piece, const Request *range, Checksum *sum) {
    char *buffer = take_buffer();
    if (!buffer) return false;
    char *bytes = buffer + 2 * CHECKSUM_BLOCK;
    for (uint64_t at = piece->length, size; at < end; at += size) {
        size = SMALLER(end - at, TRANSFER_BUFFER);
        if (read_fully(fd, bytes, size, base + at) != STATUS_OK) break;
        checksum_add(piece, bytes, size);
        int64_t from = range->offset + sum->length - at;
        uint64_t left = range->length - sum->length, here = size - from;
        checksum_add(sum, bytes + from, left <= here ? left : here / CHECKSUM_BLOCK * CHECKSUM_BLOCK);
        if (size >= CHECKSUM_BLOCK) memcpy(bytes - CHECKSUM_BLOCK, bytes + size - CHECKSUM_BLOCK, CHECKSUM_BLOCK);
    }
    return_buffer(buffer);
    return piece->length == end;
}

/* Returns whether the range is as it was when the piece's checksum was taken. If so, also gives the range's own
 * checksum. The piece starts at `base` in the descriptor. */
BLOCKING bool is_range_sound(const View *view, const Request *range, int fd, uint64_t base, uint64_t *checksum) {
    uint32_t piece = range->piece;
    uint64_t size = piece_size(view, piece), known = LOAD(view->checksums[piece]);
    uint64_t end = SMALLER(count_for(range->offset + range->length) * CHECKED_BLOCK, size);
    Checksum covered = {.length = range->offset / CHECKED_BLOCK * CHECKED_BLOCK}, sum = {0};
    Heading heading;
    Waypoint expected;
    bool is_all = !covered.length && end == size;
    if (!is_all &&
        !(read_entry(view, piece, &heading, sizeof heading, 0) && heading.record.checksum == known &&
          read_waypoint(view, piece, covered.length, covered.lanes) && read_waypoint(view, piece, end, expected)))
        return false;
    if (!add_up(fd, base, end, &covered, range, &sum)) return false;
    *checksum = checksum_value(&sum);
    return is_all ? checksum_value(&covered) == known : !memcmp(covered.lanes, expected, sizeof expected);
}
