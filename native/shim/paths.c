/* Follows a path as the kernel would. `walk` uses the catalog alone and serves nearly every call;
 * `resolve` also reads links that the catalog lacks, which costs a system call a component.
 *
 * Invariants that an edit must keep:
 * - look_up gives an entry only if the kernel would have let this thread come to that very file.
 *   NO_ENTRY is always safe.
 * - A name that the catalog lacks goes to the source, unless the user has promised that nobody else adds any.
 * - The hints are shared by threads without a lock, so a wrong one may cost speed only. */
#include "shim.h"

#define MAX_NESTING 8
#define HINTS 1024
#define BY_HEARSAY 256 /* for `resolve`: a directory that was no link before is taken to be none now */

/* What a walk can give in place of an entry, besides NO_ENTRY for a path outside the catalog. */
#define DOUBT (NO_ENTRY - 1)    /* inside the catalog's part of the tree, but only the source can tell */
#define UNLISTED (NO_ENTRY - 2) /* in a dataset's directory, under a name that we lack */
#define REPLACED (NO_ENTRY - 3) /* by a name that the job has removed or renamed */
#define COVERED (NO_ENTRY - 4)  /* see mounts.c */

static bool is_entry(uint32_t id) { return id < ABSENT; }
static bool is_directory(uint32_t id) { return S_ISDIR(shared.entries[id].mode); }
static bool is_dot(const char *name, size_t length) { return length == 1 && name[0] == '.'; }
static bool is_dot_dot(const char *name, size_t length) { return length == 2 && name[0] == '.' && name[1] == '.'; }

static bool is_trusted(uint32_t id) {
    return shared.entries[id].flags & FLAG_KNOWN && !(LOAD(shared.marks[id]) & MARK_GONE) && !is_covered(id);
}

/* A virtual directory gives its own ENOENT at no cost. */
static bool has_no_other_names(uint32_t id) {
    return shared.session->is_immutable && shared.entries[id].flags & FLAG_LISTED && is_as_catalogued(id) &&
           has_fallback(id);
}

static const char *target_of(const Entry *link) { return shared.names + link->name_at + link->name_length + 1; }

typedef struct {
    Rights rights;
    int links;
    bool left_early; /* before the last component, so the whole directory is outside the catalog */
} Trail;

/* Returns NO_ENTRY where the path leaves the catalog. */
static uint32_t walk(uint32_t at, const char *path, bool follow, int nesting, Trail *trail) {
    if (*path == '/') at = 0;
    /* The hash is carried along, so that the next name need not wait for this one's entry to load. */
    for (uint64_t hash = shared.entries[at].hash;;) {
        const char *name = path;
        while (*name == '/') name++;
        if (name != path && !is_directory(at)) return DOUBT;
        if (!*name) return at;
        if (!is_allowed(trail->rights, at, X_OK)) return DOUBT;
        path = strchrnul(name, '/');
        size_t length = path - name;
        if (is_dot(name, length) || is_dot_dot(name, length)) {
            if (length == 2) hash = shared.entries[at = shared.entries[at].parent].hash;
            continue;
        }
        if (!nesting) trail->left_early = *path;
        uint32_t child = find_hashed_child(&shared, at, name, length, hash = hash_name(hash, name, length));
        if (child != NO_ENTRY && is_covered(child))
            return shared.entries[child].flags & FLAG_BRIDGE ? NO_ENTRY : COVERED;
        if (child != NO_ENTRY && shared.entries[child].flags & FLAG_KNOWN && !is_trusted(child))
            return shared.entries[at].flags & FLAG_LISTED || shared.entries[child].flags & FLAG_LISTED ? REPLACED
                                                                                                       : NO_ENTRY;
        /* Listings hide some names that are there, such as .snapshot and .zfs. */
        if (child == NO_ENTRY && length <= LONGEST_NAME && *name != '.' && has_no_other_names(at)) return ABSENT;
        if (child == NO_ENTRY || !is_trusted(child))
            return shared.entries[at].flags & FLAG_LISTED ? UNLISTED : NO_ENTRY;
        if (S_ISLNK(shared.entries[child].mode) && (follow || *path)) {
            if (++trail->links > MAX_LINKS || nesting == MAX_NESTING) return DOUBT;
            child = walk(at, target_of(&shared.entries[child]), true, nesting + 1, trail);
            if (!is_entry(child)) return child;
            hash = shared.entries[child].hash;
        }
        at = child;
    }
}

