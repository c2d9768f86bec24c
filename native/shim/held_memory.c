/* Limits the copies in memory that programs have open or mapped. The kernel can drop a page of the source when the job
 * needs the memory, but nobody can free such a copy.
 *
 * We see neither `close` nor the end of a process. So a descriptor's count is refunded when its number comes again,
 * and the agent counts afresh whenever the total is high (store/room/held_memory.py). */
#include <linux/magic.h>
#include <sys/vfs.h>

#include "copies.h"
#include "descriptors.h"
#include "session.h"

static struct {
    uint32_t entry, ticket;
} counted[MAX_FD];

/* Returns what tells valid counts from void ones. A recount voids them all, and a child's are its parent's. */
static uint32_t current_ticket(void) { return LOAD(shared.session->memory.recounts) << 22 ^ syscall(SYS_getpid); }

bool is_in_memory(int fd) {
    KEEP_ERRNO;
    struct statfs system;
    return syscall(SYS_fstatfs, fd, &system) == 0 && (system.f_type == TMPFS_MAGIC || system.f_type == RAMFS_MAGIC);
}

static bool take_memory(uint32_t id) {
    Session *session = shared.session;
    int64_t size = shared.entries[id].size;
    if (ADD(session->memory.held_in_memory, size) + size <= LOAD(session->memory.most_held_in_memory) ||
        !has_fallback(id))
        return true;
    ADD(session->memory.held_in_memory, -size);
    return false;
}

void count_as_lacking_memory(uint32_t id) {
    BUFFER(path);
    if (is_first_on_node(shared.entries[id].hash))
        count_bypass(BYPASS_NOT_BY_READ, path ? format_entry_path(&shared, id, path) : NULL, shared.entries[id].size);
    STORE(shared.session->stats.lacked_memory_to_map, true);
}

bool take_memory_to_map(uint32_t id) { return take_memory(id) || (count_as_lacking_memory(id), false); }

bool keep_counted(int fd, uint32_t id) {
    if ((unsigned)fd >= MAX_FD || counted[fd].entry != id) return false;
    counted[fd].ticket = 0;
    return true;
}

void refund_memory(int fd) {
    if ((unsigned)fd >= MAX_FD || !counted[fd].entry) return;
    if (counted[fd].ticket == current_ticket())
        ADD(shared.session->memory.held_in_memory, -(int64_t)shared.entries[counted[fd].entry].size);
    counted[fd].entry = 0;
}

bool take_memory_to_hold(int fd, uint32_t id) {
    refund_memory(fd);
    if (!take_memory(id)) return false;
    if ((unsigned)fd < MAX_FD) counted[fd].entry = id, counted[fd].ticket = current_ticket();
    return true;
}
