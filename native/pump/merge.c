/* Takes a survey into the catalog, which shims read meanwhile with no lock.
 *
 * Invariants that an edit must keep:
 * - Rows are only added. A row is whole, and counted, before any cell or listing names it.
 * - A file's or a link's entry never changes: another version is another entry, which *displaces* it. A directory
 *   keeps its entry, since its children name that, and has its attributes replaced.
 * - The survey's units become the catalog's as they are, so that all nodes have the same. An unchanged file is
 *   therefore entered again if its unit has changed.
 * - Nothing is believed or copied until Python has settled it. */
#include "doubt.h"
#include "pump.h"

#define NEW NO_ENTRY

static const char *name_in(const View *view, const Entry *entry) { return view->names + entry->name_at; }

static size_t size_of_text(const View *view, const Entry *entry) {
    bool has_more = is_known_as(entry, S_IFLNK) || (is_known_as(entry, S_IFREG) && entry->device == VIRTUAL_DEVICE);
    return entry->name_length + 1 + (has_more ? strlen(name_in(view, entry) + entry->name_length + 1) + 1 : 0);
}

static bool is_same_version(const Entry *a, const Entry *b) {
    if ((a->flags ^ b->flags) & (FLAG_KNOWN | FLAG_UNCACHED) || a->ino != b->ino) return false;
    if (!(a->flags & FLAG_KNOWN)) return a->type == b->type;
    return a->mode == b->mode && a->size == b->size && a->mtime == b->mtime && a->ctime == b->ctime;
}

static uint32_t find_again(const View *view, const View *survey, const Entry *entry, uint32_t parent) {
    if (parent == NEW) return NEW;
    uint32_t id = find_hashed_child(view, parent, name_in(survey, entry), entry->name_length, entry->hash);
    if (id == NO_ENTRY) return NEW;
    const Entry *old = &view->entries[id];
    if (is_known_as(old, S_IFDIR) && is_known_as(entry, S_IFDIR)) return id;
    return is_same_version(old, entry) && !is_displaced(view, owner_in(view, id)) ? id : NEW;
}

/* Returns whether a known file can keep its entry. One that was met alone keeps whatever unit it has. */
static bool may_stay(const View *view, const View *survey, const Piece *piece, uint32_t id) {
    if (id == NEW) return false;
    const Entry *entry = &survey->entries[piece->entry], *old = &view->entries[id];
    /* A hard link is read by its owner's path, which may lead to it no longer. */
    if (old->flags & FLAG_HARD_LINK && LOAD(view->marks[old->link]) & MARK_OUTDATED) return false;
    if (!(survey->entries[entry->parent].flags & FLAG_LISTED)) return true;
    if ((old->flags ^ entry->flags) & (FLAG_HARD_LINK | FLAG_HUGE)) return false;
    return old->flags & FLAG_HUGE || view->units[view->pieces[old->link].unit].key == survey->units[piece->unit].key;
}

/* Gives each of the survey's entries its number in the catalog, or NO_ENTRY if it is new. *needed is the extent that
 * the catalog will have at most. */
BLOCKING void match_survey(const View *view, const View *survey, uint32_t ids[], Extent *needed) {
    const Extent *size = survey->catalog;
    *needed = *view->catalog;
    ids[0] = 0;
    for (uint32_t i = 1; i < size->entry_count; i++)
        ids[i] = find_again(view, survey, &survey->entries[i], ids[survey->entries[i].parent]);
    for (const Unit *unit = survey->units; unit < survey->units + size->unit_count; unit++) {
        const Piece *first = &survey->pieces[unit->first], *end = first + unit->count, *piece = first;
        while (piece < end && may_stay(view, survey, piece, ids[piece->entry])) piece++;
        if (piece == end) continue;
        for (piece = first; piece < end; piece++) ids[piece->entry] = NEW;
        needed->unit_count++, needed->piece_count += unit->count;
    }
    uint64_t names_size = needed->names_size;
    for (uint32_t i = 1; i < size->entry_count; i++) {
        const Entry *entry = &survey->entries[i];
        if (entry->flags & FLAG_HARD_LINK && ids[i] != NEW &&
            (ids[entry->link] == NEW || owner_in(view, ids[i]) != owner_in(view, ids[entry->link])))
            ids[i] = NEW;
        needed->member_count += !!(survey->entries[entry->parent].flags & FLAG_LISTED);
        if (ids[i] != NEW) continue;
        needed->entry_count++, names_size += size_of_text(survey, entry);
        needed->directory_count += is_known_as(entry, S_IFDIR);
    }
    needed->names_size = SMALLER(names_size, UINT32_MAX);
}

