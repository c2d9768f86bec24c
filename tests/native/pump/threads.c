/* The pump under many threads, for ThreadSanitizer: `make test-tsan`. One process plays two nodes. The holder
 * fills its tier from the source, evicts, and serves; the reader fetches from it, directly and for shims. */
#include <assert.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "pump.h"

#define FILES 24
#define FIRST_FILE 2 /* after the root and the source's directory */
#define LARGE (3 * HUGE_PAGE + 5)
#define ROUNDS 300
#define THREADS 3 /* of each kind */

typedef struct {
    View view;
    TierState tier;
    Store store;
} Node;

static Node holder, reader;
static struct sockaddr_un address = {.sun_family = AF_UNIX};
static uint64_t checksums[FILES], fetched, fetched_large, opened;

/* As where user namespaces are forbidden. */
int open_private_tmpfs(uint64_t size __attribute__((unused))) { return -1; }

static uint64_t size_of(uint32_t piece) { return piece ? 5000 * piece : LARGE; }

static uint32_t add_name(View *view, uint32_t id, uint32_t at, const char *name) {
    view->entries[id].name_at = at;
    view->entries[id].name_length = strlen(strcpy(view->names + at, name));
    return at + strlen(name) + 1;
}

static void make_file(uint32_t piece) {
    char name[16];
    sprintf(name, "%u", piece);
    char *content = memset(malloc(size_of(piece)), 'a' + piece, size_of(piece));
    int fd = open(name, O_WRONLY | O_CREAT, 0600);
    assert(write_fully(fd, content, size_of(piece), 0) && close(fd) == 0);
    checksums[piece] = checksum_of(content, size_of(piece));
    free(content);
}

/* Each file is a piece, and a unit. */
static void make_catalog(View *view, const char *folder) {
    view->session = calloc(1, sizeof(Session));
    view->catalog = &view->session->catalog;
    view_tables(view, calloc(1, view_tables(view, NULL, LEAST_REACH)), LEAST_REACH);
    *view->catalog = (Extent){LEAST_REACH, LEAST_REACH, FIRST_FILE + FILES, FILES, FILES, .cell_count = 1024};
    uint32_t at = add_name(view, 1, 1, folder + 1);
    for (uint32_t piece = 0; piece < FILES; piece++) {
        char name[16];
        sprintf(name, "%u", piece);
        view->entries[FIRST_FILE + piece] = (Entry){.parent = 1, .link = piece, .flags = FLAG_KNOWN};
        view->pieces[piece] = (Piece){FIRST_FILE + piece, piece};
        view->marks[FIRST_FILE + piece] = MARK_SETTLED;
        at = add_name(view, FIRST_FILE + piece, at, name);
    }
    stat_entries(open(".", O_RDONLY), view->names, view->entries + FIRST_FILE, (uint64_t[FILES]){0}, FILES);
    hash_entries(view->entries, FIRST_FILE + FILES, view->names);
    rebuild_cells(view, 1024);
}

static void make_node(Node *node, const char *folder, const char *name) {
    make_catalog(&node->view, folder);
    sprintf(node->view.session->places.tiers[0], "%s/%s", folder, name);
    assert(mkdir(name, 0700) == 0);
    int directory = open(name, O_RDONLY);
    for (const char *digit = "0123456789abcdef"; *digit; digit++) mkdirat(directory, (char[]){*digit, 0}, 0700);
    /* Too small for all, so that threads compete for the space. */
    node->tier = (TierState){.directory = directory,
                             .ledger = openat(directory, "ledger", O_WRONLY | O_CREAT | O_APPEND, 0600),
                             .vacant = LARGE + (1 << 20)};
    node->store = (Store){&node->view,      {&node->tier}, calloc(1, FILES), memset(malloc(FILES), 1, FILES),
                          calloc(1, FILES), INT64_MAX};
}

static void *serve(void *unused) {
    for (Incoming *incoming = new_exchange();; finish_request(incoming)) next_request(incoming);
    return unused;
}

static void *reassure(void *unused) {
    for (;; usleep(500)) reassure_askers();
    return unused;
}

