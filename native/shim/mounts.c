/* A path may lead this process elsewhere than it leads the agent: it is in a container or a chroot, or the job has
 * mounted or unmounted something. No entry is trusted where it does.
 *
 * Most processes have the agent's table of mounts, and need no more. Any other asks the kernel once about each
 * directory that it uses.
 *
 * Invariants that an edit must keep:
 * - A mount point that has differed once counts as different for the life of the process, so threads need no lock.
 * - A check is recorded as done only after all that it has found has been. */
#include "lookup.h"
#include "session.h"

#define MOST_DIFFERENT 64        /* With more, no entry is trusted. */
#define CHECKED_DIRECTORIES 4096 /* A process remembers this many directories that lead where the agent's do. */
enum { DEVICE_FIELD = 2, MOUNT_POINT_FIELD = 4 };

static uint64_t different[MOST_DIFFERENT]; /* the hashes of their paths, each with its lowest bit set */
static uint32_t different_count;

static uint64_t own_changes = 1, checked_changes, checked_table;
static uint32_t checked_entries; /* how many the catalog had, or 0 if the table was the agent's to the letter */
static int64_t checked_until;

static bool is_different(uint64_t hash) {
    uint32_t total = LOAD(different_count);
    for (uint32_t i = 0; i < SMALLER(total, MOST_DIFFERENT); i++)
        if (LOAD(different[i]) == (hash | 1)) return true;
    return total > MOST_DIFFERENT;
}

/* Notes a mount point. The cell is filled before it is counted, and whoever finds it filled counts it. */
static void note_as_different(uint64_t hash) {
    while (!is_different(hash)) {
        uint32_t next = LOAD(different_count);
        uint64_t empty = 0;
        if (next < MOST_DIFFERENT)
            __atomic_compare_exchange_n(&different[next], &empty, hash | 1, false, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE);
        raise_to(&different_count, next + 1);
    }
}

/* For each mount point that the catalog has: the sum of this process's mounts there, less that of the agent's. */
typedef struct {
    uint64_t count;
    struct {
        uint64_t point, sum;
    } rows[PATH_SIZE / 16 - 1];
} Balance;

/* Reads a table a character at a time, since a line has no limit. */
typedef struct {
    unsigned field, length, digits_to_come; /* the last, of an escape such as \040 */
    uint64_t mount, point;                  /* hashes: of the device and its directory, and of the path */
    char name[LONGEST_NAME + 1];
} TableReader;

static void add_mount(Balance *balance, uint64_t point, uint64_t amount) {
    if (find_tag(&shared, point) == NO_ENTRY) return;
    size_t row = 0;
    while (row < balance->count && balance->rows[row].point != point) row++;
    if (row == sizeof balance->rows / sizeof *balance->rows) return note_as_different(point);
    if (row == balance->count) balance->rows[balance->count++] = (__typeof__(*balance->rows)){point, 0};
    balance->rows[row].sum += amount;
}

static void read_character(TableReader *reader, char character, Balance *balance, int sign) {
    if (character == '\n') {
        reader->field = reader->length = reader->digits_to_come = reader->mount = reader->point = 0;
    } else if (reader->field != MOUNT_POINT_FIELD) {
        if (reader->field >= DEVICE_FIELD && reader->field < MOUNT_POINT_FIELD)
            reader->mount = mix(reader->mount, character);
        reader->field += character == ' ';
    } else if (character == '/' || character == ' ') {
        if (reader->length) reader->point = hash_name(reader->point, reader->name, reader->length);
        reader->length = 0;
        reader->field += character == ' ';
        if (character == ' ') add_mount(balance, reader->point, sign * reader->mount);
    } else if (reader->digits_to_come) {
        reader->digits_to_come--;
        reader->name[reader->length - 1] = reader->name[reader->length - 1] * 8 + (character - '0');
    } else if (reader->length < sizeof reader->name) {
        reader->digits_to_come = character == '\\' ? 3 : 0;
        reader->name[reader->length++] = character == '\\' ? 0 : character;
    }
}

/* Adds a table in the format of mountinfo to the balance, and closes it. */
static void add_table(int table, char *text, Balance *balance, int sign) {
    if (table < 0) return note_as_different(0);
    TableReader reader = {0};
    for (long size; (size = syscall(SYS_read, table, text, PATH_SIZE)) > 0;)
        for (long i = 0; i < size; i++) read_character(&reader, text[i], balance, sign);
    raw_close(table);
}

