/* The shim lives in other people's processes. Invariants that an edit must keep:
 * - A descriptor that the program holds is the source's own, or a complete copy. (virtual/ has the one
 *   exception.) Whatever is in doubt goes to the source.
 * - Outside stdio and listings it allocates nothing and takes no lock, and it keeps no descriptor between
 *   calls. So it needs no care at fork or vfork, or in a signal handler.
 * - Its own I/O goes straight to the kernel, never through a hook.
 * - What a hook calls keeps errno, by KEEP_ERRNO, unless it says otherwise.
 * - A file calls only those that come before it here. The files that only define hooks come last. */
#pragma once
#include <errno.h>
#include <fcntl.h>
#include <kernel.h>
#include <unistd.h>

#include "catalog.h"
#include "hooks.h"

_Static_assert(sizeof(long) == 8, "the hooks take each 64-bit form to be the same as the plain one");

#define ON_EXIT(function) __attribute__((cleanup(function)))
static inline void restore_errno(const int *saved) { errno = *saved; }
#define KEEP_ERRNO const int saved_errno ON_EXIT(restore_errno) = errno

static inline int raw_open(const char *path, int flags) { return syscall(SYS_openat, AT_FDCWD, path, flags, 0600); }
static inline int raw_fstat(int fd, struct stat *status) { return syscall(SYS_fstat, fd, status); }
static inline void raw_close(int fd) { syscall(SYS_close, fd); }
static inline int raw_stat(int directory, const char *path, struct stat *status, int flags) {
    return syscall(SYS_newfstatat, directory, path, status, flags);
}

static inline const char *last_name(const char *path) { return strrchr(path, '/') ? strrchr(path, '/') + 1 : path; }

/* ---- buffers.c ---- */

/* A path buffer that is not on the stack, which may be a signal handler's. It can be NULL. */
char *take_buffer(void);
void return_buffer(char *const *buffer);
#define BUFFER(name) char *const name ON_EXIT(return_buffer) = take_buffer()

/* Writes "/proc/self/fd/N". */
#define FD_PATH_SIZE 32
const char *spell_descriptor(char *buffer, int fd);
bool names_a_descriptor(const char *path); /* or anything else in /proc */

/* ---- signs.c: times, left beside a session that need not exist. Each gives 0 for none. Neither keeps errno. ---- */

int64_t time_of_sign(const char *session, const char *name);
int64_t leave_sign(const char *session, const char *name); /* the first to be left stays */

static inline int64_t leading_number(const char *text) {
    uint64_t number = 0;
    while (*text >= '0' && *text <= '9') number = 10 * number + (*text++ - '0');
    return number;
}

/* ---- session.c: what this node's agent shares with us ---- */

extern View shared; /* all but `session` is valid only once has_catalog() has said so */
extern uid_t cache_owner;

bool has_session(void);
const char *awaited_session(bool looks_now); /* the lines of MILKWEED_AWAITED, while one may yet come; or NULL */
const char *awaited_listener(void);          /* the same, also if the session has ended before the job */
bool has_catalog(void);
bool is_serving(void);
void await_catalog(int root);
bool await_warmth(void); /* true if there is no catalog yet, but copies to be had without one */
void await_catalog_for_a_copy(void);
int root_of(const char *path); /* a Root, or 0 */
int open_in_session(const char *name, int flags);
const char *session_directory(void);
const char *door_to_tier(void);   /* see run/tier_door.py; empty if there is none */
bool have_session_restored(void); /* after ENOENT: whether to try again. Keeps errno. */
void pause_ms(int64_t milliseconds);
void count_read(int origin, uint64_t bytes);
#define UNSIZED UINT64_MAX
void count_bypass(int reason, const char *path, uint64_t most_bytes); /* that may now leave the source */
int bypass_for(const Reply *refusal);
void count_source_file(int reason, const char *path, uint64_t size); /* all of which is taken to */
void count_source_range(int reason, uint64_t bytes);
bool is_first_sight(uint64_t hash); /* on this node, whose processes share their pages */
bool has_been_sighted(uint64_t hash);
void notice_unseen(int way, const char *example);
void tell_tracer(int origin);

