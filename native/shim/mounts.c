/* A path may lead this process elsewhere than it led the scan: it is in a container or a chroot, or the job has
 * mounted or unmounted something. The entries where the ways part are *covered*.
 *
 * They can part only at the root, at one of our mount points, or at one that the job began with. So those few
 * are compared with the catalog, and only when the mount table is one that has not been seen before.
 *
 * Invariants that an edit must keep:
 * - An entry stays covered for the life of the process, so threads need no lock.
 * - A check is recorded as done only after all that it covers has been. */
#include "shim.h"

#define MOST_COVERED 64  /* with more, everything is */
#define MOST_COMPARED 64 /* names in a directory that differs; with more, it is covered whole */
#define MOUNT_POINT_FIELD 4

uint32_t covered_count;
static uint32_t covered[MOST_COVERED];

static uint64_t own_changes = 1, checked_changes, checked_table;
static int64_t checked_until;

bool is_among_the_covered(uint32_t id) {
    uint32_t total = LOAD(covered_count);
    if (total > MOST_COVERED) return true;
    for (uint32_t i = 0; i < total; i++)
        if (LOAD(covered[i]) == id) return true;
    return false;
}

/* The cell is filled before it is counted. Whoever finds it filled counts it, so nobody waits. */
static void cover(uint32_t id) {
    if (!id) STORE(covered_count, MOST_COVERED + 1);
    while (!is_covered(id)) {
        uint32_t next = LOAD(covered_count), empty = 0;
        if (next < MOST_COVERED)
            __atomic_compare_exchange_n(&covered[next], &empty, id, false, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE);
        raise_to(&covered_count, next + 1);
    }
}

static bool is_the_same(uint32_t id, const struct stat *status, bool is_mount_point) {
    const Session *session = shared.session;
    const Entry *entry = &shared.entries[id];
    if (status->st_dev != session->devices[entry->device]) return false;
    if (!session->inodes_differ)
        return status->st_ino == entry->ino ||
               (!expected_ino(&shared, entry) && as_ns(status->st_ctim) == entry->ctime);
    if (id == session->landmark) return status->st_ino == session->landmark_ino;
    return !is_mount_point || as_ns(status->st_ctim) == entry->ctime;
}

/* A container has its own directories on the way to a dataset, and may still have the dataset itself. */
static void compare(uint32_t id, bool is_mount_point, char *buffer) {
    const Entry *entry = &shared.entries[id];
    if (!(entry->flags & FLAG_KNOWN) || LOAD(shared.marks[id]) & MARK_GONE || is_covered(id)) return;
    if (!has_fallback(id)) {
        if (is_mount_point && !has_fallback(entry->parent)) cover(id);
        return;
    }
    const char *path = spell_entry(&shared, id, buffer);
    struct stat status;
    if (!path || raw_stat(AT_FDCWD, path, &status, AT_SYMLINK_NOFOLLOW) < 0) return cover(id);
    if (is_the_same(id, &status, is_mount_point)) return;
    if (!(entry->flags & FLAG_BRIDGE) || !S_ISDIR(status.st_mode)) return cover(id);
    uint32_t end = entry->link;
    while (end && end < shared.catalog->entry_count && shared.entries[end].parent == id)
        if (++end - entry->link > MOST_COMPARED) return cover(id);
    for (uint32_t child = entry->link; child < end; child++) compare(child, false, buffer);
}

/* Follows each line's mount point through the catalog, a character at a time, since a line has no limit. */
typedef struct {
    unsigned field, length, digits_to_come; /* the last, of an escape such as \040 */
    uint32_t at;
    char name[LONGEST_NAME + 1];
} TableReader;

static void read_character(TableReader *reader, char character, char *buffer) {
    if (character == '\n') {
        reader->field = reader->length = reader->digits_to_come = reader->at = 0;
    } else if (reader->field != MOUNT_POINT_FIELD || reader->at == NO_ENTRY) {
        reader->field += character == ' ';
    } else if (character == '/' || character == ' ') {
        if (reader->length) reader->at = find_child(&shared, reader->at, reader->name, reader->length);
        reader->length = 0;
        reader->field += character == ' ';
        if (character == ' ' && reader->at && reader->at != NO_ENTRY) compare(reader->at, true, buffer);
    } else if (reader->digits_to_come) {
        reader->digits_to_come--;
        reader->name[reader->length - 1] = reader->name[reader->length - 1] * 8 + (character - '0');
    } else if (reader->length < sizeof reader->name) {
        reader->digits_to_come = character == '\\' ? 3 : 0;
        reader->name[reader->length++] = character == '\\' ? 0 : character;
    }
}

/* This and the next take a table in the format of mountinfo, and close it. */
static void compare_mount_points(int table, char *text, char *buffer) {
    if (table < 0) return;
    TableReader reader = {0};
    for (long size; (size = syscall(SYS_read, table, text, PATH_SIZE)) > 0;)
        for (long i = 0; i < size; i++) read_character(&reader, text[i], buffer);
    raw_close(table);
}

static uint64_t hash_table_of_mounts(int table, char *text) {
    uint64_t hash = 0;
    if (table < 0) return 0;
    for (long size; (size = syscall(SYS_read, table, text, PATH_SIZE)) > 0;) hash = hash_name(hash, text, size);
    raw_close(table);
    return hash;
}

static int open_own_table(void) {
    int table = raw_open("/proc/thread-self/mountinfo", O_RDONLY | O_CLOEXEC);
    return table >= 0 || errno != ENOENT ? table : raw_open("/proc/self/mountinfo", O_RDONLY | O_CLOEXEC);
}

static bool lacks_descriptors(int table) { return table < 0 && (errno == EMFILE || errno == ENFILE); }

__attribute__((noinline)) static bool check_again(uint64_t changes) {
    BUFFER(text);
    BUFFER(buffer);
    if (!text || !buffer) return false;
    int table = open_own_table();
    if (lacks_descriptors(table)) return changes == LOAD(checked_changes);
    uint64_t hash = hash_table_of_mounts(table, text); /* 0 without /proc */
    bool is_known = hash ? hash == LOAD(checked_table) || hash == LOAD(shared.session->harmless_mounts)
                         : changes == LOAD(checked_changes);
    if (!is_known) {
        compare(0, false, buffer);
        if (lacks_descriptors(table = open_own_table())) return false;
        compare_mount_points(table, text, buffer);
        if (lacks_descriptors(table = open_in_session("mounts", O_RDONLY))) return false;
        compare_mount_points(table, text, buffer);
        /* If the table has changed meanwhile, it is not the one of this hash that was compared. */
        if (hash != hash_table_of_mounts(open_own_table(), text)) hash = 0;
        if (hash && !LOAD(covered_count)) STORE(shared.session->harmless_mounts, hash);
    }
    STORE(checked_table, hash);
    STORE(checked_until, now_ms() + RECHECK_MS);
    STORE(checked_changes, changes);
    return true;
}

bool check_mounts(void) {
    uint64_t changes = LOAD(own_changes) + LOAD(shared.session->mount_changes);
    return (changes == LOAD(checked_changes) && now_ms() < LOAD(checked_until)) || check_again(changes);
}

void after_own_mounts_may_have_changed(void) { ADD(own_changes, 1); }

/* Other processes share the mounts. And this thread's may be its own, which no other's check would see. */
void after_mounting(void) {
    KEEP_ERRNO;
    if (has_session()) ADD(shared.session->mount_changes, 1);
    if (has_catalog()) check_mounts();
}
