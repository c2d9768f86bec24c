/* Preloaded into an agent: counts its calls of one function, and fails or dies at the Nth.
 * The test maps the same file, TRIPWIRE, and sets it. */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

static struct { int countdown, error; char function[56]; } *wire; /* an error of 0 kills */

__attribute__((constructor)) static void start(void) {
    int fd = open(getenv("TRIPWIRE"), O_RDWR);
    wire = mmap(NULL, sizeof *wire, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    close(fd);
}

static int trips(const char *name) {
    if (!wire || wire->countdown <= 0 || strcmp(wire->function, name)) return 0;
    if (__atomic_sub_fetch(&wire->countdown, 1, __ATOMIC_SEQ_CST)) return 0;
    if (!wire->error) kill(getpid(), SIGKILL), pause();
    errno = wire->error;
    return 1;
}

#define STEP(name, counts)                                                            \
    long step_##name(long a, long b, long c, long d, long e, long f) __asm__(#name);  \
    long step_##name(long a, long b, long c, long d, long e, long f) {                \
        static long (*next)(long, long, long, long, long, long);                      \
        if (!next) next = dlsym(RTLD_NEXT, #name);                                    \
        return (counts) && trips(#name) ? -1 : next(a, b, c, d, e, f);                \
    }

/* Heartbeats, the lease and the control socket tick on their own, and would shift the count. */
#define IS_A_FILE(fd) (lseek(fd, 0, SEEK_CUR) >= 0)

STEP(open, 1)
STEP(openat, 1)
STEP(fstat, 1)
STEP(pread, 1)
STEP(pwrite, 1)
STEP(write, IS_A_FILE(a))
STEP(fchmod, 1)
STEP(futimens, 1)
STEP(sendfile, 1)
STEP(sendmsg, 1)
STEP(send, !(d & MSG_DONTWAIT))
STEP(recv, c != 65536)
