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

#include "doubt.h"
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

extern View *widest_view __attribute__((visibility("hidden")));
extern uid_t cache_owner;

/* All but `session` is valid only once has_catalog() has said so. A search can widen the view, so use its result in a
 * statement of its own. */
#define shared (*LOAD(widest_view))

bool has_session(void);
const char *awaited_session(bool looks_now); /* the lines of MILKWEED_AWAITED, while one may yet come; or NULL */
const char *awaited_listener(void);          /* the same, also if the session has ended before the job */
bool has_catalog(void);
bool is_serving(void); /* the agent is there to be asked */
bool has_lease(void);  /* no node can have changed a dataset without this one hearing of it */
void await_agent(int root);
int root_of(const char *path);              /* a Root, or 0 */
bool is_on_a_local_mount(const char *path); /* that lies inside a root */
int open_in_session(const char *name, int flags);
const char *session_directory(void);
const char *door_to_tier(void);   /* see run/tier_door.py; empty if there is none */
bool have_session_restored(void); /* after ENOENT: whether to try again. Keeps errno. */
void pause_ms(int64_t milliseconds);
void count_read(int origin, uint64_t bytes);
void count_open(uint32_t id, int origin); /* that gets a copy */
void count_as_surely_read(uint32_t id, uint64_t bytes);
bool names_a_lock(const char *path);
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
    if (is_known_as(entry, S_IFDIR)) return !(LOAD(directory_of(&shared, id)->traits) & TRAIT_VIRTUAL);
    return entry->device != VIRTUAL_DEVICE;
}

/* False while there is no session to say so. */
static inline bool all_have_fallbacks(void) {
    const Session *session = LOAD(shared.session);
    return session && !session->has_virtual_datasets;
}

static inline uint32_t owner_of(uint32_t id) { return owner_in(&shared, id); }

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

typedef enum { UNKNOWN_MOUNTS, SAME_MOUNTS, OTHER_MOUNTS } Mounts; /* than the agent's, on the way to an entry */

Mounts check_mounts(void);    /* does not keep errno */
bool is_covered(uint32_t id); /* after OTHER_MOUNTS; does not keep errno */
void after_own_mounts_may_have_changed(void);
void after_mounting(void);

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
int tell_agent(int op, const void *fields, size_t size, const char *path); /* a Status; the path may be NULL */

/* ---- doubts.c: raising them, here and on the job's other nodes. None of these keeps errno. ---- */

#define MOST_DOUBTS (2 * MOST_NAMES + 8)

typedef struct {
    int count;
    Doubt each[MOST_DOUBTS];
} Doubts;

void add_doubt(Doubts *doubts, uint64_t hash, int scope);
void raise_doubts(const Doubt *doubts, int count); /* returns once no node believes what they cover */
void raise_doubt_about(uint32_t id, int scope);
bool was_dealt_with(const Sighting *sighting); /* on this node; if not, call the next once it is dealt with */
void note_presence(uint64_t hash, bool is_there);
bool was_there(uint64_t hash); /* when it was last seen or changed here, though the catalog may lack it */
void note_as_dealt_with(const Sighting *sighting);

/* ---- trust.c: which entries need not be checked against the source. None of these keeps errno. ---- */

bool may_pass(uint32_t id); /* a directory or a link, on the way to another entry */
bool is_trusted(uint32_t id);
bool is_in_doubt(uint32_t id); /* as opposed to merely not bulk */
bool is_in_bulk(uint32_t id);
bool is_listing_trusted(uint32_t id);
void count_hit(uint32_t id);   /* an answer that no call has checked */
void count_check(uint32_t id); /* the source has just agreed with the entry */
bool matches_source(uint32_t id, const struct stat *status);

/* ---- paths.c: from a path to an entry ---- */

typedef struct {
    uint32_t entry, parent; /* by the path alone, so they may be out of date; either can be NO_ENTRY */
    bool through_a_link;    /* one that the catalog does not have */
} Resolved;

#define MAX_LINKS 40 /* the kernel's limit */

enum { FOLLOW = 1, TO_OPEN = 2, IF_ALLOWED = 4, EXACTLY = 8, OR_ABSENT = 16 }; /* bits of `how` */

bool resolve(int directory, const char *path, int how, char *resolved_path, Resolved *result);

typedef struct {
    enum {
        OUTSIDE,
        NEARBY,   /* in a directory above a dataset, where it may be a flag */
        LEFT_OUT, /* by the filters */
        COVERED,  /* by a mount that the agent lacks */
        CHECKED,  /* the source must be asked; `entry` is what it may turn out to be */
        TRUSTED,
        ABSENT, /* under OR_ABSENT: the source would surely say ENOENT */
    } standing;
    uint32_t entry, parent; /* either can be NO_ENTRY */
    uint32_t link;          /* the last on the way, or 0 */
    uint64_t hash;          /* of the real path, if there is a `parent` */
} Found;

