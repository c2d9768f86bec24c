/* mmap, and the calls that change a mapping. A page fault cannot be interposed, so a stream is mapped from a whole
 * copy; or else from the source, until mappings.c has one to put in its place. */
#include <stdarg.h>
#include <sys/mman.h>

#include "copies.h"
#include "descriptors.h"
#include "mappings.h"
#include "session.h"

typedef void *Mapper(void *, size_t, int, int, int, off_t);

/* Makes the mapping, by the kernel if there is no `next`: allocators map while they start, when dlsym must not. */
static void *map_as_given(Mapper *next, void *address, size_t size, int protection, int flags, int fd, off_t at) {
    if (flags & MAP_FIXED) begin_remapping();
    void *mapping = next ? next(address, size, protection, flags, fd, at)
                         : (void *)syscall(SYS_mmap, address, size, protection, flags, fd, at);
    if (!(flags & MAP_FIXED)) return mapping;
    if (mapping != MAP_FAILED) after_unmapping(address, size);
    end_remapping();
    return mapping;
}

/* Returns whether the file may be a database's, whose readers learn of changes through a locked file beside it. */
static bool is_beside_a_lock(uint32_t id) {
    if (!has_fallback(id) || !was_locked(shared.entries[shared.entries[id].parent].hash)) return false;
    BUFFER(buffer);
    if (is_first_on_node(shared.entries[id].hash))
        count_bypass(BYPASS_JOURNALED, buffer ? format_entry_path(&shared, id, buffer) : NULL, shared.entries[id].size);
    return true;
}

/* Returns the entry if the descriptor is a copy's, and is to be mapped as that; or else 0. */
static uint32_t copy_to_be_mapped(int fd) {
    KEEP_ERRNO;
    struct stat status;
    if (!may_be_held(fd) || raw_fstat(fd, &status) < 0 || entry_held_by(fd, &status) == NO_ENTRY) return 0;
    catch_up_with_source(fd);
    if (may_be_held(fd) && is_beside_a_lock(held[fd].entry)) give_back_source(fd);
    return may_be_held(fd) ? held[fd].entry : 0;
}

/* Returns a stream's copy to map, if memory allows. A whole copy lies on a tier, but a shard may be in the window. */
static int copy_of_stream(int fd, uint32_t id, int *interest) {
    bool asks_first = shared.session->places.has_tier_in_memory;
    int copy = !asks_first || take_memory_to_map(id) ? open_copy_to_map(fd, interest) : NO_COPY;
    if (asks_first || copy < 0 || !is_in_memory(copy) || take_memory_to_map(id)) return copy;
    return raw_close(copy), NO_COPY;
}

static void *map(Mapper *next, void *address, size_t size, int protection, int flags, int fd, off_t at) {
    if (!next || flags & MAP_ANONYMOUS) return map_as_given(next, address, size, protection, flags, fd, at);
    attend_to_mappings();
    uint32_t id = copy_to_be_mapped(fd), streamed = may_be_streamed(fd) ? streams[fd].entry : 0;
    /* Python keeps a duplicate of what it maps, which would hold the copy in memory just as well. */
    if (id && !keep_counted(fd, id) && is_in_memory(fd) && !take_memory_to_map(id))
        give_back_source_with_twin(fd), id = 0;
    int interest = -1,
        copy = streamed && !is_beside_a_lock(streamed) ? copy_of_stream(fd, streamed, &interest) : NO_COPY;
    if (copy == FAILED) return MAP_FAILED;
    void *mapping = map_as_given(next, address, size, protection, flags, copy >= 0 ? copy : fd, at);
    if (id || copy >= 0) follow_mapped_copy(mapping, size, id ? fd : copy, id ?: streamed);
    if (copy >= 0) raw_close(copy);
    if (interest >= 0) follow_mapping(mapping, size, fd, interest);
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
