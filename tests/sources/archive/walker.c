/* Prints what each of libc's ways to walk a tree finds below the working directory's argv[1]. */
#define _GNU_SOURCE
#include <fts.h>
#include <ftw.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static int flags;

static int visit(const char *path, const struct stat *status, int kind, struct FTW *place) {
    const char *name = path + place->base;
    int is_here = flags & FTW_CHDIR && kind == FTW_F && access(name, R_OK) == 0;
    printf("nftw %d: %s %s %d %d %ld %d\n", flags, path, name, kind, place->level, kind == FTW_F ? status->st_size : 0,
           is_here);
    return flags & FTW_ACTIONRETVAL && !strcmp(name, "skipped") ? FTW_SKIP_SUBTREE : 0;
}

static int visit_simply(const char *path, const struct stat *status, int kind) {
    return (void)status, printf("ftw: %s %d\n", path, kind) < 0;
}

static int by_name(const FTSENT **one, const FTSENT **other) { return strcmp((*one)->fts_name, (*other)->fts_name); }

static int walk_by_fts(char **roots, int options) {
    FTS *fts = fts_open(roots, options, by_name);
    int step = 0;
    for (FTSENT *entry; fts && (entry = fts_read(fts));) {
        printf("fts %d, step %03d: %s %s %d %d", options, step++, entry->fts_path, entry->fts_name, entry->fts_info,
               entry->fts_level);
        if (entry->fts_info == FTS_F) printf(" %d", access(entry->fts_accpath, R_OK));
        if (entry->fts_info == FTS_D && !strcmp(entry->fts_name, "skipped")) fts_set(fts, entry, FTS_SKIP);
        if (entry->fts_info == FTS_SL && !strcmp(entry->fts_name, "link")) fts_set(fts, entry, FTS_FOLLOW);
        if (entry->fts_info == FTS_D && !strcmp(entry->fts_name, "a"))
            for (FTSENT *child = fts_children(fts, 0); child; child = child->fts_link) printf(" %s", child->fts_name);
        puts("");
    }
    return !fts || fts_close(fts);
}

int main(int count, char **words) {
    const int ways[] = {0, FTW_PHYS, FTW_PHYS | FTW_DEPTH | FTW_MOUNT, FTW_PHYS | FTW_CHDIR, FTW_ACTIONRETVAL};
    for (int i = 0; i < 5; i++)
        if (count < 2 || nftw(words[1], visit, 9, flags = ways[i])) return 1;
    return ftw(words[1], visit_simply, 9) || walk_by_fts(words + 1, FTS_PHYSICAL) ||
           walk_by_fts(words + 1, FTS_LOGICAL | FTS_SEEDOT) || walk_by_fts(words + 1, FTS_PHYSICAL | FTS_NOSTAT);
}
