/* Finds what a call is about to change, in two ways: by the inodes that the kernel comes to, and by the path.
 * Second mounts and deleted directories hide the path, and some file systems renumber inodes, so it takes both. */
#include "changes.h"
#include "lookup.h"
#include "session.h"

/* Returns whether the path lies in an awaited dataset. With no session to say where those are, it reads their links. */
bool is_in_an_awaited_root(const char *lines, int directory, const char *path, int how) {
    BUFFER(real_path);
    BUFFER(real_root);
    Resolved unused;
    if (!real_path) return false;
    *real_path = '\0';
    resolve(directory, path, how, real_path, &unused); /* it fails below a virtual dataset that has yet to appear */
    for (const char *root = lines; (root = next_awaited_root(root));) {
        if (lies_within(path, root + 1)) return true;
        if (resolve(AT_FDCWD, root + 1, FOLLOW, real_root, &unused) && lies_within(real_path, real_root)) return true;
    }
    return false;
}

void look_at(Target *target, int how) {
    target->exists =
        raw_stat(target->directory, target->given, &target->status, AT_EMPTY_PATH | AT_SYMLINK_NOFOLLOW) == 0;
    target->is_a_followed_link = target->exists && how & FOLLOW && S_ISLNK(target->status.st_mode);
    if (target->is_a_followed_link)
        target->exists = raw_stat(target->directory, target->given, &target->status, 0) == 0;
}

/* Replaces the last name by what it links to, until it is no link. */
static void follow_last_name(int directory, char *path) {
    BUFFER(text);
    for (int links = 0; text && links < MAX_LINKS; links++) {
        long length = syscall(SYS_readlinkat, directory, path, text, PATH_SIZE);
        char *name = length > 0 && *text == '/' ? path : (char *)last_name(path);
        if (length <= 0 || name - path + length >= PATH_SIZE) return;
        *(char *)mempcpy(name, text, length) = '\0';
    }
}

/* Fills in `parent_status`, and returns the last name that the kernel will look for there, in `buffer`. */
static const char *find_parent(Target *target, char *buffer) {
    if (!buffer || !*target->given || strlen(target->given) >= PATH_SIZE) return NULL;
    strcpy(buffer, target->given);
    if (target->is_a_followed_link) follow_last_name(target->directory, buffer);
    for (char *end = strchr(buffer, '\0'); end > buffer + 1 && end[-1] == '/';) *--end = '\0';
    char *name = (char *)last_name(buffer), first = *name;
    if (!strcmp(name, ".") || !strcmp(name, "..")) return NULL;
    *name = '\0';
    if (raw_stat(target->directory, buffer, &target->parent_status, AT_EMPTY_PATH) < 0)
        target->parent_status.st_ino = 0;
    *name = first;
    return name;
}

static bool lies_above_a_root(const char *path, size_t length) {
    for (const char *root = (char *)shared.session->setup.roots; *root; root += strlen(root) + 1)
        if (!strncmp(root + 1, path, length) && (root[1 + length] == '/' || !root[1 + length])) return true;
    return false;
}

/* Returns whether a change there may concern a dataset. Until those are listed, their links may lead anywhere. */
bool is_near_a_dataset(const char *real_path) {
    size_t length = strrchr(real_path, '/') ? strrchr(real_path, '/') - real_path : 0;
    if (root_of(real_path) || lies_above_a_root(real_path, length) || !LOAD(shared.session->status.is_listed))
        return true;
    BUFFER(directory);
    if (!directory || !has_catalog()) return true;
    *(char *)mempcpy(directory, real_path, length) = '\0';
    return find_tag(&shared, hash_path(directory)) != NO_ENTRY;
}

/* Hashes of directories, each by its inode and its spelling, whose paths have been found to lie far from the datasets.
 * They spare most writes the reading of links, until the catalog has more directories. */
#define ELSEWHERE 256
static uint64_t elsewhere[ELSEWHERE];

void find_real_path(Target *target) {
    BUFFER(buffer);
    const char *name = find_parent(target, buffer);
    const struct stat *parent = &target->parent_status;
    uint64_t hash = name ? hash_name(mix(mix(1, parent->st_dev), parent->st_ino), buffer, name - buffer) : 0;
    uint64_t remembered = hash + LOAD(shared.catalog->directory_count);
    bool has_hash = parent->st_ino && !shared.session->findings.inodes_differ;
    if (has_hash && LOAD(elsewhere[hash % ELSEWHERE]) == remembered) return (void)strcpy(target->path, name);
    int how = EXACTLY | (target->is_a_followed_link ? FOLLOW : 0);
    bool is_resolved = resolve(target->directory, target->given, how, target->path, &(Resolved){0}) &&
                       (!name || !strcmp(name, last_name(target->path)));
    if (is_resolved && is_near_a_dataset(target->path)) return;
    strcpy(target->path, name ?: "");
    if (is_resolved && has_hash) STORE(elsewhere[hash % ELSEWHERE], remembered);
}
