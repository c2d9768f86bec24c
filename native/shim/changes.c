/* Raises the doubts that a change calls for, before it is made.
 *
 * Invariants that an edit must keep:
 * - A call that may change an entry goes ahead only once no node believes that entry.
 * - Python's bytecode is the one exception.
 * - An entry is in question if either the path or an inode leads to it (targets.c).
 * - To doubt what then fails to change costs speed only. So calls are checked only for the failures that
 *   programs expect. */
#include "changes.h"
#include "copies.h"
#include "descriptors.h"
#include "lookup.h"
#include "session.h"
#include "virtual/virtual.h"

/* Finds the entries of an inode. A second mount of a network file system has a device of its own, so there the ctime
 * settles it. A directory's moves with the job's first change in it, so its number alone must do. A false match costs
 * speed only. */
static int find_entries_of(const struct stat *status, uint32_t ids[MOST_NAMES]) {
    int kept = 0, found = status->st_ino && has_catalog() ? find_inode(&shared, status->st_ino, ids) : 0;
    for (int i = 0; i < found; i++) {
        const Entry *entry = &shared.entries[ids[i]];
        uint64_t device = LOAD(shared.session->findings.devices[entry->device]);
        bool is_alike = entry->ctime == as_ns(status->st_ctim) || device == status->st_dev || !device ||
                        (S_ISDIR(entry->mode) && LOAD(directory_of(&shared, ids[i])->names_doubted_at));
        if (is_alike && has_fallback(ids[i]) && !((entry->mode ^ status->st_mode) & S_IFMT)) ids[kept++] = ids[i];
    }
    return kept;
}

void doubt_names_of(Doubts *doubts, const struct stat *status, int scope) {
    uint32_t ids[MOST_NAMES];
    for (int i = find_entries_of(status, ids); i--;) add_doubt(doubts, shared.entries[ids[i]].hash, scope);
}

/* Adds the doubts for one name. Making or removing a file doubts its directory's names, which covers any number. */
static void doubt_name(Doubts *doubts, const Target *target, int change, uint64_t directory, const char *name) {
    uint64_t hash = hash_name(directory, name, strlen(name));
    uint32_t parent = find_by_hash(directory);
    bool is_in_a_listing = parent != NO_ENTRY && is_listed(&shared, parent);
    bool is_a_file = !target->exists || S_ISREG(target->status.st_mode);
    note_recent(shared.session->trust.own_names, hash, NULL);
    if (change == CHANGE_ALTER)
        return add_doubt(doubts, hash, target->exists && S_ISDIR(target->status.st_mode) ? SCOPE_NAMES : SCOPE_ENTRY);
    note_recent(shared.session->trust.own_names, directory, NULL);
    if (is_in_a_listing)
        add_doubt(doubts, directory, SCOPE_NAMES);
    else
        note_doubt(&shared.session->trust, (Doubt){directory, SCOPE_NAMES});
    /* Only an empty directory can be removed, and os.removedirs tries all the parents. */
    bool is_empty_or_stays = change >= CHANGE_REMOVE && target->exists && S_ISDIR(target->status.st_mode);
    if (!is_empty_or_stays && (!is_a_file || (!is_in_a_listing && target->exists)))
        add_doubt(doubts, hash, SCOPE_ENTRY);
}

static void doubt_by_inodes(Doubts *doubts, const Target *target, int change) {
    uint32_t ids[MOST_NAMES];
    bool is_a_directory = target->exists && S_ISDIR(target->status.st_mode);
    /* A file's other names see its link count change. */
    bool is_named_once = change != CHANGE_ALTER && !is_a_directory && target->status.st_nlink == 1;
    int scope = is_a_directory && change != CHANGE_REPLACE ? SCOPE_NAMES : SCOPE_ENTRY;
    if (target->exists && !is_named_once) {
        doubt_names_of(doubts, &target->status, scope);
        if (*target->path == '/' || target->status.st_nlink > 1)
            note_doubt(&shared.session->trust, (Doubt){hash_inode(target->status.st_ino), scope});
    }
    for (int i = find_entries_of(&target->parent_status, ids); i--;)
        doubt_name(doubts, target, change, shared.entries[ids[i]].hash, last_name(target->path));
}

static bool lies_in_an_immutable_root(const char *path) {
    uint64_t hash = 0;
    for (const char *name = path, *end; *name; name = end) {
        end = strchrnul(++name, '/');
        hash = hash_name(hash, name, end - name);
        for (const uint64_t *root = shared.session->setup.immutable_roots; *root; root++)
            if (*root == hash) return true;
    }
    return shared.session->setup.is_immutable;
}

