/* Maps the files in the node's session directory, and says whether they may be believed. */
#include <poll.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "session.h"

/* A view for each reach, by its logarithm. None is ever unmapped: another thread may be using it. */
static View views[32];
View *widest_view = views;
uid_t cache_owner;

static char directory[sizeof((struct sockaddr_un *)0)->sun_path];
static bool no_session;

/* For a session that may yet come: see arrival.c. */
#define LOOK_AGAIN_MS 100
static char awaited[ROOTS_SIZE];
static int64_t next_look;

static char door[64];

const char *session_directory(void) { return directory; }
const char *door_to_tier(void) { return door; }

/* Has `run` put the session back, since systemd may empty /dev/shm at a logout. It is called on a socket that has the
 * directory's name but is no file, and hangs up when it is done. */
bool have_session_restored(void) {
    if (errno != ENOENT) return false;
    KEEP_ERRNO;
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    size_t size = stpcpy(address.sun_path + 1, directory) - (char *)&address;
    struct pollfd call = {syscall(SYS_socket, AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0), POLLIN, 0};
    if (call.fd < 0) return false;
    bool is_heard = syscall(SYS_connect, call.fd, &address, size) == 0;
    struct timespec left = {SILENCE_MS / 1000, 0};
    while (is_heard && syscall(SYS_ppoll, &call, 1, &left, NULL, 0) < 0 && errno == EINTR) {}
    raw_close(call.fd);
    return is_heard;
}

int open_in_session(const char *name, int flags) {
    char path[sizeof directory + 16];
    strcpy(stpcpy(stpcpy(path, directory), "/"), name);
    int fd = raw_open(path, flags | O_CLOEXEC);
    return fd < 0 && have_session_restored() ? raw_open(path, flags | O_CLOEXEC) : fd;
}

/* Returns our user by the kernel's word, since fakeroot replaces libc's geteuid. */
static uid_t real_owner(void) { return syscall(SYS_geteuid); }

static void *map(const char *name, bool writable, struct stat *status) {
    int fd = open_in_session(name, writable ? O_RDWR : O_RDONLY);
    if (fd < 0) return NULL;
    long address = -1;
    if (raw_fstat(fd, status) == 0 && status->st_uid == real_owner())
        address = syscall(SYS_mmap, NULL, status->st_size, PROT_READ | (writable ? PROT_WRITE : 0), MAP_SHARED, fd, 0);
    raw_close(fd);
    return address == -1 ? NULL : (void *)address;
}

/* Maps a file. Threads and signal handlers may race to do so, and all go on with the first mapping. */
static void *map_once(void **winner, const char *name, bool writable, size_t least_size) {
    struct stat status;
    void *none = NULL, *mapping = LOAD(*winner) ? NULL : map(name, writable, &status);
    if (mapping && ((size_t)status.st_size < least_size ||
                    !__atomic_compare_exchange_n(winner, &none, mapping, false, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE)))
        syscall(SYS_munmap, mapping, status.st_size);
    return LOAD(*winner);
}

/* Copies our variables, since programs overwrite their environment. Threads may race here, but all write the same. */
static bool read_variables(void) {
    static bool is_done;
    if (LOAD(is_done)) return true;
    const char *name = getenv("MILKWEED_SESSION"), *lines = getenv("MILKWEED_AWAITED");
    if (!name || !*name || strlen(name) >= sizeof directory - sizeof "/agent") return false;
    strcpy(directory, name);
    const char *tier = getenv("MILKWEED_TIER");
    if (tier && strlen(tier) < sizeof door) strcpy(door, tier);
    if (lines && strlen(lines) < sizeof awaited - 1)
        for (size_t at = 0; lines[at]; at++) awaited[at] = lines[at] == '\n' ? '\0' : lines[at];
    STORE(is_done, true);
    return true;
}

static void look_for_session(void) {
    static void *mapping;
    KEEP_ERRNO;
    if (read_variables()) {
        Session *session = map_once(&mapping, "session", true, sizeof *session);
        if (session && session->setup.version == LAYOUT_VERSION) {
            cache_owner = real_owner();
            STORE(views->catalog, &session->catalog);
            STORE(views->session, session);
            return;
        }
        if (!session && (errno == EMFILE || errno == ENFILE || errno == ENOMEM)) return;
        if (!session && *awaited && !time_of_marker(directory, "over")) {
            STORE(next_look, now_ms() + LOOK_AGAIN_MS);
            return;
        }
    }
    no_session = true;
}

bool has_session(void) {
    if (LOAD(shared.session)) return true;
    if (no_session || !environ || (LOAD(next_look) && now_ms() < LOAD(next_look))) return false;
    look_for_session();
    return LOAD(shared.session);
}

