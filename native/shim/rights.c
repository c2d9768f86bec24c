/* Nothing is served that the source would refuse. Only the source can judge that: it may squash root, read ACLs or
 * have its own idea of our groups. So it is asked, once for each kind of thread and each kind of entry, and the
 * node's processes share its answers. A whole dataset usually has two kinds of entry: files and directories.
 *
 * Invariants that an edit must keep:
 * - Only a yes is kept. After a no, the program's own call goes to the source, and gets the source's error.
 * - A yes holds for other entries only if the one asked about is still as the catalog has it.
 * - A yes is never taken back. A directory that may come to refuse is doubted (attributes.c), and its next survey
 *   gives it other attributes. */
#include <linux/capability.h>

#include "lookup.h"
#include "session.h"

#define FACCESSAT2 439 /* on every architecture */
#define NEARBY_CELLS 4
#define UNMAPPED_GROUP 65534 /* how a user namespace shows each group that it lacks */

static uint64_t changes = 1;
static bool has_ids_for_files;

/* The general model of thread-local storage may allocate. */
static __thread __attribute__((tls_model("initial-exec"))) struct {
    Rights rights;
    uint64_t changes;
    int64_t until;
} known;

void after_rights_changed(bool for_files_only) {
    if (for_files_only) STORE(has_ids_for_files, true);
    ADD(changes, 1);
}

/* Returns a hash of the thread's groups. Any that cannot be told apart are taken to be this process's alone. */
static uint64_t hash_groups(gid_t own) {
    BUFFER(buffer);
    long total = buffer ? syscall(SYS_getgroups, PATH_SIZE / sizeof own, buffer) : -1;
    uint64_t hash = mix(total, own);
    bool is_unclear = total < 0 || own == UNMAPPED_GROUP;
    for (long i = 0; i < total; i++) {
        gid_t group;
        memcpy(&group, buffer + i * sizeof group, sizeof group);
        hash = mix(hash, group);
        is_unclear |= group == UNMAPPED_GROUP;
    }
    return is_unclear ? mix(mix(hash, syscall(SYS_getpid)), LOAD(changes)) : hash;
}

static Rights read_rights(void) {
    /* Sandboxes forbid setfsuid, so it is called only in programs that have called it themselves. */
    bool for_files = LOAD(has_ids_for_files);
    uid_t user = syscall(for_files ? SYS_setfsuid : SYS_geteuid, -1), real_user = syscall(SYS_getuid);
    gid_t group = syscall(for_files ? SYS_setfsgid : SYS_getegid, -1);
    struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
    struct __user_cap_data_struct capabilities[2] = {0};
    syscall(SYS_capget, &header, capabilities);
    struct stat namespace = {0};
    raw_stat(AT_FDCWD, "/proc/self/ns/user", &namespace, 0);
    uint32_t effective = capabilities[0].effective; /* those that concern files are all in the first word */
    Rights rights = mix(mix(mix(hash_groups(group), user), effective), namespace.st_ino) << 2;
    if (user != cache_owner) rights |= OF_ANOTHER_USER;
    if (user != real_user || group != syscall(SYS_getgid) || effective != (real_user ? 0 : capabilities[0].permitted))
        rights |= REAL_IDS_DIFFER;
    return rights;
}

Rights own_rights(void) {
    uint64_t now_changes = LOAD(changes);
    int64_t now = now_ms();
    if (known.changes != now_changes || now >= known.until) {
        known.rights = read_rights();
        known.until = now + RECHECK_MS;
        STORE(known.changes, now_changes); /* last, for a signal handler's sake */
    }
    return known.rights;
}

static uint64_t key_of_access(Rights rights, uint64_t subject, int wanted) {
    return mix(rights + wanted * 4, subject) | 1;
}
static uint64_t *cell_for(uint64_t access_key, int nth) {
    return &shared.session->findings.allowed[((access_key >> 32) + nth) % ALLOWED_CELLS];
}

static bool is_kept(uint64_t access_key) {
    for (int nth = 0; nth < NEARBY_CELLS; nth++)
        if (LOAD(*cell_for(access_key, nth)) == access_key) return true;
    return false;
}

static void keep(uint64_t access_key) {
    int nth = 0;
    while (nth < NEARBY_CELLS && LOAD(*cell_for(access_key, nth))) nth++;
    STORE(*cell_for(access_key, nth < NEARBY_CELLS ? nth : now_ms() % NEARBY_CELLS), access_key);
}

/* Asks the source. Before Linux 5.8, `access` can only judge by the real ids, so then the file is opened. */
static bool may_read(Rights rights, const char *path) {
    if (!(rights & REAL_IDS_DIFFER)) return syscall(SYS_faccessat, AT_FDCWD, path, R_OK) == 0;
    if (syscall(FACCESSAT2, AT_FDCWD, path, R_OK, AT_EACCESS) == 0) return true;
    int fd = errno == ENOSYS || errno == EPERM ? raw_open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC) : -1;
    if (fd >= 0) raw_close(fd);
    return fd >= 0;
}

__attribute__((noinline)) static bool ask_source(uint32_t id, int wanted) {
    const Entry *entry = &shared.entries[id];
    BUFFER(buffer);
    const char *path = buffer ? format_entry_path(&shared, id, buffer) : NULL;
    if (!path || path - buffer < 2) return false;
    Rights rights = read_rights(); /* afresh: a child of vfork may have left its own in `known` */
    /* To find "." in a directory takes the right to search it. */
    if (wanted == X_OK) path = strcat(memmove(buffer, path, strlen(path) + 1), "/.");
    struct stat status;
    if ((wanted == R_OK && !may_read(rights, path)) || raw_stat(AT_FDCWD, path, &status, 0) < 0) return false;
    /* The survey left out the ACLs of its own user's files, which matter to any other. */
    bool is_typical = !(rights & OF_ANOTHER_USER) && is_unchanged(entry, expected_ino(&shared, entry), &status);
    keep(key_of_access(rights, is_typical ? entry->permissions : mix(entry->hash, entry->ctime), wanted));
    return true;
}

bool is_allowed(Rights rights, uint32_t id, int wanted) {
    const Entry *entry = &shared.entries[id];
    return !entry->permissions || is_kept(key_of_access(rights, entry->permissions, wanted)) ||
           is_kept(key_of_access(rights, mix(entry->hash, entry->ctime), wanted)) || ask_source(id, wanted);
}
