/* Sending and receiving on the agent's connections, in the clear or encrypted.
 *
 * The cipher is libsodium's, whose functions Python gives us (pool/encryption.py). An encrypted connection is a row
 * of records, each followed by its tag, with the record's number as its nonce. No record says how long it is, so the
 * receiver must ask for what was sent in the same parts, or in multiples of RECORD.
 *
 * One thread at a time sends on a connection, and one receives. */
#include <sys/sendfile.h>
#include <sys/socket.h>

#include "pump.h"

#define RECORD TRANSFER_BUFFER
#define TAG 32
#define SHORT_RECORD 256 /* fits on the stack */
#define LINKS_PER_PAGE 1024
#define LINK_PAGES (1 << 14)

typedef unsigned long long Length;
typedef int Encrypt(void *to, Length *, const void *from, Length size, const void *, Length, const void *,
                    const void *nonce, const void *key);
typedef int Decrypt(void *to, Length *, void *, const void *from, Length size, const void *, Length, const void *nonce,
                    const void *key);

typedef struct {
    uint8_t key[LINK_KEY_SIZE];
    uint64_t nonce[2];
} Direction;

typedef struct {
    enum { LOCAL, CLEAR, ENCRYPTED } kind;
    Direction in, out;
} Link;

static Encrypt *encrypt_record;
static Decrypt *decrypt_record;
static bool refuses_clear_links;
static Link *pages[LINK_PAGES]; /* by descriptor */

QUICK void use_cipher(void *encrypt, void *decrypt) {
    STORE(encrypt_record, (Encrypt *)encrypt);
    STORE(decrypt_record, (Decrypt *)decrypt);
}

/* Makes sure that nothing more goes to another node in the clear, even on a connection that was made before. */
QUICK void refuse_clear_links(void) { STORE(refuses_clear_links, true); }

QUICK bool are_clear_links_refused(void) { return LOAD(refuses_clear_links); }

static Link *link_of(unsigned connection) {
    Link *page = connection / LINKS_PER_PAGE < LINK_PAGES ? LOAD(pages[connection / LINKS_PER_PAGE]) : NULL;
    return page ? page + connection % LINKS_PER_PAGE : NULL;
}

static int kind_of(int connection) {
    Link *link = link_of(connection);
    return link ? LOAD(link->kind) : LOCAL;
}

/* Sets up a new connection with another node, which without keys is in the clear. Returns 0 or -1. */
BLOCKING int begin_link(int connection, const void *in_key, const void *out_key) {
    if ((unsigned)connection / LINKS_PER_PAGE >= LINK_PAGES) return errno = EMFILE, -1;
    if (!link_of(connection)) {
        Link *page = calloc(LINKS_PER_PAGE, sizeof *page), *none = NULL;
        if (!page) return -1;
        if (!__atomic_compare_exchange_n(&pages[connection / LINKS_PER_PAGE], &none, page, false, __ATOMIC_ACQ_REL,
                                         __ATOMIC_ACQUIRE))
            free(page);
    }
    Link *link = link_of(connection);
    link->in = link->out = (Direction){0};
    if (in_key) memcpy(link->in.key, in_key, LINK_KEY_SIZE), memcpy(link->out.key, out_key, LINK_KEY_SIZE);
    STORE(link->kind, in_key ? ENCRYPTED : CLEAR);
    return 0;
}

/* Sets up a shim's connection, which may have the number that a peer's had. */
void begin_local_link(int connection) {
    if (kind_of(connection) != LOCAL) STORE(link_of(connection)->kind, LOCAL);
}

static bool may_send(int connection) {
    if (!LOAD(refuses_clear_links) || kind_of(connection) != CLEAR) return true;
    errno = EPIPE;
    return false;
}

static bool send_bytes(int connection, const void *data, size_t size, int flags) {
    for (const char *rest = data; size;) {
        ssize_t sent = send(connection, rest, size, flags | MSG_NOSIGNAL);
        if (sent < 0 && errno != EINTR) return false;
        if (sent > 0) rest += sent, size -= sent;
    }
    return true;
}

static int receive_bytes(int connection, void *data, size_t size) {
    for (char *rest = data; size;) {
        ssize_t received = recv(connection, rest, size, 0);
        if (received < 0 && errno == EINTR) continue;
        if (received <= 0) return received && errno == EAGAIN ? STATUS_SILENT : STATUS_CLOSED;
        rest += received, size -= received;
    }
    return STATUS_OK;
}

/* Encrypts a record, and returns its size with the tag. `to` may be `from`. */
static size_t seal(int connection, char *to, const void *from, size_t size) {
    Direction *out = &link_of(connection)->out;
    LOAD(encrypt_record)(to, NULL, from, size, NULL, 0, NULL, out->nonce, out->key);
    out->nonce[0]++;
    return size + TAG;
}

