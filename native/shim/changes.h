/* This part does what must be done before a call changes or locks a file. */
#pragma once
#include "copies.h"
#include "lookup.h"

/* ---- targets.c: what a call is about to change. None of these keeps errno. ---- */

typedef struct {
    int directory;
    const char *given;
    bool is_a_followed_link, exists;
    struct stat status, parent_status; /* the first if it exists; the second has inode 0 if it is not known */
    char *path; /* without links; or only the last name, if it is far from the datasets or cannot be spelled */
} Target;

bool is_in_an_awaited_root(const char *lines, int directory, const char *path, int how);
void look_at(Target *target, int how);         /* given `directory` and `given`: one stat */
void find_real_path(Target *target);           /* after that, given a buffer as `path` */
bool is_near_a_dataset(const char *real_path); /* it is in one or above one, or beside a link's target */

/* ---- changes.c: each returns once no node believes the old state; or false, with errno set ---- */

enum {
    CHANGE_ALTER,     /* the content or attributes of what the name leads to */
    CHANGE_REPLACE,   /* the name appears, or comes to lead elsewhere */
    CHANGE_REMOVE,    /* the same, by a call that fails on a directory unless it is empty */
    CHANGE_OVERWRITE, /* as the last, but something else takes the name */
};

/* Announces the open. If *path is a link to a copy's descriptor, it is pointed at the source's path, in `buffer`. */
bool before_open_to_write(int directory, const char **path, int flags, char *buffer);
bool before_losing(int change, int directory, const char *path);
bool before_rename(int from_at, const char *from, int to_at, const char *to, unsigned flags);
bool before_create(int directory, const char *path);
void doubt_names_of(Doubts *doubts, const struct stat *status, int scope); /* all that lead to that inode */
bool before_change(int change, int directory, const char *path, int how);

static inline bool opens_to_write(int flags) {
    return !(flags & O_PATH) && (flags & O_TMPFILE) != O_TMPFILE && flags & (O_ACCMODE | O_CREAT | O_TRUNC);
}

/* ---- attributes.c: the Change that a call on an attribute amounts to ---- */

int change_for_mode(mode_t mode, int directory, const char *path);
int change_for_owner(uid_t user, gid_t group, int directory, const char *path);
int change_for_key(const char *key, int directory, const char *path);

/* ---- locks.c ---- */

void before_locking(int fd, bool is_posix);
void after_locking(int fd, bool is_exclusive);
int lock_by_fcntl(Controller *next, int fd, int command, void *argument); /* It passes other commands on. */
