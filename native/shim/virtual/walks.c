/* Preloaded only for virtual datasets, as libc.c is. libc's fts and nftw reach the kernel without passing the shim. So
 * a walk that may come to a virtual dataset is done here, with functions that do pass it. Any other is left to libc. */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fts.h>
#include <ftw.h>
#include <search.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "hooks.h"

#define OURS (1 << 30) /* among fts_options */

bool milkweed_is_near_virtual(const char *path) __attribute__((weak, visibility("default"))); /* the shim's */

static bool is_ours(const char *path, bool follows_links) {
    return milkweed_is_near_virtual && path && *path && (follows_links || milkweed_is_near_virtual(path));
}

/* Returns a new entry, which has its whole path, so that the walk never changes the working directory. */
static FTSENT *new_entry(FTSENT *parent, const char *name) {
    size_t length = strlen(name), above = parent && parent->fts_level >= FTS_ROOTLEVEL ? parent->fts_pathlen : 0;
    size_t status_at = (sizeof(FTSENT) + length + 15) & ~15;
    FTSENT *entry = calloc(1, status_at + sizeof(struct stat) + above + length + 2);
    if (!entry) return NULL;
    entry->fts_statp = (struct stat *)((char *)entry + status_at);
    char *end = entry->fts_accpath = entry->fts_path = (char *)(entry->fts_statp + 1);
    if (above) end = stpcpy(stpcpy(end, parent->fts_path), parent->fts_path[above - 1] == '/' ? "" : "/");
    entry->fts_pathlen = stpcpy(end, name) - entry->fts_path, entry->fts_namelen = length;
    entry->fts_parent = parent, entry->fts_level = parent ? parent->fts_level + 1 : FTS_ROOTPARENTLEVEL;
    entry->fts_instr = FTS_NOINSTR;
    memcpy((char *)entry + offsetof(FTSENT, fts_name), name, length);
    return entry;
}

static FTSENT *free_entry(FTSENT *entry) {
    FTSENT *next = entry->fts_link;
    return free(entry), next;
}

static void free_list(FTSENT *entry) {
    while (entry) entry = free_entry(entry);
}

static bool is_a_dot(const char *name) { return !strcmp(name, ".") || !strcmp(name, ".."); }

/* Describes an entry, and returns its fts_info. */
static int describe(const FTS *fts, FTSENT *entry, bool follows) {
    struct stat *status = entry->fts_statp;
    follows |= (fts->fts_options & FTS_LOGICAL) != 0;
    if (fstatat(fts->fts_rfd, entry->fts_path, status, follows ? 0 : AT_SYMLINK_NOFOLLOW) < 0) {
        int error = errno;
        if (follows && fstatat(fts->fts_rfd, entry->fts_path, status, AT_SYMLINK_NOFOLLOW) == 0) return FTS_SLNONE;
        return entry->fts_errno = error, FTS_NS;
    }
    if (!S_ISDIR(status->st_mode))
        return S_ISLNK(status->st_mode) ? FTS_SL : S_ISREG(status->st_mode) ? FTS_F : FTS_DEFAULT;
    entry->fts_dev = status->st_dev, entry->fts_ino = status->st_ino, entry->fts_nlink = status->st_nlink;
    if (entry->fts_level > FTS_ROOTLEVEL && is_a_dot(entry->fts_name)) return FTS_DOT;
    for (FTSENT *above = entry->fts_parent; above && above->fts_level >= FTS_ROOTLEVEL; above = above->fts_parent)
        if (above->fts_ino == entry->fts_ino && above->fts_dev == entry->fts_dev)
            return entry->fts_cycle = above, FTS_DC;
    return FTS_D;
}