const char *awaited_session(bool looks_now) {
    if (looks_now && !LOAD(shared.session) && !no_session) STORE(next_look, 0);
    return has_session() || no_session || !*awaited ? NULL : awaited;
}

const char *awaited_listener(void) {
    if (!LOAD(shared.session)) return awaited_session(true);
    if (!*awaited || LOAD(shared.session->status.phase) != PHASE_OVER) return NULL;
    KEEP_ERRNO;
    return time_of_marker(directory, "over") ? NULL : awaited;
}

static bool map_table(void **table, int fd, uint64_t offset, uint64_t size, bool writable) {
    if (LOAD(*table)) return true;
    void *none = NULL;
    long address = syscall(SYS_mmap, NULL, size, PROT_READ | (writable ? PROT_WRITE : 0), MAP_SHARED, fd, offset);
    if (address == -1) return false;
    if (!__atomic_compare_exchange_n(table, &none, (void *)address, false, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE))
        syscall(SYS_munmap, address, size);
    return true;
}

/* Maps the catalog's rows that are in use, and no more, since a process may have a limit on its address space. */
const View *wider_view(void) {
    KEEP_ERRNO;
    uint32_t reach = LOAD(views->catalog->reach);
    View *view = &views[__builtin_ctz(reach)];
    struct stat status;
    int fd = open_in_session("catalog", O_RDWR);
    bool is_mapped = fd >= 0 && raw_fstat(fd, &status) == 0 && status.st_uid == cache_owner;
    uint64_t offset = 0;
#define MAP_TABLE(table, items)                                                                                  \
    is_mapped =                                                                                                  \
        is_mapped && map_table((void **)&view->table, fd, offset, (uint64_t)reach * items * sizeof *view->table, \
                               offsetof(View, table) >= offsetof(View, generations) ||                           \
                                   offsetof(View, table) == offsetof(View, directories));                        \
    offset += (uint64_t)views->catalog->capacity * items * sizeof *view->table;
    SHARED_TABLES(MAP_TABLE)
    if (fd >= 0) raw_close(fd);
    if (!is_mapped) return NULL;
    view->session = views->session, view->catalog = views->catalog, view->reach = reach;
    for (View *now = LOAD(widest_view); now < view;)
        if (__atomic_compare_exchange_n(&widest_view, &now, view, false, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE)) break;
    return in_step(LOAD(widest_view));
}

bool has_catalog(void) { return has_session() && LOAD(shared.catalog->reach) && in_step(&shared); }

bool is_serving(void) {
    return has_catalog() && LOAD(shared.session->status.phase) == PHASE_LIVE &&
           now_ms() < LOAD(shared.session->status.serving_until);
}

bool has_lease(void) { return now_ms() < LOAD(shared.session->trust.lease_until); }

void pause_ms(int64_t milliseconds) {
    struct timespec left = {milliseconds / 1000, milliseconds % 1000 * 1000000};
    while (milliseconds > 0 && syscall(SYS_nanosleep, &left, &left) < 0 && errno == EINTR) {}
}

static bool session_exists(void) {
    struct stat status;
    return raw_stat(AT_FDCWD, directory, &status, 0) == 0;
}

/* Returns the deadline for the agent. It is the node's, so a script of many short programs waits once. */
static int64_t end_of_patience(void) {
    int64_t unset = 0;
    __atomic_compare_exchange_n(&shared.session->findings.patient_until, &unset, now_ms() + FIRST_ACCESS_MS, false,
                                __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE);
    return LOAD(shared.session->findings.patient_until);
}

static bool is_starting(void) { return LOAD(shared.session->status.phase) < PHASE_LIVE; }

/* Waits for the agent to start. With nothing to fall back on, that lasts until it or `milkweed run` gives up. */
void await_agent(int root) {
    while (root == ROOT_VIRTUAL && is_starting() && session_exists()) pause_ms(5);
    while (is_starting() && now_ms() < end_of_patience()) pause_ms(2);
}

static int innermost_root(const char *path) {
    for (const char *root = (char *)shared.session->setup.roots; *root; root += strlen(root) + 1)
        if (lies_within(path, root + 1)) return *root;
    return 0;
}

int root_of(const char *path) {
    int root = innermost_root(path);
    return root == ROOT_LOCAL ? 0 : root;
}

bool is_on_a_local_mount(const char *path) { return innermost_root(path) == ROOT_LOCAL; }

void milkweed_trace_served(int origin) __attribute__((weak, visibility("default")));

void tell_tracer(int origin) {
    if (milkweed_trace_served) milkweed_trace_served(origin);
}

