/* Starts the tracer, and does what every hook needs around the call that it passes on. */
#include <pthread.h>
#include <stdlib.h>
#include <time.h>

#include "clock.h"
#include "tracer.h"

static enum { UNSTARTED, STARTING, ON, OFF } state;
static uint16_t rank = NO_RANK;
static PER_THREAD uint32_t thread;
static PER_THREAD int origin;

/* The cache's shim calls this from inside a call that it serves. */
EXPORT void milkweed_trace_served(int by) { origin = by; }

/* Returns the rank that the innermost launcher gave. It avoids strtol, which recent headers turn
 * into a symbol that old libcs lack. */
static uint16_t find_rank(void) {
    static const char *const variables[] = {"RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID"};
    for (size_t index = 0; index < sizeof variables / sizeof *variables; index++) {
        const char *digit = getenv(variables[index]);
        if (!digit || !*digit) continue;
        unsigned number = 0;
        while (*digit >= '0' && *digit <= '9' && number < NO_RANK) number = 10 * number + (*digit++ - '0');
        if (!*digit && number < NO_RANK) return number;
    }
    return NO_RANK;
}

/* This may run inside an allocator's own start, so it neither allocates nor calls dlsym. */
static void start(void) {
    __typeof__(state) expected = UNSTARTED;
    if (!environ ||
        !__atomic_compare_exchange_n(&state, &expected, STARTING, false, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE))
        return;
    int error = errno;
    const char *path = getenv("MILKWEED_TRACE_FILE");
    bool attached = path && buffer_attach(path);
    if (attached) {
        process = syscall(SYS_getpid);
        rank = find_rank();
        name_inherited_descriptors();
    }
    STORE(state, attached ? ON : OFF);
    errno = error;
}

bool tracing(void) {
    if (LOAD(state) == UNSTARTED) start();
    return LOAD(state) == ON;
}

static void forked(void) {
    process = syscall(SYS_getpid);
    thread = 0;
    buffer_leave_block();
}

__attribute__((constructor)) static void load(void) {
    if (tracing()) pthread_atfork(NULL, NULL, forked);
}

static int64_t now(void) { return kernel_time_ns(CLOCK_MONOTONIC); }

void begin(struct traced *call, enum call kind) {
    call->outer_origin = origin;
    origin = ORIGIN_DIRECT;
    call->record = (struct record){.call = kind, .offset = -1, .descriptor = -1, .start = now()};
}

bool begin_on(struct traced *call, enum call kind, int descriptor) {
    struct file file = tracing() ? file_of(descriptor) : (struct file){0};
    if (!file.name) return false;
    begin(call, kind);
    call->record.name = file.name;
    call->record.origin = file.origin;
    call->record.descriptor = descriptor;
    return true;
}

void end(struct traced *call, int64_t result) {
    call->error = errno;
    call->record.duration = now() - call->record.start;
    call->record.result = result < 0 ? -call->error : result;
    if (origin != ORIGIN_DIRECT) call->record.origin = origin;
    origin = call->outer_origin;
}

/* Gives the call its path. Call this afterwards, when the kernel has said whether `path` is readable. */
void name_call(struct traced *call, int directory, const char *path) {
    if (path && call->record.result != -EFAULT) call->record.name = name_at(directory, path);
}

void finish(struct traced *call) {
    if (call->record.name) {
        if (!thread && !borrows_memory()) thread = syscall(SYS_gettid);
        call->record.rank = rank;
        call->record.process = process;
        call->record.thread = thread ?: process;
        buffer_add(&call->record);
    }
    errno = call->error;
}
