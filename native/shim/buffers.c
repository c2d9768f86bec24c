/* Buffers for paths, and the paths of descriptors, without malloc or stdio. */
#include <sys/mman.h>

#include "base.h"

#define BUFFERS 64
static _Alignas(uint64_t) char buffers[BUFFERS][PATH_SIZE];
static bool taken[BUFFERS];

char *take_buffer(void) {
    for (int i = 0; i < BUFFERS; i++)
        if (!__atomic_test_and_set(&taken[i], __ATOMIC_ACQUIRE)) return buffers[i];
    KEEP_ERRNO;
    long address = syscall(SYS_mmap, NULL, PATH_SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return address == -1 ? NULL : (char *)address;
}

void return_buffer(char *const *buffer) {
    uintptr_t index = ((uintptr_t)*buffer - (uintptr_t)buffers) / PATH_SIZE;
    if (index < BUFFERS)
        __atomic_clear(&taken[index], __ATOMIC_RELEASE);
    else if (*buffer)
        syscall(SYS_munmap, *buffer, PATH_SIZE);
}

const char *format_descriptor_path(char *buffer, int fd) {
    static const char prefix[] = "/proc/self/fd/";
    char *start = buffer + FD_PATH_SIZE - 1;
    *start = '\0';
    unsigned rest = fd;
    do *--start = '0' + rest % 10;
    while (rest /= 10);
    return memcpy(start - (sizeof prefix - 1), prefix, sizeof prefix - 1);
}

bool names_a_descriptor(const char *path) {
    if (!path || path[0] != '/' || (path[1] != 'p' && path[1] != 'd')) return false;
    return (!strncmp(path, "/proc/", 6) || !strncmp(path, "/dev/fd/", 8) || !strncmp(path, "/dev/std", 8));
}