/* Returns the length of the directory's path, which is 0 for the root, or -1. */
static long spell_directory(int directory, char *buffer) {
    char link[FD_PATH_SIZE];
    long length = directory == AT_FDCWD
                      ? syscall(SYS_getcwd, buffer, PATH_SIZE) - 1
                      : syscall(SYS_readlinkat, AT_FDCWD, spell_descriptor(link, directory), buffer, PATH_SIZE);
    static const char deleted[] = " (deleted)";
    const long suffix = sizeof deleted - 1;
    if (length <= 0 || length >= PATH_SIZE - 1 || buffer[0] != '/') return -1;
    struct stat status;
    if (length > suffix && !memcmp(buffer + length - suffix, deleted, suffix) &&
        (raw_stat(directory, "", &status, AT_EMPTY_PATH) < 0 || !status.st_nlink))
        return -1;
    if (length == 1) length = 0;
    buffer[length] = '\0';
    return length;
}

/* The state of `resolve`: a path without links, and how much of it the catalog has. */
typedef struct {
    char *path;
    size_t length;
    uint32_t deepest; /* the last entry on the way */
    unsigned beyond;  /* components after that */
} Position;

static void go_up(Position *at) {
    while (at->length && at->path[--at->length] != '/') {}
    at->path[at->length] = '\0';
    if (at->beyond)
        at->beyond--;
    else if (at->deepest != NO_ENTRY)
        at->deepest = shared.entries[at->deepest].parent;
}

/* Returns the entry of that name, trusted or not. */
static uint32_t go_down(Position *at, const char *name, size_t length) {
    at->path[at->length++] = '/';
    memmove(at->path + at->length, name, length);
    at->path[at->length += length] = '\0';
    uint32_t child = at->deepest == NO_ENTRY || at->beyond ? NO_ENTRY : find_child(&shared, at->deepest, name, length);
    if (child != NO_ENTRY && is_trusted(child))
        at->deepest = child;
    else
        at->beyond++;
    return child;
}

static uint32_t entry_at(const Position *at) { return at->beyond ? NO_ENTRY : at->deepest; }

/* Puts text in front of *rest, which ends its buffer. */
static bool prepend(const char *buffer, char **rest, const char *text, size_t length) {
    if ((size_t)(*rest - buffer) < length) return false;
    *rest = memmove(*rest - length, text, length);
    return true;
}

static uint64_t plain_directories[HINTS]; /* hashes of their paths */

/* Fails where the call itself would, or where the path is too long. Its last name need not exist. */
bool resolve(int directory, const char *path, int how, char *resolved_path, Resolved *result) {
    BUFFER(buffer);
    if (!buffer || !resolved_path) return false;
    char *rest = buffer + PATH_SIZE - 1;
    *rest = '\0';
    if (!prepend(buffer, &rest, path, strlen(path))) return false;
    if (*path != '/') {
        long length = spell_directory(directory, resolved_path);
        if (length < 0 || (*path && !prepend(buffer, &rest, "/", 1))) return false;
        if (!prepend(buffer, &rest, resolved_path, length)) return false;
    }
    const Position root = {resolved_path, 0, has_catalog() ? 0 : NO_ENTRY, 0};
    Position at = root;
    *resolved_path = '\0';
    *result = (Resolved){root.deepest, NO_ENTRY, false};
    for (int links = 0;;) {
        while (*rest == '/') rest++;
        if (!*rest) return true;
        const char *name = rest;
        rest = strchrnul(rest, '/');
        size_t length = rest - name;
        bool last = !rest[strspn(rest, "/")];
        if (at.length + length + 2 > PATH_SIZE) return false;
        if (is_dot(name, length) || is_dot_dot(name, length)) {
            struct stat status;
            strcpy(at.path + at.length, "/.");
            if (raw_stat(AT_FDCWD, at.path, &status, 0) < 0) return false;
            at.path[at.length] = '\0';
            if (length == 2) go_up(&at);
            result->entry = entry_at(&at);
            result->parent = NO_ENTRY;
            continue;
        }
        result->parent = entry_at(&at);
        if (how & IF_ALLOWED && result->parent != NO_ENTRY && !is_allowed(own_rights(), result->parent, X_OK))
            return false;
        result->entry = go_down(&at, name, length);
        if (!*rest && !(how & FOLLOW)) return true;

        const char *target = buffer;
        long target_length;
        if (entry_at(&at) != NO_ENTRY) {
            const Entry *entry = &shared.entries[at.deepest];
            if (!S_ISLNK(entry->mode)) {
                if (*rest && !S_ISDIR(entry->mode)) return false;
                continue;
            }
            target_length = strlen(target = target_of(entry));
        } else {
            uint64_t hash = how & BY_HEARSAY && !last ? hash_name(1, at.path, at.length) : 0;
            if (hash && LOAD(plain_directories[hash % HINTS]) == hash) continue;
            target_length = syscall(SYS_readlinkat, AT_FDCWD, at.path, buffer, rest - buffer);
            if (hash && target_length < 0 && errno == EINVAL) STORE(plain_directories[hash % HINTS], hash);
            if (target_length < 0 && (errno == EINVAL || (errno == ENOENT && last))) continue;
            if (target_length < 0 || target_length == rest - buffer) return false;
            result->through_a_link = true;
        }
        if (++links > MAX_LINKS || !prepend(buffer, &rest, target, target_length)) return false;
        go_up(&at);
        if (*rest == '/') at = root;
        at.path[at.length] = '\0';
        result->entry = entry_at(&at);
        result->parent = NO_ENTRY;
    }
}

