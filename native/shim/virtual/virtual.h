/* All that the rest of the shim knows of virtual datasets: those, such as a bucket's objects, that are on no
 * file system. Their directories are real and empty, so there is nothing to fall back on. For any other
 * path or descriptor, each function here changes nothing, so callers need not ask which kind they have. */
#pragma once
#include <dirent.h>

#include "../programs.h"

/* ---- errors.c: what the kernel would say, if the files were there ---- */

int error_for(const Reply *reply);
bool has_virtual_listing(void);
bool is_above_a_virtual_dataset(const char *real_path);
void await_directories(int directory, const char *path);
bool may_list(int directory, const char *path);           /* If not, it sets errno. */
bool may_write(int directory, const char *path, int how); /* likewise */
long explained(long result, int directory, const char *path, int error_for_a_file);

/* ---- directories.c: real ones that only we can list. All keep errno, unless they fail. ---- */

/* An empty path, or none, means `directory` itself. */
bool is_a_virtual_directory(int directory, const char *path, int how);
uint32_t find_shown_attributes(int directory, const char *path, mode_t real_mode); /* an entry, or NO_ENTRY */
DIR *open_virtual_listing(DIR *(*next_fdopendir)(int), int fd);

/* ---- real_copies.c: files that the kernel or the loader must find by name. None of these keeps errno. ---- */

uint32_t find_virtual_file(int directory, const char *path, char *real_path); /* or NO_ENTRY */
int open_virtual_file(uint32_t id);                                           /* a whole copy, or -1 */
bool make_real(uint32_t id, char *path); /* `path`, a buffer, may come back with another name in its directory */

/* ---- running.c: programs and scripts ---- */

#define NOT_VIRTUAL (-1)

/* `start` runs a real program, and returns an errno, or 0 if it has spawned it. */
typedef struct {
    int (*start)(const void *context, const char *path, Words words);
    const void *context;
} Starter;

const char *value_in(Words environment, const char *prefix);
const char *search_for(Program program, char *buffer); /* as execvp does: by the caller's PATH, not the program's */
int start_if_virtual(Program program, Words words, Words environment, Starter starter); /* an errno, or NOT_VIRTUAL */

/* A program that we cannot reach would miss those of a virtual dataset on its PATH, and run later ones in their place.
 */
void make_shadowing_programs_real(Words environment);

/* ---- stand_ins.c: what the program holds for a file that is too large for a copy ---- */

#define STALE_OFFSET (1L << 62) /* added to an offset that no longer says where the reading stopped */

int open_without_fallback(uint32_t id, int flags, int *error);
bool is_stand_in(int fd);
bool replace_stand_in(int fd);
void before_duplicating(int fd, int twin);
int corrected_fcntl(int result, int fd, int command, void *argument, int errno_before);
