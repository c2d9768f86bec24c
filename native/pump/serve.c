/* The serving loop. Each of the agent's threads waits in next_request, which answers the
 * requests that need no decision, and returns the rest to Python:
 *   - a peer asks for a copy that is ready here, or for a piece that our catalog lacks;
 *   - a piece is asked for, or is about to be (look_ahead.c), whose plan Python has published (shortcuts.c).
 *
 * A connection belongs to one thread at a time, which EPOLLONESHOT ensures. Only the exchange's lock
 * lets another thread write to it, and only a WAIT.
 */
#include <sys/epoll.h>
#include <sys/resource.h>
#include <sys/socket.h>

#include "pump.h"

#define MOST_STAYING 32 /* At most this many threads wait on a peer's connection for its next request. */
#define TRANSFERS_TO_OTHER_JOBS                                                                      \
    4 /* Other jobs get this many transfers at once, which leaves the disk and the cores to our own. \
       */

/* One thread's current request. */
typedef struct Exchange {
    Incoming incoming;
    int connection; /* -1 for OP_AHEAD, which nobody awaits */
    bool from_peer, broken;
    bool unanswered; /* guarded by the lock, so that no WAIT lands inside a reply */
    pthread_mutex_t lock;
    struct Exchange *next;
} Exchange;

static int events, listener, chunks_queue;
static const View *view; /* NULL until there is a catalog */
static Exchange *exchanges;
static int waiting_threads;
/* Each shim's request takes a few descriptors, so only so many are accepted at once. At 0, the listener is
 * left unwatched until one of them is finished. */
static long shims_allowed;
static sem_t shortage, turns_for_other_jobs;

static bool watch(int operation, int fd) {
    return epoll_ctl(events, operation, fd, &(struct epoll_event){EPOLLIN | EPOLLONESHOT, {.fd = fd}}) == 0;
}

/* Sets up the serving loop. `shims` is a listening socket, or -1 to serve only peers. */
BLOCKING bool start_serving(int shims) {
    sem_init(&shortage, 0, 0);
    sem_init(&turns_for_other_jobs, 0, TRANSFERS_TO_OTHER_JOBS);
    listener = shims;
    struct rlimit most;
    getrlimit(RLIMIT_NOFILE, &most);
    shims_allowed = most.rlim_cur / 8 + 2;
    if ((events = epoll_create1(EPOLL_CLOEXEC)) < 0 || (chunks_queue = open_queue_of_chunks()) < 0) return false;
    return watch(EPOLL_CTL_ADD, chunks_queue) && (shims < 0 || watch(EPOLL_CTL_ADD, shims));
}

QUICK void serve_from(const View *new_view) { STORE(view, new_view); }

QUICK void admit_peer(int connection) {
    if (!watch(EPOLL_CTL_ADD, connection)) close(connection);
}

/* Returns when the last free thread has taken a request. */
BLOCKING void await_shortage(void) {
    while (sem_wait(&shortage) < 0 || LOAD(waiting_threads) > 0) {}
}

/* Returns the exchange, which Python knows by its first member. */
static Exchange *exchange_of(Incoming *incoming) { return (Exchange *)incoming; }

QUICK Incoming *new_exchange(void) {
    Exchange *exchange = calloc(1, sizeof *exchange);
    if (!exchange) return NULL;
    pthread_mutex_init(&exchange->lock, NULL);
    exchange->next = LOAD(exchanges);
    while (!__atomic_compare_exchange_n(&exchanges, &exchange->next, exchange, false, __ATOMIC_ACQ_REL,
                                        __ATOMIC_ACQUIRE)) {}
    return &exchange->incoming;
}

static void set_unanswered(Exchange *exchange, bool unanswered) {
    pthread_mutex_lock(&exchange->lock);
    exchange->unanswered = unanswered;
    pthread_mutex_unlock(&exchange->lock);
}

/* Lets those who wait tell a slow source from a lost agent. While our own mount hangs, peers are left
 * to take us for lost, since theirs may work. */
BLOCKING void reassure_askers(void) {
    static const Reply wait = {.status = STATUS_WAIT};
    bool is_stalled = is_source_stalled();
    for (Exchange *exchange = LOAD(exchanges); exchange; exchange = exchange->next) {
        pthread_mutex_lock(&exchange->lock);
        if (exchange->unanswered && !(is_stalled && exchange->from_peer))
            send_if_there_is_room(exchange->connection, &wait);
        pthread_mutex_unlock(&exchange->lock);
    }
}

BLOCKING void reply_with_bytes(Incoming *incoming, const Reply *reply, const void *payload) {
    Exchange *exchange = exchange_of(incoming);
    set_unanswered(exchange, false);
    exchange->broken = !send_fully(exchange->connection, reply, sizeof *reply, reply->length ? MSG_MORE : 0) ||
                       (payload && !send_fully(exchange->connection, payload, reply->length, 0));
}