/* ---- The hash table ---- */

/* Enters a path. Returns the entry that had it until now, or 0. */
static uint32_t insert_by_path(const View *view, uint32_t size, uint32_t id) {
    uint64_t hash = view->entries[id].hash;
    uint32_t cell = first_cell(size, hash), *cells = view->cells + size, old;
    while ((old = cells[cell]) && (old & BY_INODE || view->entries[old].hash >> TAG_SHIFT != hash >> TAG_SHIFT))
        cell = (cell + 1) & (size - 1);
    /* A copy is known by its tag, so of two paths that share one, the second stays unknown. */
    if (old && view->entries[old].hash != hash) return add_mark(view, id, MARK_DISPLACED), 0;
    view->earlier[id] = old;
    STORE(cells[cell], id);
    return old;
}

/* Enters an inode. Some FUSE file systems give all files one number, which must not make this quadratic. */
static void insert_by_inode(const View *view, uint32_t size, uint32_t id) {
    const Entry *entry = &view->entries[id];
    if (!(entry->flags & FLAG_KNOWN) || is_displaced(view, id)) return;
    uint32_t cell = first_cell(size, hash_inode(entry->ino)), *cells = view->cells + size;
    for (int names = 0; cells[cell]; cell = (cell + 1) & (size - 1)) {
        uint32_t other = cells[cell] & ~BY_INODE;
        if (other != cells[cell] && is_displaced(view, other)) break;
        /* A write by another of its names could not be traced to this one, so it is always checked. */
        if (other != cells[cell] && view->entries[other].ino == entry->ino && ++names == MOST_NAMES)
            return STORE(view->generations[id].doubted_at, entry->nlink > 1 ? UINT32_MAX : 0);
    }
    STORE(cells[cell], id | BY_INODE);
}

/* Builds a new hash table, and leaves the old one to whoever is searching it. Paths get the quickest cells. */
BLOCKING void rebuild_cells(const View *view, uint32_t size) {
    memset(view->cells + size, 0, size * sizeof *view->cells);
    for (uint32_t id = 1; id < view->catalog->entry_count; id++) insert_by_path(view, size, id);
    for (uint32_t id = 1; id < view->catalog->entry_count; id++) insert_by_inode(view, size, id);
    STORE(view->catalog->cell_count, size);
}

/* ---- Adding rows ---- */

typedef struct {
    const View *view, *survey;
    uint32_t *ids;
    Extent end;                    /* of what has been written, which is counted only afterwards */
    uint32_t first_new;            /* entry */
    uint16_t devices[MAX_DEVICES]; /* by the survey's number: the catalog's, from 1 */
} Merge;

/* Returns the catalog's number for an entry's file system. Each survey numbers them in its own way; but parents come
 * first, so a known entry tells which is which. */
static uint16_t device_for(Merge *merge, const Entry *entry, uint32_t id) {
    uint16_t *device = &merge->devices[entry->device];
    if (entry->device == VIRTUAL_DEVICE || !(entry->flags & FLAG_KNOWN)) return entry->device;
    if (*device) return *device - 1;
    if (id == NEW) id = find_tag(merge->view, entry->hash);
    const Entry *old = id == NO_ENTRY ? NULL : &merge->view->entries[id];
    if (old && old->flags & FLAG_KNOWN && old->device != VIRTUAL_DEVICE) return (*device = old->device + 1) - 1;
    merge->end.device_count += merge->end.device_count < VIRTUAL_DEVICE;
    return (*device = merge->end.device_count) - 1;
}

static Entry renumbered(Merge *merge, const Entry *entry, uint32_t id) {
    Entry ours = *entry;
    ours.device = device_for(merge, entry, id);
    ours.permissions ^= (uint64_t)(ours.device ^ entry->device) << 1;
    ours.parent = merge->ids[entry->parent];
    ours.flags &= ~(FLAG_LISTED | FLAG_PARTLY_LISTED);
    return ours;
}

static bool holds_packages(const char *name) {
    return !strcmp(name, "site-packages") || !strcmp(name, "dist-packages") || !strcmp(name, "conda-meta");
}

static bool is_an_immutable_root(const View *view, uint64_t hash) {
    for (const uint64_t *root = view->session->setup.immutable_roots; *root; root++)
        if (*root == hash) return true;
    return false;
}

