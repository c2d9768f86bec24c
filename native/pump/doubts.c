/* The agent's loops over doubts and entries. src/milkweed/coherence/ says when each is called. */
#include "doubt.h"
#include "pump.h"

/* Raises a doubt on this node. Returns whether it is news to the other nodes. */
QUICK bool raise_doubt(const View *view, uint64_t hash, int scope) {
    note_doubt(&view->session->trust, (Doubt){hash, scope});
    uint32_t id = find_tag(view, hash);
    return id != NO_ENTRY && !stamp_doubt(view, id, scope);
}

/* Stamps a doubt without noting it, or the next survey would get it back from every node, and so on for ever. */
QUICK void stamp_objection(const View *view, uint64_t hash, int scope) {
    uint32_t id = find_tag(view, hash);
    if (id != NO_ENTRY) stamp_doubt(view, id, scope);
}

QUICK void mark_as_told(const View *view, uint64_t hash, int scope) {
    uint32_t id = find_tag(view, hash);
    if (id != NO_ENTRY) add_mark(view, id, 1 << (S_ISDIR(view->entries[id].mode) ? scope : SCOPE_ENTRY));
}

QUICK bool has_process_ended(int pid) { return has_ended(pid); }

QUICK void free_unseen_run(UnseenRun *run, int pid) {
    __atomic_compare_exchange_n(&run->pid, &pid, 0, false, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE);
}

QUICK uint32_t take_generation(Session *session) {
    return __atomic_add_fetch(&session->trust.generation, 1, __ATOMIC_SEQ_CST);
}
QUICK uint32_t current_second(void) { return now_seconds(); }
QUICK bool claims_change(Session *session, const Observation *observation) {
    return is_own_change(&session->trust, observation);
}

/* Extends this node's promise, or returns false if a shim has changed something untold. That shim sets its flag and
 * then reads the promise, so one of the two sees the other. */
QUICK bool extend_promise(Session *session, int64_t until) {
    if (LOAD(session->trust.is_untold)) return false;
    __atomic_store_n(&session->trust.promised_until, until, __ATOMIC_SEQ_CST);
    return !__atomic_load_n(&session->trust.is_untold, __ATOMIC_SEQ_CST);
}

/* Gives `scopes` a bit for each doubt that has been raised about an entry since that second, by its path or by its
 * inode. From now on a doubt about any of them is news again. */
BLOCKING void find_objections(const View *view, const uint32_t ids[], size_t id_count, uint32_t since,
                              uint8_t *scopes) {
    Trust *trust = &view->session->trust;
    for (size_t i = 0; i < id_count; i++) {
        const Entry *entry = &view->entries[ids[i]];
        if (LOAD(view->marks[ids[i]]) & MARK_TOLD) remove_mark(view, ids[i], MARK_TOLD);
        scopes[i] = 0;
        if (!ids[i] || !(entry->flags & FLAG_KNOWN) || entry->device == VIRTUAL_DEVICE) continue;
        int last = S_ISDIR(entry->mode) ? SCOPE_FLAGGED : SCOPE_ENTRY;
        for (int scope = SCOPE_ENTRY; scope <= last; scope++)
            if (was_raised_since(trust, (Doubt){entry->hash, scope}, since) ||
                was_raised_since(trust, (Doubt){hash_inode(entry->ino), scope}, since))
                scopes[i] |= 1 << scope;
    }
}

/* Marks a survey's entries as seen. `ids` are their numbers in the catalog, and `flags` are the survey's own. */
BLOCKING void believe_entries(const View *view, const uint32_t ids[], const uint8_t flags[], size_t id_count,
                              uint32_t generation) {
    for (size_t i = 0; i < id_count; i++) {
        raise_to(&view->generations[ids[i]].seen_at, generation);
        if (!(flags[i] & FLAG_LISTED)) continue;
        raise_to(&directory_of(view, ids[i])->listed_at, generation);
        STORE(directory_of(view, ids[i])->checks, 0);
    }
}

BLOCKING void settle_entries(const View *view, const uint32_t ids[], size_t id_count) {
    for (const uint32_t *id = ids; id < ids + id_count; id++) {
        if (LOAD(view->marks[*id]) & MARK_OUTDATED) remove_mark(view, *id, MARK_OUTDATED);
        uint32_t owner = owner_in(view, *id); /* it has the copy, and may not have been surveyed with its link */
        if (!(LOAD(view->marks[*id]) & MARK_SETTLED)) add_mark(view, *id, MARK_SETTLED);
        if (!(LOAD(view->marks[owner]) & MARK_SETTLED)) add_mark(view, owner, MARK_SETTLED);
    }
}

QUICK void mark_as_outdated(const View *view, uint32_t id) {
    add_mark(view, id, MARK_OUTDATED);
    stamp_doubt(view, id, SCOPE_ENTRY);
}

QUICK bool is_entry_undoubted(const View *view, uint32_t id) {
    if (is_listed(view, id)) return is_listing_undoubted(view, id);
    const Entry *entry = &view->entries[id];
    return is_undoubted(view, id, ancestry_of(view, entry->parent), S_ISREG(entry->mode));
}
