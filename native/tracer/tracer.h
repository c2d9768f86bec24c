/* The tracer: a preloaded library that times file calls and appends them to a shared, mapped file.
 *
 * It holds no descriptor, lock or private buffer. A record is in the kernel's page cache as soon as
 * it is stored, so fork, exec, _exit and SIGKILL lose nothing and there is nothing to flush. */
#pragma once

#include <errno.h>
#include <fcntl.h>
#include <kernel.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "../../src/milkweed/tracing/format/layout.h"
#include "hooks.h"

/* The general model may allocate on a thread's first access. */
#define PER_THREAD __thread __attribute__((tls_model("initial-exec")))

/* Calls on; gives `failure` and ENOSYS where this libc is older than the function. */
#define CALL_NEXT(name, failure, arguments) (HAS_NEXT(name) ? NEXT(name) arguments : (errno = ENOSYS, failure))

/* buffer.c: the shared file. */

#define NAME_BYTES 4096
/* Stands for a name that found no room, so that the calls on its file are counted as dropped. */
#define LOST_NAME UINT32_MAX

extern struct header *header;
bool buffer_attach(const char *path);
uint32_t buffer_add_name(const char *name, size_t length);
size_t buffer_copy_name(uint32_t name, char *into);
void buffer_add(const struct record *record);
void buffer_leave_block(void);

/* names.c: which paths are traced. Each gives the name's number, or 0 for a path that is not. */

uint32_t name_at(int directory, const char *path);
void name_inherited_descriptors(void);

/* descriptors.c: which descriptors are traced. */

struct file {
    uint32_t name; /* 0 if it is not traced */
    uint32_t origin;
} __attribute__((aligned(8)));

struct file file_of(int descriptor);
void set_file(int descriptor, struct file file);
void forget_range(unsigned first, unsigned last);

extern uint32_t process;
bool borrows_memory(void);

/* Not fileno, which sets errno for a stream in memory. */
static inline int descriptor_of(const FILE *stream) { return stream ? stream->_fileno : -1; }

/* calls.c: the life of one traced call. */

struct traced {
    struct record record;
    int error;
    int outer_origin; /* of the call that a signal handler interrupted with this one */
};

bool tracing(void);
void begin(struct traced *call, enum call kind);
bool begin_on(struct traced *call, enum call kind, int descriptor);
/* Stops the clock. From here to finish(), errno is free to use. */
void end(struct traced *call, int64_t result);
void name_call(struct traced *call, int directory, const char *path);
void finish(struct traced *call);
