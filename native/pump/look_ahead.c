/* Queues the chunks that a reader in order will come to, so that their transfer overlaps its reading.
 *
 * The serving loop takes them from the queue as it does requests, each in a thread and on a connection of its own.
 * One that has no shortcut goes to Python, once. */
#include "pump.h"

/* Bits of `ShortcutState.queued_ahead`. Python sets the first for other units, whose pieces it has queued itself. */
enum { KNOWN_TO_PYTHON = 1, QUEUED = 2 };

static int queue[2] = {-1, -1};

/* Returns a descriptor that is readable while a chunk is waiting, or -1. */
int open_queue_of_chunks(void) { return pipe2(queue, O_CLOEXEC | O_NONBLOCK) < 0 ? -1 : queue[0]; }

static uint8_t *state_of(uint32_t piece) {
    return &shortcuts->queued_ahead[shortcuts->store->view->pieces[piece].unit];
}

static bool is_worth_queueing(const View *view, uint32_t chunk) {
    if (shortcut_in(LOAD(*shortcuts_of(view, chunk)), ACCESS_SCAN) != SHORTCUT_PEER_TO_WINDOW)
        return !(LOAD(*state_of(chunk)) & KNOWN_TO_PYTHON);
    return !(LOAD(*state_of(chunk)) & QUEUED) && !is_in_window(shortcuts->window, chunk) &&
           can_take_a_chunk_ahead(shortcuts->window);
}

/* Queues the chunks that follow a program's OP_READ. */
QUICK void look_ahead(const Request *request) {
    const View *view = LOAD(shortcuts) ? shortcuts->store->view : NULL;
    if (!view || !part_of(view, request->piece) || access_of(view, request) != ACCESS_SCAN) return;
    uint32_t end =
        SMALLER(request->piece + 1 + chunks_ahead(&request->run), whole_piece(entry_of(view, request->piece)));
    for (uint32_t chunk = request->piece + 1; chunk < end; chunk++) {
        if (!is_worth_queueing(view, chunk) ||
            __atomic_fetch_or(state_of(chunk), KNOWN_TO_PYTHON | QUEUED, __ATOMIC_ACQ_REL) & QUEUED)
            continue;
        if (write(queue[1], &chunk, sizeof chunk) < 0) STORE(*state_of(chunk), 0);
    }
}

bool take_chunk_ahead(Request *request) {
    *request = (Request){.op = OP_AHEAD};
    return read(queue[0], &request->piece, sizeof request->piece) > 0;
}

void finish_chunk_ahead(uint32_t piece) { STORE(*state_of(piece), KNOWN_TO_PYTHON); }
