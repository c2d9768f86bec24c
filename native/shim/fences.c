/* The last resort, with no agent to pass a change on: stop every node's cache. This is the shim's half
 * of src/milkweed/coherence/fences.py, which says why it works. */
#include "shim.h"

static bool is_full(void) { return errno == ENOSPC || errno == EDQUOT; }

/* A directory that stays full for this long has stopped the nodes that depend on such files. */
static bool make_fence(const char *path) {
    for (int64_t deadline = now_ms() + FENCE_MS;; pause_ms(20)) {
        if (syscall(SYS_mknodat, AT_FDCWD, path, S_IFREG | 0600, 0) == 0 || errno == EEXIST) return true;
        if (!is_full() || now_ms() > deadline) return is_full();
    }
}

/* For a change that is only written down, since this node has no catalog yet. The others wait for us before
 * they serve, but not if they take us for lost. The agent removes this file once it has told them. */
void hold_everyone_back(void) {
    Session *session = shared.session;
    BUFFER(path);
    if (!*session->fence || !path || strlen(session->fence) + sizeof ".early" > PATH_SIZE) return;
    strcpy(stpcpy(path, session->fence), ".early");
    if (!LOAD(session->held_back_at)) {
        STORE(session->held_back_at, now_ms());
        make_fence(path);
        STORE(session->held_back_at, now_ms());
        if (LOAD(session->phase) != PHASE_STARTING) syscall(SYS_unlinkat, AT_FDCWD, path, 0);
    }
    while (LOAD(session->phase) == PHASE_STARTING && now_ms() < LOAD(session->held_back_at) + FENCE_MS) pause_ms(5);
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
    count_bypass(BYPASS_FAULT, path);
    if (*session->fence) {
        if (!LOAD(session->fenced_at)) {
            raise_to(&session->fencing, FENCING_EVERYONE);
            if (remove_permit(session->permit) && make_fence(session->fence))
                STORE(session->fenced_at, now_ms());
            else if (!has_run_fenced(session))
                return false;
        }
        pause_ms(LOAD(session->fenced_at) + FENCE_MS - now_ms());
    }
    raise_to(&session->phase, PHASE_OVER);
    return true;
}
