/* Doubt, as one node keeps it. The shim and the agent both raise doubts here, and neither takes a lock.
 *
 * A doubt is stamped with the node's current *generation*, and a survey takes a new generation as it begins. An entry
 * is believed while it was seen at a later generation than every doubt that covers it. src/milkweed/coherence/ carries
 * doubts between nodes. */
#pragma once
#include "catalog.h"
#include "kernel.h"

#define WAYS 4 /* A key can lie in any of this many cells. */

static inline uint32_t now_seconds(void) { return now_ms() / 1000 + 1; }
static inline uint64_t *recent_cells(uint64_t *table, uint64_t key) {
    return table + key % (RECENT_CELLS / WAYS) * WAYS;
}

/* Returns the second at which the key was last noted, or 0. */
static inline uint32_t recall_recent(uint64_t *table, uint64_t key) {
    uint32_t latest = 0;
    for (uint64_t *cell = recent_cells(table, key), *end = cell + WAYS; cell < end; cell++) {
        uint64_t value = __atomic_load_n(cell, __ATOMIC_SEQ_CST);
        if (value >> 32 == key >> 32 && (uint32_t)value > latest) latest = value;
    }
    return latest;
}

/* Notes the key. If another must give way, its second is first raised into *forgotten, unless that is NULL. */
static inline void note_recent(uint64_t *table, uint64_t key, uint32_t *forgotten) {
    uint64_t *cells = recent_cells(table, key), fresh = key >> 32 << 32 | now_seconds(), *chosen, old;
    do {
        old = LOAD(*(chosen = cells));
        for (uint64_t *cell = cells + 1; cell < cells + WAYS && old >> 32 != key >> 32; cell++) {
            uint64_t value = LOAD(*cell);
            if (value >> 32 == key >> 32 || (uint32_t)value < (uint32_t)old) chosen = cell, old = value;
        }
        if (forgotten && old >> 32 != key >> 32) raise_to(forgotten, old);
    } while (!__atomic_compare_exchange_n(chosen, &old, fresh, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST));
}

static inline void forget_recent(uint64_t *table, uint64_t key) {
    for (uint64_t *cell = recent_cells(table, key), *end = cell + WAYS; cell < end; cell++)
        if (LOAD(*cell) >> 32 == key >> 32) STORE(*cell, 0);
}

static inline uint64_t key_of(Doubt doubt) { return mix(doubt.scope + 2, doubt.hash); }

/* Remembers a doubt, for a survey that is under way and has names that the catalog still lacks. */
static inline void note_doubt(Trust *trust, Doubt doubt) {
    note_recent(trust->raised, key_of(doubt), &trust->forgotten_until);
}

static inline bool was_raised_since(Trust *trust, Doubt doubt, uint32_t second) {
    return recall_recent(trust->raised, key_of(doubt)) >= second || LOAD(trust->forgotten_until) >= second;
}

#define CLOCK_SLACK 1 /* seconds by which the source's clock may be ahead of ours */

/* Returns the key that `own_names` has while this node's last change of the name was to remove it. */
static inline uint64_t key_of_absence(uint64_t hash) { return mix(7, hash); }

/* Returns whether this node's programs may have made that change. */
static inline bool is_own_change(Trust *trust, const Observation *observation) {
    bool has_removed_it = recall_recent(trust->own_names, key_of_absence(observation->hash));
    if (has_removed_it || observation->ctime == GONE) return has_removed_it && observation->ctime == GONE;
    uint32_t changed_at = recall_recent(trust->own_names, observation->hash);
    int64_t age = kernel_time_ns(CLOCK_REALTIME_COARSE) / NS_PER_S - observation->ctime / NS_PER_S;
    return changed_at && (int64_t)now_seconds() - changed_at <= age + CLOCK_SLACK;
}

/* Returns whether a process is gone. Whoever finds an UnseenRun so raises its doubts again, and frees its row. */
static inline bool has_ended(int pid) { return pid > 0 && syscall(SYS_kill, pid, 0) < 0 && errno == ESRCH; }

static inline bool is_listed(const View *view, uint32_t id) {
    return is_known_as(&view->entries[id], S_IFDIR) && LOAD(directory_of(view, id)->traits) & TRAIT_LISTED;
}

/* Returns whether the user has promised that nobody changes the names in a directory. */
static inline bool is_promised(const View *view, uint32_t directory) {
    return LOAD(directory_of(view, directory)->traits) & TRAIT_IMMUTABLE;
}

/* Stamps a doubt on an entry. Returns whether the other nodes are known to have it already. */
static inline bool stamp_doubt(const View *view, uint32_t id, int scope) {
    Trust *trust = &view->session->trust;
    if (scope != SCOPE_ENTRY && !is_known_as(&view->entries[id], S_IFDIR)) scope = SCOPE_ENTRY;
    uint32_t *stamp = scope == SCOPE_ENTRY   ? &view->generations[id].doubted_at
                      : scope == SCOPE_NAMES ? &directory_of(view, id)->names_doubted_at
                                             : &directory_of(view, id)->flagged_at;
    raise_to(stamp, __atomic_load_n(&trust->generation, __ATOMIC_SEQ_CST));
    __atomic_add_fetch(&trust->doubt_count, 1, __ATOMIC_SEQ_CST);
    return __atomic_load_n(&view->marks[id], __ATOMIC_SEQ_CST) & 1 << scope;
}

#define LATER(a, b) ((a) > (b) ? (a) : (b))

/* What the directories from one up to the root say of the names in it. */
typedef struct {
    uint32_t doubted_at; /* not counting doubts of that directory's own names */
    uint32_t packages;   /* the nearest directory that packages are installed into, or 0 */
    bool is_bulk;
} Ancestry;

static inline Ancestry ancestry_of(const View *view, uint32_t id) {
    bool is_immutable = is_promised(view, id);
    Ancestry found = {0, 0, is_immutable || LOAD(directory_of(view, id)->files_used) >= BULK_USES};
    for (;; id = view->entries[id].parent) {
        const Directory *directory = directory_of(view, id);
        uint32_t doubted_at = LOAD(view->generations[id].doubted_at);
        uint32_t flagged_at = found.packages || is_immutable ? 0 : LOAD(directory->flagged_at);
        found.doubted_at = LATER(found.doubted_at, LATER(doubted_at, flagged_at));
        if (!found.packages && LOAD(directory->traits) & TRAIT_PACKAGES) found.packages = id;
        found.is_bulk |= found.packages || LOAD(directory->subdirectories_used) >= BULK_USES;
        if (!id) return found;
    }
}

/* Returns whether nothing has put the entry in doubt since it was seen. `names_count` is false for a directory or a
 * link that is only passed on the way, which has a doubt of its own whenever the job changes it. */
static inline bool is_undoubted(const View *view, uint32_t id, Ancestry above, bool names_count) {
    uint32_t latest = LATER(above.doubted_at, LOAD(view->generations[id].doubted_at));
    uint32_t names = names_count ? LOAD(directory_of(view, view->entries[id].parent)->names_doubted_at) : 0;
    return LOAD(view->generations[id].seen_at) > LATER(latest, names) &&
           !(LOAD(view->marks[id]) & (MARK_OUTDATED | MARK_DISPLACED));
}

static inline bool is_listing_undoubted(const View *view, uint32_t id) {
    const Directory *directory = directory_of(view, id);
    uint32_t above = ancestry_of(view, id).doubted_at;
    return LOAD(directory->listed_at) > LATER(above, LOAD(directory->names_doubted_at));
}
