/* A program may use a name as a flag: once it has seen that change, it expects all that was done before. So when the
 * source shows it a name that has changed from outside, all below that name's directory is doubted.
 *
 * The job's own changes need no such care, since each was announced as it was made. */
#include "lookup.h"
#include "session.h"

void see_name(uint32_t directory, uint64_t hash, int64_t ctime) {
    Observation observation = {hash, shared.entries[directory].hash, ctime};
    uint8_t traits = LOAD(directory_of(&shared, directory)->traits);
    if (traits & (TRAIT_IMMUTABLE | TRAIT_VIRTUAL) || !(traits & (TRAIT_LISTED | TRAIT_ABOVE_DATA))) return;
    note_presence(hash, ctime != GONE);
    if (is_own_change(&shared.session->trust, &observation) || was_dealt_with(&observation)) return;
    /* Asking the other nodes whether it was theirs pays only if there is trust to be lost. */
    bool has_trust = traits & TRAIT_ABOVE_DATA || ancestry_of(&shared, directory).is_bulk;
    bool is_worth_asking = has_trust && !(LOAD(shared.marks[directory]) & 1 << SCOPE_FLAGGED);
    if (!is_worth_asking || !is_serving() ||
        tell_agent(OP_OBSERVE, &observation, sizeof observation, NULL) != STATUS_OK)
        raise_doubt_about(directory, SCOPE_FLAGGED);
    note_as_dealt_with(&observation);
}

void see_if_late(uint32_t id) {
    if (!(LOAD(shared.marks[id]) & MARK_LATE)) return;
    const Entry *entry = &shared.entries[id];
    see_name(entry->parent, entry->hash, S_ISDIR(entry->mode) ? TIMELESS : entry->ctime);
    remove_mark(&shared, id, MARK_LATE);
}

static void doubt_if_believed(uint32_t id, int scope) {
    bool is_believed = scope == SCOPE_NAMES ? is_listing_undoubted(&shared, id)
                                            : is_undoubted(&shared, id, ancestry_of(&shared, shared.entries[id].parent),
                                                           !S_ISDIR(shared.entries[id].mode));
    if (is_believed) raise_doubt_about(id, scope);
}

static bool is_the_same_directory(uint32_t id, const struct stat *status) {
    const Entry *entry = &shared.entries[id];
    return S_ISDIR(entry->mode) && S_ISDIR(status->st_mode) &&
           (entry->ino == status->st_ino || shared.session->findings.inodes_differ);
}

/* Returns whether a link on the way has changed, in which case it is doubted, and not what it used to lead to. */
static bool has_link_turned(uint32_t id) {
    BUFFER(buffer);
    const char *path = id && has_fallback(id) && buffer ? format_entry_path(&shared, id, buffer) : NULL;
    struct stat status = {0};
    if (!path || (raw_stat(AT_FDCWD, path, &status, AT_SYMLINK_NOFOLLOW) == 0 && matches_source(id, &status)))
        return false;
    doubt_if_believed(id, SCOPE_ENTRY);
    see_name(shared.entries[id].parent, shared.entries[id].hash, as_ns(status.st_ctim));
    return true;
}

static bool is_newer_than_the_listings(const Found *found, const struct stat *status) {
    if (found->entry != NO_ENTRY || !status) return found->entry != NO_ENTRY || was_there(found->hash);
    if (found->kind != LEFT_OUT && is_listed(&shared, found->parent)) return true;
    int64_t began = LOAD(shared.catalog->first_scanned_at);
    return !S_ISDIR(status->st_mode) && as_ns(status->st_ctim) + (status->st_ctim.tv_nsec ? 0 : NS_PER_S) > began;
}

bool compare_answer(const Found *found, const struct stat *status) {
    uint32_t id = found->entry;
    if (found->parent == NO_ENTRY || found->kind == OUTSIDE || found->kind == OTHER_MOUNT) return false;
    if (!has_fallback(id != NO_ENTRY ? id : found->parent)) return false;
    if (status && id != NO_ENTRY && matches_source(id, status)) {
        count_check(id), see_if_late(id);
        if (found->link) count_check(found->link), see_if_late(found->link);
        return true;
    }
    if (status && id != NO_ENTRY && is_the_same_directory(id, status)) {
        if (is_listed(&shared, id)) doubt_if_believed(id, SCOPE_NAMES);
        return see_if_late(id), false;
    }
    if (!is_newer_than_the_listings(found, status) || has_link_turned(found->link)) return false;
    if (id != NO_ENTRY) doubt_if_believed(id, SCOPE_ENTRY);
    /* A directory's ctime moves with all that is done in it, so only its being there is news. */
    see_name(found->parent, found->hash, !status ? GONE : S_ISDIR(status->st_mode) ? TIMELESS : as_ns(status->st_ctim));
    return false;
}