static bool unseal(int connection, void *to, const char *from, size_t size) {
    Direction *in = &link_of(connection)->in;
    bool is_genuine = LOAD(decrypt_record)(to, NULL, NULL, from, size + TAG, NULL, 0, in->nonce, in->key) == 0;
    in->nonce[0]++;
    return is_genuine;
}

bool send_fully(int connection, const void *data, size_t size, int flags) {
    if (kind_of(connection) != ENCRYPTED) return may_send(connection) && send_bytes(connection, data, size, flags);
    char small[SHORT_RECORD + TAG], *buffer = size <= SHORT_RECORD ? small : take_buffer();
    bool is_sent = buffer;
    for (size_t done = 0; is_sent && done < size; done += RECORD) {
        size_t sealed = seal(connection, buffer, (const char *)data + done, SMALLER(size - done, RECORD));
        is_sent = send_bytes(connection, buffer, sealed, flags);
    }
    if (buffer != small) return_buffer(buffer);
    return is_sent;
}

/* Sends requests that the peer takes one by one. */
bool send_each(int connection, const Request *requests, size_t request_count) {
    if (kind_of(connection) != ENCRYPTED) return send_fully(connection, requests, request_count * sizeof *requests, 0);
    char records[32 * (sizeof *requests + TAG)];
    for (size_t i = 0, size = 0; i < request_count; i++) {
        size += seal(connection, records + size, &requests[i], sizeof *requests);
        if (size < sizeof records && i + 1 < request_count) continue;
        if (!send_bytes(connection, records, size, 0)) return false;
        size = 0;
    }
    return true;
}

/* Sends a WAIT without blocking: a peer that has no room for it has earlier ones to read. */
void send_if_there_is_room(int connection, const Reply *reply) {
    char record[sizeof *reply + TAG];
    bool is_encrypted = kind_of(connection) == ENCRYPTED;
    size_t size = is_encrypted ? seal(connection, record, reply, sizeof *reply) : sizeof *reply;
    ssize_t sent = send(connection, is_encrypted ? (void *)record : reply, size, MSG_DONTWAIT | MSG_NOSIGNAL);
    if (sent < 0 && is_encrypted) link_of(connection)->out.nonce[0]--; /* nobody has seen this record */
    if (sent >= 0 && (size_t)sent < size) shutdown(connection, SHUT_RDWR);
}

bool send_from_file(int connection, int fd, uint64_t start, uint64_t length) {
    if (kind_of(connection) != ENCRYPTED) {
        for (off_t at = start, end = start + length; at < end;) {
            ssize_t sent = may_send(connection) ? sendfile(connection, fd, &at, end - at) : 0;
            if (!sent || (sent < 0 && errno != EINTR)) return false;
        }
        return true;
    }
    char *buffer = take_buffer();
    bool is_sent = buffer;
    for (uint64_t done = 0; is_sent && done < length; done += RECORD) {
        size_t size = SMALLER(length - done, RECORD);
        is_sent = read_fully(fd, buffer, size, start + done) == STATUS_OK &&
                  send_bytes(connection, buffer, seal(connection, buffer, buffer, size), 0);
    }
    return_buffer(buffer);
    return is_sent;
}

/* Receives exactly `size` bytes. A record that has been altered, replayed or moved counts as a closed connection. */
BLOCKING int receive_fully(int connection, void *data, size_t size) {
    if (kind_of(connection) != ENCRYPTED) return receive_bytes(connection, data, size);
    char small[SHORT_RECORD + TAG], *buffer = size <= SHORT_RECORD ? small : take_buffer();
    int status = buffer ? STATUS_OK : STATUS_CLOSED;
    for (size_t done = 0; status == STATUS_OK && done < size; done += RECORD) {
        size_t part = SMALLER(size - done, RECORD);
        status = receive_bytes(connection, buffer, part + TAG);
        if (status == STATUS_OK && !unseal(connection, (char *)data + done, buffer, part)) status = STATUS_CLOSED;
    }
    if (buffer != small) return_buffer(buffer);
    return status;
}

/* Receives a request. STATUS_SILENT means that no byte of one has come, so the connection can still be used. */
int receive_request_if_any(int connection, Request *request) {
    char record[sizeof *request + TAG];
    bool is_encrypted = kind_of(connection) == ENCRYPTED;
    char *into = is_encrypted ? record : (char *)request;
    size_t size = is_encrypted ? sizeof record : sizeof *request;
    ssize_t received = recv(connection, into, size, 0);
    if (received <= 0) return received && (errno == EAGAIN || errno == EINTR) ? STATUS_SILENT : STATUS_CLOSED;
    if (receive_bytes(connection, into + received, size - received) != STATUS_OK) return STATUS_CLOSED;
    return !is_encrypted || unseal(connection, request, record, sizeof *request) ? STATUS_OK : STATUS_CLOSED;
}
