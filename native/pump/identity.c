/* How pieces and units are known across catalogs, so that jobs can share them.
 *
 * A piece's identity is a hash of its file's path, inode, size, mtime and ctime, and of its chunk. Peers ask
 * by that, so two jobs can differ on what a path holds and both be right. */
#include "pump.h"

#define VERSION_BITS ((1ull << KEY_SHIFT) - 1)

/* A virtual file's path differs with where it is shown; its inode is a hash of its URL. */
static uint64_t name_of(const View *view, uint32_t piece) {
    const Entry *entry = entry_of(view, piece);
    return mix(entry->device == VIRTUAL_DEVICE ? entry->ino : entry->hash, part_of(view, piece));
}

/* A fresh file may change again with no trace in its times, so only its own catalog can vouch for it. */
static uint64_t identity_of(const View *view, uint32_t piece) {
    const Entry *entry = entry_of(view, piece);
    uint64_t identity = mix(mix(mix(mix(name_of(view, piece), entry->ino), entry->size), entry->mtime), entry->ctime);
    return entry->flags & FLAG_FRESH ? mix(identity, view->catalog->scanned_at) : identity;
}

static Unit *ranked(const View *view, uint32_t rank) { return &view->units[view->units[rank].by_key]; }

static int compare_keys(const void *left, const void *right, void *context) {
    const Unit *units = context;
    uint64_t a = units[*(const uint32_t *)left].key, b = units[*(const uint32_t *)right].key;
    return (a > b) - (a < b);
}

/* Returns false if there is no memory for it. */
BLOCKING bool give_units_keys(View *view) {
    uint32_t unit_count = view->catalog->unit_count, *order = malloc((unit_count + 1ull) * sizeof *order);
    if (!order) return false;
    for (uint32_t id = 0; id < unit_count; id++) {
        Unit *unit = &view->units[order[id] = id];
        uint64_t version = 0;
        for (uint32_t piece = unit->first; piece < unit->first + unit->count; piece++)
            version = mix(version, identity_of(view, piece));
        unit->key = (name_of(view, unit->first) >> 1 & ~VERSION_BITS) | (version & VERSION_BITS);
    }
    qsort_r(order, unit_count, sizeof *order, compare_keys, view->units);
    for (uint32_t rank = 0; rank < unit_count; rank++) {
        view->units[rank].by_key = order[rank];
        /* One virtual dataset can be shown twice. */
        if (rank && ranked(view, rank)->key <= ranked(view, rank - 1)->key)
            ranked(view, rank)->key = ranked(view, rank - 1)->key + 1;
    }
    free(order);
    return true;
}

/* The unit with the least key from `least` to `most`, or NULL. */
static const Unit *find_unit(const View *view, uint64_t least, uint64_t most) {
    uint32_t low = 0, high = view->catalog->unit_count;
    while (low < high) {
        uint32_t middle = low + (high - low) / 2;
        if (ranked(view, middle)->key < least)
            low = middle + 1;
        else
            high = middle;
    }
    return low < view->catalog->unit_count && ranked(view, low)->key <= most ? ranked(view, low) : NULL;
}

QUICK uint32_t unit_with_key(const View *view, uint64_t key) {
    const Unit *unit = find_unit(view, key, key);
    return unit ? (uint32_t)(unit - view->units) : NO_ENTRY;
}

void name_piece(const View *view, Request *request) {
    request->identity = identity_of(view, request->piece);
    request->unit_key = view->units[view->pieces[request->piece].unit].key;
}

/* Puts our number for the piece into the request. Another version of its unit may have it too. */
bool find_named_piece(const View *view, Request *request) {
    if (request->piece < view->catalog->piece_count && identity_of(view, request->piece) == request->identity)
        return true;
    uint64_t key = request->unit_key;
    const Unit *unit = find_unit(view, key, key) ?: find_unit(view, key & ~VERSION_BITS, key | VERSION_BITS);
    for (uint32_t i = 0; unit && i < unit->count; i++)
        if (identity_of(view, request->piece = unit->first + i) == request->identity) return true;
    return false;
}

QUICK uint64_t inode_to_expect(const View *view, uint32_t id) { return expected_ino(view, &view->entries[id]); }
