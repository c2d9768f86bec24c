/* Reading the catalog and the tables beside it. Nothing here takes a lock or calls the kernel. */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>

#include "basics.h"
#include "clock.h"
#include "layout.h"

#define SMALLER(a, b) ((a) < (b) ? (a) : (b))
#define NS_PER_S 1000000000LL

/* The catalog is one sparse file, with room for `capacity` rows of each table. Each is named here with its items a
 * row, in the file's order. */
// clang-format off
#define SHARED_TABLES(X) \
    X(entries, 1) X(names, NAME_BYTES_A_ROW) X(cells, CELLS_A_ROW) X(directories, 1) X(members, 1) X(units, 1) \
    X(pieces, 1) X(generations, 1) X(marks, 1) X(uses, 1) X(hits, 1) X(earlier, 1) X(copy_tiers, 1) X(shortcuts, 1)
// clang-format on
#define AGENT_TABLES(X) X(checksums, 1) X(waypoints, 1) X(pins, 1) X(scratch, SCRATCH_TABLES)

/* Each library has its own. It returns a view that reaches all rows in use, or NULL. */
const View *wider_view(void);

/* Returns a view that reaches every row in use. A cell or a listing may name a row that was added after `view` was
 * mapped. */
static inline const View *in_step(const View *view) {
    return LOAD(view->catalog->reach) <= view->reach ? view : wider_view();
}

static inline int64_t now_ms(void) { return kernel_time_ns(CLOCK_MONOTONIC_COARSE) / 1000000; }

/* Raises a number to at least `least`. Of two processes that race, neither undoes the other. */
static inline void raise_to(uint32_t *level, uint32_t least) {
    for (uint32_t now = LOAD(*level); now < least;)
        if (__atomic_compare_exchange_n(level, &now, least, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST)) break;
}

int sched_getcpu(void);

static inline void count(Session *session, int counter, uint64_t amount) {
    ADD(session->stats.counters[(unsigned)sched_getcpu() % COUNTER_STRIPES][counter], amount);
}

static inline void keep_example(Example *example, const char *path) {
    if (path && !LOAD(example->taken) && !ADD(example->taken, 1))
        memcpy(example->path, path, strnlen(path, sizeof example->path - 1));
}

/* Hashes name the copies on disk: changing one needs a new STORE_FORMAT. */
static inline uint64_t mix(uint64_t state, uint64_t word) {
    state = (state ^ word) * 0x9e3779b97f4a7c15;
    state = (state ^ state >> 32) * 0xd6e8feb86659fd93;
    return state ^ state >> 29;
}

static inline uint64_t hash_name(uint64_t parent, const char *name, size_t length) {
    uint64_t state = mix(parent, length), word;
    for (; length >= 8; name += 8, length -= 8) {
        memcpy(&word, name, 8);
        state = mix(state, word);
    }
    for (word = 0; length; length--) word = word << 8 | (uint8_t)name[length - 1];
    return mix(state, word);
}

static inline uint64_t hash_inode(uint64_t ino) { return mix(1, ino); }

/* Returns the hash of an absolute path that has no links. */
static inline uint64_t hash_path(const char *path) {
    uint64_t hash = 0;
    for (const char *end; *(path += strspn(path, "/")); path = end)
        hash = hash_name(hash, path, (end = strchrnul(path, '/')) - path);
    return hash;
}

/* The hash table has each name's newest entry under the hash of its path, and entries again, with this bit, under that
 * of their inodes. 0, the root, is nobody's child and so means an empty cell. */
#define BY_INODE (1u << 31)

static inline uint32_t first_cell(uint32_t cell_count, uint64_t hash) { return hash >> 32 & (cell_count - 1); }

#define EACH_CELL(view, hash, id)                                                                   \
    for (uint32_t size = LOAD(view->catalog->cell_count), cell = first_cell(size, hash), id;        \
         (view = in_step(view)) && (id = LOAD(view->cells[size + cell])) && (view = in_step(view)); \
         cell = (cell + 1) & (size - 1))