static uint64_t hash_table_of_mounts(int table, char *text) {
    uint64_t hash = 0;
    if (table < 0) return 0;
    for (long size; (size = syscall(SYS_read, table, text, PATH_SIZE)) > 0;)
        for (long i = 0; i < size; i++) hash = (hash + (uint8_t)text[i]) * 0x100000001b3; /* however reads cut it */
    raw_close(table);
    return hash;
}

static int open_own_table(void) {
    int table = raw_open("/proc/thread-self/mountinfo", O_RDONLY | O_CLOEXEC);
    return table >= 0 || errno != ENOENT ? table : raw_open("/proc/self/mountinfo", O_RDONLY | O_CLOEXEC);
}

static bool lacks_descriptors(int table) { return table < 0 && (errno == EMFILE || errno == ENFILE); }

static bool compare_tables(char *text, char *buffer) {
    Balance *balance = memset(buffer, 0, sizeof *balance);
    int table = open_own_table();
    if (lacks_descriptors(table)) return false;
    add_table(table, text, balance, 1);
    if (lacks_descriptors(table = open_in_session("mounts", O_RDONLY))) return false;
    add_table(table, text, balance, -1);
    for (size_t row = 0; row < balance->count; row++)
        if (balance->rows[row].sum) note_as_different(balance->rows[row].point);
    return true;
}

__attribute__((noinline)) static bool check_again(uint64_t changes) {
    static uint64_t agents_table;
    BUFFER(text);
    BUFFER(buffer);
    if (!text || !buffer) return false;
    uint32_t entries = LOAD(shared.catalog->entry_count);
    int table = open_own_table();
    if (lacks_descriptors(table)) return changes == LOAD(checked_changes) && !LOAD(checked_entries);
    uint64_t hash = hash_table_of_mounts(table, text); /* 0 without /proc */
    if (!LOAD(agents_table)) STORE(agents_table, hash_table_of_mounts(open_in_session("mounts", O_RDONLY), text));
    if (hash && hash == LOAD(agents_table))
        entries = 0;
    else if ((hash != LOAD(checked_table) || entries != LOAD(checked_entries) || !hash) &&
             !compare_tables(text, buffer))
        return false;
    STORE(checked_table, hash ?: changes);
    STORE(checked_entries, entries);
    STORE(checked_until, now_ms() + RECHECK_MS);
    STORE(checked_changes, changes);
    return true;
}

Mounts check_mounts(void) {
    uint64_t changes = LOAD(own_changes) + LOAD(shared.session->findings.mount_changes);
    uint32_t entries = LOAD(checked_entries);
    bool is_known = changes == LOAD(checked_changes) && now_ms() < LOAD(checked_until) &&
                    (!entries || entries == LOAD(shared.catalog->entry_count));
    if (!is_known && !check_again(changes)) return UNKNOWN_MOUNTS;
    return LOAD(different_count) ? OTHER_MOUNTS : SAME_MOUNTS;
}

static bool leads_to(uint32_t id) {
    const Entry *entry = &shared.entries[id];
    BUFFER(buffer);
    const char *path = buffer ? format_entry_path(&shared, id, buffer) : NULL;
    struct stat status;
    if (!path || raw_stat(AT_FDCWD, path, &status, AT_SYMLINK_NOFOLLOW) < 0) return false;
    uint64_t device = LOAD(shared.session->findings.devices[entry->device]);
    if (device && device != status.st_dev) return false;
    return (status.st_ino == entry->ino && (device || as_ns(status.st_ctim) == entry->ctime)) ||
           (shared.session->findings.inodes_differ && as_ns(status.st_ctim) == entry->ctime);
}

bool is_on_other_mount(uint32_t id) {
    static uint64_t remembered[CHECKED_DIRECTORIES]; /* These are directories that lead where the agent's do. */
    for (; shared.entries[id].device == VIRTUAL_DEVICE; id = shared.entries[id].parent)
        if (is_different(shared.entries[id].hash)) return true;
    if (!S_ISDIR(shared.entries[id].mode) && !is_different(shared.entries[id].hash)) id = shared.entries[id].parent;
    uint64_t key = mix(mix(LOAD(checked_table), id), shared.entries[id].ino) | 1;
    if (LOAD(remembered[id % CHECKED_DIRECTORIES]) == key) return false;
    if (id && !leads_to(id)) return true;
    STORE(remembered[id % CHECKED_DIRECTORIES], key);
    return false;
}

void after_own_mounts_may_have_changed(void) { ADD(own_changes, 1); }

/* Has all processes check their mounts again. This thread does so now, since its mounts may be its own. */
void after_mounting(void) {
    KEEP_ERRNO;
    if (has_session()) ADD(shared.session->findings.mount_changes, 1);
    if (has_catalog()) check_mounts();
}
