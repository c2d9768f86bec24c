/* A checked open: the source has said what a name is, and this finds the entry of that very version. If the catalog
 * has none, the agent is asked to learn it. */
#include "lookup.h"
#include "session.h"

bool await_listing(int directory, const char *path, int need) {
    bool of_its_parent = need == NEED_TO_OPEN_A_FILE;
    BUFFER(real_path);
    Resolved found;
    if (!is_serving() || !resolve(directory, path, of_its_parent ? 0 : FOLLOW, real_path, &found)) return false;
    uint32_t id = of_its_parent ? found.parent : found.entry;
    if (id != NO_ENTRY && is_listed(&shared, id) && LOAD(shared.session->status.is_listed)) return false;
    if (of_its_parent && *real_path) *strrchr(real_path, '/') = '\0';
    return *real_path && tell_agent(OP_LIST, &(uint8_t){need}, 1, real_path) == STATUS_OK && has_catalog();
}

/* Returns whether a small file changed so lately that its times could not yet show a further change. */
static bool is_too_fresh(const struct stat *status) {
    int64_t age_ms = (kernel_time_ns(CLOCK_REALTIME) - as_ns(status->st_ctim)) / 1000000;
    return status->st_size < LEAST_ALWAYS_CHECKED && age_ms >= 0 &&
           age_ms < (status->st_ctim.tv_nsec ? FINE_TICK_MS : COARSE_TICK_MS);
}

static bool is_ready_as(uint32_t id, const struct stat *status) {
    return id != NO_ENTRY && is_known_as(&shared.entries[id], S_IFREG) && !is_displaced(&shared, id) &&
           matches_source(id, status) && may_be_copied(&shared, owner_of(id));
}

static uint32_t entry_of_path(const char *real_path, const struct stat *status) {
    uint32_t id = find_tag(&shared, hash_path(real_path));
    return is_ready_as(id, status) ? id : NO_ENTRY;
}

static uint32_t learn(int fd, const struct stat *status, const char *path, int *reason) {
    BUFFER(real_path);
    if (!read_real_path(fd, real_path)) return NO_ENTRY;
    uint32_t id = entry_of_path(real_path, status);
    /* A link may lead out of a dataset, and takes the dataset with it. A way through ".." does not. */
    if (id == NO_ENTRY && !root_of(real_path) && strstr(path, "..")) *reason = NOT_OURS_TO_COUNT;
    if (id != NO_ENTRY || *reason == NOT_OURS_TO_COUNT) return id;
    if (is_too_fresh(status) && LOAD(shared.session->status.is_listed)) return NO_ENTRY;
    Version version = {status->st_ino, status->st_size, as_ns(status->st_mtim), as_ns(status->st_ctim)};
    int answer = tell_agent(OP_LEARN, &version, sizeof version, real_path);
    if (answer == STATUS_REFUSED) *reason = BYPASS_NOT_IN_CATALOG;
    if (answer >= STATUS_CLOSED) *reason = BYPASS_FAULT;
    return answer == STATUS_OK && has_catalog() ? entry_of_path(real_path, status) : NO_ENTRY;
}

/* Returns whether a copy would spare the source next to nothing, or the file may be a secret. */
static bool is_copied_only_in_bulk(const struct stat *status) {
    if (status->st_size < TINY_FILE && !shared.session->setup.has_datasets) return true;
    return status->st_size < LARGEST_SECRET && !(status->st_mode & (S_IRGRP | S_IROTH));
}

/* Returns the open file's entry; or NO_ENTRY if it is to be read from the source, and then *reason is the Bypass. */
uint32_t entry_of_source(int fd, const struct stat *status, Found found, int directory, const char *path, int *reason) {
    bool is_same = compare_answer(&found, status);
    *reason = found.kind == OTHER_MOUNT ? BYPASS_OTHER_MOUNT : BYPASS_NOT_IN_CATALOG;
    if (found.kind < LEFT_OUT || !S_ISREG(status->st_mode) || !status->st_size) *reason = NOT_OURS_TO_COUNT;
    if (*reason == NOT_OURS_TO_COUNT || found.kind != CHECKED) return NO_ENTRY;
    *reason = LOAD(shared.session->status.phase) == PHASE_STARTING ? BYPASS_NOT_READY : BYPASS_FAULT;
    if (!is_serving()) return NO_ENTRY;
    if (found.entry == NO_ENTRY && await_listing(directory, path, NEED_TO_OPEN_A_FILE)) {
        found = look_up(directory, path, FOLLOW);
        is_same = found.kind >= CHECKED && compare_answer(&found, status);
    }
    *reason = BYPASS_NOT_IN_CATALOG;
    if (found.kind == LEFT_OUT) return NO_ENTRY;
    if (is_copied_only_in_bulk(status) && !(is_same && is_in_bulk(found.entry)))
        return *reason = BYPASS_SMALL, NO_ENTRY;
    if (is_same && may_be_copied(&shared, owner_of(found.entry))) return found.entry;
    *reason = BYPASS_CHANGED;
    uint32_t id = learn(fd, status, path, reason);
    if (id != NO_ENTRY) count_check(id), ADD(directory_of(&shared, shared.entries[id].parent)->checks, 1);
    return id;
}
