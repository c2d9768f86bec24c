/* The format of calls.bin. The tracer includes this file and layout.py parses it, so keep to plain
 * numeric defines, enums and structs of fixed-width fields. A change of meaning needs a new
 * version.
 *
 * The file is a header, the roots, and then blocks. A block is one thread's page of slots: the
 * first counts the slots taken, and each other one is empty, a record, or a piece of a name. */
#pragma once

#include <stdint.h>

#define TRACE_MAGIC 0x45434152542d574d /* "MW-TRACE" */
#define TRACE_VERSION 1
#define BLOCK_BYTES 8192
#define SLOT_BYTES 64
#define NO_RANK 0xffff
#define PROTECTION_SHIFT 24

/* A slot's first byte: 0 while it is empty, one of these, or an enum call. */
#define TAG_NAME 0xf0
#define TAG_NAME_GOES_ON 0xf1

enum call {
    CALL_OPEN = 1,
    CALL_FOPEN = 2,
    CALL_OPENDIR = 3,
    CALL_CLOSE = 4,
    CALL_FCLOSE = 5,
    CALL_READ = 6,
    CALL_PREAD = 7,
    CALL_FREAD = 8,
    CALL_SENDFILE = 9,
    CALL_WRITE = 10,
    CALL_PWRITE = 11,
    CALL_FWRITE = 12,
    CALL_MMAP = 13,
    CALL_MUNMAP = 14,
    CALL_STAT = 15,
    CALL_FSTAT = 16,
    CALL_ACCESS = 17,
    CALL_GETXATTR = 18,
    CALL_SETXATTR = 19,
    CALL_LISTXATTR = 20,
    CALL_REMOVEXATTR = 21,
};

/* The shim reports the last three by the numbers of milkweed.abi.layout.Origin. */
enum origin {
    ORIGIN_DIRECT = 0,
    ORIGIN_LOCAL = 1,
    ORIGIN_PEER = 2,
    ORIGIN_AGENT = 3,
};

/* Two lists of directories follow it, the datasets and then the cache's tiers. Each directory ends
 * with a NUL and each list with an empty string. */
struct header {
    uint64_t magic;
    uint32_t version;
    uint32_t everywhere;
    uint64_t first_block;
    uint64_t next_block;
    uint64_t block_limit;
    uint64_t dropped_at_limit;
    uint64_t dropped_for_room;
    int64_t clock_offset; /* added to a record's start, it gives nanoseconds since 1970 */
};

struct record {
    uint8_t call;
    uint8_t origin;
    uint16_t rank;
    uint32_t name; /* the number of the slot where the file's name begins; one for each open */
    uint32_t process;
    uint32_t thread;
    int64_t start;    /* CLOCK_MONOTONIC, in nanoseconds */
    int64_t duration; /* nanoseconds */
    int64_t offset;   /* -1 where there is none; for munmap, the address */
    int64_t size;     /* bytes asked for; for stat, the size of the file */
    int64_t result;   /* minus errno for a failure; for stdio, bytes; for mmap, the address */
    int32_t descriptor;
    uint32_t flags; /* of open; of mmap, with the protection from PROTECTION_SHIFT on */
};
