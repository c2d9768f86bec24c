/* Follows a path as the kernel would. `walk` uses the catalog alone and serves nearly every call;
 * `resolve` also reads links that the catalog lacks, which costs a system call a component.
 *
 * Invariants that an edit must keep:
 * - look_up trusts an entry only if the kernel would have let this thread come to that very file.
 *   To have it checked is always safe.
 * - A name that the catalog lacks goes to the source, unless the user has promised that nobody else adds any.
 * - The hints are shared by threads without a lock, so a wrong one may cost speed only. */
#include "lookup.h"
#include "session.h"

#define MAX_NESTING 8
#define HINTS 1024
#define BY_HINTS 256 /* for `resolve`: a directory that was no link before is taken to be none now */

static bool is_directory(uint32_t id) { return S_ISDIR(shared.entries[id].mode); }
static bool is_known(uint32_t id) { return id != NO_ENTRY && shared.entries[id].flags & FLAG_KNOWN; }
static bool is_dot(const char *name, size_t length) { return length == 1 && name[0] == '.'; }
static bool is_dot_dot(const char *name, size_t length) { return length == 2 && name[0] == '.' && name[1] == '.'; }

static const char *target_of(const Entry *link) { return shared.names + link->name_at + link->name_length + 1; }

typedef struct {
    Rights rights;
    int links;
    Found found;
    uint32_t deepest;   /* the last directory that the walk was in */
    uint32_t unsure;    /* a link or a directory on the way that is in doubt, or 0 */
    uint32_t last_link; /* if the path's last name is one; or 0 */
    bool left_early;    /* before the last component */
    bool is_unlisted;   /* `deepest` lacks a name that a listing would show */
} Trail;

static void pass(uint32_t id, Trail *trail) {
    if (!may_pass(id)) trail->unsure = id;
}

/* Returns the path's entry; or NO_ENTRY where it leaves the catalog, or where the kernel would fail. */
static uint32_t walk(uint32_t at, const char *path, bool follow, int nesting, bool is_last, Trail *trail) {
    if (*path == '/') at = 0;
    /* The hash is carried along, so that the next name need not wait for this one's entry to load. */
    for (uint64_t hash = shared.entries[at].hash;;) {
        const char *name = path;
        while (*name == '/') name++;
        if (name != path && !is_directory(at)) return NO_ENTRY;
        if (!*name) return at;
        if (!is_allowed(trail->rights, trail->deepest = at, X_OK)) return NO_ENTRY;
        path = strchrnul(name, '/');
        size_t length = path - name;
        if (is_dot(name, length) || is_dot_dot(name, length)) {
            if (length == 2) pass(at, trail), hash = shared.entries[at = shared.entries[at].parent].hash;
            continue;
        }
        if (!nesting) trail->left_early = *path;
        uint32_t child = find_hashed_child(&shared, at, name, length, hash = hash_name(hash, name, length));
        bool ends_here = is_last && !(*path && path[strspn(path, "/")]);
        if (!is_known(child)) {
            if (ends_here) trail->found.parent = at, trail->found.hash = hash;
            if (child != NO_ENTRY && shared.entries[child].flags & FLAG_UNCACHED) trail->found.kind = LEFT_OUT;
            /* Listings hide some names that are there, such as .snapshot and .zfs. */
            trail->is_unlisted = child == NO_ENTRY && length <= LONGEST_NAME && *name != '.';
            return NO_ENTRY;
        }
        if (S_ISLNK(shared.entries[child].mode) && (follow || *path)) {
            if (++trail->links > MAX_LINKS || nesting == MAX_NESTING) return NO_ENTRY;
            pass(trail->found.link = child, trail);
            if (ends_here && !*path && !trail->last_link) trail->last_link = child;
            child = walk(at, target_of(&shared.entries[child]), true, nesting + 1, ends_here, trail);
            if (child == NO_ENTRY) return child;
            hash = shared.entries[child].hash;
        }
        at = child;
    }
}

