/* Says what a program's reads of a stream show of those to come. It is in C so that a shortcut can be chosen by it.
 *
 * One read says little: a buffer of 128 KiB, or of Lustre's 4 MiB, makes the smallest sample look large. */
#include "pump.h"

#define MOST_AHEAD 4 /* chunks */

/* Returns whether to load the whole shard. Going by bytes alone, that at most doubles what the program reads. */
static bool scans_a_shard(Run run, uint64_t size) {
    bool keeps_going = run.calls >= 4 && run.bytes >= SMALL_FILE / 2 && run.bytes >= size / 32;
    return keeps_going || 2 * run.bytes >= size;
}

/* Returns whether to load the whole chunk. Each small read of a virtual file would cross the network. */
static bool scans_a_chunk(Run run, uint64_t length, bool is_virtual) {
    if (is_virtual) return run.calls > 1 || !run.bytes_last_time || 2 * length >= CHUNK_SIZE;
    return 2 * (run.calls >= 3 ? run.bytes : length) >= CHUNK_SIZE;
}

/* Returns the Access of a program's OP_OPEN or OP_READ. */
QUICK int access_of(const View *view, const Request *request) {
    if (request->op == OP_OPEN) return ACCESS_OPEN;
    bool is_virtual = entry_of(view, request->piece)->device == VIRTUAL_DEVICE;
    bool scans = part_of(view, request->piece) ? scans_a_chunk(request->run, request->length, is_virtual)
                                               : scans_a_shard(request->run, piece_size(view, request->piece));
    return scans ? ACCESS_SCAN : ACCESS_RANGE;
}

/* Returns how many chunks to fetch. A reader that has sought is taken to go as far as last time, and a bit further. */
QUICK uint32_t chunks_ahead(const Run *run) {
    uint64_t likely = !run->bytes_last_time                ? run->bytes
                      : run->bytes <= run->bytes_last_time ? run->bytes_last_time - run->bytes
                                                           : run->bytes / 8;
    return SMALLER((run->bytes_to_come + CHUNK_SIZE - 1) / CHUNK_SIZE + likely / CHUNK_SIZE, MOST_AHEAD);
}