static int connect_to_holder(void) {
    int ends[2];
    assert(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
    admit_peer(ends[1]);
    return ends[0];
}

static void evict(Node *node, uint32_t piece) {
    lock_piece(&node->store, piece);
    delete_copy(&node->store, piece);
    unlock_piece(&node->store, piece);
}

static void check_content(int fd, uint32_t piece) {
    uint64_t checksum;
    assert(copy_range(fd, 0, size_of(piece), -1, 0, &checksum) == STATUS_OK && checksum == checksums[piece]);
}

static void fill_and_evict(uint32_t piece) {
    fill_from_source(&holder.store, piece, SMALLER(piece + 3, FILES), &(Work){0});
    evict(&holder, piece * 7 % (FILES - 1) + 1);
    evict(&reader, piece);
}

static void fetch_from_holder(uint32_t piece) {
    int connection = take_connection(0), to = begin_nameless(&reader.view, piece, size_of(piece));
    if (connection < 0) connection = connect_to_holder();
    Request request = {.piece = piece, .length = size_of(piece)};
    int status = fetch(&reader.view, connection, &request, to, 0, &(Reply){0});
    assert(status == STATUS_OK || status == STATUS_REFUSED);
    if (status == STATUS_OK) check_content(to, piece), ADD(fetched, 1), ADD(fetched_large, !piece);
    keep_connection(0, connection);
    close(to);
}

static void open_as_a_shim(uint32_t piece) {
    int connection = socket(AF_UNIX, SOCK_STREAM, 0), fd;
    assert(connect(connection, (void *)&address, sizeof address) == 0);
    assert(send_fully(connection, &(Request){.op = OP_OPEN, .piece = piece}, sizeof(Request), 0));
    Reply reply = {.status = STATUS_WAIT};
    union {
        struct cmsghdr header;
        char space[CMSG_SPACE(sizeof fd)];
    } control;
    while (reply.status == STATUS_WAIT) {
        struct msghdr message = {.msg_iov = &(struct iovec){&reply, sizeof reply},
                                 .msg_iovlen = 1,
                                 .msg_control = &control,
                                 .msg_controllen = sizeof control};
        assert(recvmsg(connection, &message, 0) == sizeof reply);
    }
    close(connection);
    if (reply.status != STATUS_OK) return;
    memcpy(&fd, CMSG_DATA(&control.header), sizeof fd);
    check_content(fd, piece);
    ADD(opened, 1);
    close(fd);
}

static void *repeat(void *number) {
    static void (*const kinds[])(uint32_t) = {fill_and_evict, fetch_from_holder, open_as_a_shim};
    unsigned seed = (uintptr_t)number;
    for (int round = 0; round < ROUNDS; round++) kinds[(uintptr_t)number % 3](rand_r(&seed) % FILES);
    return NULL;
}

int main(int count, char **words) {
    assert(count == 2 && chdir(words[1]) == 0);
    for (uint32_t piece = 0; piece < FILES; piece++) make_file(piece);
    make_node(&holder, words[1], "holder");
    make_node(&reader, words[1], "reader");
    static const int steps[] = {SHORTCUT_PEER_TO_WINDOW, SHORTCUT_PEER_TO_TIER, SHORTCUT_PEER_TO_NAMELESS};
    for (int unit = 0; unit < FILES; unit++) {
        reader.view.shortcuts[unit] = steps[unit % 3];
        reader.store.reserved[unit] = steps[unit % 3] == SHORTCUT_PEER_TO_TIER;
    }
    static WindowState window = {.limit = LARGE + (100 << 10), .most_copies = 4};
    window.session = reader.view.session;
    fill_from_source(&holder.store, 0, FILES, &(Work){0});

    int listener = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0);
    strcpy(address.sun_path, "agent");
    assert(bind(listener, (void *)&address, sizeof address) == 0 && listen(listener, 64) == 0 &&
           start_serving(listener));
    pthread_t threads[3 * THREADS];
    /* A serving thread stays with its peer, and one that follows a shortcut waits for another. */
    for (int i = 0; i <= 8 * THREADS; i++) pthread_create(threads, NULL, i ? serve : reassure, NULL);
    serve_from(&holder.view);
    start_shortcuts(&(ShortcutState){&reader.store, &window, calloc(1, FILES), INT64_MAX});
    for (int i = 0; i < 2 * THREADS; i++) keep_connection(0, connect_to_holder());
    for (uintptr_t i = 0; i < 3 * THREADS; i++) pthread_create(&threads[i], NULL, repeat, (void *)i);
    for (int i = 0; i < 3 * THREADS; i++) pthread_join(threads[i], NULL);

    for (uint32_t piece = 0; piece < FILES; piece++) evict(&holder, piece), evict(&reader, piece);
    assert(!LOAD(holder.tier.used) && !LOAD(reader.tier.used));
    resize_window(&window, 0);
    printf("%lu fetches, %lu of them large, and %lu opens by shortcut\n", fetched, fetched_large, opened);
    assert(fetched_large && opened);
    return 0;
}
