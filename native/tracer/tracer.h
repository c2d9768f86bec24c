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

/* This model is named because the general one may allocate on a thread's first access. */
#define PER_THREAD __thread __attribute__((tls_model("initial-exec")))

/* Passes the call on. If this libc lacks the function, it gives `failure` and ENOSYS. */
#define CALL_NEXT(name, failure, arguments) (HAS_NEXT(name) ? NEXT(name) arguments : (errno = ENOSYS, failure))

/* buffer.c writes the shared file. */

#define NAME_BYTES 4096
/* Stands for a name that found no room, so that the calls on its file are counted as dropped. */
#define LOST_NAME UINT32_MAX

extern struct header *header;
bool buffer_attach(const char *path);
uint32_t buffer_add_name(const char *name, size_t length);
size_t buffer_copy_name(uint32_t name, char *into);
void buffer_add(const struct record *record);
void buffer_leave_block(void);

/* names.c decides which paths are traced. A path that is not gets the name 0. */

uint32_t name_at(int directory, const char *path);
void name_inherited_descriptors(void);

/* descriptors.c knows which descriptors are traced. */

struct file {
    uint32_t name; /* This is 0 if the file is not traced. */
    uint32_t origin;
} __attribute__((aligned(8)));

struct file file_of(int descriptor);
void set_file(int descriptor, struct file file);
void forget_range(unsigned first, unsigned last);

extern uint32_t process;
bool borrows_memory(void);

/* Returns the stream's descriptor. fileno would set errno for a stream in memory. */
static inline int descriptor_of(const FILE *stream) { return stream ? stream->_fileno : -1; }

/* calls.c begins, ends and records one traced call. */

struct traced {
    struct record record;
    int error;
    int outer_origin; /* A signal handler may have interrupted another call, whose origin this keeps. */
};

bool tracing(void);
void begin(struct traced *call, enum call kind);
bool begin_on(struct traced *call, enum call kind, int descriptor);
/* Stops the clock. From here to finish(), errno is free to use. */
void end(struct traced *call, int64_t result);
void name_call(struct traced *call, int directory, const char *path);
void finish(struct traced *call);
