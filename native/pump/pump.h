/* The agent's loops over bytes and over catalog entries, called through ctypes without the GIL.
 * Policy is Python's. Unless it says otherwise, an `int` result is a Status.
 *
 * Python can call whatever is defined as BLOCKING or QUICK; the build finds those definitions, and
 * declares them in pump_exports.h. A QUICK one runs with the GIL held, and does not report errno.
 * A parameter written `Type name[]` takes an address, and `Type *name` a structure of layout.py. */
#pragma once
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdlib.h>
#include <unistd.h>

#include "catalog.h"

#define BLOCKING EXPORT
#define QUICK EXPORT
#include "pump_exports.h"

#define TRANSFER_BUFFER (256 << 10) /* This much stays in the core's cache between receiving and writing. */

typedef uint32_t Waypoint[4];

typedef struct {
    Waypoint lanes;
    uint64_t length;
} Checksum;

/* While it has `waypoints`, this thread's checksums leave theirs there, for their first `size` bytes. */
typedef struct {
    Waypoint *waypoints;
    uint64_t size;
    Checksum last;
} Trail;

extern __thread Trail trail;

#define CHECKSUM_BLOCK 32

/* Adds bytes to a checksum. Every call but the last must add whole blocks. */
void checksum_add(Checksum *sum, const void *data, size_t size);
uint64_t checksum_value(const Checksum *sum);

/* copy.c */
char *take_buffer(void); /* of at least twice TRANSFER_BUFFER bytes, or NULL */
void return_buffer(char *buffer);
bool write_fully(int fd, const char *data, size_t size, uint64_t offset);
int read_fully(int fd, char *data, size_t size, uint64_t offset);

#define HUGE_PAGE (2 << 20)

/* stalls.c: gives the call's result, and keeps its errno. */
#define ON_THE_SOURCE(call) WITH_PATIENCE(0, call)
#define WITH_PATIENCE(ms, call)            \
    ({                                     \
        int timer = begin_source_call(ms); \
        __typeof__(call) result = (call);  \
        end_source_call(timer);            \
        result;                            \
    })

/* clients.c: as fstatat, without following a link. `device` is the directory's. */
int stat_afresh(int directory, uint64_t device, const char *name, struct stat *status);

/* identity.c */
void name_piece(const View *view, Request *request);
bool find_named_piece(const View *view, Request *request);

/* fill.c */
int fill_pinned(Store *store, uint32_t piece);
int fill_spare(Store *store, uint32_t piece, int connection);
int fill_spares(Store *store, uint32_t first, uint32_t end, int connection);

/* link.c */
void begin_local_link(int connection);
bool send_fully(int connection, const void *data, size_t size, int flags);
bool send_each(int connection, const Request *requests, size_t request_count);
void send_if_there_is_room(int connection, const Reply *reply);
bool send_from_file(int connection, int fd, uint64_t start, uint64_t length);
int receive_request_if_any(int connection, Request *request);

/* client.c */
int begin_fetches(const View *view, int connection, Request *requests, size_t request_count);
int complete_fetch(const View *view, int connection, const Request *request, int to, uint64_t at, Reply *reply);

/* nameless.c */
void close_later(int fd);

/* window.c. A reader is taken to await a copy until it has read the `end` of it. */
int open_in_window_to(WindowState *window, uint32_t piece, bool is_the_end, uint64_t *checksum);

/* shortcuts.c */
extern ShortcutState *shortcuts; /* NULL until there may be any */
int fill_by_shortcut(uint32_t piece);
int read_by_shortcut(Incoming *incoming, Reply *reply);
bool load_ahead_by_shortcut(Incoming *incoming);
void fetch_rest_of_unit(uint32_t piece);

/* look_ahead.c */
int open_queue_of_chunks(void);
bool take_chunk_ahead(Request *request);
void finish_chunk_ahead(uint32_t piece);

void renew_stamp(const View *view, uint32_t piece, int fd, struct stat *status);
