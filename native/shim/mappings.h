/* This part moves mappings between a source and its copy. */
#pragma once
#include "base.h"

/* ---- moving.c: puts a copy in the place of a mapped source, or the other way round ---- */

/* Call these around any call that unmaps, moves or protects memory. */
void begin_remapping(void);
void end_remapping(void);

typedef struct {
    uint32_t entry;
    uint64_t device, ino; /* of what is mapped */
    int fd;               /* of what takes its place */
    bool is_left;         /* set if it stays as it is, for now */
} Move;

#define MOST_MOVES 32
bool begin_moving(void); /* Returns false if another thread is remapping. Signals must be blocked. */
void move_mappings(Move *moves, int count);
void end_moving(void);

/* ---- mappings.c: mappings that may have to move. All keep errno. ---- */

extern int followed_mappings __attribute__((visibility("hidden")));

void follow_mapping(void *start, size_t size, int fd, int interest); /* closes the interest file */
void follow_mapped_copy(void *start, size_t size, int copy, uint32_t id);
bool stop_following(void *start); /* returns whether it was followed */
void after_unmapping(void *start, size_t size);
void after_remapping(void *start, size_t size, void *new_start, size_t new_size);
void look_at_mappings(void);
void map_source_before_locking(uint64_t ino);

static inline void attend_to_mappings(void) {
    if (LOAD(followed_mappings)) look_at_mappings();
}
