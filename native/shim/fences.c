/* The last resort, with no agent to pass a change on: stop every node's cache. This is the shim's half
 * of src/milkweed/coherence/fences.py, which says why it works. */
#include "shim.h"

static bool is_full(void) { return errno == ENOSPC || errno == EDQUOT; }

static bool make_fence(const char *path) {
    return syscall(SYS_mknodat, AT_FDCWD, path, S_IFREG | 0600, 0) == 0 || errno == EEXIST;
}

/* Nobody can make a permit in a directory that stays full. */
static bool insist_on_fence(const char *path) {
    for (int64_t deadline = now_ms() + FENCE_MS;; pause_ms(20)) {
        if (make_fence(path)) return true;
        if (!is_full() || now_ms() > deadline) return is_full();
    }
}

/* For a change that is only written down, since this node has no catalog yet, and the others may be serving.
 * The agent removes this file once it has told them. Returns false if they cannot be held back. */
bool hold_everyone_back(void) {
    Session *session = shared.session;
    BUFFER(path);
    if (!*session->fence) return true;
    if (!path || strlen(session->fence) + sizeof ".early" > PATH_SIZE) return false;
    if (!LOAD(session->held_back_at)) {
        *strrchr(strcpy(path, session->fence), '/') = '\0';
        syscall(SYS_mkdirat, AT_FDCWD, path, 0700); /* the last node to leave removes it */
        strcpy(stpcpy(path, session->fence), ".early");
        if (!make_fence(path)) return false;
        STORE(session->held_back_at, now_ms());
        if (LOAD(session->phase) != PHASE_STARTING) syscall(SYS_unlinkat, AT_FDCWD, path, 0);
    }
    while (LOAD(session->phase) == PHASE_STARTING && now_ms() < LOAD(session->held_back_at) + FENCE_MS) pause_ms(5);
    return true;
}

static bool remove_permit(const char *path) {
    return !*path || syscall(SYS_unlinkat, AT_FDCWD, path, AT_REMOVEDIR) == 0 || errno == ENOENT;
}

/* In a chroot, or as another user, we cannot reach the pool's directory. `run` sees that we want to. */
static bool has_run_fenced(const Session *session) {
    for (int64_t deadline = now_ms() + SILENCE_MS; !LOAD(session->fenced_at) && now_ms() < deadline;) pause_ms(20);
    return LOAD(session->fenced_at);
}

/* Returns false if some node may still be using its cache. Does not keep errno. */
bool fence_everyone(const char *path) {
    Session *session = shared.session;
    if (LOAD(session->phase) == PHASE_OVER) return true;
    count_bypass(BYPASS_FAULT, path, UNSIZED);
    if (*session->fence) {
        if (!LOAD(session->fenced_at)) {
            STORE(session->fences_all, true);
            if (remove_permit(session->permit) && insist_on_fence(session->fence))
                STORE(session->fenced_at, now_ms());
            else if (!has_run_fenced(session))
                return false;
        }
        pause_ms(LOAD(session->fenced_at) + FENCE_MS - now_ms());
    }
    raise_to(&session->phase, PHASE_OVER);
    return true;
}
