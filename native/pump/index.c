/* Python's way to the catalog's functions, most of which it shares with the shim. */
#include "pump.h"

EXPORT const char *const pump_signatures = PUMP_SIGNATURES;

/* Gives each entry its path's hash. Parents must come before their children. */
BLOCKING void hash_entries(Entry entries[], size_t entry_count, const char *names) {
    for (Entry *entry = entries + 1; entry < entries + entry_count; entry++)
        entry->hash = hash_name(entries[entry->parent].hash, names + entry->name_at, entry->name_length);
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

/* Returns NULL, since the agent maps all that the file has room for. */
const View *wider_view(void) { return NULL; }

/* Points a view at the tables, and returns the file's size. With no `file`, each pointer is an offset in it. */
QUICK uint64_t view_tables(View *view, void *file, uint32_t capacity) {
    uintptr_t at = (uintptr_t)file;
#define POINT_AT(table, items) view->table = (void *)at, at += (uint64_t)capacity * items * sizeof *view->table;
    SHARED_TABLES(POINT_AT) AGENT_TABLES(POINT_AT) view->reach = capacity;
    return at - (uintptr_t)file;
}

QUICK void enter_phase(Session *session, uint32_t phase) { raise_to(&session->status.phase, phase); }
QUICK void add_to_counter(Session *session, int counter, uint64_t amount) { count(session, counter, amount); }
QUICK void count_chosen_bypass(Session *session, int reason, uint64_t bytes) {
    ADD(session->stats.bypasses[reason], 1), ADD(session->stats.bypassed_bytes[reason], bytes);
}
QUICK uint64_t size_of_piece(const View *view, uint32_t piece) { return piece_size(view, piece); }
QUICK uint32_t part_of_piece(const View *view, uint32_t piece) { return part_of(view, piece); }
QUICK bool may_copy_entry(const View *view, uint32_t id) { return may_be_copied(view, id); }
QUICK const char *path_of_entry(const View *view, uint32_t id, char *buffer) {
    return format_entry_path(view, id, buffer);
}

QUICK uint64_t hash_of_path(const char *path) { return hash_path(path); }

QUICK uint32_t entry_with_hash(const View *view, uint64_t hash) {
    uint32_t id = find_tag(view, hash);
    return id == NO_ENTRY || is_displaced(view, id) ? NO_ENTRY : id;
}

QUICK const char *name_of_copy(const View *view, uint32_t piece, int format, char *buffer) {
    format_copy_name(buffer, copy_name_in(view, piece, format));
    return buffer + 1;
}

/* Gives the part of each copy's name that tells it from all others. */
BLOCKING void versions_of_pieces(const View *view, uint32_t first, uint32_t end, int format, uint64_t *versions) {
    for (uint32_t piece = first; piece < end; piece++) *versions++ = copy_name_in(view, piece, format).version;
}

static uint32_t check_of(const Record *record, int format) {
    return mix(mix(mix(mix(format, record->name.path), record->name.version), record->checksum), record->part);
}

QUICK void make_record(const View *view, uint32_t piece, uint64_t checksum, Record *record) {
    *record = (Record){copy_name(view, piece), checksum, part_of(view, piece), 0};
    record->check = check_of(record, STORE_FORMAT);
}

static uint32_t piece_of_record(const View *view, const Record *record, int format) {
    uint32_t id = entry_with_hash(view, record->name.path);
    if (id == NO_ENTRY) return NO_ENTRY;
    const Entry *entry = &view->entries[id];
    if (!S_ISREG(entry->mode) || (entry->flags & (FLAG_KNOWN | FLAG_HARD_LINK)) != FLAG_KNOWN) return NO_ENTRY;
    if (record->part > chunk_count(entry)) return NO_ENTRY;
    uint32_t piece = record->part ? entry->link + record->part - 1 : whole_piece(entry);
    CopyName name = copy_name_in(view, piece, format);
    return name.path == record->name.path && name.version == record->name.version ? piece : NO_ENTRY;
}

BLOCKING void check_records(int format, const Record records[], size_t record_count, uint8_t *are_sound) {
    for (size_t i = 0; i < record_count; i++) are_sound[i] = records[i].check == check_of(&records[i], format);
}

/* Gives each record's piece, which is NO_ENTRY for a file that has changed since. */
BLOCKING void match_records(const View *view, int format, const Record records[], size_t record_count,
                            uint32_t *pieces) {
    for (size_t i = 0; i < record_count; i++) pieces[i] = piece_of_record(view, &records[i], format);
}
