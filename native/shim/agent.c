/* One request to the agent, on a connection of its own. With no descriptor kept between calls,
 * fork, exec, signal handlers and programs that close every descriptor need no care. */
#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "session.h"

#define REVIVAL_MS 20000 /* for `milkweed run` to notice a hung agent, and to start another */

static int connect_to_agent(void) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    strcpy(stpcpy(address.sun_path, session_directory()), "/agent");
    int fd = syscall(SYS_socket, AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (fd < 0 || syscall(SYS_connect, fd, &address, sizeof address) == 0) return fd;
    if (have_session_restored() && syscall(SYS_connect, fd, &address, sizeof address) == 0) return fd;
    raw_close(fd);
    return -1;
}

static bool send_request(int connection, Request request, const void *fields, size_t size, const char *path) {
    struct iovec parts[] = {
        {&request, sizeof request}, {(void *)fields, size}, {(void *)path, path ? strlen(path) : 0}};
    size += parts[2].iov_len;
    if (size) request.length = size;
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = 3};
    return syscall(SYS_sendmsg, connection, &message, MSG_NOSIGNAL) == (long)(sizeof request + size);
}

static bool await_readable(int connection) {
    struct pollfd event = {.fd = connection, .events = POLLIN};
    struct timespec left = {SILENCE_MS / 1000, SILENCE_MS % 1000 * 1000000};
    long ready;
    while ((ready = syscall(SYS_ppoll, &event, 1, &left, NULL, 0)) < 0 && errno == EINTR) {}
    return ready > 0;
}

static bool receive_reply(int connection, Reply *reply, int *received) {
    union {
        struct cmsghdr header;
        char space[CMSG_SPACE(sizeof(int))];
    } control;
    struct iovec part = {reply, sizeof *reply};
    struct msghdr message = {
        .msg_iov = &part, .msg_iovlen = 1, .msg_control = &control, .msg_controllen = sizeof control};
    if (!await_readable(connection)) return false;
    if (syscall(SYS_recvmsg, connection, &message, MSG_CMSG_CLOEXEC) != sizeof *reply) return false;
    if (message.msg_controllen >= CMSG_LEN(sizeof(int)) && control.header.cmsg_type == SCM_RIGHTS)
        memcpy(received, CMSG_DATA(&control.header), sizeof(int));
    if (message.msg_flags & MSG_CTRUNC) reply->status = STATUS_NO_DESCRIPTORS;
    return true;
}

static int call(Request request, const void *fields, size_t size, const char *path, Reply *reply, int cloexec) {
    int received = -1, connection = connect_to_agent();
    int failure = connection < 0 && errno == EMFILE ? STATUS_NO_DESCRIPTORS : STATUS_CLOSED;
    bool answered = connection >= 0 && send_request(connection, request, fields, size, path);
    while (answered && (answered = receive_reply(connection, reply, &received)) && reply->status == STATUS_WAIT) {}
    if (!answered) reply->status = failure;
    /* The connection took the lowest free number, which is the one that `open` must return. */
    if (received >= 0 && syscall(SYS_dup3, received, connection, cloexec) >= 0) {
        raw_close(received);
        return connection;
    }
    if (received >= 0) raw_close(received);
    if (connection >= 0) raw_close(connection);
    return -1;
}

/* Sends a request for content. With nothing to fall back on, it waits for a lost agent to come back. */
int ask_agent(Request request, Reply *reply, int cloexec) {
    for (int64_t deadline = 0;; pause_ms(20)) {
        int fd = call(request, NULL, 0, NULL, reply, cloexec);
        if (reply->status != STATUS_CLOSED || has_fallback(shared.pieces[request.piece].entry)) return fd;
        deadline = deadline ?: now_ms() + REVIVAL_MS;
        if (now_ms() > deadline || shared.session->status.closed || LOAD(shared.session->status.phase) == PHASE_BROKEN)
            return fd;
    }
}

int tell_agent(int op, const void *fields, size_t size, const char *path) {
    Reply reply;
    call((Request){.op = op}, fields, size, path, &reply, 0);
    return reply.status;
}
