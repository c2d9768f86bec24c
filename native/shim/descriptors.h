/* This part keeps track of what a program has open: streams, and copies that follow their sources. */
#pragma once
#include "session.h"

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

/* What we know of a stream is only a hint: the number may have been closed and reused, so each use checks the
 * descriptor. */
typedef struct {
    uint32_t entry; /* 0, the root, for none */
    Run run;
    uint64_t ino, end_of_last_read;
    int64_t asked_at;
    Watch watch;
    bool counted_whole;     /* a whole copy of it has been counted as read */
    bool gave_up_on_a_copy; /* What needs a whole copy then goes to the source. */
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
int open_copy_to_map(int fd, int *interest); /* with NO_COPY, *interest file may be a descriptor: see STATUS_COMING */
void want_whole_copy_later(int fd);
void notice_asynchronous_reads(void); /* this process can make them, so its streams may not be served */

/* ---- locked.c: the files that this process has taken POSIX locks on ---- */

void note_as_locked(uint64_t key); /* an inode's hash, or that of its directory's path */
bool was_locked(uint64_t key);

/* ---- held.c: descriptors of copies, which follow their sources. All keep errno. ---- */

/* What we know of a copy's descriptor is only a hint, as a Stream is. */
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
uint32_t entry_held_by(int fd, const struct stat *copy); /* or NO_ENTRY */
int follow_source(int fd, bool is_at_end);
void catch_up_with_source(int fd);                              /* for calls that can only read `fd` itself */
bool describe_source(int fd, uint32_t id, struct stat *status); /* false if the entry's attributes are to stand */
bool give_back_source(int fd);                                  /* false if it is no copy, or its source has gone */
