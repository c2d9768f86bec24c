/* Hooks mmap and munmap. Allocators call both while they start, and dlsym would then deadlock, since
 * it allocates. So until the constructor has run, a call that can't concern a file goes to the kernel. */
#include <sys/mman.h>

#include "tracer.h"

#define MAPPING_BITS 16 /* By default, Linux allows a process 65,530 mappings. */
#define PROBES 32

/* This holds the traced mappings by their first address, so that munmap can name the file. */
static struct mapping {
    uintptr_t address;
    struct file file;
} mappings[1 << MAPPING_BITS];
static int live;

static struct mapping *find(uintptr_t address, uintptr_t holding) {
    size_t home = address * 0x9e3779b97f4a7c15 >> (64 - MAPPING_BITS);
    for (size_t probe = 0; probe < PROBES; probe++) {
        struct mapping *mapping = &mappings[(home + probe) % (1 << MAPPING_BITS)];
        uintptr_t expected = holding;
        if (LOAD(mapping->address) == holding && __atomic_compare_exchange_n(&mapping->address, &expected, address,
                                                                             false, __ATOMIC_ACQ_REL, __ATOMIC_RELAXED))
            return mapping;
    }
    return NULL;
}

static void remember(uintptr_t address, struct file file) {
    struct mapping *mapping = find(address, address);
    if (!mapping && (mapping = find(address, 0))) ADD(live, 1);
    if (mapping) mapping->file = file;
}

#define MMAP(symbol)                                                                                                \
    UNLISTED_HOOK(void *, symbol, (void *hint, size_t size, int protection, int flags, int file, off_t at)) {       \
        bool anonymous = flags & MAP_ANONYMOUS;                                                                     \
        if (anonymous && !NEXT_IF_FOUND(symbol))                                                                    \
            return (void *)syscall(SYS_mmap, hint, size, protection, flags, file, at);                              \
        struct traced call;                                                                                         \
        if (anonymous || !begin_on(&call, CALL_MMAP, file))                                                         \
            return CALL_NEXT(symbol, MAP_FAILED, (hint, size, protection, flags, file, at));                        \
        void *result = CALL_NEXT(symbol, MAP_FAILED, (hint, size, protection, flags, file, at));                    \
        end(&call, (intptr_t)result);                                                                               \
        call.record.offset = at;                                                                                    \
        call.record.size = size;                                                                                    \
        call.record.flags = flags & ((1 << PROTECTION_SHIFT) - 1);                                                  \
        call.record.flags |= (unsigned)protection << PROTECTION_SHIFT;                                              \
        if (result != MAP_FAILED) remember((uintptr_t)result, (struct file){call.record.name, call.record.origin}); \
        finish(&call);                                                                                              \
        return result;                                                                                              \
    }

MMAP(mmap)
MMAP(mmap64)

UNLISTED_HOOK(int, munmap, (void *start, size_t size)) {
    uintptr_t address = (uintptr_t)start;
    struct mapping *mapping = address && LOAD(live) ? find(address, address) : NULL;
    if (!mapping)
        return NEXT_IF_FOUND(munmap) ? CALL_NEXT(munmap, -1, (start, size)) : syscall(SYS_munmap, start, size);
    struct file file = mapping->file;
    STORE(mapping->address, 0);
    ADD(live, -1);
    struct traced call;
    begin(&call, CALL_MUNMAP);
    call.record.name = file.name;
    call.record.origin = file.origin;
    call.record.offset = address;
    call.record.size = size;
    int result = CALL_NEXT(munmap, -1, (start, size));
    end(&call, result);
    finish(&call);
    return result;
}