static uint32_t add_entry(Merge *merge, const Entry *entry) {
    const View *view = merge->view;
    uint32_t id = merge->end.entry_count++;
    Entry *ours = &view->entries[id];
    *ours = renumbered(merge, entry, NEW);
    size_t size = size_of_text(merge->survey, entry);
    memcpy(view->names + (ours->name_at = merge->end.names_size), name_in(merge->survey, entry), size);
    merge->end.names_size += size;
    if (is_known_as(entry, S_IFDIR)) {
        uint8_t traits = holds_packages(name_in(view, ours)) ? TRAIT_PACKAGES : 0;
        traits |= entry->device == VIRTUAL_DEVICE ? TRAIT_VIRTUAL : 0;
        traits |= is_promised(view, ours->parent) || is_an_immutable_root(view, entry->hash) ? TRAIT_IMMUTABLE : 0;
        view->directories[ours->link = merge->end.directory_count++] = (Directory){.entry = id, .traits = traits};
    }
    return id;
}

/* Gives a directory its new attributes, and withdraws what was believed under the old ones. */
static void renew_directory(Merge *merge, const Entry *entry, uint32_t id) {
    const View *view = merge->view;
    Entry *old = &view->entries[id], ours = renumbered(merge, entry, id);
    if (LOAD(directory_of(view, id)->traits) & TRAIT_VIRTUAL) return;
    if (is_same_version(old, &ours) && !(entry->flags & FLAG_LISTED)) return;
    bool is_another = old->ino != ours.ino, was_barred = old->permissions != ours.permissions;
    if (!is_same_version(old, &ours)) {
        uint32_t seen_at = view->generations[id].seen_at;
        Directory *directory = directory_of(view, id);
        raise_to(is_another || was_barred ? &view->generations[id].doubted_at : &directory->names_doubted_at,
                 LATER(is_another || was_barred ? seen_at : 0, directory->listed_at));
        STORE(view->generations[id].seen_at, 0);
    }
    ours.name_at = old->name_at, ours.link = old->link, ours.type = old->type ?: ours.type;
    *old = ours;
    if (is_another) insert_by_inode(view, view->catalog->cell_count, id), merge->end.renumbered_count++;
}

static void add_units(Merge *merge) {
    const View *view = merge->view, *survey = merge->survey;
    for (const Unit *unit = survey->units; unit < survey->units + survey->catalog->unit_count; unit++) {
        if (merge->ids[survey->pieces[unit->first].entry] < merge->first_new) continue;
        uint32_t number = merge->end.unit_count++;
        view->units[number] = (Unit){unit->cost, unit->key, merge->end.piece_count, unit->count, 0};
        for (uint32_t piece = unit->first; piece < unit->first + unit->count; piece++) {
            uint32_t theirs = survey->pieces[piece].entry, id = merge->ids[theirs];
            if (survey->entries[theirs].link == piece) view->entries[id].link = merge->end.piece_count;
            view->pieces[merge->end.piece_count++] = (Piece){id, number};
        }
    }
    for (uint32_t i = 1; i < survey->catalog->entry_count; i++)
        if (survey->entries[i].flags & FLAG_HARD_LINK && merge->ids[i] >= merge->first_new)
            view->entries[merge->ids[i]].link = owner_in(view, merge->ids[survey->entries[i].link]);
}

/* ---- Making them known ---- */

static void displace(const View *view, uint32_t id) {
    add_mark(view, id, MARK_DISPLACED);
    if (is_known_as(&view->entries[id], S_IFDIR)) STORE(view->generations[id].doubted_at, UINT32_MAX);
    ADD(view->session->trust.doubt_count, 1);
}

/* Returns whether a name has changed since the files near it were listed, which the shim must still notice. */
static bool is_late(const View *view, const Entry *entry, const Entry *old, int64_t scanned_at) {
    if (!(entry->flags & FLAG_KNOWN) || entry->device == VIRTUAL_DEVICE || is_promised(view, entry->parent))
        return false;
    if (old && is_same_version(old, entry)) return LOAD(view->marks[old - view->entries]) & MARK_LATE;
    uint8_t traits = directory_of(view, entry->parent)->traits;
    bool is_news = old || traits & TRAIT_LISTED || entry->ctime > view->catalog->first_scanned_at;
    return entry->ctime > scanned_at || (traits & TRAIT_ABOVE_DATA && is_news);
}