BLOCKING void reply_with_descriptor(Incoming *incoming, Reply *reply, int fd) {
    Exchange *exchange = exchange_of(incoming);
    union {
        struct cmsghdr header;
        char space[CMSG_SPACE(sizeof fd)];
    } control = {.header = {.cmsg_len = CMSG_LEN(sizeof fd), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS}};
    memcpy(CMSG_DATA(&control.header), &fd, sizeof fd);
    struct iovec part = {reply, sizeof *reply};
    struct msghdr message = {
        .msg_iov = &part, .msg_iovlen = 1, .msg_control = &control, .msg_controllen = sizeof control};
    set_unanswered(exchange, false);
    sendmsg(exchange->connection, &message, MSG_NOSIGNAL);
}

static bool is_from_another_job(const Request *request) { return request->job != LOAD(view->session->status.job); }

/* Sends the range that was asked for, which starts at `start` in the descriptor. */
static void send_content(Exchange *exchange, Reply *reply, int fd, uint64_t start) {
    const Request *request = &exchange->incoming.request;
    bool takes_a_turn = is_from_another_job(request);
    while (takes_a_turn && sem_wait(&turns_for_other_jobs) < 0) {}
    reply->offset = 0, reply->length = request->length;
    reply_with_bytes(&exchange->incoming, reply, NULL);
    if (!exchange->broken) exchange->broken = !send_from_file(exchange->connection, fd, start, reply->length);
    if (takes_a_turn) sem_post(&turns_for_other_jobs);
    if (!exchange->broken) count(view->session, COUNTER_BYTES_TO_PEERS, reply->length);
}

static bool is_for_a_part(const Request *request) { return request->length != piece_size(view, request->piece); }

/* Sends content that Python has opened and tested. `reply` comes with the checksum of the whole piece, and with where
 * the range starts in the descriptor. */
BLOCKING void reply_with_content(Incoming *incoming, Reply *reply, int fd) {
    const Request *request = &incoming->request;
    if (is_for_a_part(request) && copy_range(fd, reply->offset, request->length, -1, 0, &reply->checksum) != STATUS_OK)
        reply_with_bytes(incoming, &(Reply){.status = STATUS_REFUSED}, NULL);
    else
        send_content(exchange_of(incoming), reply, fd, reply->offset);
}

static bool serve_ready_copy(Exchange *exchange, int origin) {
    const Request *request = &exchange->incoming.request;
    uint32_t piece = request->piece;
    uint64_t base = 0;
    if (!LOAD(view->copy_tiers[piece]) && part_of(view, piece))
        base = (uint64_t)(part_of(view, piece) - 1) * CHUNK_SIZE, piece = whole_piece(entry_of(view, piece));
    int fd = request->flags & WANT_RECHECKED ? -1 : open_any_copy(view, piece);
    if (fd < 0) return false;
    /* A sealed whole copy may have come without its chunks' checksums. */
    if (!is_ready(view, piece) || !LOAD(view->checksums[request->piece])) return close(fd), false;
    Reply reply = {.origin = origin, .window_pays = true, .checksum = LOAD(view->checksums[request->piece])};
    bool is_sound = !is_for_a_part(request) || is_range_sound(view, request, fd, base, &reply.checksum);
    if (is_sound) send_content(exchange, &reply, fd, base + request->offset);
    close(fd);
    return is_sound;
}

static bool names_a_range(const Request *request) {
    if (!LOAD(view) || request->piece >= LOAD(view->catalog->piece_count)) return false;
    uint64_t size = piece_size(view, request->piece);
    return request->offset <= size && request->length <= size - request->offset;
}

static bool serve_fetch(Exchange *exchange) {
    Request *request = &exchange->incoming.request;
    if (!LOAD(view) || !find_named_piece(view, request) || !names_a_range(request)) {
        reply_with_bytes(&exchange->incoming, &(Reply){.status = STATUS_STRANGER}, NULL);
        return true;
    }
    count(view->session, COUNTER_REQUESTS_FROM_PEERS, 1);
    if (!is_from_another_job(request)) STORE(view->session->status.asked_at, now_ms());
    if (serve_ready_copy(exchange, ORIGIN_NODE)) return true;
    bool is_plain = !request->flags && !is_from_another_job(request);
    if (is_plain && fill_by_shortcut(request->piece) && serve_ready_copy(exchange, ORIGIN_SOURCE)) return true;
    if (request->flags & WANT_IF_READY) reply_with_bytes(&exchange->incoming, &(Reply){.status = STATUS_REFUSED}, NULL);
    return request->flags & WANT_IF_READY;
}

static bool serve_by_shortcut(Exchange *exchange) {
    Incoming *incoming = &exchange->incoming;
    Reply reply = {0};
    if (incoming->request.op == OP_READ) look_ahead(&incoming->request);
    int copy = read_by_shortcut(incoming, &reply);
    if (copy < 0 && reply.status) reply_with_bytes(incoming, &reply, NULL);
    if (copy < 0) return reply.status;
    reply_with_descriptor(incoming, &reply, copy);
    close_later(copy);
    fetch_rest_of_unit(incoming->request.piece);
    return true;
}