/* Whether the kernel can open the entry without us. If not, virtual/ says what happens instead. */
static inline bool has_fallback(uint32_t id) {
    const Entry *entry = &shared.entries[id];
    return (entry->flags & FLAG_LISTED ? &shared.entries[entry->link] : entry)->device != VIRTUAL_DEVICE;
}

/* False while there is no session to say so. */
static inline bool all_have_fallbacks(void) {
    const Session *session = LOAD(shared.session);
    return session && !session->has_virtual_datasets;
}

/* Of a file's hard links, one has the pieces. */
static inline uint32_t owner_of(uint32_t id) {
    return shared.entries[id].flags & FLAG_ALIAS ? shared.entries[id].link : id;
}

static inline bool is_as_catalogued(uint32_t id) {
    return (!LOAD(shared.marks[id]) && !LOAD(shared.marks[owner_of(id)])) || !has_fallback(id);
}

/* The agent keeps these files' access times recent, and a kept catalog comes with what the last job used. */
static inline void note_use(uint32_t id, int use) {
    if (!(LOAD(shared.uses[id]) & use)) __atomic_fetch_or(&shared.uses[id], use, __ATOMIC_RELAXED);
}

/* How long a process goes on believing what it has learnt of its mounts and its rights, unless it sees a call
 * that changes them. */
#define RECHECK_MS 1000

/* ---- arrival.c: calls that come before their session. None of these keeps errno. ---- */

const char *next_awaited_root(const char *line); /* after the first line, or after another root; NULL at the end */
bool await_session_to_read(const char *lines, const char *path);
void await_session_to_change(const char *lines);

static inline bool lies_within(const char *path, const char *root) {
    size_t length = strlen(root);
    return !strncmp(path, root, length) && (path[length] == '/' || !path[length]);
}

/* ---- mounts.c: entries that a path no longer leads to, in this process ---- */

extern uint32_t covered_count __attribute__((visibility("hidden")));

bool check_mounts(void); /* false if they cannot be known just now; does not keep errno */
bool is_among_the_covered(uint32_t id);
void after_own_mounts_may_have_changed(void);
void after_mounting(void);

/* What lies below a covered entry is covered too, but this does not say so. */
static inline bool is_covered(uint32_t id) { return LOAD(covered_count) && is_among_the_covered(id); }

/* ---- rights.c: whether the source would let this thread in. None of these keeps errno. ---- */

/* A hash of all that the source judges a thread by, with two flags in its lowest bits. */
typedef uint64_t Rights;
enum { OF_ANOTHER_USER = 1, REAL_IDS_DIFFER = 2 };

Rights own_rights(void);
bool is_allowed(Rights rights, uint32_t id, int wanted); /* R_OK, or X_OK to search a directory */
void after_rights_changed(bool for_files_only);

/* ---- agent.c ---- */

/* Returns the descriptor that came with the reply, or -1. Neither of these keeps errno. */
int ask_agent(Request request, Reply *reply, int cloexec);
int tell_agent(const Note *note, const char *path);     /* a Status */
int ask_for_checkpoint(const char *path, Reply *reply); /* the same */

/* ---- fences.c ---- */

bool hold_everyone_back(void);
bool fence_everyone(const char *path);

/* ---- paths.c: from a path to an entry ---- */

typedef struct {
    uint32_t entry, parent; /* either can be NO_ENTRY */
    bool through_a_link;    /* one that the catalog does not have */
} Resolved;

#define MAX_LINKS 40 /* the kernel's limit */

enum { FOLLOW = 1, TO_OPEN = 2, IF_ALLOWED = 4, TO_LIST = 8, OR_ABSENT = 16 }; /* bits of `how` */

bool resolve(int directory, const char *path, int how, char *resolved_path, Resolved *result);

/* Under TO_OPEN, look_up gives these for files that may be checkpoints, and leaves it to its caller to count them. */
#define LARGE_AND_UNLISTED (NO_ENTRY - 5)
#define LARGE_AND_REPLACED (NO_ENTRY - 6)

#define ABSENT (NO_ENTRY - 7) /* under OR_ABSENT: the source would surely say ENOENT */

bool is_in_a_bytecode_cache(const char *path);
bool spell_absolute(int directory, const char *path, char *absolute);
uint32_t look_up(int directory, const char *path, int how);
bool is_spelled_in_a_dataset(int directory, const char *path);

