/* This part finds the session, and talks to the agent. */
#pragma once
#include "base.h"

/* ---- markers.c: times, left beside a session that need not exist. Each gives 0 for none. Neither keeps errno. ---- */

int64_t time_of_marker(const char *session, const char *name);
int64_t leave_marker(const char *session, const char *name); /* the first to be left stays */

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
const char *awaited_session(bool looks_now); /* Gives MILKWEED_AWAITED if one may yet come, or NULL. */
const char *awaited_listener(void);          /* Gives it also if the session ended before the job. */
bool has_catalog(void);
bool is_serving(void); /* the agent is there to be asked */
bool has_lease(void);  /* no node can have changed a dataset without this one hearing of it */
void await_agent(int root);
int root_of(const char *path);              /* a Root, or 0 */
bool is_on_a_local_mount(const char *path); /* The mount lies inside a root. */
int open_in_session(const char *name, int flags);
const char *session_directory(void);
const char *door_to_tier(void);   /* see run/tier_door.py; empty if there is none */
bool have_session_restored(void); /* Says whether to try again after ENOENT. Keeps errno. */
void pause_ms(int64_t milliseconds);
void count_read(int origin, uint64_t bytes);
void count_open(uint32_t id, int origin); /* The program has got a copy. */
void count_as_surely_read(uint32_t id, uint64_t bytes);
bool names_a_lock(const char *path);
#define UNSIZED UINT64_MAX
void count_bypass(int reason, const char *path, uint64_t most_bytes); /* That much may be read. */
int bypass_for(const Reply *refusal);
void count_source_file(int reason, const char *path, uint64_t size);
void count_source_range(int reason, uint64_t bytes);
bool is_first_on_node(uint64_t hash); /* A node's processes share pages, so a file counts once. */
bool was_noted_on_node(uint64_t hash);
void notice_unseen(int way, const char *example);
void tell_tracer(int origin);

/* Returns whether the kernel can open the entry without us. If not, virtual/ says what happens instead. */
static inline bool has_fallback(uint32_t id) {
    const Entry *entry = &shared.entries[id];
    if (is_known_as(entry, S_IFDIR)) return !(LOAD(directory_of(&shared, id)->traits) & TRAIT_VIRTUAL);
    return entry->device != VIRTUAL_DEVICE;
}

/* Returns whether the job has no virtual dataset; but false while there is no session to say so. */
static inline bool all_have_fallbacks(void) {
    const Session *session = LOAD(shared.session);
    return session && !session->setup.has_virtual_datasets;
}

static inline uint32_t owner_of(uint32_t id) { return owner_in(&shared, id); }

/* Notes a use, by which the agent keeps access times recent, and remembers code for the next job. */
static inline void note_use(uint32_t id, int use) {
    if (!(LOAD(shared.uses[id]) & use)) __atomic_fetch_or(&shared.uses[id], use, __ATOMIC_RELAXED);
}

/* How long a process goes on believing what it has learnt of its mounts and its rights, unless it sees a call
 * that changes them. */
#define RECHECK_MS 1000

/* ---- arrival.c: calls that come before their session. None of these keeps errno. ---- */

const char *next_awaited_root(const char *line); /* Returns the next line, or NULL at the end. */
bool await_session_to_read(const char *lines, const char *path);
void await_session_to_change(const char *lines);

static inline bool lies_within(const char *path, const char *root) {
    size_t length = strlen(root);
    return !strncmp(path, root, length) && (path[length] == '/' || !path[length]);
}

/* ---- agent.c ---- */

/* Returns the descriptor that came with the reply, or -1. Neither of these keeps errno. */
int ask_agent(Request request, Reply *reply, int cloexec);
int tell_agent(int op, const void *fields, size_t size, const char *path); /* a Status; the path may be NULL */

/* Returns the entry of a path's hash, or NO_ENTRY. This process may have no catalog yet. */
static inline uint32_t find_by_hash(uint64_t hash) { return has_catalog() ? find_tag(&shared, hash) : NO_ENTRY; }