/* A path outside the catalog may still reach a dataset through a link. Looking costs too much to
 * do for every file that a program touches, so each directory remembers whether it was worth it.
 * A wrong guess only sends a read to the source; where there may be none to fall back on, we always look. */
#define EARLY_LOOKS 32
#define LATER_ONE_IN 256

typedef struct {
    uint32_t directory, uses;
    bool leads_in;
} Hint;

static Hint hints[HINTS];

static bool is_due_a_look(uint32_t uses) { return uses < EARLY_LOOKS || uses % LATER_ONE_IN == 0; }

static Hint *hint_if_worth_a_look(uint64_t hash, int how) {
    Hint *hint = &hints[hash % HINTS];
    if (hint->directory != hash >> 32) {
        *hint = (Hint){hash >> 32, 0, false};
        return hint;
    }
    if (hint->leads_in) return hint;
    return how & TO_OPEN && is_due_a_look(++hint->uses) ? hint : NULL;
}

/* Python writes these itself, so they are never links. A program opens thousands. */
static bool is_bytecode(const char *path) { return !strcmp(strrchr(path, '.') ?: "", ".pyc"); }

static uint32_t look_through_links(const char *path, uint64_t directory, int how, int *root) {
    Hint unused, *hint = all_have_fallbacks() ? hint_if_worth_a_look(directory, is_bytecode(path) ? 0 : how) : &unused;
    if (!hint) return NO_ENTRY;
    BUFFER(resolved_path);
    Resolved found = {NO_ENTRY, NO_ENTRY, false};
    /* These links lead to whatever a process has open, under names that may be out of date. */
    if (names_a_descriptor(path) || !resolved_path) return NO_ENTRY;
    *resolved_path = '\0';
    /* Hearsay may show that a path stays outside, but never that it leads to a certain file. */
    if (hint != &unused && !hint->leads_in) {
        resolve(AT_FDCWD, path, how | BY_HEARSAY, resolved_path, &found);
        if (!root_of(resolved_path) && found.entry == NO_ENTRY && !(found.through_a_link && found.parent != NO_ENTRY))
            return NO_ENTRY;
    }
    bool resolved = resolve(AT_FDCWD, path, how | IF_ALLOWED, resolved_path, &found);
    bool in_a_dataset = (*root = root_of(resolved_path));
    if (!resolved) return in_a_dataset ? DOUBT : NO_ENTRY;
    if (in_a_dataset || (found.through_a_link && found.parent != NO_ENTRY)) hint->leads_in = true;
    if (found.entry != NO_ENTRY && is_trusted(found.entry)) return found.entry;
    return in_a_dataset ? UNLISTED : NO_ENTRY;
}

/* Hashes of directories that a walk need not try again: the catalog only ever loses names. */
static uint64_t outside[HINTS];

static uint64_t hash_directory(const char *path) { return hash_name(1, path, strrchr(path, '/') - path); }

/* Spares most of the files that a program opens outside its datasets both the walk and the look for links. */
static bool is_plainly_outside(uint64_t directory, int how) {
    Hint *hint = &hints[directory % HINTS];
    if (LOAD(outside[directory % HINTS]) != directory || hint->directory != directory >> 32 || hint->leads_in)
        return false;
    if (!(how & TO_OPEN)) return true;
    if (is_due_a_look(hint->uses + 1)) return false;
    hint->uses++;
    return true;
}

static uint32_t look_up_absolute(const char *path, uint64_t directory, int how) {
    int root = 0;
    if (LOAD(shared.session->phase) < PHASE_LIVE) {
        if (!(root = root_of(path)) && look_through_links(path, directory, how, &root) == NO_ENTRY) return NO_ENTRY;
        /* A warm node is not held up for the sake of one stat. */
        if (root == ROOT_REAL && !(how & (TO_OPEN | TO_LIST)) && await_warmth()) return NO_ENTRY;
        await_catalog(root);
    }
    if (!has_catalog()) return NO_ENTRY;
    if (LOAD(outside[directory % HINTS]) != directory) {
        Trail trail = {.rights = own_rights()};
        uint32_t id = walk(0, path, how & FOLLOW, 0, &trail);
        if (id != NO_ENTRY) return id;
        if (trail.left_early) STORE(outside[directory % HINTS], directory);
    }
    return look_through_links(path, directory, how, &root);
}

