/* This part opens a file to read it, or describes one. */
#pragma once
#include "lookup.h"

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

/* Takes what the source's open gave, or -1, and may put a copy in its place. Returns whether it is now a stream. */
bool after_opening_source(int fd, Opening opening, int directory, const char *path, int flags);

/* ---- stat.c ---- */

int statx_without_libc(int directory, const char *path, int flags, unsigned mask, void *out);