/* Answers a request, or returns false if it is left to Python. */
static bool serve(Exchange *exchange) {
    switch (exchange->incoming.request.op) {
    case OP_FETCH: return serve_fetch(exchange);
    case OP_OPEN:
    case OP_READ: return serve_by_shortcut(exchange);
    case OP_AHEAD: return load_ahead_by_shortcut(&exchange->incoming);
    default: return false;
    }
}

static bool receive_payload(Exchange *exchange, size_t most) {
    Incoming *incoming = &exchange->incoming;
    return incoming->request.length <= most && (incoming->payload = malloc(incoming->request.length + 1)) &&
           receive_fully(exchange->connection, incoming->payload, incoming->request.length) == STATUS_OK;
}

/* Receives a request and checks it. Peers may only fetch and send messages, and shims only do the rest. */
static bool receive_request(Exchange *exchange, bool has_come) {
    Request *request = &exchange->incoming.request;
    if (exchange->connection < 0) return true;
    if (!has_come && receive_fully(exchange->connection, request, sizeof *request) != STATUS_OK) return false;
    if (exchange->from_peer != (request->op == OP_FETCH || request->op == OP_MESSAGE)) return false;
    switch (request->op) {
    case OP_MESSAGE: return receive_payload(exchange, MAX_MESSAGE);
    case OP_DOUBT:
    case OP_OBSERVE:
    case OP_LIST:
    case OP_LEARN: return receive_payload(exchange, sizeof(Version) + PATH_SIZE);
    case OP_FETCH:
    case OP_TIER: return true;
    default: return request->op >= OP_OPEN && request->op <= OP_MAP && names_a_range(request);
    }
}

BLOCKING void finish_request(Incoming *incoming) {
    Exchange *exchange = exchange_of(incoming);
    if (exchange->connection < 0) return finish_chunk_ahead(incoming->request.piece);
    if (exchange->unanswered) reply_with_bytes(&exchange->incoming, &(Reply){.status = STATUS_REFUSED}, NULL);
    free(exchange->incoming.payload);
    if (!exchange->from_peer || exchange->broken || !watch(EPOLL_CTL_MOD, exchange->connection))
        close(exchange->connection);
    if (!exchange->from_peer && __atomic_fetch_add(&shims_allowed, 1, __ATOMIC_SEQ_CST) == 0)
        watch(EPOLL_CTL_MOD, listener);
}

static int accept_shim(void) {
    static const struct timeval patience = {SILENCE_MS / 1000, 0};
    int connection = accept4(listener, NULL, NULL, SOCK_CLOEXEC);
    /* Out of descriptors, the listener stays readable: do not spin on it. */
    if (connection < 0 && errno != EAGAIN) usleep(10000);
    if (connection < 0 || __atomic_sub_fetch(&shims_allowed, 1, __ATOMIC_SEQ_CST) > 0) watch(EPOLL_CTL_MOD, listener);
    if (connection < 0) return -1;
    setsockopt(connection, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
    begin_local_link(connection);
    return connection;
}

static bool await_connection(Exchange *exchange) {
    struct epoll_event event;
    __atomic_add_fetch(&waiting_threads, 1, __ATOMIC_SEQ_CST);
    while (epoll_wait(events, &event, 1, -1) != 1) {}
    if (!__atomic_sub_fetch(&waiting_threads, 1, __ATOMIC_SEQ_CST)) sem_post(&shortage);
    exchange->from_peer = event.data.fd != listener && event.data.fd != chunks_queue;
    if (event.data.fd == chunks_queue) {
        bool has_one = take_chunk_ahead(&exchange->incoming.request);
        exchange->connection = -1;
        return watch(EPOLL_CTL_MOD, chunks_queue), has_one;
    }
    return (exchange->connection = exchange->from_peer ? event.data.fd : accept_shim()) >= 0;
}

/* Waits on a peer's connection, and returns whether a request came. A peer that has fetched one file will soon fetch
 * another, and this costs less than going back to epoll. */
static bool stay_with_peer(Exchange *exchange) {
    static int staying;
    bool stays = ADD(staying, 1) < MOST_STAYING && exchange->from_peer && !exchange->broken;
    int status = stays ? receive_request_if_any(exchange->connection, &exchange->incoming.request) : STATUS_SILENT;
    ADD(staying, -1);
    exchange->broken |= status == STATUS_CLOSED;
    return status == STATUS_OK;
}

BLOCKING void next_request(Incoming *incoming) {
    Exchange *exchange = exchange_of(incoming);
    for (bool has_come = false;;) {
        if (!has_come && !await_connection(exchange)) continue;
        exchange->incoming = (Incoming){.request = exchange->incoming.request};
        if (!(exchange->broken = !receive_request(exchange, has_come))) {
            set_unanswered(exchange, exchange->connection >= 0);
            if (!serve(exchange)) return;
        }
        if (!(has_come = stay_with_peer(exchange))) finish_request(&exchange->incoming);
    }
}