/* Doubts bytecode on this node alone, and returns whether it was that. Python checks bytecode against its source, and a
 * listing looks for itself whether its directory has changed. */
static bool doubt_if_bytecode(const Target *target) {
    if (!is_in_a_bytecode_cache(target->path) || !root_of(target->path)) return false;
    if (target->exists && !S_ISREG(target->status.st_mode)) return false;
    Trust *trust = &shared.session->trust;
    uint64_t hash = hash_path(target->path);
    uint32_t id = find_by_hash(hash);
    if (id != NO_ENTRY) stamp_doubt(&shared, id, SCOPE_ENTRY);
    note_recent(trust->own_names, hash, NULL);
    if (!LOAD(trust->has_written_bytecode) && lies_in_an_immutable_root(target->path)) {
        char *slash = strrchr(target->path, '/');
        *slash = '\0';
        if (syscall(SYS_faccessat, AT_FDCWD, target->path, W_OK) == 0) STORE(trust->has_written_bytecode, true);
        *slash = '/';
    }
    return true;
}

/* Waits until no node can hold a lease from before this one came. Once it has its own, they all hear from it. */
static void outwait_earlier_leases(void) {
    const Trust *trust = &shared.session->trust;
    while (!LOAD(trust->lease_until) && now_ms() < trust->inherited_until) pause_ms(2);
}

static void announce(int change, const Target *target) {
    if (doubt_if_bytecode(target)) return;
    if (root_of(target->path)) outwait_earlier_leases();
    Doubts doubts = {0};
    if (*target->path == '/') {
        char *slash = strrchr(target->path, '/');
        *slash = '\0';
        uint64_t directory = hash_path(target->path);
        *slash = '/';
        doubt_name(&doubts, target, change, directory, slash + 1);
    }
    doubt_by_inodes(&doubts, target, change);
    raise_doubts(doubts.each, doubts.count);
    /* That may have taken a while, and the change is known for ours by its time. */
    if (*target->path == '/') note_recent(shared.session->trust.own_names, hash_path(target->path), NULL);
}

static void note_outcome(const Target *target, bool will_exist) {
    if (*target->path != '/') return;
    uint64_t hash = hash_path(target->path), *own_names = shared.session->trust.own_names;
    note_presence(hash, will_exist);
    if (will_exist)
        forget_recent(own_names, key_of_absence(hash));
    else
        note_recent(own_names, key_of_absence(hash), NULL);
}

/* Returns the key of a name that an exclusive create has found taken, and that so surely is a lock. */
static uint64_t key_of_taken(const Target *target) { return hash_name(9, target->given, strlen(target->given)); }
static void note_as_taken(const Target *target) {
    note_recent(shared.session->trust.dealt_with, key_of_taken(target), NULL);
}

static void doubt_if_a_lock(const Target *target) {
    uint64_t *dealt_with = shared.session->trust.dealt_with;
    if (*target->path != '/' || !(recall_recent(dealt_with, key_of_taken(target)) || names_a_lock(target->path)))
        return;
    forget_recent(dealt_with, key_of_taken(target));
    char *slash = strrchr(target->path, '/');
    *slash = '\0';
    Doubt below = {hash_path(target->path), SCOPE_FLAGGED};
    *slash = '/';
    if (below.hash) raise_doubts(&below, 1);
}

static bool does_anybody_listen(const Target *target) {
    return target->given && target->path && has_session() && LOAD(shared.session->status.phase) != PHASE_OVER;
}

/* Announces a change of a name. `only_if_absent` is for mkdir, which zarr, LMDB and os.makedirs call on directories
 * that exist. */
static void note_change(int change, int directory, const char *path, int how, bool only_if_absent) {
    KEEP_ERRNO;
    BUFFER(buffer);
    Target target = {.directory = directory, .given = path, .path = buffer};
    if (!does_anybody_listen(&target)) return;
    look_at(&target, how);
    if (only_if_absent && target.exists) return note_as_taken(&target);
    find_real_path(&target);
    if (only_if_absent) doubt_if_a_lock(&target);
    announce(change, &target);
    if (change != CHANGE_ALTER) note_outcome(&target, only_if_absent || change == CHANGE_OVERWRITE);
    if (change == CHANGE_REPLACE && target.exists) give_back_sources_of(&target.status);
}

static bool looks_like_a_reader(const Target *target, int flags) {
    return (flags & (O_ACCMODE | O_TRUNC | O_APPEND)) == O_RDWR && target->status.st_size && root_of(target->path) &&
           !recall_recent(shared.session->trust.own_names, hash_path(target->path));
}