/* Returns the newest entry of the path with this hash or tag, even if it is displaced. */
static inline uint32_t find_tag(const View *view, uint64_t hash) {
    if (!hash) return 0;
    EACH_CELL (view, hash, id)
        if (!(id & BY_INODE) && view->entries[id].hash >> TAG_SHIFT == hash >> TAG_SHIFT) return id;
    return NO_ENTRY;
}

static inline bool is_displaced(const View *view, uint32_t id) { return LOAD(view->marks[id]) & MARK_DISPLACED; }

static inline uint32_t find_hashed_child(const View *view, uint32_t parent, const char *name, size_t length,
                                         uint64_t hash) {
    uint32_t id = find_tag(view, hash);
    if (id == NO_ENTRY || !(view = in_step(view))) return NO_ENTRY;
    const Entry *entry = &view->entries[id];
    /* A hit needs these rows too, which would otherwise miss the processor's cache one after another. */
    __builtin_prefetch(&view->generations[id]), __builtin_prefetch(&view->hits[id]);
    __builtin_prefetch(&view->uses[id]), __builtin_prefetch(&view->marks[id]);
    __builtin_prefetch(&view->pieces[entry->link]), __builtin_prefetch(&view->copy_tiers[entry->link]);
    bool is_it =
        entry->parent == parent && entry->name_length == length && !memcmp(view->names + entry->name_at, name, length);
    return is_it && !is_displaced(view, id) ? id : NO_ENTRY;
}

static inline uint32_t find_child(const View *view, uint32_t parent, const char *name, size_t length) {
    return find_hashed_child(view, parent, name, length, hash_name(view->entries[parent].hash, name, length));
}

/* Finds the entries that have this inode number, on any device. Returns how many it found. */
static inline int find_inode(const View *view, uint64_t ino, uint32_t ids[MOST_NAMES]) {
    int found = 0;
    EACH_CELL (view, hash_inode(ino), cell_value) {
        uint32_t id = cell_value & ~BY_INODE;
        if (cell_value & BY_INODE && view->entries[id].ino == ino && !is_displaced(view, id) && found < MOST_NAMES)
            ids[found++] = id;
    }
    return found;
}

static inline bool is_known_as(const Entry *entry, mode_t type) {
    return entry->flags & FLAG_KNOWN && (entry->mode & S_IFMT) == type;
}

static inline Directory *directory_of(const View *view, uint32_t id) {
    return &view->directories[view->entries[id].link];
}

/* Returns the one of a file's hard links that has the pieces. */
static inline uint32_t owner_in(const View *view, uint32_t id) {
    return view->entries[id].flags & FLAG_HARD_LINK ? view->entries[id].link : id;
}

static inline void add_mark(const View *view, uint32_t id, uint8_t mark) {
    __atomic_fetch_or(&view->marks[id], mark, __ATOMIC_SEQ_CST);
}

static inline void remove_mark(const View *view, uint32_t id, uint8_t mark) {
    __atomic_fetch_and(&view->marks[id], (uint8_t)~mark, __ATOMIC_SEQ_CST);
}

/* Returns whether this version of a file may be read into a copy, or served from one. */
static inline bool may_be_copied(const View *view, uint32_t id) {
    return (LOAD(view->marks[id]) & (MARK_SETTLED | MARK_OUTDATED | MARK_DISPLACED)) == MARK_SETTLED;
}

/* A copy says what it is a copy of by its *stamp*: it has this mode, and the low bits of its mtime spell its entry's
 * tag. That holds for any descriptor of it, in any process, even once it is unlinked. The time lies in the last 18
 * hours before it was made, so that a site's cleaner can tell its age. */
