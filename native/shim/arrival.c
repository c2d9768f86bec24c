/* On a node that Ray has just added, tasks start before the session is there. MILKWEED_AWAITED says that one is on
 * its way. Its first line is a time in milliseconds; each other is a dataset's path, after `v` if it is virtual and
 * `r` if not. src/milkweed/ray/markers.py is the other half.
 *
 * Only calls on a dataset wait: a worker that waited as it started could keep the session from being made. */
#include "session.h"

const char *next_awaited_root(const char *line) {
    line += strlen(line) + 1;
    return *line ? line : NULL;
}

/* Waits for the session. The deadline is the node's, so a script of many short programs waits once. */
static bool await_session(int64_t patience) {
    const char *session = session_directory();
    int64_t since = leave_marker(session, "wanted");
    while (awaited_session(true) && since && now_ms() < since + patience && !time_of_marker(session, "none"))
        pause_ms(10);
    return has_session();
}

bool await_session_to_read(const char *lines, const char *path) {
    for (const char *root = lines; (root = next_awaited_root(root));)
        if (lies_within(path, root + 1)) return await_session(*root == 'v' ? leading_number(lines) : FIRST_ACCESS_MS);
    return false;
}

void await_session_to_change(const char *lines) {
    await_session(leading_number(lines));
    if (awaited_listener()) pause_ms(leave_marker(session_directory(), "changed") + LEASE_MS - now_ms());
}
