/* This part opens copies, and makes them behave as their sources do. */
#pragma once
#include "base.h"

/* ---- copies.c: from a piece to its copy, and from a copy back to its source ---- */

/* Returns whether the mode is a copy's; or a stand-in's, which lacks the right to read. */
static inline bool is_a_copys(mode_t mode) { return ((mode & ~OPEN_TO_ALL) | S_IRUSR) == COPY_MODE; }

int open_ready_copy(uint32_t piece, int flags);
int open_shown_in_window(uint32_t piece);
uint32_t entry_of_copy(mode_t mode, int64_t mtime_s, int64_t mtime_ns); /* Returns its newest version. */
uint32_t version_of_copy(int fd, const struct stat *status);            /* Returns the very one. */
bool stat_source(uint32_t id, struct stat *status); /* false unless its path still leads to that inode */
int open_same_source(uint32_t id, int flags);       /* or -1 if not; does not keep errno */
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

/* ---- own_maps.c ---- */

int open_own_maps(const char *path, int flags); /* or -1, as for any other path; does not keep errno */

/* ---- held_memory.c: copies in memory that programs hold. A `take` is false if the source must do instead. ---- */

bool is_in_memory(int fd);
bool take_memory_to_map(uint32_t id);
bool take_memory_to_hold(int fd, uint32_t id);
void count_as_lacking_memory(uint32_t id);
void refund_memory(int fd);             /* the number has come again, so its last copy has been closed */
bool keep_counted(int fd, uint32_t id); /* its copy may outlive it. Returns whether that has been counted. */