Found look_up(int directory, const char *path, int how); /* does not keep errno */
bool is_in_a_bytecode_cache(const char *path);
bool spell_absolute(int directory, const char *path, char *absolute);
bool spell_real_path(int fd, char *buffer);
bool is_spelled_in_a_dataset(int directory, const char *path);

/* ---- copies.c: from a piece to its copy, and from a copy back to its source ---- */

/* With or without the right to read, which a stand-in lacks. */
static inline bool is_a_copys(mode_t mode) { return ((mode & ~OPEN_TO_ALL) | S_IRUSR) == COPY_MODE; }

int open_ready_copy(uint32_t piece, int flags);
int open_shown_in_window(uint32_t piece);
uint32_t entry_of_copy(mode_t mode, int64_t mtime_s, int64_t mtime_ns); /* its name's newest */
uint32_t version_of_copy(int fd, const struct stat *status);            /* the very entry; keeps errno */
bool stat_source(uint32_t id, struct stat *status); /* false unless its path still leads to that inode */
int open_same_source(uint32_t id, int flags);       /* -1 in that case; neither keeps errno */
const char *source_of_descriptor(int fd, char *buffer);
const char *source_behind(int directory, const char *path, char *buffer);
int open_source_of(int fd);
bool device_of_source(int fd, uint64_t *device); /* false unless the descriptor is a copy's */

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

/* ---- sightings.c: what the source's answers say of changes from outside. None of these keeps errno. ---- */

bool compare_answer(const Found *found, const struct stat *status); /* NULL for ENOENT. True if it is the entry. */
void see_name(uint32_t directory, uint64_t hash, int64_t ctime);    /* one that is newer than the listings */
void see_if_late(uint32_t id);

/* ---- checked.c: from the source's answer to an entry. None of these keeps errno. ---- */

#define NOT_OURS_TO_COUNT (-1) /* in place of a Bypass */

bool await_listing(int directory, const char *path, int need); /* returns whether one may have come */
uint32_t entry_of_source(int fd, const struct stat *status, Found found, int directory, const char *path, int *reason);

/* ---- own_maps.c ---- */

int open_own_maps(const char *path, int flags); /* or -1, as for any other path; does not keep errno */

/* ---- virtual/errors.c: see virtual/virtual.h ---- */

/* ---- streams.c: descriptors whose reads we serve ---- */

#define MAX_FD 65536

/* When a descriptor or a mapping was last compared with its source. */
typedef struct {
    uint32_t doubt_count;
    bool looks_always; /* its file has a doubt of its own, so somebody may be writing it */
    int64_t at;
} Watch;

Watch start_watching(uint32_t id);

static inline bool is_due_a_look(const Watch *watch) {
    return watch->looks_always || watch->doubt_count != LOAD(shared.session->trust.doubt_count) ||
           now_ms() - watch->at >= RECHECK_MS;
}

/* Only a hint: the number may have been closed and reused, so each use checks the descriptor. */
typedef struct {
    uint32_t entry; /* 0, the root, for none */
    Run run;
    uint64_t ino, end_of_last_read;
    int64_t asked_at;
    Watch watch;
    bool counted_whole;     /* a whole copy of it has been counted as read */
    bool gave_up_on_a_copy; /* so what needs a whole copy goes to the source */
} Stream;

extern Stream streams[MAX_FD] __attribute__((visibility("hidden")));

static inline bool may_be_streamed(int fd) { return (unsigned)fd < MAX_FD && streams[fd].entry; }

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

/* ---- locked.c: the files that this process has taken POSIX locks on ---- */

void note_as_locked(uint64_t key); /* an inode's hash, or that of its directory's path */
bool was_locked(uint64_t key);

/* ---- held_memory.c: copies in memory that programs hold. A `take` is false if the source must do instead. ---- */

bool is_in_memory(int fd);
bool take_memory_to_map(uint32_t id);
bool take_memory_to_hold(int fd, uint32_t id);
void count_as_lacking_memory(uint32_t id);
void refund_memory(int fd);            /* the number has come again, so its last copy has been closed */
bool keep_charge(int fd, uint32_t id); /* its copy may outlive it. Returns whether that has been charged. */

/* ---- held.c: descriptors of copies, which follow their sources. All keep errno. ---- */

/* Only a hint, as a Stream is. */
typedef struct {
    uint32_t entry;      /* 0 for none */
    bool is_shared;      /* another descriptor may have the same offset */
    bool is_by_own_name; /* the program has opened the copy itself, and `entry` is 0 */
    uint8_t reads;
    uint16_t twin; /* its latest duplicate */
    uint64_t copy_ino;
    Watch watch;
} Held;

extern Held held[MAX_FD] __attribute__((visibility("hidden")));

static inline bool may_be_held(int fd) { return (unsigned)fd < MAX_FD && held[fd].entry; }

