/* Every call on a dataset is checked against the source, unless its entry has earned trust: it lies in bulk, no doubt
 * covers it, and the node has its lease. */
#include "lookup.h"
#include "session.h"

#define KNOWN_PACKAGES 64

/* Looks at a directory of packages once in each process, since pip, uv and conda always add or remove a name there. */
static void look_at_packages(uint32_t id) {
    static uint32_t looked_at[KNOWN_PACKAGES];
    if (LOAD(looked_at[id % KNOWN_PACKAGES]) == id || is_promised(&shared, id)) return;
    BUFFER(buffer);
    const char *path = buffer ? format_entry_path(&shared, id, buffer) : NULL;
    struct stat status = {0};
    if (!path || raw_stat(AT_FDCWD, path, &status, 0) < 0 || !matches_source(id, &status)) {
        Observation change = {shared.entries[id].hash, 0, as_ns(status.st_ctim)};
        if (!was_dealt_with(&change)) raise_doubt_about(id, SCOPE_ENTRY), note_as_dealt_with(&change);
    }
    STORE(looked_at[id % KNOWN_PACKAGES], id);
}

static Ancestry ancestry_above(uint32_t id) { return ancestry_of(&shared, shared.entries[id].parent); }

/* Counts a check that a new listing would have spared. Enough of them pay for one. */
static void count_as_avoidable(uint32_t directory) { ADD(directory_of(&shared, directory)->checks, 1); }

bool may_pass(uint32_t id) {
    if (!id || shared.entries[id].device == VIRTUAL_DEVICE) return true;
    return has_lease() && is_undoubted(&shared, id, ancestry_above(id), false);
}

/* Returns whether the file is like those in ~/.ssh, which must not be copied just because the home is in bulk use. */
static bool is_a_hidden_secret(uint32_t id, Ancestry above) {
    const Entry *entry = &shared.entries[id];
    if (entry->mode & (S_IRGRP | S_IROTH) || !S_ISREG(entry->mode) || entry->size >= LARGEST_SECRET || above.packages ||
        is_promised(&shared, entry->parent) || LOAD(directory_of(&shared, entry->parent)->files_used) >= BULK_USES)
        return false;
    for (; id; id = shared.entries[id].parent)
        if (shared.names[shared.entries[id].name_at] == '.') return true;
    return false;
}

bool is_in_bulk(uint32_t id) {
    Ancestry above = ancestry_above(id);
    return above.is_bulk && !is_a_hidden_secret(id, above);
}

bool is_in_doubt(uint32_t id) {
    return has_fallback(id) && !(has_lease() && is_undoubted(&shared, id, ancestry_above(id), true));
}

static bool is_unchecked_kind(const Entry *entry, uint32_t id) {
    if (S_ISDIR(entry->mode)) return is_listed(&shared, id);
    return is_promised(&shared, entry->parent) || entry->size < LEAST_ALWAYS_CHECKED;
}

bool is_trusted(uint32_t id) {
    const Entry *entry = &shared.entries[id];
    if (!has_fallback(id)) return true;
    Ancestry above = ancestry_above(id);
    if (S_ISDIR(entry->mode)) above.is_bulk = ancestry_of(&shared, id).is_bulk;
    if (!above.is_bulk || !is_unchecked_kind(entry, id) || is_a_hidden_secret(id, above) || !has_lease()) return false;
    if (above.packages && LOAD(shared.session->findings.devices[entry->device])) {
        look_at_packages(above.packages);
        above.doubted_at = ancestry_above(id).doubted_at;
    }
    uint32_t owner = owner_of(id);
    bool is_current = is_undoubted(&shared, id, above, true) &&
                      (owner == id || is_undoubted(&shared, owner, ancestry_above(owner), true)) &&
                      (!S_ISDIR(entry->mode) || is_listing_undoubted(&shared, id));
    if (!is_current) return count_as_avoidable(entry->parent), false;
    /* Until one of its files has matched, a path may lead to another disk here than on the node that listed it. */
    return LOAD(shared.session->findings.devices[entry->device]) && !(LOAD(shared.marks[id]) & MARK_LATE);
}

bool is_listing_trusted(uint32_t id) {
    if (!is_listed(&shared, id) || !has_fallback(id)) return is_listed(&shared, id);
    if (!has_lease()) return false;
    if (is_listing_undoubted(&shared, id)) return true;
    return count_as_avoidable(id), false;
}

void count_hit(uint32_t id) {
    uint8_t hits = LOAD(shared.hits[id]);
    if (hits < UINT8_MAX) STORE(shared.hits[id], hits + 1);
}

static bool is_first_use(uint32_t id) {
    return !(LOAD(shared.marks[id]) & MARK_USED) &&
           !(__atomic_fetch_or(&shared.marks[id], MARK_USED, __ATOMIC_RELAXED) & MARK_USED);
}

static void count_up_to_bulk(uint8_t *uses) {
    if (LOAD(*uses) < BULK_USES) ADD(*uses, 1);
}

void count_check(uint32_t id) {
    if (S_ISDIR(shared.entries[id].mode) || !is_first_use(id)) return;
    count_up_to_bulk(&directory_of(&shared, id = shared.entries[id].parent)->files_used);
    while (id && is_first_use(id))
        count_up_to_bulk(&directory_of(&shared, id = shared.entries[id].parent)->subdirectories_used);
}

bool matches_source(uint32_t id, const struct stat *status) {
    const Entry *entry = &shared.entries[id];
    Session *session = shared.session;
    if (!is_unchanged(entry, expected_ino(&shared, entry), status)) return false;
    if (status->st_ino != entry->ino) STORE(session->findings.inodes_differ, true);
    if (LOAD(session->findings.devices[entry->device]) != status->st_dev && check_mounts() == SAME_MOUNTS)
        STORE(session->findings.devices[entry->device], status->st_dev);
    if (!LOAD(session->findings.devices[entry->device]))
        STORE(session->findings.devices[entry->device], status->st_dev);
    return true;
}
