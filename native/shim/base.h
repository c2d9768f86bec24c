/* The shim lives in other people's processes. Invariants that an edit must keep:
 * - A descriptor that the program holds is the source's own, or a complete copy. (virtual/ has the one
 *   exception.) Whatever is in doubt goes to the source.
 * - Outside stdio and listings it allocates nothing and takes no lock, and it keeps no descriptor between
 *   calls. So it needs no care at fork or vfork, or in a signal handler.
 * - Its own I/O goes straight to the kernel, never through a hook.
 * - What a hook calls keeps errno, by KEEP_ERRNO, unless it says otherwise.
 * - Its files call each other in no circle, which `make lint` checks. Each header is one part of the shim. From the
 *   bottom they are base, session, lookup, copies, descriptors, mappings, changes, open and programs. */
#pragma once
#include <errno.h>
#include <fcntl.h>
#include <kernel.h>
#include <unistd.h>

#include "doubt.h"
#include "hooks.h"

_Static_assert(sizeof(long) == 8, "the hooks take each 64-bit form to be the same as the plain one");

#define ON_EXIT(function) __attribute__((cleanup(function)))
static inline void restore_errno(const int *saved) { errno = *saved; }
#define KEEP_ERRNO const int saved_errno ON_EXIT(restore_errno) = errno

static inline int raw_open(const char *path, int flags) { return syscall(SYS_openat, AT_FDCWD, path, flags, 0600); }
static inline int raw_fstat(int fd, struct stat *status) { return syscall(SYS_fstat, fd, status); }
static inline void raw_close(int fd) { syscall(SYS_close, fd); }
static inline int raw_stat(int directory, const char *path, struct stat *status, int flags) {
    return syscall(SYS_newfstatat, directory, path, status, flags);
}

static inline const char *last_name(const char *path) { return strrchr(path, '/') ? strrchr(path, '/') + 1 : path; }

/* ---- buffers.c ---- */

/* A path buffer that is not on the stack, which may be a signal handler's. It can be NULL. */
char *take_buffer(void);
void return_buffer(char *const *buffer);
#define BUFFER(name) char *const name ON_EXIT(return_buffer) = take_buffer()

/* Writes "/proc/self/fd/N". */
#define FD_PATH_SIZE 32
const char *format_descriptor_path(char *buffer, int fd);
bool names_a_descriptor(const char *path); /* It is true of all else in /proc too. */
