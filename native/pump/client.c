/* The asking end of a peer connection, and the idle connections. Python dials and authenticates
 * them, and gives them timeouts. */
#include <sys/socket.h>

#include "pump.h"

#define IDLE_PER_PEER 16

static struct {
    int count, connections[IDLE_PER_PEER];
} idle[MAX_PEERS];
static long idle_allowed = 256;
static pthread_mutex_t idle_lock = PTHREAD_MUTEX_INITIALIZER;

QUICK void limit_idle_connections(long most) { idle_allowed = most; }

/* Returns an idle connection to the peer, or -1. */
QUICK int take_connection(uint32_t peer) {
    pthread_mutex_lock(&idle_lock);
    int connection = idle[peer].count ? idle[peer].connections[--idle[peer].count] : -1;
    idle_allowed += connection >= 0;
    pthread_mutex_unlock(&idle_lock);
    return connection;
}

QUICK void keep_connection(uint32_t peer, int connection) {
    pthread_mutex_lock(&idle_lock);
    bool kept = idle[peer].count < IDLE_PER_PEER && idle_allowed > 0;
    if (kept) idle[peer].connections[idle[peer].count++] = connection;
    idle_allowed -= kept;
    pthread_mutex_unlock(&idle_lock);
    if (!kept) close(connection);
}

static int send_request(int connection, const Request *request, const void *payload) {
    if (send_fully(connection, request, sizeof *request, payload ? MSG_MORE : 0) &&
        (!payload || send_fully(connection, payload, request->length, 0)))
        return STATUS_OK;
    return errno == EAGAIN ? STATUS_SILENT : STATUS_CLOSED;
}

/* Waits for as long as the peer says that it is working on it. */
static int await_reply(int connection, Reply *reply) {
    int status;
    while ((status = receive_fully(connection, reply, sizeof *reply)) == STATUS_OK && reply->status == STATUS_WAIT) {}
    if (status != STATUS_OK) return status;
    return reply->status >= STATUS_CLOSED || (reply->status != STATUS_OK && reply->length) ? STATUS_CLOSED
                                                                                           : reply->status;
}

BLOCKING int call(int connection, const Request *request, const void *payload, Reply *reply) {
    return send_request(connection, request, payload) ?: await_reply(connection, reply);
}

/* Sends several requests at once. The answers come in the same order. */
int begin_fetches(const View *view, int connection, Request *requests, size_t request_count) {
    for (Request *request = requests; request < requests + request_count; request++) {
        request->op = OP_FETCH;
        request->job = LOAD(view->session->status.job);
        name_piece(view, request);
    }
    if (send_each(connection, requests, request_count)) return STATUS_OK;
    return errno == EAGAIN ? STATUS_SILENT : STATUS_CLOSED;
}

static int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return as_ns(now);
}

static int receive_into_file(int connection, uint64_t length, int to, uint64_t to_offset, Checksum *sum) {
    char *buffer = take_buffer();
    int status = buffer ? STATUS_OK : STATUS_UNWRITABLE;
    for (uint64_t done = 0, size; done < length && status == STATUS_OK; done += size) {
        size = SMALLER(length - done, TRANSFER_BUFFER);
        if ((status = receive_fully(connection, buffer, size)) != STATUS_OK) break;
        checksum_add(sum, buffer, size);
        if (to >= 0 && !write_fully(to, buffer, size, to_offset + done)) status = STATUS_UNWRITABLE;
    }
    return_buffer(buffer);
    return status;
}

/* Receives one answer into `to`, or drops it if that is negative. The connection can be used again after any Status
 * below STATUS_CLOSED. */
int complete_fetch(const View *view, int connection, const Request *request, int to, uint64_t at, Reply *reply) {
    int64_t began = now_ns();
    int status = await_reply(connection, reply);
    if (reply->origin != ORIGIN_NODE) began = now_ns(); /* the wait may have been for the source */
    if (status == STATUS_OK && reply->length != request->length) status = STATUS_CLOSED;
    Checksum sum = {0};
    if (status == STATUS_OK) status = receive_into_file(connection, request->length, to, at, &sum);
    if (status != STATUS_OK) return status;
    count(view->session, COUNTER_BYTES_FROM_PEERS, reply->length);
    Effort *effort = &view->session->stats.from_peers;
    ADD(effort->files, 1), ADD(effort->bytes, reply->length), ADD(effort->ns, now_ns() - began);
    return checksum_value(&sum) == reply->checksum ? STATUS_OK : STATUS_DAMAGED;
}

BLOCKING int fetch(const View *view, int connection, Request *request, int to, uint64_t at, Reply *reply) {
    return begin_fetches(view, connection, request, 1) ?: complete_fetch(view, connection, request, to, at, reply);
}
