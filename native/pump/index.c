/* The catalog's hash table, and Python's way to the functions that it shares with the shim. */
#include "pump.h"

EXPORT const char *const pump_signatures = PUMP_SIGNATURES;

/* Parents must come before their children. */
BLOCKING void hash_entries(Entry entries[], size_t entry_count, const char *names) {
    for (Entry *entry = entries + 1; entry < entries + entry_count; entry++)
        entry->hash = hash_name(entries[entry->parent].hash, names + entry->name_at, entry->name_length);
}

/* Some FUSE file systems give all files one inode number, which must not make this quadratic. */
static void insert_by_inode(View *view, uint32_t id) {
    uint64_t ino = view->entries[id].ino;
    uint32_t cell = first_cell(view, hash_inode(ino));
    for (int names = 0; view->hash_table[cell]; cell = next_cell(view, cell))
        if (view->entries[view->hash_table[cell]].ino == ino && ++names == MOST_NAMES) return;
    view->hash_table[cell] = id;
}

/* The paths go in first, so that they keep the cells that are quickest to find. */
BLOCKING void fill_hash_table(View *view) {
    for (uint32_t id = 1; id < view->catalog->entry_count; id++) {
        const Entry *entry = &view->entries[id];
        if (entry->flags & FLAG_DOT) continue;
        uint32_t cell = first_cell(view, entry->hash);
        while (view->hash_table[cell]) cell = next_cell(view, cell);
        view->hash_table[cell] = id;
    }
    for (uint32_t id = 1; id < view->catalog->entry_count; id++) {
        const Entry *entry = &view->entries[id];
        if ((entry->flags & (FLAG_KNOWN | FLAG_ALIAS)) == FLAG_KNOWN && entry->device != VIRTUAL_DEVICE)
            insert_by_inode(view, id);
    }
}

typedef struct {
    const Entry *entries;
    const char *names;
} Named;

static int compare_names(const void *left, const void *right, void *context) {
    const Named *named = context;
    const Entry *a = &named->entries[*(const uint32_t *)left], *b = &named->entries[*(const uint32_t *)right];
    if (a->parent != b->parent) return a->parent < b->parent ? -1 : 1;
    return strcmp(named->names + a->name_at, named->names + b->name_at);
}

BLOCKING void sort_by_name(const Entry entries[], const char *names, uint32_t *ids, size_t id_count) {
    qsort_r(ids, id_count, sizeof *ids, compare_names, &(Named){entries, names});
}

QUICK void view_catalog(View *view, void *catalog) { point_at_catalog(view, catalog); }
QUICK void view_tables(View *view, void *tables) { point_at_tables(view, tables); }
QUICK void enter_phase(Session *session, uint32_t phase) { raise_to(&session->phase, phase); }
QUICK void add_to_counter(Session *session, int counter, uint64_t amount) { count(session, counter, amount); }
QUICK void count_as_aside(Session *session, int reason, uint64_t bytes) {
    ADD(session->bypasses[reason], 1), ADD(session->bypassed_bytes[reason], bytes);
}
QUICK uint64_t size_of_piece(const View *view, uint32_t piece) { return piece_size(view, piece); }
QUICK uint32_t part_of_piece(const View *view, uint32_t piece) { return part_of(view, piece); }
QUICK void add_marks(View *view, uint32_t id, uint8_t marks) {
    __atomic_fetch_or(&view->marks[id], marks, __ATOMIC_SEQ_CST);
}
QUICK const char *path_of_entry(const View *view, uint32_t id, char *buffer) { return spell_entry(view, id, buffer); }

QUICK uint32_t child_named(const View *view, uint32_t parent, const char *name) {
    return find_child(view, parent, name, strlen(name));
}

QUICK int entries_of_inode(const View *view, const Inode *inode, bool or_changed, uint32_t *ids) {
    return find_inode(view, inode, or_changed, ids);
}

QUICK const char *name_of_copy(const View *view, uint32_t piece, int format, char *buffer) {
    spell_copy(buffer, copy_name_in(view, piece, format));
    return buffer + 1;
}

QUICK const char *name_of_checkpoint(const Entry *entry, char *buffer) {
    spell_copy(buffer, checkpoint_name(entry->ino, entry->size, entry->mtime, entry->ctime));
    return buffer + 1;
}

static uint32_t check_of(const Record *record, int format) {
    return mix(mix(mix(mix(format, record->name.path), record->name.version), record->checksum), record->part);
}

QUICK void make_record(const View *view, uint32_t piece, uint64_t checksum, Record *record) {
    *record = (Record){copy_name(view, piece), checksum, part_of(view, piece), 0};
    record->check = check_of(record, STORE_FORMAT);
}

static uint32_t piece_of_record(const View *view, const Record *record, int format) {
    uint32_t id = record->check == check_of(record, format) ? find_tag(view, record->name.path) : NO_ENTRY;
    if (id == NO_ENTRY) return NO_ENTRY;
    const Entry *entry = &view->entries[id];
    if (!S_ISREG(entry->mode) || (entry->flags & (FLAG_KNOWN | FLAG_ALIAS)) != FLAG_KNOWN) return NO_ENTRY;
    if (record->part > chunk_count(entry)) return NO_ENTRY;
    uint32_t piece = record->part ? entry->link + record->part - 1 : whole_piece(entry);
    CopyName name = copy_name_in(view, piece, format);
    return name.path == record->name.path && name.version == record->name.version ? piece : NO_ENTRY;
}

/* A record that is damaged, or is of a file that has changed since, matches NO_ENTRY. */
BLOCKING void match_records(const View *view, int format, const Record records[], size_t record_count,
                            uint32_t *pieces) {
    for (size_t i = 0; i < record_count; i++) pieces[i] = piece_of_record(view, &records[i], format);
}
