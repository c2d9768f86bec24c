/* mmap, and the calls that change a mapping. A page fault cannot be interposed, so a stream is mapped from a whole
 * copy; or else from the source, until mappings.c has one to put in its place. */
#include <stdarg.h>
#include <sys/mman.h>

#include "shim.h"

typedef void *Mapper(void *, size_t, int, int, int, off_t);

/* Allocators call these hooks while they start, when dlsym must not. */
static void *map_as_given(Mapper *next, void *address, size_t size, int protection, int flags, int fd, off_t at) {
    if (flags & MAP_FIXED) begin_remapping();
    void *mapping = next ? next(address, size, protection, flags, fd, at)
                         : (void *)syscall(SYS_mmap, address, size, protection, flags, fd, at);
    if (!(flags & MAP_FIXED)) return mapping;
    if (mapping != MAP_FAILED) after_unmapping(address, size);
    end_remapping();
    return mapping;
}

static int open_checkpoint_to_map(int fd) {
    KEEP_ERRNO;
    uint64_t size;
    int copy = open_checkpoint(fd, &size);
    if (copy >= 0 && !streams[fd].counted_whole) count_read(ORIGIN_NODE, size);
    if (copy >= 0) tell_tracer(ORIGIN_NODE);
    streams[fd].counted_whole = true;
    return copy;
}

static void *map(Mapper *next, void *address, size_t size, int protection, int flags, int fd, off_t at) {
    if (!next || flags & MAP_ANONYMOUS) return map_as_given(next, address, size, protection, flags, fd, at);
    attend_to_mappings();
    int token = -1, copy = is_a_checkpoint(fd) ? open_checkpoint_to_map(fd) : open_copy_to_map(fd, &token);
    if (copy == FAILED) return MAP_FAILED;
    void *mapping = map_as_given(next, address, size, protection, flags, copy >= 0 ? copy : fd, at);
    if (copy >= 0) raw_close(copy);
    if (token >= 0) follow_mapping(mapping, size, fd, token);
    if (mapping != MAP_FAILED || errno != EPERM || !(protection & PROT_EXEC)) return mapping;
    /* The tier may be mounted noexec. */
    int source = copy >= 0 ? fd : open_source_of(fd);
    if (source < 0) return errno = EPERM, MAP_FAILED;
    mapping = map_as_given(next, address, size, protection, flags, source, at);
    if (source != fd) raw_close(source);
    return mapping;
}

UNLISTED_HOOK(void *, mmap, (void *address, size_t size, int protection, int flags, int fd, off_t at)) {
    return map(NEXT_IF_FOUND(mmap), address, size, protection, flags, fd, at);
}

UNLISTED_HOOK(void *, mmap64, (void *address, size_t size, int protection, int flags, int fd, off_t at)) {
    return map(NEXT_IF_FOUND(mmap64), address, size, protection, flags, fd, at);
}

#define NEXT_OR_KERNEL(name, ...) \
    (NEXT_IF_FOUND(name) ? (long)NEXT_IF_FOUND(name)(__VA_ARGS__) : syscall(SYS_##name, __VA_ARGS__))

UNLISTED_HOOK(int, munmap, (void *address, size_t size)) {
    begin_remapping();
    int result = NEXT_OR_KERNEL(munmap, address, size);
    if (result == 0) after_unmapping(address, size);
    end_remapping();
    attend_to_mappings();
    return result;
}

UNLISTED_HOOK(int, mprotect, (void *address, size_t size, int protection)) {
    begin_remapping();
    int result = NEXT_OR_KERNEL(mprotect, address, size, protection);
    end_remapping();
    return result;
}

HOOK(int, pkey_mprotect, (void *address, size_t size, int protection, int key)) {
    __typeof__(&hook_pkey_mprotect) next = NEXT(pkey_mprotect);
    begin_remapping();
    int result = next(address, size, protection, key);
    end_remapping();
    return result;
}

UNLISTED_HOOK(void *, mremap, (void *address, size_t size, size_t new_size, int flags, ...)) {
    va_list rest;
    va_start(rest, flags);
    void *wanted = flags & ~MREMAP_MAYMOVE ? va_arg(rest, void *) : NULL;
    va_end(rest);
    begin_remapping();
    void *mapping = (void *)NEXT_OR_KERNEL(mremap, address, size, new_size, flags, wanted);
    if (mapping != MAP_FAILED && flags & MREMAP_FIXED) after_unmapping(mapping, new_size);
    if (mapping != MAP_FAILED) after_remapping(address, size, mapping, new_size);
    end_remapping();
    return mapping;
}