static void publish_entry(const View *view, uint32_t id, int64_t scanned_at) {
    uint32_t size = view->catalog->cell_count, old = find_tag(view, view->entries[id].hash);
    const Entry *entry = &view->entries[id], *earlier = old == NO_ENTRY ? NULL : &view->entries[old];
    if (is_late(view, entry, earlier, scanned_at)) add_mark(view, id, MARK_LATE);
    if (earlier) add_mark(view, id, LOAD(view->marks[old]) & MARK_USED);
    if ((old = insert_by_path(view, size, id))) displace(view, old);
    insert_by_inode(view, size, id);
}

static int compare_ids(const void *left, const void *right) {
    uint32_t a = *(const uint32_t *)left, b = *(const uint32_t *)right;
    return (a > b) - (a < b);
}

/* Displaces the names that a new listing lacks; or, with no memory to compare in, all the old ones. */
static void displace_the_missing(const View *view, const uint32_t *old, size_t old_count, const uint32_t *new,
                                 size_t count) {
    uint32_t *sorted = old_count ? malloc(count * sizeof *new) : NULL;
    if (sorted) qsort(memcpy(sorted, new, count * sizeof *new), count, sizeof *new, compare_ids);
    for (const uint32_t *id = old; id < old + old_count; id++)
        if (!sorted || !bsearch(id, sorted, count, sizeof *new, compare_ids)) displace(view, *id);
    free(sorted);
}

static void publish_listing(Merge *merge, uint32_t theirs) {
    const View *view = merge->view, *survey = merge->survey;
    uint32_t id = merge->ids[theirs], first = survey->entries[theirs].link, count = 0;
    while (first + count < survey->catalog->entry_count && survey->entries[first + count].parent == theirs) count++;
    Directory *directory = directory_of(view, id);
    const uint32_t *old = view->members + (directory->members >> 32), old_count = (uint32_t)directory->members;
    const uint32_t *new = merge->ids + first;
    if (count != old_count || memcmp(old, new, count * sizeof *new)) {
        displace_the_missing(view, old, old_count, new, count);
        /* Only a listing tells the type, which a name that was met alone therefore lacks. */
        for (uint32_t i = 0; i < count; i++) view->entries[new[i]].type = survey->entries[first + i].type;
        STORE(directory->listed_at, 0);
        memcpy(view->members + view->catalog->member_count, new, count * sizeof *new);
        STORE(directory->members, (uint64_t)view->catalog->member_count << 32 | count);
        view->catalog->member_count += count;
    }
    bool is_virtual = survey->entries[first].device == VIRTUAL_DEVICE;
    __atomic_fetch_or(&directory->traits, TRAIT_LISTED | (is_virtual ? TRAIT_VIRTUAL : 0), __ATOMIC_RELEASE);
    for (uint32_t at = id, above; at && !is_virtual; at = above) {
        above = view->entries[at].parent;
        if (!above || view->entries[above].device != view->entries[at].device) break;
        if (__atomic_fetch_or(&directory_of(view, above)->traits, TRAIT_ABOVE_DATA, __ATOMIC_RELEASE) &
            TRAIT_ABOVE_DATA)
            break;
    }
}

/* Adds a survey, after match_survey and once the tables have the room that it asked for. Fills in the rest of `ids`. */
BLOCKING void merge_survey(const View *view, const View *survey, uint32_t ids[], int64_t scanned_at) {
    Extent *extent = view->catalog;
    Merge merge = {view, survey, ids, *extent, extent->entry_count, {0}};
    uint32_t entry_count = survey->catalog->entry_count;
    for (uint32_t i = 1; i < entry_count; i++) {
        const Entry *entry = &survey->entries[i];
        if (ids[i] == NEW)
            ids[i] = add_entry(&merge, entry);
        else if (is_known_as(entry, S_IFDIR))
            renew_directory(&merge, entry, ids[i]);
        else
            device_for(&merge, entry, ids[i]);
    }
    add_units(&merge);
    extent->first_scanned_at = extent->first_scanned_at ?: scanned_at;
    extent->names_size = merge.end.names_size, extent->device_count = merge.end.device_count;
    extent->renumbered_count = merge.end.renumbered_count;
    STORE(extent->entry_count, merge.end.entry_count), STORE(extent->directory_count, merge.end.directory_count);
    STORE(extent->piece_count, merge.end.piece_count), STORE(extent->unit_count, merge.end.unit_count);
    for (uint32_t id = merge.first_new; id < extent->entry_count; id++) publish_entry(view, id, scanned_at);
    for (uint32_t i = 0; i < entry_count; i++)
        if (survey->entries[i].flags & FLAG_LISTED) publish_listing(&merge, i);
}
