/* A marker is a link named NAME.SESSION, whose text is the time at which it was left. So it appears whole, and the
 * first writer wins. src/milkweed/ray/markers.py says what each means. */
#include <sys/un.h>

#include "session.h"

#define MARKER_SIZE (sizeof(struct sockaddr_un) + 16) /* a session's path fits in a socket's address */
#define TIME_SIZE 20

/* Writes a marker's path. Returns where its last name begins. */
static char *format_marker_path(char *path, const char *session, const char *name) {
    char *start = mempcpy(path, session, last_name(session) - session);
    strcpy(stpcpy(stpcpy(start, name), "."), last_name(session));
    return start;
}

int64_t time_of_marker(const char *session, const char *name) {
    char path[MARKER_SIZE], text[TIME_SIZE] = "";
    struct stat status;
    format_marker_path(path, session, name);
    if (raw_stat(AT_FDCWD, path, &status, AT_SYMLINK_NOFOLLOW) < 0 || status.st_uid != syscall(SYS_geteuid)) return 0;
    syscall(SYS_readlinkat, AT_FDCWD, path, text, sizeof text - 1);
    return leading_number(text);
}

int64_t leave_marker(const char *session, const char *name) {
    int64_t earlier = time_of_marker(session, name);
    if (earlier) return earlier;
    char path[MARKER_SIZE], text[TIME_SIZE] = "", *digits = text + sizeof text - 1;
    for (int64_t rest = now_ms(); rest; rest /= 10) *--digits = '0' + rest % 10;
    *format_marker_path(path, session, name) = '\0';
    syscall(SYS_mkdirat, AT_FDCWD, path, 0700);
    format_marker_path(path, session, name);
    syscall(SYS_symlinkat, digits, AT_FDCWD, path);
    return time_of_marker(session, name);
}
