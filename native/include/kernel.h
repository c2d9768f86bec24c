/* System calls that go straight to the kernel. libc's syscall() will not do, since the shim interposes it. */
#pragma once
#include <errno.h>
#include <sys/syscall.h>
#include <unistd.h>

#define LAST_ERRNO 4095

static inline long call_kernel(long number, long a, long b, long c, long d, long e, long f) {
    long result;
#ifdef __x86_64__
    register long r10 __asm__("r10") = d, r8 __asm__("r8") = e, r9 __asm__("r9") = f;
    __asm__ volatile("syscall"
                     : "=a"(result)
                     : "a"(number), "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9)
                     : "rcx", "r11", "memory");
#else
    register long x8 __asm__("x8") = number, x0 __asm__("x0") = a, x1 __asm__("x1") = b, x2 __asm__("x2") = c;
    register long x3 __asm__("x3") = d, x4 __asm__("x4") = e, x5 __asm__("x5") = f;
    __asm__ volatile("svc 0" : "+r"(x0) : "r"(x8), "r"(x1), "r"(x2), "r"(x3), "r"(x4), "r"(x5) : "memory");
    result = x0;
#endif
    return result < 0 && result >= -LAST_ERRNO ? (errno = -result, -1) : result;
}

#define SEVEN_LONGS(n, a, b, c, d, e, f, ...) \
    (long)(n), (long)(a), (long)(b), (long)(c), (long)(d), (long)(e), (long)(f)
#define syscall(...) call_kernel(SEVEN_LONGS(__VA_ARGS__, 0, 0, 0, 0, 0, 0, 0))