/* Returns whether an open to write is bound to fail. SQLite tries to write first, and reads if it may not. */
static bool is_read_only(const Target *target) {
    return !(own_rights() & REAL_IDS_DIFFER) && syscall(SYS_faccessat, target->directory, target->given, W_OK) < 0 &&
           (errno == EROFS || errno == EACCES);
}

static bool is_exclusive(int flags) { return (flags & (O_CREAT | O_EXCL)) == (O_CREAT | O_EXCL); }

static void note_open_to_write(Target *target, int flags) {
    KEEP_ERRNO;
    if (!does_anybody_listen(target)) return;
    if (target->exists && is_exclusive(flags)) return note_as_taken(target);
    if (target->exists ? !S_ISREG(target->status.st_mode) : !(flags & O_CREAT)) return;
    /* flock(1) creates its file if need be, but does not write it. */
    if (target->exists && !(flags & (O_ACCMODE | O_TRUNC))) return;
    find_real_path(target);
    bool is_near = *target->path == '/';
    if (target->exists && is_near && flags & O_ACCMODE && is_read_only(target)) return;
    if (target->exists && looks_like_a_reader(target, flags))
        count_bypass(BYPASS_OPENED_FOR_WRITING, target->path, target->status.st_size);
    Trust *trust = &shared.session->trust;
    if (is_near || (target->exists && target->status.st_nlink > 1)) {
        if ((flags & O_ACCMODE) == O_RDWR) STORE(trust->may_map_to_write, true);
        STORE(trust->last_write_open, now_ms());
    }
    if (is_exclusive(flags)) doubt_if_a_lock(target);
    announce(target->exists ? CHANGE_ALTER : CHANGE_REPLACE, target);
    note_outcome(target, true);
}

static void await_a_listener(int directory, const char *path, int how, bool only_if_absent) {
    const char *lines = path ? awaited_listener() : NULL;
    if (!lines) return;
    KEEP_ERRNO;
    if (only_if_absent && raw_stat(directory, path, &(struct stat){0}, AT_SYMLINK_NOFOLLOW) == 0) return;
    if (is_in_an_awaited_root(lines, directory, path, how)) await_session_to_change(lines);
}

bool before_change(int change, int directory, const char *path, int how) {
    await_a_listener(directory, path, how, false);
    if (!may_write(directory, path, how)) return false;
    return note_change(change, directory, path, how, false), true;
}

bool before_create(int directory, const char *path) {
    struct stat status;
    int error = errno;
    await_a_listener(directory, path, 0, true);
    if (may_write(directory, path, 0)) return note_change(CHANGE_REPLACE, directory, path, 0, true), true;
    /* As on any read-only file system, a name that exists gets EEXIST. */
    bool taken = raw_stat(directory, path, &status, AT_SYMLINK_NOFOLLOW) == 0;
    errno = taken ? error : EROFS;
    return taken;
}

static void look_before_opening(Target *target, int flags, char *buffer) {
    KEEP_ERRNO;
    look_at(target, is_exclusive(flags) || flags & O_NOFOLLOW ? 0 : FOLLOW);
    if (!target->exists || !target->is_a_followed_link || !is_a_copys(target->status.st_mode)) return;
    target->given = source_behind(target->directory, target->given, buffer);
    look_at(target, FOLLOW);
}

bool before_open_to_write(int directory, const char **path, int flags, char *buffer) {
    if (!*path || !**path) return true;
    await_a_listener(directory, *path, FOLLOW, false);
    if (!has_session()) return true;
    BUFFER(resolved_path);
    Target target = {.directory = directory, .given = *path, .path = resolved_path};
    look_before_opening(&target, flags, buffer);
    *path = target.given;
    return may_write(directory, *path, FOLLOW) && (note_open_to_write(&target, flags), true);
}

bool before_losing(int change, int directory, const char *path) {
    return !path || !*path || before_change(change, directory, path, 0);
}

/* Announces a rename. `mv x dir/` first tries to rename x to dir itself, which must not cost dir its cache. */
bool before_rename(int from_at, const char *from, int to_at, const char *to, unsigned flags) {
    const unsigned no_replace = 1, exchange = 2;
    if (has_session()) STORE(shared.session->trust.last_write_open, now_ms()); /* it may be open under its new name */
    if (!before_losing(CHANGE_REPLACE, from_at, from)) return false;
    return flags & no_replace ? before_create(to_at, to)
                              : before_losing(flags & exchange ? CHANGE_REPLACE : CHANGE_OVERWRITE, to_at, to);
}
