/* libc's syscall() reads every argument as a long. The upper half of an int passed on the stack, as
 * mmap's offset is, would be whatever lay there. */
#pragma once
#include <sys/syscall.h>
#include <unistd.h>

#define SEVEN_LONGS(n, a, b, c, d, e, f, ...) \
    (long)(n), (long)(a), (long)(b), (long)(c), (long)(d), (long)(e), (long)(f)
#define syscall(...) syscall(SEVEN_LONGS(__VA_ARGS__, 0, 0, 0, 0, 0, 0, 0))
