/* All that the rest of the shim knows of virtual datasets: those, such as a bucket's objects, that are on no
 * file system. Their directories are real and empty, so there is nothing to fall back on. For any other
 * path or descriptor, each function here changes nothing, so callers need not ask which kind they have. */
#pragma once
#include "../shim.h"

/* ---- errors.c: what the kernel would say, if the files were there ---- */

int error_for(const Reply *reply);
void await_directories(int directory, const char *path);
bool may_list(int directory, const char *path);           /* or else sets errno */
bool may_write(int directory, const char *path, int how); /* likewise */
long explained(long result, int directory, const char *path, int error_for_a_file);

/* ---- stand_ins.c: what the program holds for a file that is too large for a copy ---- */

#define STALE_OFFSET (1L << 62) /* added to an offset that no longer says where the reading stopped */

int open_without_fallback(uint32_t id, int flags, int *error);
bool is_stand_in(int fd);
bool replace_stand_in(int fd);
void before_duplicating(int fd, int twin);
int corrected_fcntl(int result, int fd, int command, void *argument, int errno_before);