/* ---- copies.c: from a piece to its copy, and from a copy back to its source ---- */

/* With or without the right to read, which a stand-in lacks. */
static inline bool is_a_copys(mode_t mode) { return (mode | S_IRUSR) == COPY_MODE; }

int open_in_tier(int tier, CopyName name, int flags, struct stat *status);
int open_ready_copy(uint32_t piece, int flags);
uint32_t entry_of_copy(mode_t mode, int64_t mtime_s, int64_t mtime_ns);
const char *source_of_descriptor(int fd, char *buffer);
const char *source_behind(int directory, const char *path, char *buffer);
int open_source_of(int fd);
bool device_of_source(int fd, uint64_t *device); /* false unless the descriptor is a copy's */

#define LONGEST_EARLY_PATH 512
void remember_early_copy(uint64_t hash, uint64_t copy_ino, const struct stat *source, const char *path);
bool recall_early_copy(const struct stat *copy, struct stat *source, char *path); /* which may be NULL */

void put_in_place_of(int fd, int other);

/* ---- reach.c: `device` is that of a copy's source ---- */

typedef ssize_t RangeCopier(int, off_t *, int, off_t *, size_t, unsigned);
typedef enum { WITHIN_REACH, OUT_OF_REACH, ASK_THE_SOURCE } Reach;

bool source_can_copy_to(RangeCopier *copy, int fd, uint64_t device, int to);
Reach reach_of_clone(uint64_t device, int to);

/* ---- direct.c: O_DIRECT and GPUDirect Storage. For a descriptor that is no copy's, these change nothing. ---- */

typedef int Controller(int, int, ...);

extern bool uses_gpudirect __attribute__((visibility("hidden")));

bool make_direct(int fd);                                      /* false if the source would refuse */
int set_status_flags(Controller *control, int fd, long flags); /* as F_SETFL, errno included */
int shown_status_flags(int fd, int flags);                     /* given those from F_GETFL */
int notice_gpudirect(int fd, const char *path);                /* after an open; returns `fd` */
void show_own_inode_to_gpudirect(int fd, struct stat *status);

/* ---- early.c: copies that are opened before there is a catalog ---- */

int open_early_copy(int directory, const char *path, int flags); /* or -1; does not keep errno */

/* ---- own_maps.c ---- */

int open_own_maps(const char *path, int flags); /* or -1, as for any other path; does not keep errno */

/* ---- virtual/errors.c: see virtual/virtual.h ---- */

/* ---- streams.c: descriptors whose reads we serve ---- */

#define MAX_FD 65536

/* Only a hint: the number may have been closed and reused, so each use checks the descriptor. */
typedef struct {
    uint32_t entry; /* 0, the root, for none; NO_ENTRY for a checkpoint */
    Run run;
    uint64_t ino, end_of_last_read;
    uint8_t tier;           /* of a checkpoint's copy */
    bool counted_whole;     /* a whole copy of it has been counted as read */
    bool gave_up_on_a_copy; /* so what needs a whole copy goes to the source */
} Stream;

extern Stream streams[MAX_FD] __attribute__((visibility("hidden")));

static inline bool may_be_streamed(int fd) { return (unsigned)fd < MAX_FD && streams[fd].entry; }

static inline bool is_a_checkpoint(int fd) { return may_be_streamed(fd) && streams[fd].entry == NO_ENTRY; }

enum { NO_COPY = -1, FAILED = -2 };

bool check_source(int fd, uint32_t id, struct stat *status);
void start_streaming(int fd, uint32_t id);
void extend_run(Stream *stream, uint64_t offset, uint64_t size);
Stream *stream_of(int fd); /* checked, or NULL; does not keep errno */
bool is_left_to_the_source(int fd, int *reason);
int open_whole_copy(int fd);
int open_copy_to_map(int fd, int *token); /* with NO_COPY, *token may be a descriptor: see STATUS_COMING */
void want_whole_copy_later(int fd);
void notice_asynchronous_reads(void); /* this process can make them, so its streams may not be served */

/* ---- checkpoints.c: large files that the job has written. Neither keeps errno. ---- */

