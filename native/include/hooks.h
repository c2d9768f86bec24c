/* How a preloaded library defines one of libc's functions, and calls the one that it stands before. */
#pragma once
#include "basics.h"

#if defined(__x86_64__)
#define OLDEST "GLIBC_2.2.5"
#elif defined(__aarch64__)
#define OLDEST "GLIBC_2.17"
#else
#error "milkweed runs on x86_64 and aarch64"
#endif

/* A hook's next function. It is aligned, so that the compiler leaves no gaps in the section that holds them all. */
typedef struct __attribute__((aligned(32))) {
    const char *name, *version;
    const char *alias; /* by which our other libraries export an UNLISTED_HOOK */
    void *address;
} Next;

void *find_next(Next *next);
long missing_function(void); /* is next where this libc is older than the function */

/* Defines a hook. The assembler name keeps libc's prototypes, with their promises of non-null paths, out of it. */
#define HOOK(type, name, parameters) HOOK_OF_VERSION(type, name, NULL, parameters)

/* Defines a hook that calls a given version. On some glibcs (2.28 is one) dlsym gives the oldest. Name another only
 * where that matters, since asking by version passes over other preloaded libraries. */
#define HOOK_OF_VERSION(type, name, version, parameters) DEFINE_HOOK(type, name, version, NULL, #name, parameters)

/* A hook that linked calls reach, but that dlsym passes over, since its version is not a default one. Open MPI, UCX
 * and libfabric overwrite the munmap that dlsym gives them, to learn when memory that they have registered for RDMA
 * goes. That must be libc's own, which is the one that `free` calls. */
#define UNLISTED_HOOK(type, name, parameters)                \
    __asm__(".symver milkweed_" #name "," #name "@" OLDEST); \
    DEFINE_HOOK(type, name, NULL, "milkweed_" #name, "milkweed_" #name, parameters)

#define DEFINE_HOOK(type, name, version, alias, symbol, parameters)                                          \
    static Next next_##name __attribute__((used, section("milkweed_next"))) = {#name, version, alias, NULL}; \
    EXPORT type hook_##name parameters __asm__(symbol);                                                      \
    type hook_##name parameters

/* Gives NULL until the library has been set up, for hooks that an allocator may call from inside dlsym. */
#define NEXT_IF_FOUND(name) ((__typeof__(&hook_##name))LOAD(next_##name.address))
#define NEXT(name) (NEXT_IF_FOUND(name) ?: (__typeof__(&hook_##name))find_next(&next_##name))
#define HAS_NEXT(name) ((void *)NEXT(name) != (void *)missing_function)

/* These mark a hook that must leave no frame of its own under the function that it calls, whatever CFLAGS say. */
#ifdef __clang__
#define FRAMELESS
#define JUMP_TO __attribute__((musttail)) return
#else
#define FRAMELESS __attribute__((optimize("O2", "optimize-sibling-calls")))
#define JUMP_TO return
#endif
