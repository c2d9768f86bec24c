/* This part follows a path to its entry, and says whether that entry may be believed. */
#pragma once
#include "base.h"

/* ---- mounts.c: entries that a path no longer leads to, in this process ---- */

typedef enum { UNKNOWN_MOUNTS, SAME_MOUNTS, OTHER_MOUNTS } Mounts; /* They are compared with the agent's. */

Mounts check_mounts(void);           /* does not keep errno */
bool is_on_other_mount(uint32_t id); /* after OTHER_MOUNTS; does not keep errno */
void after_own_mounts_may_have_changed(void);
void after_mounting(void);

/* ---- rights.c: whether the source would let this thread in. None of these keeps errno. ---- */

/* A hash of all that the source judges a thread by, with two flags in its lowest bits. */
typedef uint64_t Rights;
enum { OF_ANOTHER_USER = 1, REAL_IDS_DIFFER = 2 };

Rights own_rights(void);
bool is_allowed(Rights rights, uint32_t id, int wanted); /* R_OK, or X_OK to search a directory */
void after_rights_changed(bool for_files_only);

/* ---- doubts.c: raising them, here and on the job's other nodes. None of these keeps errno. ---- */

#define MOST_DOUBTS (2 * MOST_NAMES + 8)

typedef struct {
    int count;
    Doubt each[MOST_DOUBTS];
} Doubts;

void add_doubt(Doubts *doubts, uint64_t hash, int scope);
void raise_doubts(const Doubt *doubts, int count); /* returns once no node believes what they cover */
void raise_doubt_about(uint32_t id, int scope);
bool was_dealt_with(const Observation *observation); /* See note_as_dealt_with. */
void note_presence(uint64_t hash, bool is_there);
bool was_there(uint64_t hash); /* Says whether the name existed when it was last seen or changed here. */
void note_as_dealt_with(const Observation *observation);

/* ---- trust.c: which entries need not be checked against the source. None of these keeps errno. ---- */

bool may_pass(uint32_t id); /* Says whether a path may go through this directory or link unchecked. */
bool is_trusted(uint32_t id);
bool is_in_doubt(uint32_t id); /* An entry that is merely not bulk is not in doubt. */
bool is_in_bulk(uint32_t id);
bool is_listing_trusted(uint32_t id);
void count_hit(uint32_t id);   /* The entry has answered a call unchecked. */
void count_check(uint32_t id); /* the source has just agreed with the entry */
bool matches_source(uint32_t id, const struct stat *status);

/* ---- paths.c: from a path to an entry ---- */

typedef struct {
    uint32_t entry, parent; /* by the path alone, so they may be out of date; either can be NO_ENTRY */
    bool through_a_link;    /* The way had a link that the catalog lacks. */
} Resolved;

#define MAX_LINKS 40 /* the kernel's limit */

enum { FOLLOW = 1, TO_OPEN = 2, IF_ALLOWED = 4, EXACTLY = 8, OR_ABSENT = 16 }; /* bits of `how` */

bool resolve(int directory, const char *path, int how, char *resolved_path, Resolved *result);

typedef struct {
    enum {
        OUTSIDE,
        NEARBY,      /* in a directory above a dataset, where it may be a flag */
        LEFT_OUT,    /* by the filters */
        OTHER_MOUNT, /* by a mount that the agent lacks */
        CHECKED,     /* the source must be asked; `entry` is what it may turn out to be */
        TRUSTED,
        ABSENT, /* under OR_ABSENT: the source would surely say ENOENT */
    } kind;
    uint32_t entry, parent; /* either can be NO_ENTRY */
    uint32_t link;          /* the last on the way, or 0 */
    uint64_t hash;          /* of the real path, if there is a `parent` */
} Found;

Found look_up(int directory, const char *path, int how); /* does not keep errno */
bool is_in_a_bytecode_cache(const char *path);
bool make_absolute(int directory, const char *path, char *absolute);
bool read_real_path(int fd, char *buffer);
bool is_literally_in_a_dataset(int directory, const char *path);

/* ---- observations.c: what the source's answers say of changes from outside. None of these keeps errno. ---- */

bool compare_answer(const Found *found, const struct stat *status); /* NULL for ENOENT. True if it is the entry. */
void see_name(uint32_t directory, uint64_t hash, int64_t ctime);    /* It is newer than the listings. */
void see_if_late(uint32_t id);

/* ---- checked.c: from the source's answer to an entry. None of these keeps errno. ---- */

#define NOT_OURS_TO_COUNT (-1) /* in place of a Bypass */

bool await_listing(int directory, const char *path, int need); /* returns whether one may have come */
uint32_t entry_of_source(int fd, const struct stat *status, Found found, int directory, const char *path, int *reason);