/* Writes a directory's path. Returns its length, which is 0 for the root, or -1. */
static long read_directory_path(int directory, char *buffer) {
    char link[FD_PATH_SIZE];
    long length = directory == AT_FDCWD
                      ? syscall(SYS_getcwd, buffer, PATH_SIZE) - 1
                      : syscall(SYS_readlinkat, AT_FDCWD, format_descriptor_path(link, directory), buffer, PATH_SIZE);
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

bool read_real_path(int fd, char *buffer) { return buffer && read_directory_path(fd, buffer) > 0; }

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

/* Goes down by one name. Returns its entry, known or not. */
static uint32_t go_down(Position *at, const char *name, size_t length) {
    at->path[at->length++] = '/';
    memmove(at->path + at->length, name, length);
    at->path[at->length += length] = '\0';
    uint32_t child = at->deepest == NO_ENTRY || at->beyond ? NO_ENTRY : find_child(&shared, at->deepest, name, length);
    if (is_known(child))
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

/* Returns whether the catalog can say if a name is a link, and to where. */
static bool needs_no_call(uint32_t id, int how) {
    if (!has_fallback(id)) return true;
    return !(how & EXACTLY) && may_pass(id) && check_mounts() == SAME_MOUNTS;
}

static uint64_t plain_directories[HINTS]; /* hashes of their paths */

/* Gives the path without links. It fails where the call would, or if that is too long. The last name need not exist. */
bool resolve(int directory, const char *path, int how, char *resolved_path, Resolved *result) {
    BUFFER(buffer);
    if (!buffer || !resolved_path) return false;
    char *rest = buffer + PATH_SIZE - 1;
    *rest = '\0';
    if (!prepend(buffer, &rest, path, strlen(path))) return false;
    if (*path != '/') {
        long length = read_directory_path(directory, resolved_path);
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
        if (entry_at(&at) != NO_ENTRY && needs_no_call(at.deepest, how)) {
            const Entry *entry = &shared.entries[at.deepest];
            if (!S_ISLNK(entry->mode)) {
                if (*rest && !S_ISDIR(entry->mode)) return false;
                continue;
            }
            target_length = strlen(target = target_of(entry));
        } else {
            uint64_t hash = how & BY_HINTS && !last ? hash_name(1, at.path, at.length) : 0;
            if (hash && LOAD(plain_directories[hash % HINTS]) == hash) continue;
            target_length = syscall(SYS_readlinkat, AT_FDCWD, at.path, buffer, rest - buffer);
            if (hash && target_length < 0 && errno == EINVAL) STORE(plain_directories[hash % HINTS], hash);
            if (target_length < 0 && (errno == EINVAL || (errno == ENOENT && last))) continue;
            if (target_length < 0 || target_length == rest - buffer) return false;
            result->through_a_link |= entry_at(&at) == NO_ENTRY;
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

static bool is_worth_a_look(uint32_t uses) { return uses < EARLY_LOOKS || uses % LATER_ONE_IN == 0; }

static Hint *hint_if_worth_a_look(uint64_t hash, int how) {
    Hint *hint = &hints[hash % HINTS];
    if (hint->directory != hash >> 32) {
        *hint = (Hint){hash >> 32, 0, false};
        return hint;
    }
    if (hint->leads_in) return hint;
    return how & TO_OPEN && is_worth_a_look(++hint->uses) ? hint : NULL;
}

/* Returns whether it is a .pyc. A program opens thousands, and Python writes them itself, so they are never links. */
static bool is_bytecode(const char *path) { return !strcmp(strrchr(path, '.') ?: "", ".pyc"); }

/* Returns whether the path leads into the catalog or a dataset, and then has its real path in the buffer. */
static bool look_through_links(const char *path, uint64_t directory, int how, char *resolved_path) {
    Hint unused, *hint = all_have_fallbacks() ? hint_if_worth_a_look(directory, is_bytecode(path) ? 0 : how) : &unused;
    Resolved found = {NO_ENTRY, NO_ENTRY, false};
    /* These links lead to whatever a process has open, under names that may be out of date. */
    if (!hint || names_a_descriptor(path) || !resolved_path) return false;
    *resolved_path = '\0';
    /* A hint may show that a path stays outside, but never that it leads to a certain file. */
    if (hint != &unused && !hint->leads_in) {
        resolve(AT_FDCWD, path, how | BY_HINTS, resolved_path, &found);
        if (!root_of(resolved_path) && !(found.through_a_link && found.parent != NO_ENTRY)) return false;
    }
    bool is_resolved = resolve(AT_FDCWD, path, how | IF_ALLOWED, resolved_path, &found);
    bool leads_in = root_of(resolved_path) || (found.through_a_link && found.parent != NO_ENTRY);
    /* It fails below a virtual dataset that has yet to appear. */
    if (!is_resolved && root_of(resolved_path) && LOAD(shared.session->status.phase) == PHASE_STARTING) {
        await_agent(root_of(resolved_path));
        is_resolved = resolve(AT_FDCWD, path, how | IF_ALLOWED, resolved_path, &found);
    }
    if (is_resolved && leads_in) hint->leads_in = true;
    return is_resolved && leads_in;
}

/* Directories that a walk need not try again, until the catalog has more of them. */
static uint64_t outside[HINTS];

static uint64_t hash_directory(const char *path) { return hash_name(1, path, strrchr(path, '/') - path); }
static uint64_t as_outside(uint64_t directory) { return directory + LOAD(shared.catalog->directory_count); }

/* Spares most of the files that a program opens outside its datasets both the walk and the look for links. */
static bool is_plainly_outside(uint64_t directory, int how) {
    Hint *hint = &hints[directory % HINTS];
    if (LOAD(outside[directory % HINTS]) != as_outside(directory) || hint->directory != directory >> 32 ||
        hint->leads_in)
        return false;
    if (!(how & TO_OPEN)) return true;
    if (is_worth_a_look(hint->uses + 1)) return false;
    hint->uses++;
    return true;
}

/* Returns whether the path is a __pycache__, or bytecode in one, or Python's draft of that. */
bool is_in_a_bytecode_cache(const char *path) {
    const char *cache = strstr(path, "/__pycache__"), *rest = cache ? cache + strlen("/__pycache__") : NULL;
    return rest && (!*rest || (rest + 1 == last_name(path) && strstr(rest, ".pyc")));
}

/* Returns whether the name may be in a __pycache__, whose making raises no doubt. Numba keeps files there too. */
static bool may_be_there_unannounced(const char *path) {
    bool is_pythons = is_in_a_bytecode_cache(path) && strstr(last_name(path), ".pyc");
    return is_pythons ? LOAD(shared.session->trust.has_written_bytecode) : !!strstr(path, "/__pycache__");
}

/* Returns whether the catalog can answer ENOENT. A virtual directory gives its own at no cost. */
static bool is_surely_absent(const char *path, const Trail *trail) {
    uint32_t id = trail->deepest;
    return is_promised(&shared, id) && trail->is_unlisted && !trail->unsure && has_fallback(id) &&
           LOAD(shared.session->findings.devices[shared.entries[id].device]) && !may_be_there_unannounced(path) &&
           is_listing_trusted(id);
}

/* Returns whether the entry and the way to it are trusted. In a container, the links on the way may be others. */
static bool has_earned_trust(uint32_t id, const Trail *trail, Mounts mounts) {
    if (!has_fallback(id)) return !trail->unsure;
    if (mounts == UNKNOWN_MOUNTS || (mounts == OTHER_MOUNTS && trail->links) || !is_trusted(id)) return false;
    if (trail->unsure) ADD(directory_of(&shared, shared.entries[trail->unsure].parent)->checks, has_lease());
    return !trail->unsure && (!trail->last_link || is_trusted(trail->last_link));
}

static Found judge(const char *path, int how, Trail *trail) {
    *trail = (Trail){.rights = own_rights(), .found = {OUTSIDE, NO_ENTRY, NO_ENTRY, 0, 0}};
    uint32_t id = has_catalog() ? walk(0, path, how & FOLLOW, 0, true, trail) : NO_ENTRY;
    Found found = trail->found;
    bool is_inside;
    if (id != NO_ENTRY) {
        found.entry = id, found.parent = shared.entries[id].parent, found.hash = shared.entries[id].hash;
        is_inside = !is_directory(id) || is_listed(&shared, id) || is_listed(&shared, found.parent) || root_of(path);
    } else {
        is_inside = (trail->deepest && is_listed(&shared, trail->deepest)) || root_of(path);
    }
    if (id == NO_ENTRY && is_inside && !shared.session->setup.has_datasets) is_inside = !is_on_a_local_mount(path);
    if (!is_inside) {
        if (found.parent != NO_ENTRY && LOAD(directory_of(&shared, found.parent)->traits) & TRAIT_ABOVE_DATA)
            found.kind = NEARBY;
        return found;
    }
    if (found.kind != LEFT_OUT) found.kind = CHECKED;
    if (!has_catalog()) return found;
    /* Only now, so that a program that never comes to a dataset never reads its mounts. */
    Mounts mounts = check_mounts();
    uint32_t reached = id != NO_ENTRY ? id : trail->deepest;
    if (mounts == OTHER_MOUNTS && (id != NO_ENTRY || is_listed(&shared, reached)) && is_on_other_mount(reached))
        found.kind = OTHER_MOUNT;
    else if (id != NO_ENTRY && has_earned_trust(id, trail, mounts))
        found.kind = TRUSTED;
    else if (id == NO_ENTRY && how & OR_ABSENT && mounts != UNKNOWN_MOUNTS && is_surely_absent(path, trail))
        found.kind = ABSENT;
    if (found.kind == TRUSTED) count_hit(id);
    if (found.kind == TRUSTED && found.link) count_hit(found.link);
    return found;
}

static Found look_up_absolute(const char *path, int how) {
    Found found = {OUTSIDE, NO_ENTRY, NO_ENTRY, 0, 0};
    uint64_t directory = hash_directory(path), if_outside = as_outside(directory);
    if (is_plainly_outside(directory, how)) return found;
    if (LOAD(shared.session->status.phase) == PHASE_STARTING && root_of(path)) await_agent(root_of(path));
    Trail trail = {0};
    if (LOAD(outside[directory % HINTS]) != if_outside || root_of(path)) {
        found = judge(path, how, &trail);
        /* A virtual file cannot be checked, so a link on the way to it that is in doubt is read now. */
        bool needs_links = found.kind == CHECKED && !all_have_fallbacks() && (trail.unsure || found.entry == NO_ENTRY);
        if (!needs_links && (found.kind > NEARBY || found.entry != NO_ENTRY)) return found;
        if (found.kind == OUTSIDE && trail.left_early) STORE(outside[directory % HINTS], if_outside);
    }
    BUFFER(real_path);
    if (!look_through_links(path, directory, how, real_path)) return found;
    if (LOAD(shared.session->status.phase) == PHASE_STARTING && root_of(real_path)) await_agent(root_of(real_path));
    if (path[strlen(path) - 1] == '/' && strlen(real_path) + 1 < PATH_SIZE) strcat(real_path, "/");
    Found behind = judge(real_path, how, &trail);
    return behind.kind > NEARBY ? behind : found;
}

bool make_absolute(int directory, const char *path, char *absolute) {
    if (*path == '/') return absolute && strlen(path) < PATH_SIZE && strcpy(absolute, path);
    long base = absolute ? read_directory_path(directory, absolute) : -1;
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
    return make_absolute(directory, path, absolute) && await_session_to_read(lines, absolute);
}

Found look_up(int directory, const char *path, int how) {
    const Found nothing = {OUTSIDE, NO_ENTRY, NO_ENTRY, 0, 0};
    if (!path || !*path || !(has_session() || gets_a_session(directory, path))) return nothing;
    if (LOAD(shared.session->status.phase) == PHASE_OVER && all_have_fallbacks()) return nothing;
    size_t length = strlen(path);
    if (length >= PATH_SIZE) return nothing;
    if (*path == '/') return look_up_absolute(path, how);
    /* The working directory is asked for each time: libc changes it in ways that we cannot see. */
    BUFFER(absolute);
    long base = absolute ? read_directory_path(directory, absolute) : -1;
    if (base < 0 || base + length + 2 > PATH_SIZE) return nothing;
    absolute[base] = '/';
    memcpy(absolute + base + 1, path, length + 1);
    return look_up_absolute(absolute, how);
}

/* Judges by the path's text alone, with no call on the source. Does not keep errno. */
bool is_literally_in_a_dataset(int directory, const char *path) {
    if (!path || !*path || !has_session()) return false;
    if (*path == '/') return root_of(path);
    BUFFER(absolute);
    return make_absolute(directory, path, absolute) && root_of(absolute);
}