#define COPY_MODE (S_IFREG | S_IRUSR | S_IXOTH)
#define OPEN_TO_ALL (S_IRGRP | S_IROTH) /* in the public tier */
#define TAG_IN_NANOSECONDS 29
#define TAG_SECONDS ((1ll << (64 - TAG_SHIFT - TAG_IN_NANOSECONDS)) - 1)

static inline struct timespec tag_as_time(uint64_t hash, int64_t now) {
    uint64_t tag = hash >> TAG_SHIFT;
    int64_t age = (now - (tag >> TAG_IN_NANOSECONDS)) & TAG_SECONDS;
    return (struct timespec){now - age, tag & ((1 << TAG_IN_NANOSECONDS) - 1)};
}

static inline uint64_t time_as_tag(int64_t seconds, int64_t nanoseconds) {
    return ((uint64_t)(seconds & TAG_SECONDS) << TAG_IN_NANOSECONDS | nanoseconds) << TAG_SHIFT;
}

static inline uint32_t chunk_count(const Entry *entry) {
    return entry->flags & FLAG_HUGE ? (entry->size + CHUNK_SIZE - 1) / CHUNK_SIZE : 0;
}

static inline uint32_t whole_piece(const Entry *entry) { return entry->link + chunk_count(entry); }

static inline const Entry *entry_of(const View *view, uint32_t piece) {
    return &view->entries[view->pieces[piece].entry];
}

static inline uint32_t part_of(const View *view, uint32_t piece) {
    const Entry *entry = entry_of(view, piece);
    return piece == whole_piece(entry) ? 0 : piece - entry->link + 1;
}

static inline uint64_t piece_size(const View *view, uint32_t piece) {
    uint64_t size = entry_of(view, piece)->size, part = part_of(view, piece);
    return part ? SMALLER(CHUNK_SIZE, size - (part - 1) * CHUNK_SIZE) : size;
}

static inline bool is_ready(const View *view, uint32_t piece) {
    uint8_t tier = LOAD(view->copy_tiers[piece]);
    return tier && !(tier & UNVERIFIED);
}

static inline int shortcut_in(uint32_t cell, int access) {
    return cell >> SHORTCUT_BITS * access & ((1 << SHORTCUT_BITS) - 1);
}

static inline uint32_t *shortcuts_of(const View *view, uint32_t piece) {
    return &view->shortcuts[view->pieces[piece].unit];
}

/* Returns STATUS_OK unless the plan sends the program to the source. A few pieces are asked for all the same, so that
 * the agent can revise its plan. */
static inline int published_refusal(const View *view, uint32_t piece, int access) {
    if (piece % WINDOW_SAMPLE == 0 && !LOAD(view->session->status.needs_no_samples)) return STATUS_OK;
    switch (shortcut_in(LOAD(*shortcuts_of(view, piece)), access)) {
    case SHORTCUT_POOL_FULL: return STATUS_FULL;
    case SHORTCUT_SOURCE_IS_QUICKER: return STATUS_SLOWER;
    case SHORTCUT_LEAVE_IN_MEMORY: return STATUS_IN_MEMORY;
    default: return STATUS_OK;
    }
}

/* Returns the part of a cell of `Places.window` that only that piece's copy matches. */
static inline uint64_t window_mark(uint32_t piece, const struct stat *copy) {
    return mix(mix(piece, copy->st_dev), copy->st_ino) << DESCRIPTOR_BITS;
}

/* Returns a copy's name. Format 1 left the inode out, and its names are needed to take its copies over. */
static inline CopyName name_of_part(const Entry *entry, uint32_t part, int format) {
    uint64_t version = mix(mix(mix(mix(entry->hash, entry->size), entry->mtime), entry->ctime), part);
    return (CopyName){entry->hash, format == 1 ? version : mix(version, entry->ino)};
}

static inline CopyName copy_name_in(const View *view, uint32_t piece, int format) {
    return name_of_part(entry_of(view, piece), part_of(view, piece), format);
}

