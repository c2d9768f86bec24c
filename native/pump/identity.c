/* How pieces and units are known across catalogs, so that jobs can share them.
 *
 * A piece's identity is a hash of its file's path, inode, size, mtime and ctime, and of its chunk. Peers ask
 * by that, so two jobs can differ on what a path holds and both be right. */
#include "pump.h"

#define VERSION_BITS ((1ull << KEY_SHIFT) - 1)

/* Returns a piece's name across versions. A virtual file goes by its inode, a hash of its URL, as its path varies. */
static uint64_t name_of(const View *view, uint32_t piece) {
    const Entry *entry = entry_of(view, piece);
    return mix(entry->device == VIRTUAL_DEVICE ? entry->ino : entry->hash, part_of(view, piece));
}

static uint64_t identity_of(const View *view, uint32_t piece) {
    const Entry *entry = entry_of(view, piece);
    return mix(mix(mix(mix(name_of(view, piece), entry->ino), entry->size), entry->mtime), entry->ctime);
}

BLOCKING void give_units_keys(View *view) {
    for (Unit *unit = view->units; unit < view->units + view->catalog->unit_count; unit++) {
        uint64_t version = 0;
        for (uint32_t piece = unit->first; piece < unit->first + unit->count; piece++)
            version = mix(version, identity_of(view, piece));
        unit->key = (name_of(view, unit->first) >> 1 & ~VERSION_BITS) | (version & VERSION_BITS);
    }
}

void name_piece(const View *view, Request *request) {
    const Entry *entry = entry_of(view, request->piece);
    request->identity = identity_of(view, request->piece);
    request->name = entry->device == VIRTUAL_DEVICE ? entry->ino : entry->hash;
    request->part = part_of(view, request->piece);
}

static bool has_named_piece(const View *view, uint32_t id, Request *request) {
    if (id == NO_ENTRY || !is_known_as(&view->entries[id], S_IFREG)) return false;
    const Entry *entry = &view->entries[owner_in(view, id)];
    if (request->part > chunk_count(entry)) return false;
    request->piece = request->part ? entry->link + request->part - 1 : whole_piece(entry);
    return identity_of(view, request->piece) == request->identity;
}

/* Puts our number for the piece into the request. */
bool find_named_piece(const View *view, Request *request) {
    if (has_named_piece(view, find_tag(view, request->name), request)) return true;
    uint32_t ids[MOST_NAMES];
    for (int i = find_inode(view, request->name, ids); i--;)
        if (has_named_piece(view, ids[i], request)) return true;
    return false;
}

QUICK uint64_t inode_to_expect(const View *view, uint32_t id) { return expected_ino(view, &view->entries[id]); }
