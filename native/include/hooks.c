#include "hooks.h"

#include <dlfcn.h>
#include <errno.h>
#include <string.h>

/* glibc 2.34 gave these new versions, which older systems lack. */
__asm__(".symver dlsym,dlsym@" OLDEST);
__asm__(".symver dlvsym,dlvsym@" OLDEST);
__asm__(".symver dlerror,dlerror@" OLDEST);

/* Stands in for a function that libc lacks. Callers that probe for one, as Rust does for statx, understand ENOSYS. */
long missing_function(void) {
    errno = ENOSYS;
    return -1;
}

void *find_next(Next *next) {
    int error = errno;
    void *address = next->version ? dlvsym(RTLD_NEXT, next->name, next->version) : NULL;
    if (next->alias && !(address = dlsym(RTLD_NEXT, next->alias))) dlerror();
    if (!address) address = dlsym(RTLD_NEXT, next->name);
    /* dlsym passes over what libc keeps only for old programs, such as __xstat. */
    if (!address) address = dlvsym(RTLD_NEXT, next->name, OLDEST) ?: dlvsym(RTLD_NEXT, next->name, "GLIBC_2.4");
    if (!address) dlerror(), address = (void *)missing_function;
    STORE(next->address, address);
    errno = error;
    return address;
}

extern Next __start_milkweed_next[] __attribute__((visibility("hidden")));
extern Next __stop_milkweed_next[] __attribute__((visibility("hidden")));

/* Looks up every hooked function. dlsym is not safe in a signal handler or after vfork, so all of it is done here,
 * before the library's other constructors. Hooks that run earlier, from another library's, look up their own. */
__attribute__((constructor(101))) static void find_every_next(void) {
    for (Next *next = __start_milkweed_next; next < __stop_milkweed_next; next++) find_next(next);
}
