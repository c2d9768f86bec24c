/* The file of records, which every process of the command maps.
 *
 * A thread fills a block of its own, for speed alone: slots are taken by an atomic counter inside
 * the block, so a signal handler or a cloned child that shares the block is safe too. A slot's
 * first byte is stored last, so a process that is killed leaves no half record. */
#include <sys/mman.h>
#include <sys/resource.h>
#include <time.h>

#include "tracer.h"

#define SLOTS (BLOCK_BYTES / SLOT_BYTES)
#define TEXT_BYTES (SLOT_BYTES - 1)
#define SMALLEST_PAGE 4096
#define SHARE_OF_ADDRESSES 32
#define RETRY_AFTER 4096 /* A full disk is tried again after this many dropped calls. */

union slot {
    struct record record;
    struct {
        uint8_t tag;
        char text[TEXT_BYTES];
    };
    struct {
        uint64_t no_tag;
        uint64_t taken;
    };
};
_Static_assert(sizeof(union slot) == SLOT_BYTES, "a record fills one slot");

struct header *header;
static uint64_t mapped_blocks;
static PER_THREAD union slot *block;
static PER_THREAD union slot *block_without_room;
static PER_THREAD unsigned refusals;

/* Returns how many blocks to map. Under `ulimit -v`, the job needs its address space more than we do. */
static uint64_t blocks_to_map(const struct header *found) {
    struct rlimit limit = {RLIM_INFINITY, RLIM_INFINITY};
    syscall(SYS_prlimit64, 0, RLIMIT_AS, NULL, &limit);
    uint64_t allowed = found->first_block + limit.rlim_cur / SHARE_OF_ADDRESSES / BLOCK_BYTES;
    return allowed < found->block_limit ? allowed : found->block_limit;
}

bool buffer_attach(const char *path) {
    long descriptor = syscall(SYS_openat, AT_FDCWD, path, O_RDWR | O_CLOEXEC);
    if (descriptor < 0) return false;
    struct header found;
    if (syscall(SYS_pread64, descriptor, &found, sizeof found, 0L) == sizeof found && found.magic == TRACE_MAGIC &&
        found.version == TRACE_VERSION) {
        mapped_blocks = blocks_to_map(&found);
        long address =
            syscall(SYS_mmap, NULL, mapped_blocks * BLOCK_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0L);
        if (address != -1) {
            syscall(SYS_madvise, address, mapped_blocks * BLOCK_BYTES, MADV_DONTDUMP);
            header = (struct header *)address;
        }
    }
    syscall(SYS_close, descriptor);
    return header != NULL;
}

/* Returns whether the disk has room for a block. The file is sparse, so on a full disk our first
 * store to a page would raise SIGBUS. When the kernel makes that store, the same fault is only
 * EFAULT. The store lands where it can't be taken for a tag. */
static bool find_room(union slot *fresh) {
    for (size_t at = 0; at < BLOCK_BYTES; at += SMALLEST_PAGE) {
        struct timespec *scratch = (struct timespec *)((char *)fresh + at) + 1;
        if (syscall(SYS_clock_getres, CLOCK_MONOTONIC, scratch) != 0) return false;
        *scratch = (struct timespec){0};
    }
    return true;
}

static union slot *new_block(void) {
    union slot *fresh = __atomic_exchange_n(&block_without_room, NULL, __ATOMIC_RELAXED);
    if (!fresh) {
        if (LOAD(header->next_block) >= mapped_blocks) return NULL;
        uint64_t number = ADD(header->next_block, 1);
        if (number >= mapped_blocks) return NULL;
        fresh = (union slot *)header + number * SLOTS;
        refusals = 0;
    }
    if (refusals++ % RETRY_AFTER == 0 && find_room(fresh)) return fresh;
    block_without_room = fresh;
    return NULL;
}

static union slot *take(size_t count) {
    for (union slot *current = block;; block = current) {
        if (current) {
            uint64_t first = 1 + ADD(current->taken, count);
            if (first + count <= SLOTS) return current + first;
        }
        if (!(current = new_block())) return block = NULL;
    }
}

void buffer_leave_block(void) { block = block_without_room = NULL; }

uint32_t buffer_add_name(const char *name, size_t length) {
    size_t count = length / TEXT_BYTES + 1; /* This leaves room for a NUL, which an empty slot already has. */
    union slot *slots = take(count);
    if (!slots) return LOST_NAME;
    for (size_t index = count; index-- > 0;) {
        size_t left = length - index * TEXT_BYTES;
        memcpy(slots[index].text, name + index * TEXT_BYTES, left < TEXT_BYTES ? left : TEXT_BYTES);
        STORE(slots[index].tag, index ? TAG_NAME_GOES_ON : TAG_NAME);
    }
    return slots - (union slot *)header;
}

size_t buffer_copy_name(uint32_t name, char *into) {
    size_t length = 0;
    for (const union slot *slot = (union slot *)header + name;; slot++) {
        size_t piece = strnlen(slot->text, TEXT_BYTES);
        memcpy(into + length, slot->text, piece);
        length += piece;
        if (piece < TEXT_BYTES) return length;
    }
}

void buffer_add(const struct record *record) {
    union slot *slot = record->name == LOST_NAME ? NULL : take(1);
    if (slot) {
        memcpy(slot->text, (const char *)record + 1, TEXT_BYTES);
        STORE(slot->tag, record->call);
    } else if (LOAD(header->next_block) >= header->block_limit) {
        ADD(header->dropped_at_limit, 1);
    } else {
        ADD(header->dropped_for_room, 1);
    }
}
