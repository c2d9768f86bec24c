/* How a preloaded library defines one of libc's functions, and calls the one that it stands before. */
#pragma once
#include "basics.h"

/* Aligned, so that the compiler leaves no gaps in the section that holds them all. */
typedef struct __attribute__((aligned(32))) {
    const char *name, *version;
    void *address;
} Next;

void *find_next(Next *next);
long missing_function(void); /* is next where this libc is older than the function */

/* The assembler name keeps libc's prototypes, with their promises of non-null paths, out of it. */
#define HOOK(type, name, parameters) HOOK_OF_VERSION(type, name, NULL, parameters)

/* On some glibcs (2.28 is one) dlsym gives a function's oldest version. Name another only where that matters,
 * since asking by version passes over other preloaded libraries. */
#define HOOK_OF_VERSION(type, name, version, parameters)                                              \
    static Next next_##name __attribute__((used, section("milkweed_next"))) = {#name, version, NULL}; \
    EXPORT type hook_##name parameters __asm__(#name);                                                \
    type hook_##name parameters

/* NULL until the library has been set up, for hooks that an allocator may call from inside dlsym. */
#define NEXT_IF_FOUND(name) ((__typeof__(&hook_##name))LOAD(next_##name.address))
#define NEXT(name) (NEXT_IF_FOUND(name) ?: (__typeof__(&hook_##name))find_next(&next_##name))
#define HAS_NEXT(name) ((void *)NEXT(name) != (void *)missing_function)

/* For a hook that must leave no frame of its own under the function that it calls, whatever CFLAGS say. */
#ifdef __clang__
#define FRAMELESS
#define JUMP_TO __attribute__((musttail)) return
#else
#define FRAMELESS __attribute__((optimize("O2", "optimize-sibling-calls")))
#define JUMP_TO return
#endif