static inline CopyName copy_name(const View *view, uint32_t piece) { return copy_name_in(view, piece, STORE_FORMAT); }

static inline void format_copy_name(char *path, CopyName name) {
    static const char digits[] = "0123456789abcdef";
    for (int i = 0; i < 16; i++) {
        path[3 + i] = digits[name.path >> (60 - 4 * i) & 15];
        path[19 + i] = digits[name.version >> (60 - 4 * i) & 15];
    }
    path[0] = path[2] = '/';
    path[1] = path[19];
    path[35] = '\0';
}

/* Returns whether a file is our untouched copy. A write moves the mtime, and a planted file has another owner. */
static inline bool is_stamped(const struct stat *status, uint64_t hash, uint64_t size, uid_t owner) {
    return (status->st_mode & ~OPEN_TO_ALL) == COPY_MODE && status->st_uid == owner &&
           (uint64_t)status->st_size == size &&
           time_as_tag(status->st_mtim.tv_sec, status->st_mtim.tv_nsec) >> TAG_SHIFT == hash >> TAG_SHIFT &&
           status->st_mtim.tv_nsec >> TAG_IN_NANOSECONDS == 0;
}

static inline bool is_intact_copy(const View *view, uint32_t piece, const struct stat *status, uid_t owner) {
    uint32_t tier = LOAD(view->copy_tiers[piece]) & ~UNVERIFIED;
    if (tier && tier == view->session->places.public_tier) owner = view->session->places.public_owner;
    return is_stamped(status, entry_of(view, piece)->hash, piece_size(view, piece), owner);
}

static inline int64_t as_ns(struct timespec time) { return (uint64_t)time.tv_sec * NS_PER_S + time.tv_nsec; }

/* A copy that is known to be good is *sealed*: its atime is set ahead of its ctime, by a few days that differ with
 * each boot. Nobody can touch it without moving the ctime, so a later job need not read it to trust it. Reading it
 * moves the atime only once that has been passed, and then its checksum is tested again. */
#define SEALING_NS 20000000 /* At most this passes from reading the clock to the last change of the ctime. */

static inline bool is_sealed(const Session *session, const struct stat *status) {
    return (uint64_t)as_ns(status->st_ctim) + session->setup.seal_ns - as_ns(status->st_atim) < SEALING_NS;
}

/* Marks an intact copy as verified if it is sealed. Returns whether it is. */
static inline bool verify_by_seal(const View *view, uint32_t piece, const struct stat *status) {
    if (!is_sealed(view->session, status)) return false;
    __atomic_and_fetch(&view->copy_tiers[piece], (uint8_t)~UNVERIFIED, __ATOMIC_SEQ_CST);
    return true;
}

/* Returns the inode number to compare; or 0 where it may change, and a precise ctime tells files apart instead. */
static inline uint64_t expected_ino(const View *view, const Entry *entry) {
    return view->session->findings.renumbers[entry->device] && entry->ctime % NS_PER_S ? 0 : entry->ino;
}

static inline bool is_unchanged(const Entry *entry, uint64_t ino, const struct stat *status) {
    return (!ino || status->st_ino == ino) && status->st_mode == entry->mode &&
           (uint64_t)status->st_size == entry->size && as_ns(status->st_mtim) == entry->mtime &&
           as_ns(status->st_ctim) == entry->ctime;
}

/* Returns the entry's path, within a buffer of PATH_SIZE bytes; or NULL if that is too small. */
static inline const char *format_entry_path(const View *view, uint32_t id, char *buffer) {
    char *start = buffer + PATH_SIZE - 1;
    *start = '\0';
    for (; id; id = view->entries[id].parent) {
        const Entry *entry = &view->entries[id];
        if (start - buffer <= entry->name_length) return NULL;
        start -= entry->name_length;
        memcpy(start, view->names + entry->name_at, entry->name_length);
        *--start = '/';
    }
    return *start ? start : "/";
}