/* Counts a read that the cache has served. The agent counts the bytes that it fetches. */
void count_read(int origin, uint64_t bytes) {
    count(shared.session, COUNTER_READS_FROM_NODE + origin - ORIGIN_NODE, 1);
    count(shared.session, COUNTER_BYTES_READ, bytes);
    if (origin == ORIGIN_NODE) count(shared.session, COUNTER_BYTES_FROM_NODE, bytes);
    tell_tracer(origin);
}

/* Counts what the summary may claim. A small file is read whole, if only by read-ahead. Of a large one, we know no more
 * than we see: nothing of a mapping, or of stdio. */
void count_as_surely_read(uint32_t id, uint64_t bytes) {
    Session *session = shared.session;
    uint64_t size = shared.entries[id].size;
    count(session, size < SMALL_FILE ? COUNTER_BYTES_OF_SMALL_FILES : COUNTER_BYTES_OF_LARGE_FILES, bytes);
    if (!(LOAD(shared.uses[id]) & USE_READ) &&
        !(__atomic_fetch_or(&shared.uses[id], USE_READ, __ATOMIC_RELAXED) & USE_READ))
        ADD(*(size < SMALL_FILE ? &session->stats.small_files_read : &session->stats.large_files_read), size);
}

void count_open(uint32_t id, int origin) {
    uint64_t size = shared.entries[id].size;
    count_read(origin, size);
    if (size < SMALL_FILE || !has_fallback(id)) count_as_surely_read(id, size);
}

/* Returns whether the name is like "lock", "lock.mdb", "data.lock" or "LOCK". Nobody wants one cached. */
bool names_a_lock(const char *path) {
    const char *name = last_name(path), *dot = strrchr(name, '.'), *ending = dot ? dot + 1 : name;
    return !strcmp(ending, "lock") || !strcmp(ending, "LOCK") || !strcmp(ending, "lck") || !strcmp(name, "lock.mdb");
}

static void note_bypass(int reason, const char *path, uint64_t bytes) {
    ADD(shared.session->stats.bypasses[reason], 1);
    if (bytes) keep_example(&shared.session->stats.examples[reason], path);
    if (bytes == UNSIZED)
        ADD(shared.session->stats.unsized_bypasses, 1);
    else
        ADD(shared.session->stats.bypassed_bytes[reason], bytes);
}

void count_bypass(int reason, const char *path, uint64_t most_bytes) {
    if (path && reason != BYPASS_FAULT && names_a_lock(path)) return;
    note_bypass(reason, path, most_bytes);
    if (most_bytes != UNSIZED) count(shared.session, COUNTER_BYTES_BYPASSED, most_bytes);
}

int bypass_for(const Reply *refusal) {
    switch (refusal->status) {
    case STATUS_FULL: return BYPASS_POOL_FULL;
    case STATUS_SLOWER: return BYPASS_PEERS_SLOWER;
    case STATUS_IN_MEMORY: return BYPASS_IN_MEMORY;
    default: return BYPASS_FAULT;
    }
}

static void count_source_read(int reason, const char *path, uint64_t bytes) {
    note_bypass(reason, path, bytes);
    count(shared.session, COUNTER_BYTES_READ, bytes);
    count(shared.session, COUNTER_BYTES_FROM_SOURCE, bytes);
}

/* Counts a whole file as read from the source. Only the tracer sees how much of it really is. */
void count_source_file(int reason, const char *path, uint64_t size) {
    count_source_read(reason, path, size);
    ADD(shared.session->stats.bytes_left_to_programs, size);
}

/* Counts a range from the source as the agent's read, since a traced call has one origin and the cache may serve the
 * rest of it. */
void count_source_range(int reason, uint64_t bytes) {
    count_source_read(reason, NULL, bytes);
    tell_tracer(ORIGIN_SOURCE);
}

bool is_first_on_node(uint64_t hash) {
    hash |= 1;
    for (unsigned step = 0; step < NOTED_CELLS; step++) {
        uint64_t found = 0, *cell = &shared.session->findings.noted[(hash / 2 + step) % NOTED_CELLS];
        if (__atomic_compare_exchange_n(cell, &found, hash, false, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE)) return true;
        if (found == hash) return false;
    }
    return true;
}

bool was_noted_on_node(uint64_t hash) {
    hash |= 1;
    for (unsigned step = 0; step < NOTED_CELLS; step++) {
        uint64_t found = LOAD(shared.session->findings.noted[(hash / 2 + step) % NOTED_CELLS]);
        if (!found || found == hash) return found;
    }
    return false;
}

void notice_unseen(int way, const char *example) { keep_example(&shared.session->stats.unseen[way], example); }
