/* Overwrites the munmap that dlsym finds, as Open MPI, UCX and libfabric do, and prints which calls it then hears of.
 * It maps the file that it is given, too. */
#include <dlfcn.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#define LARGE (64 << 20) /* malloc maps so large a block by itself */

static volatile int heard;

static int intercept_munmap(void *start, size_t size) { return heard++, syscall(SYS_munmap, start, size); }

static void overwrite(char *function, void *replacement) {
#ifdef __x86_64__
    unsigned char jump[12] = {0x48, 0xb8, [10] = 0xff, 0xe0}; /* movabs to rax; jmp rax */
    memcpy(jump + 2, &replacement, 8);
#else
    uint32_t jump[4] = {0x58000050, 0xd61f0200}; /* ldr x16 with the address that follows; br x16 */
    memcpy(jump + 2, &replacement, 8);
#endif
    char *page = function - (uintptr_t)function % getpagesize();
    if (mprotect(page, function + sizeof jump - page, PROT_READ | PROT_WRITE | PROT_EXEC)) abort();
    memcpy(function, jump, sizeof jump);
    __builtin___clear_cache(function, function + sizeof jump);
}

int main(int count, char **words) {
    void *libc = dlopen("libc.so.6", RTLD_NOW);
    for (const char **name = (const char *[]){"mmap", "mmap64", "munmap", "mremap", "mprotect", "madvise", "brk", "shmdt", NULL}; *name; name++)
        if (dlsym(RTLD_DEFAULT, *name) != dlsym(libc, *name) || dlsym(RTLD_NEXT, *name) != dlsym(libc, *name))
            printf("foreign-%s ", *name);
    overwrite(dlsym(RTLD_DEFAULT, "munmap"), intercept_munmap);
    void *volatile block = malloc(LARGE);
    free(block);
    printf("free %d ", heard);
    char *mapping = mmap(NULL, 5, PROT_READ, MAP_PRIVATE, open(words[count - 1], O_RDONLY), 0);
    printf("%.5s ", mapping);
    munmap(mapping, 5);
    printf("munmap %d\n", heard);
}
