/* Finds what a call is about to change, in two ways: by the inodes that the kernel comes to, and by the path.
 * Second mounts and deleted directories hide the path, and some file systems renumber inodes, so it takes both. */
#include "shim.h"

/* With no session to say where the datasets really are on this node, their links are read too. */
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

static void leave_unresolved(Target *target, const char *name) {
    strcpy(target->path, name);
    target->found = (Resolved){NO_ENTRY, NO_ENTRY, false};
}

static void resolve_target(Target *target) {
    target->indexed = has_catalog();
    int how = target->is_a_followed_link ? FOLLOW : 0;
    if (!resolve(target->directory, target->given, how, target->path, &target->found)) leave_unresolved(target, "");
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

/* Fills in `parent_inode`, and returns the last name that the kernel will look for there, in `buffer`. */
static const char *find_parent(Target *target, char *buffer) {
    if (!buffer || !*target->given || strlen(target->given) >= PATH_SIZE) return NULL;
    strcpy(buffer, target->given);
    if (target->is_a_followed_link) follow_last_name(target->directory, buffer);
    for (char *end = strchr(buffer, '\0'); end > buffer + 1 && end[-1] == '/';) *--end = '\0';
    char *name = (char *)last_name(buffer), first = *name;
    if (!strcmp(name, ".") || !strcmp(name, "..")) return NULL;
    struct stat status;
    *name = '\0';
    if (raw_stat(target->directory, buffer, &status, AT_EMPTY_PATH) == 0) target->parent_inode = inode_of(&status);
    *name = first;
    return name;
}

/* Hashes of directories, each by its inode and its spelling, whose paths have been found to lie outside the catalog.
 * They spare most writes the reading of links. The catalog only ever loses names, so they stay true. */
#define ELSEWHERE 256
static uint64_t elsewhere[ELSEWHERE];

void find_in_catalog(Target *target) {
    BUFFER(buffer);
    const char *name = find_parent(target, buffer);
    uint64_t hash =
        name ? hash_name(mix(mix(1, target->parent_inode.device), target->parent_inode.ino), buffer, name - buffer) : 0;
    bool has_hash = target->parent_inode.ino && has_catalog() && !shared.session->inodes_differ;
    if (has_hash && LOAD(elsewhere[hash % ELSEWHERE]) == hash) {
        target->indexed = true;
        return leave_unresolved(target, name);
    }
    resolve_target(target);
    if (!target->indexed && root_of(target->path)) {
        await_catalog(ROOT_REAL); /* as a read would */
        resolve_target(target);
    }
    if (name && strcmp(name, last_name(target->path))) return leave_unresolved(target, name);
    if (has_hash && target->found.parent == NO_ENTRY) STORE(elsewhere[hash % ELSEWHERE], hash);
}
