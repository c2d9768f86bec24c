/* Four CRC-32C sums over alternating words, folded into 64 bits. Independent lanes keep the
 * processor's CRC unit busy, so this costs a fraction of a copy. It finds damage, not forgery.
 * Stored in ledgers: a change needs a new STORE_FORMAT. */
#include "pump.h"

static inline uint64_t word_at(const char *data, int index) {
    uint64_t word;
    memcpy(&word, data + 8 * index, sizeof word);
    return word;
}

/* The lanes are kept in 64 bits, which spares an instruction at each step. */
#define ADD_BLOCKS(step)                                              \
    uint64_t a = lanes[0], b = lanes[1], c = lanes[2], d = lanes[3];  \
    for (; blocks; blocks--, data += CHECKSUM_BLOCK) {                \
        a = step(a, word_at(data, 0)), b = step(b, word_at(data, 1)); \
        c = step(c, word_at(data, 2)), d = step(d, word_at(data, 3)); \
    }                                                                 \
    lanes[0] = a, lanes[1] = b, lanes[2] = c, lanes[3] = d

static uint32_t table[8][256];

static inline uint32_t table_step(uint32_t crc, uint64_t word) {
    uint32_t next = 0;
    word ^= crc;
    for (int i = 0; i < 8; i++) next ^= table[7 - i][word >> 8 * i & 255];
    return next;
}

static void add_by_table(uint32_t *lanes, const char *data, size_t blocks) { ADD_BLOCKS(table_step); }

#if defined(__x86_64__)
#include <cpuid.h>

static inline uint64_t processor_step(uint64_t crc, uint64_t word) {
    __asm__("crc32q %1, %0" : "+r"(crc) : "r"(word));
    return crc;
}

static bool processor_has_crc(void) {
    unsigned a, b, c, d;
    return __get_cpuid(1, &a, &b, &c, &d) && c & bit_SSE4_2;
}
#elif defined(__aarch64__)
#include <sys/auxv.h>

static inline uint64_t processor_step(uint64_t crc, uint64_t word) {
    __asm__(".arch_extension crc\ncrc32cx %w0, %w0, %x1" : "+r"(crc) : "r"(word));
    return crc;
}

static bool processor_has_crc(void) { return getauxval(AT_HWCAP) & 1 << 7; }
#else
#error "milkweed runs on x86_64 and aarch64"
#endif

static void add_by_processor(uint32_t *lanes, const char *data, size_t blocks) { ADD_BLOCKS(processor_step); }

static void (*add_blocks)(uint32_t *lanes, const char *data, size_t blocks);

__attribute__((constructor)) static void choose_method(void) {
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t crc = byte;
        for (int bit = 0; bit < 64; bit++) {
            crc = crc >> 1 ^ (crc & 1 ? 0x82f63b78 : 0);
            if (bit % 8 == 7) table[bit / 8][byte] = crc;
        }
    }
    add_blocks = processor_has_crc() ? add_by_processor : add_by_table;
}

static void add(Checksum *sum, const void *data, size_t size) {
    size_t rest = size % CHECKSUM_BLOCK;
    add_blocks(sum->lanes, data, size / CHECKSUM_BLOCK);
    if (rest) {
        char last[CHECKSUM_BLOCK] = {0};
        add_by_table(sum->lanes, memcpy(last, (const char *)data + size - rest, rest), 1);
    }
    sum->length += size;
}

__thread Trail trail;

void checksum_add(Checksum *sum, const void *data, size_t size) {
    if (!trail.waypoints) return add(sum, data, size);
    for (size_t done = 0, part; done < size; done += part) {
        part = SMALLER(size - done, CHECKED_BLOCK - sum->length % CHECKED_BLOCK);
        add(sum, (const char *)data + done, part);
        if (sum->length <= trail.size)
            memcpy(trail.waypoints[(sum->length - 1) / CHECKED_BLOCK], sum->lanes, sizeof(Waypoint));
    }
    trail.last = *sum;
}

uint64_t checksum_value(const Checksum *sum) {
    uint64_t value = mix(1, sum->length);
    for (int i = 0; i < 4; i++) value = mix(value, sum->lanes[i]);
    return value;
}

BLOCKING uint64_t checksum_of(const void *data, size_t size) {
    Checksum sum = {0};
    checksum_add(&sum, data, size);
    return checksum_value(&sum);
}
