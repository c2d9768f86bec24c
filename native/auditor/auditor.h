/* The dynamic loader opens libraries by no call that the shim could interpose. Through LD_AUDIT it asks this library
 * first, which is built from the shim's own lookups, and has its own libc and its own view of the session.
 *
 * Invariants that an edit must keep:
 * - The loader calls us under its lock, so nothing here races.
 * - It defines no callback for symbols or calls, so the PLT costs what it does without us.
 * - Once a library is loaded, the loader knows it by its source's name, directory and inode alone. */
#pragma once
#include <link.h>

#include "../shim/virtual/virtual.h"

/* The loader tells files apart by this. */
typedef struct {
    uint64_t device, ino;
} FileId;

/* ---- link_maps.c: two fields of glibc's that its header leaves out ---- */

void learn_layout(const struct link_map *map); /* from a library that was loaded as usual */
bool knows_layout(void);
FileId *id_of(const struct link_map *map);
char *origin_of(const struct link_map *map);
const struct link_map *find_loaded(const struct link_map *any, FileId id); /* in the namespace of `any` */

/* ---- restart.c ---- */

void start_again(void); /* returns only if it cannot */

/* ---- retreat.c ---- */

void retreat_if_in_the_way(const struct link_map *map); /* for each library, as it is loaded */