static DIR *open_directory(const FTS *fts, const FTSENT *entry) {
    int fd = openat(fts->fts_rfd, entry->fts_path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    DIR *stream = fd < 0 ? NULL : fdopendir(fd);
    if (!stream && fd >= 0) close(fd);
    return stream;
}

/* Returns the directory's entries, not yet described, and closes the stream. A failure is left in its fts_errno. */
static FTSENT *list(const FTS *fts, FTSENT *directory, DIR *stream) {
    FTSENT *first = NULL, **end = &first;
    for (struct dirent *found; stream && (errno = 0, found = readdir(stream));) {
        if (is_a_dot(found->d_name) && !(fts->fts_options & FTS_SEEDOT)) continue;
        if (!(*end = new_entry(directory, found->d_name))) break;
        bool needs_no_stat = (fts->fts_options & (FTS_NOSTAT | FTS_LOGICAL)) == FTS_NOSTAT;
        if (needs_no_stat && found->d_type != DT_DIR && found->d_type != DT_UNKNOWN) (*end)->fts_info = FTS_NSOK;
        end = &(*end)->fts_link;
    }
    directory->fts_errno = errno;
    if (stream) closedir(stream);
    return directory->fts_errno ? (free_list(first), NULL) : first;
}

static FTSENT *described_and_sorted(const FTS *fts, FTSENT *first, bool follows) {
    size_t total = 0;
    for (FTSENT *entry = first; entry; entry = entry->fts_link, total++)
        entry->fts_info = entry->fts_info ?: describe(fts, entry, follows);
    FTSENT **all = fts->fts_compar && total ? malloc(total * sizeof *all) : NULL;
    if (!all) return first;
    for (size_t i = 0; first; first = first->fts_link) all[i++] = first;
    qsort(all, total, sizeof *all, fts->fts_compar);
    while (total--) all[total]->fts_link = first, first = all[total];
    return free(all), first;
}

static int close_walk(FTS *fts) {
    for (FTSENT *entry = fts->fts_cur, *parent; entry; entry = parent) parent = entry->fts_parent, free_list(entry);
    free_list(fts->fts_child), free(fts);
    return 0;
}

typedef int Compare(const void *, const void *);
typedef FTS *Opener(char *const *, int, Compare *);

static FTS *open_walk(Opener *next, char *const *paths, int options, Compare *compare) {
    char *const *path = paths;
    while (*path && !is_ours(*path, options & FTS_LOGICAL)) path++;
    if (!*path || options & ~FTS_OPTIONMASK) return next(paths, options, compare);
    FTS *fts = calloc(1, sizeof *fts);
    if (!fts) return NULL;
    *fts = (FTS){.fts_rfd = AT_FDCWD, .fts_compar = compare, .fts_options = options | FTS_NOCHDIR | OURS};
    FTSENT *top = fts->fts_cur = new_entry(NULL, ""), *start = top ? new_entry(top, "") : NULL, *last = start;
    if (start) fts->fts_cur = start, start->fts_info = FTS_INIT;
    for (path = paths; last && *path; path++) last = last->fts_link = new_entry(top, *path);
    if (!last) return close_walk(fts), NULL;
    start->fts_link = described_and_sorted(fts, start->fts_link, options & FTS_COMFOLLOW);
    return fts;
}

static FTSENT *children_of(FTS *fts) {
    FTSENT *entry = fts->fts_cur;
    errno = 0;
    if (!entry || entry->fts_info != FTS_D) return entry && entry->fts_info == FTS_INIT ? entry->fts_link : NULL;
    free_list(fts->fts_child);
    fts->fts_child = described_and_sorted(fts, list(fts, entry, open_directory(fts, entry)), false);
    return errno = entry->fts_errno, fts->fts_child;
}

static FTSENT *read_walk(FTS *fts) {
    FTSENT *entry = fts->fts_cur, *parent, *next;
    if (!entry) return errno = 0, NULL;
    int order = entry->fts_instr;
    entry->fts_instr = FTS_NOINSTR;
    bool is_a_link = entry->fts_info == FTS_SL || entry->fts_info == FTS_SLNONE;
    if (order == FTS_AGAIN || (order == FTS_FOLLOW && is_a_link))
        return entry->fts_info = describe(fts, entry, order == FTS_FOLLOW), entry;
    if (entry->fts_info == FTS_D) {
        bool is_skipped = order == FTS_SKIP || (fts->fts_options & FTS_XDEV && entry->fts_dev != fts->fts_dev);
        parent = entry, next = is_skipped ? (free_list(fts->fts_child), NULL) : fts->fts_child ?: children_of(fts);
        fts->fts_child = NULL;
    } else {
        parent = entry->fts_parent, next = free_entry(entry);
    }
    while (next && next->fts_instr == FTS_SKIP) next = free_entry(next);
    if (!next && parent->fts_level == FTS_ROOTPARENTLEVEL) return free(parent), errno = 0, fts->fts_cur = NULL;
    if (!next) return parent->fts_info = parent->fts_errno ? FTS_DNR : FTS_DP, fts->fts_cur = parent;
    if (next->fts_instr == FTS_FOLLOW) next->fts_info = describe(fts, next, true), next->fts_instr = FTS_NOINSTR;
    if (next->fts_level == FTS_ROOTLEVEL) { /* from now on, libc too gives only the last part as its name */
        const char *slash = strrchr(next->fts_path, '/');
        char *name = (char *)next + offsetof(FTSENT, fts_name);
        if (slash && strcmp(next->fts_path, "/")) next->fts_namelen = stpcpy(name, slash + 1) - name;
        fts->fts_dev = next->fts_dev;
    }
    return fts->fts_cur = next;
}

typedef int Visitor(const char *, const struct stat *, int, struct FTW *);

typedef struct {
    FTS fts;
    Visitor *visitor;
    int flags;
    bool is_ftw; /* ftw has no words for links. */
    void *seen;  /* the directories so far, if links are followed */
} Walk;

static int report(const Walk *walk, FTSENT *entry, int kind) {
    char *path = entry->fts_path, *slash = strrchr(path, '/');
    struct FTW place = {slash ? slash + 1 - path : 0, entry->fts_level};
    if (walk->flags & FTW_CHDIR) { /* libc is still inside a directory when it reports its end */
        char *directory = strndupa(path, kind == FTW_DP ? entry->fts_pathlen : place.base);
        if (fchdir(walk->fts.fts_rfd) < 0 || (*directory && chdir(directory) < 0)) return -1;
    }
    return walk->visitor(path, entry->fts_statp, kind, &place);
}

static int compare_ids(const void *one, const void *other) { return memcmp(one, other, 2 * sizeof(uint64_t)); }

static bool is_first_visit(Walk *walk, const FTSENT *entry) {
    uint64_t *id = malloc(2 * sizeof *id), **found = NULL;
    if (id) id[0] = entry->fts_dev, id[1] = entry->fts_ino, found = tsearch(id, &walk->seen, compare_ids);
    if (found && *found == id) return true;
    return free(id), !found && entry->fts_info != FTS_DC;
}

static int unless(const Walk *walk, int action, int result) {
    return walk->flags & FTW_ACTIONRETVAL && result == action ? 0 : result;
}

static int visit(Walk *walk, FTSENT *entry) {
    int info = entry->fts_info = describe(&walk->fts, entry, false), error = entry->fts_errno;
    if (info == FTS_NS && (!entry->fts_level || (error != EACCES && error != ENOENT))) return errno = error, -1;
    if (!entry->fts_level) walk->fts.fts_dev = entry->fts_statp->st_dev;
    if (info != FTS_NS && walk->flags & FTW_MOUNT && entry->fts_statp->st_dev != walk->fts.fts_dev) return 0;
    if (info == FTS_NS || (info == FTS_SLNONE && walk->is_ftw)) return report(walk, entry, FTW_NS);
    if (info != FTS_D && info != FTS_DC)
        return report(walk, entry, info == FTS_SL ? FTW_SL : info == FTS_SLNONE ? FTW_SLN : FTW_F);
    if (!(walk->flags & FTW_PHYS) && !is_first_visit(walk, entry)) return 0;
    DIR *stream = open_directory(&walk->fts, entry);
    if (!stream) return errno == EACCES ? report(walk, entry, FTW_DNR) : -1;
    int result = walk->flags & FTW_DEPTH ? 0 : report(walk, entry, FTW_D);
    if (result) return closedir(stream), result;
    for (FTSENT *child = list(&walk->fts, entry, stream); child; child = free_entry(child))
        result = result ?: unless(walk, FTW_SKIP_SUBTREE, visit(walk, child));
    if (entry->fts_errno) return errno = entry->fts_errno, -1;
    result = unless(walk, FTW_SKIP_SIBLINGS, result);
    return !result && walk->flags & FTW_DEPTH ? report(walk, entry, FTW_DP) : result;
}

static int walk_tree(const char *path, Visitor *visitor, int flags, bool is_ftw) {
    int start = flags & FTW_CHDIR ? open(".", O_PATH | O_CLOEXEC) : AT_FDCWD;
    if (start == -1) return -1;
    Walk walk = {{.fts_rfd = start, .fts_options = flags & FTW_PHYS ? 0 : FTS_LOGICAL}, visitor, flags, is_ftw, NULL};
    FTSENT *root = new_entry(NULL, path);
    while (root && root->fts_pathlen > 1 && root->fts_path[root->fts_pathlen - 1] == '/')
        root->fts_path[--root->fts_pathlen] = '\0';
    if (root) root->fts_level = FTS_ROOTLEVEL;
    int result = root ? unless(&walk, FTW_SKIP_SIBLINGS, unless(&walk, FTW_SKIP_SUBTREE, visit(&walk, root))) : -1;
    int error = errno;
    if (start >= 0 && fchdir(start) < 0) result = -1, error = errno;
    if (start >= 0) close(start);
    free(root), tdestroy(walk.seen, free);
    return errno = error, result;
}

/* libc's fts_set only marks an entry, so it serves ours too. The older version of nftw drops FTW_ACTIONRETVAL. */
#define WALK_FAMILY(suffix)                                                                                        \
    HOOK(FTS *, fts##suffix##_open, (char *const *paths, int options, Compare *compare)) {                         \
        return open_walk(NEXT(fts##suffix##_open), paths, options, compare);                                       \
    }                                                                                                              \
    HOOK(FTSENT *, fts##suffix##_read, (FTS * fts)) {                                                              \
        return fts->fts_options & OURS ? read_walk(fts) : NEXT(fts##suffix##_read)(fts);                           \
    }                                                                                                              \
    HOOK(FTSENT *, fts##suffix##_children, (FTS * fts, int options)) {                                             \
        return fts->fts_options & OURS ? children_of(fts) : NEXT(fts##suffix##_children)(fts, options);            \
    }                                                                                                              \
    HOOK(int, fts##suffix##_close, (FTS * fts)) {                                                                  \
        return fts->fts_options & OURS ? close_walk(fts) : NEXT(fts##suffix##_close)(fts);                         \
    }                                                                                                              \
    HOOK_OF_VERSION(int, nftw##suffix, "GLIBC_2.3.3", (const char *path, Visitor *visitor, int most, int flags)) { \
        if (is_ours(path, !(flags & FTW_PHYS))) return walk_tree(path, visitor, flags, false);                     \
        return NEXT(nftw##suffix)(path, visitor, most, flags);                                                     \
    }                                                                                                              \
    HOOK(int, ftw##suffix, (const char *path, Visitor *visitor, int most)) {                                       \
        return is_ours(path, true) ? walk_tree(path, visitor, 0, true) : NEXT(ftw##suffix)(path, visitor, most);   \
    }

WALK_FAMILY()
WALK_FAMILY(64)