/* A __pycache__, or bytecode in one, or Python's draft of that. */
bool is_in_a_bytecode_cache(const char *path) {
    const char *cache = strstr(path, "/__pycache__"), *rest = cache ? cache + strlen("/__pycache__") : NULL;
    return rest && (!*rest || (rest + 1 == last_name(path) && strstr(rest, ".pyc")));
}

/* No mark shows that a __pycache__ has been made, on any node. Numba keeps files of its own there. */
static bool may_be_there_unannounced(const char *path) {
    bool is_pythons = is_in_a_bytecode_cache(path) && strstr(last_name(path), ".pyc");
    return is_pythons ? LOAD(shared.session->has_new_bytecode) : !!strstr(path, "/__pycache__");
}

static uint32_t look_up_and_count(const char *path, int how) {
    uint64_t directory = hash_directory(path);
    if (is_plainly_outside(directory, how)) return NO_ENTRY;
    uint32_t covered_before = LOAD(covered_count), id = look_up_absolute(path, directory, how);
    if (is_entry(id) && shared.entries[id].flags & FLAG_BRIDGE) return NO_ENTRY;
    /* Only now, so that a program that never comes to a dataset never reads its mounts. */
    if (is_entry(id) && !check_mounts() && has_fallback(id)) return NO_ENTRY;
    if (id == ABSENT && (!check_mounts() || may_be_there_unannounced(path))) return NO_ENTRY;
    if (LOAD(covered_count) != covered_before) return look_up_and_count(path, how);
    if (id == ABSENT) return how & OR_ABSENT && is_serving() ? ABSENT : NO_ENTRY;
    if (is_entry(id) && (is_serving() || !has_fallback(id))) return id;
    if ((id == UNLISTED || id == REPLACED || id == COVERED) && is_serving()) {
        struct stat status;
        if (!(how & TO_OPEN) || raw_stat(AT_FDCWD, path, &status, 0) < 0 || !S_ISREG(status.st_mode)) return NO_ENTRY;
        if (status.st_size >= LEAST_CHECKPOINT && id != COVERED)
            return id == REPLACED ? LARGE_AND_REPLACED : LARGE_AND_UNLISTED;
        count_bypass(id == COVERED    ? BYPASS_OTHER_MOUNT
                     : id == REPLACED ? BYPASS_CHANGED
                                      : BYPASS_NOT_IN_CATALOG,
                     path, status.st_size);
    } else if (how & TO_OPEN && (id != NO_ENTRY || (!has_catalog() && root_of(path))) && !is_serving()) {
        count_bypass(LOAD(shared.session->phase) < PHASE_LIVE ? BYPASS_NOT_READY : BYPASS_FAULT, path,
                     is_entry(id) ? shared.entries[id].size : UNSIZED);
    }
    return NO_ENTRY;
}

bool spell_absolute(int directory, const char *path, char *absolute) {
    if (*path == '/') return absolute && strlen(path) < PATH_SIZE && strcpy(absolute, path);
    long base = absolute ? spell_directory(directory, absolute) : -1;
    if (!strncmp(path, "./", 2)) path += 2;
    if (base < 0 || base + strlen(path) + 2 > PATH_SIZE) return false;
    absolute[base] = '/';
    strcpy(absolute + base + 1, path);
    return true;
}

__attribute__((cold)) static bool gets_a_session(int directory, const char *path) {
    const char *lines = awaited_session(false);
    if (!lines) return has_session();
    KEEP_ERRNO;
    if (*path == '/') return await_session_to_read(lines, path);
    BUFFER(absolute);
    return spell_absolute(directory, path, absolute) && await_session_to_read(lines, absolute);
}

/* Returns a known entry that the path leads to, if the cache may be used at all. */
uint32_t look_up(int directory, const char *path, int how) {
    if (!path || !*path || !(has_session() || gets_a_session(directory, path))) return NO_ENTRY;
    if (LOAD(shared.session->phase) == PHASE_OVER && all_have_fallbacks()) return NO_ENTRY;
    size_t length = strlen(path);
    if (length >= PATH_SIZE) return NO_ENTRY;
    if (*path == '/') return look_up_and_count(path, how);
    /* The working directory is asked for each time: libc changes it in ways that we cannot see. */
    BUFFER(absolute);
    long base = absolute ? spell_directory(directory, absolute) : -1;
    if (base < 0 || base + length + 2 > PATH_SIZE) return NO_ENTRY;
    absolute[base] = '/';
    memcpy(absolute + base + 1, path, length + 1);
    return look_up_and_count(absolute, how);
}

/* By its spelling alone, with no call on the source. Does not keep errno. */
bool is_spelled_in_a_dataset(int directory, const char *path) {
    if (!path || !*path || !has_session()) return false;
    if (*path == '/') return root_of(path);
    BUFFER(absolute);
    return spell_absolute(directory, path, absolute) && root_of(absolute);
}