void start_reading_checkpoint(int fd, int reason); /* or counts it as a Bypass */
int open_checkpoint(int fd, uint64_t *size);       /* its copy, or NO_COPY */

/* ---- moving.c: puts copies in the place of mapped sources ---- */

/* Around any call that unmaps, moves or protects memory. */
void begin_remapping(void);
void end_remapping(void);

typedef struct {
    uint32_t entry;
    uint64_t device, ino;
    bool is_left; /* set if it is still mapped from the source, for now */
} Move;

#define MOST_MOVES 256
bool begin_moving(void); /* false if now is no time for it. Then, with all signals blocked: */
void move_mappings(Move *moves, int count);
void end_moving(void);

/* ---- mappings.c: huge files that are mapped from the source, while their copies are made. All keep errno. ---- */

extern int followed_mappings __attribute__((visibility("hidden")));

void follow_mapping(void *start, size_t size, int fd, int token); /* closes the token */
bool stop_following(void *start);                                 /* returns whether it was followed */
void after_unmapping(void *start, size_t size);
void after_remapping(void *start, size_t size, void *new_start, size_t new_size);
void look_for_ready_copies(void);

static inline void attend_to_mappings(void) {
    if (LOAD(followed_mappings)) look_for_ready_copies();
}

/* ---- virtual/stand_ins.c: see virtual/virtual.h ---- */

/* ---- targets.c: what a call is about to change. None of these keeps errno. ---- */

typedef struct {
    int directory;
    const char *given;
    bool is_a_followed_link, exists, indexed; /* the last: whether `found` comes from the catalog */
    struct stat status;                       /* if it exists */
    char *path;                               /* as a Note has it */
    Resolved found;
    Inode parent_inode; /* the directory that has its last name */
} Target;

bool is_in_an_awaited_root(const char *lines, int directory, const char *path, int how);
void look_at(Target *target, int how); /* given `directory` and `given`: one stat */
void find_in_catalog(Target *target);  /* after that, given a buffer as `path` */

static inline Inode inode_of(const struct stat *status) {
    return (Inode){status->st_dev, status->st_ino, as_ns(status->st_ctim)};
}

/* ---- changes.c: each returns once no node can serve the old state; or false, with errno set ---- */

/* If *path is a link to a copy's descriptor, it is pointed at the source's path, in `buffer`. */
bool before_open_to_write(int directory, const char **path, int flags, char *buffer);
bool before_losing(int change, int directory, const char *path);
bool before_rename(int from_at, const char *from, int to_at, const char *to, unsigned flags);
bool before_create(int directory, const char *path);
bool before_change(int change, int directory, const char *path, int how);

static inline bool opens_to_write(int flags) {
    return !(flags & O_PATH) && (flags & O_TMPFILE) != O_TMPFILE && flags & (O_ACCMODE | O_CREAT | O_TRUNC);
}

/* ---- open.c: how an open to read is answered ---- */

typedef struct {
    enum {
        USE_SOURCE,
        CHECK_SOURCE,  /* use it, after comparing it with the entry */
        STREAM_SOURCE, /* open it, and serve its reads */
        CHECKPOINT,    /* open it, and ask for a copy; `entry` is the Bypass if there is none */
        ANSWERED,      /* by `fd`, which is -1, with errno set, if there is no source to try */
    } way;
    int fd;
    uint32_t entry;
} Opening;

Opening open_cached(int directory, const char *path, int flags);
void after_opening_source(int fd, Opening opening);

/* ---- stat.c ---- */

int statx_without_libc(int directory, const char *path, int flags, unsigned mask, void *out);

/* ---- attributes.c: the Change that a call on an attribute amounts to ---- */

int change_for_mode(mode_t mode, int directory, const char *path);
int change_for_owner(uid_t user, gid_t group, int directory, const char *path);
int change_for_key(const char *key, int directory, const char *path);

/* ---- libraries.c ---- */

void count_libraries(void);

/* ---- programs.c ---- */

typedef char *const *Words;

typedef struct {
    int at;
    const char *path; /* empty for `at` itself */
    bool is_searched; /* for in PATH, unless it has a slash */
} Program;

void before_running(Program program, int working_directory, Words words, Words environment);