void hold(int fd, uint32_t id);
void note_if_a_copys_own_name(int fd, const char *path);
void give_back_sources_of(const struct stat *file);
void give_back_source_with_twin(int fd);
void count_held_read(int fd, uint64_t bytes);
uint32_t entry_held_by(int fd, const struct stat *copy);        /* or NO_ENTRY */
int follow_source(int fd, bool is_at_end);                      /* see there */
void catch_up_with_source(int fd);                              /* for calls that can only read `fd` itself */
bool describe_source(int fd, uint32_t id, struct stat *status); /* false if the entry's attributes are to stand */
bool give_back_source(int fd);                                  /* false if it is no copy, or its source has gone */

/* ---- moving.c: puts a copy in the place of a mapped source, or the other way round ---- */

/* Around any call that unmaps, moves or protects memory. */
void begin_remapping(void);
void end_remapping(void);

typedef struct {
    uint32_t entry;
    uint64_t device, ino; /* of what is mapped */
    int fd;               /* of what takes its place */
    bool is_left;         /* set if it stays as it is, for now */
} Move;

#define MOST_MOVES 32
bool begin_moving(void); /* false if now is no time for it. Then, with all signals blocked: */
void move_mappings(Move *moves, int count);
void end_moving(void);

/* ---- mappings.c: mappings that may have to move. All keep errno. ---- */

extern int followed_mappings __attribute__((visibility("hidden")));

void follow_mapping(void *start, size_t size, int fd, int token); /* closes the token */
void follow_mapped_copy(void *start, size_t size, int copy, uint32_t id);
bool stop_following(void *start); /* returns whether it was followed */
void after_unmapping(void *start, size_t size);
void after_remapping(void *start, size_t size, void *new_start, size_t new_size);
void look_at_mappings(void);
void map_source_before_locking(uint64_t ino);

static inline void attend_to_mappings(void) {
    if (LOAD(followed_mappings)) look_at_mappings();
}

/* ---- virtual/stand_ins.c: see virtual/virtual.h ---- */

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

/* If *path is a link to a copy's descriptor, it is pointed at the source's path, in `buffer`. */
bool before_open_to_write(int directory, const char **path, int flags, char *buffer);
bool before_losing(int change, int directory, const char *path);
bool before_rename(int from_at, const char *from, int to_at, const char *to, unsigned flags);
bool before_create(int directory, const char *path);
void doubt_names_of(Doubts *doubts, const struct stat *status, int scope); /* all that lead to that inode */
bool before_change(int change, int directory, const char *path, int how);

static inline bool opens_to_write(int flags) {
    return !(flags & O_PATH) && (flags & O_TMPFILE) != O_TMPFILE && flags & (O_ACCMODE | O_CREAT | O_TRUNC);
}

/* ---- open.c: how an open to read is answered ---- */

typedef struct {
    enum {
        USE_SOURCE,
        CHECK_SOURCE,  /* open it, and then look for a copy of what it turns out to be */
        VERIFY_SOURCE, /* use it, after comparing it with the entry */
        STREAM_SOURCE, /* open it, and serve its reads */
        ANSWERED,      /* by `fd`, which is -1, with errno set, if there is no source to try */
    } way;
    int fd;
    Found found;
} Opening;

Opening open_cached(int directory, const char *path, int flags);

/* `fd` is what the source's open gave, or -1. A copy may take its place. Returns whether it is now a stream. */
bool after_opening_source(int fd, Opening opening, int directory, const char *path, int flags);

/* ---- locks.c ---- */

void before_locking(int fd, bool is_posix);
void after_locking(int fd, bool is_exclusive);
int lock_by_fcntl(Controller *next, int fd, int command, void *argument); /* or any other command */

/* ---- stat.c ---- */

int statx_without_libc(int directory, const char *path, int flags, unsigned mask, void *out);

/* ---- attributes.c: the Change that a call on an attribute amounts to ---- */

int change_for_mode(mode_t mode, int directory, const char *path);
int change_for_owner(uid_t user, gid_t group, int directory, const char *path);
int change_for_key(const char *key, int directory, const char *path);

/* ---- libraries.c ---- */

void count_libraries(void);

/* ---- unseen.c: programs that run without us. All keep errno. ---- */

typedef char *const *Words;

void find_what_it_names(Doubts *doubts, int working_directory, Words words);
void begin_unseen_run(const Doubts *doubts, int pid);
void after_a_child_has_ended(void);

/* ---- programs.c ---- */

typedef struct {
    int at;
    const char *path; /* empty for `at` itself */
    bool is_searched; /* for in PATH, unless it has a slash */
} Program;

/* If it will run without us, `doubts` gets what it may change, for begin_unseen_run. */
void before_running(Program program, int working_directory, Words words, Words environment, Doubts *doubts);
bool before_exec(Program program, Words words, Words environment); /* false, with errno set, if it has failed */
