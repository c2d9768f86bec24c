/* The agent's loops over bytes and over catalog entries, called through ctypes without the GIL.
 * Policy is Python's. Unless it says otherwise, an `int` result is a Status. */
#pragma once
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdlib.h>
#include <unistd.h>

#include "catalog.h"

#define TRANSFER_BUFFER (256 << 10) /* stays in the core's cache between receiving and writing */

typedef struct {
    uint32_t lanes[4];
    uint64_t length;
} Checksum;

#define CHECKSUM_BLOCK 32

/* Every call but the last must add whole blocks. */
void checksum_add(Checksum *sum, const void *data, size_t size);
uint64_t checksum_value(const Checksum *sum);

/* copy.c */
char *take_buffer(void); /* of at least TRANSFER_BUFFER bytes, or NULL */
void return_buffer(char *buffer);
bool write_fully(int fd, const char *data, size_t size, uint64_t offset);
int copy_range(int from, uint64_t offset, uint64_t length, int to, uint64_t to_offset, uint64_t *checksum);
int copy_from_source(const View *view, uint32_t piece, int to, uint64_t to_offset, uint64_t *checksum);
int seal_copy(const View *view, uint32_t piece, int fd);

/* transit.c */
int create_transit(void);
int reopen(int fd);

/* huge_pages.c */
#define HUGE_PAGE (2 << 20)

typedef struct {
    int fd;
    char *space, *start;
    uint64_t length, offset, last_made;
    bool has_helper, ended;
    pthread_t helper;
    sem_t progress;
} HugePages;

/* Each gives a page's address, until one gives NULL. The rest of the file must be written only after
 * end_huge_pages. */
char *first_huge_page(HugePages *pages, int fd, uint64_t size);
char *next_huge_page(HugePages *pages);
void end_huge_pages(HugePages *pages);

/* index.c */
void make_record(const View *view, uint32_t piece, uint64_t checksum, Record *record);

/* store.c */
bool try_lock_piece(Store *store, uint32_t piece);
void unlock_piece(Store *store, uint32_t piece);
int64_t cost_of_copy(const View *view, uint32_t piece);
bool take_room(Shelving *shelf, int64_t cost, int64_t limit);
void return_room(Shelving *shelf, int64_t cost);
int begin_draft(Store *store, uint32_t piece, int tier);
void discard_draft(Store *store, uint32_t piece, int tier, int fd);
int publish_draft(Store *store, uint32_t piece, int tier, int fd, uint64_t checksum);
bool delete_copy(Store *store, uint32_t piece);
int open_any_copy(const View *view, uint32_t piece);

/* fill.c */
int fill_spare(Store *store, uint32_t piece, int connection);

/* client.c */
bool send_fully(int connection, const void *data, size_t size, int flags);
int receive_fully(int connection, void *data, size_t size);
int take_connection(uint32_t peer);
void keep_connection(uint32_t peer, int connection);
int begin_fetch(const View *view, int connection, Request *request);
int complete_fetch(const View *view, int connection, const Request *request, int to, uint64_t to_offset, Reply *reply);
int fetch(const View *view, int connection, Request *request, int to, uint64_t to_offset, Reply *reply);

/* relay.c */
int fetch_for_a_shim(uint32_t piece, uint16_t *silent_route);
void close_later(int fd);
