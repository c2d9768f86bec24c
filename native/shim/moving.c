/* Puts a file's whole copy in the place of its mapped source, or the source back, under a running program.
 *
 * Invariants that an edit must keep:
 * - What is mapped where, and whether any page of it has been written, is read from the kernel just before.
 * - From then until the move, no other thread unmaps, moves or protects memory. They wait for the mover, which
 *   waits for nobody and takes no signal; it gives way if one of them is already at it.
 * - Each range is replaced in one call, so a thread that reads it sees the one file or the other.
 * - A file's ranges move all together or not at all, or the program could no longer mremap across them. */
#include <sys/mman.h>

#include "mappings.h"
#include "session.h"

/* ---- Keeping out of each other's way ---- */

static int remapping; /* threads */
static long process, mover;

/* Resets a child of fork. After vfork or a bare clone, `process` is the parent's, so it neither moves nor waits. */
static void after_fork(void) { remapping = mover = 0, process = syscall(SYS_getpid); }

int __register_atfork(void (*before)(void), void (*in_parent)(void), void (*in_child)(void), void *library);

__attribute__((constructor)) static void allow_moving(void) {
    KEEP_ERRNO;
    if (__register_atfork(NULL, NULL, after_fork, NULL) == 0) process = syscall(SYS_getpid);
}

void begin_remapping(void) {
    __atomic_add_fetch(&remapping, 1, __ATOMIC_SEQ_CST);
    KEEP_ERRNO;
    static const struct timespec pause = {0, 50000};
    while (__atomic_load_n(&mover, __ATOMIC_SEQ_CST) && LOAD(mover) == syscall(SYS_getpid))
        syscall(SYS_nanosleep, &pause, NULL);
}

void end_remapping(void) { __atomic_sub_fetch(&remapping, 1, __ATOMIC_SEQ_CST); }

bool begin_moving(void) {
    long nobody = 0;
    if (process != syscall(SYS_getpid) ||
        !__atomic_compare_exchange_n(&mover, &nobody, process, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST))
        return false;
    if (!__atomic_load_n(&remapping, __ATOMIC_SEQ_CST)) return true;
    end_moving();
    return false;
}

void end_moving(void) { __atomic_store_n(&mover, 0, __ATOMIC_SEQ_CST); }

/* ---- What is mapped ---- */

#define MOST_RANGES 2048

/* These are the advices that a move keeps, by their names in VmFlags. Old headers lack some of the numbers. */
static const struct {
    char name[4];
    int advice;
} advices[] = {{" rr", MADV_RANDOM}, {" sr", MADV_SEQUENTIAL}, {" dc", MADV_DONTFORK}, {" dd", 16}, {" hg", 14}};
#define ADVICES (int)(sizeof advices / sizeof *advices)

/* These flags mean locked, sealed, or watched by userfaultfd. */
static const char *const immovable[] = {" lo", " lf", " sl", " um", " uw", " ui"};

typedef struct {
    Move *move;
    uint64_t start, end, offset;
    int protection, flags;
    uint8_t advised; /* a bit for each of `advices` */
    bool is_unwritten, has_flags;
} Range;

/* Only the mover uses these, and its stack may be a signal handler's. */
static Range ranges[MOST_RANGES];
static int range_count;
static char text[4 * PATH_SIZE], entry_path[PATH_SIZE];

/* Parses a number, and passes over the one character that follows. */
static uint64_t take_number(const char **rest, unsigned base) {
    uint64_t number = 0;
    for (char digit; (digit = *(*rest)++) >= '0' && (digit <= '9' || (base == 16 && digit >= 'a' && digit <= 'f'));)
        number = number * base + (digit <= '9' ? digit - '0' : digit - 'a' + 10);
    return number;
}

/* Returns whether a range is of the move's file. Its device may not be stat's, nor its path the catalog's. */
static bool is_file_of(const Move *move, uint64_t device, uint64_t ino, const char *path) {
    if (move->ino != ino) return false;
    const char *catalogued = format_entry_path(&shared, move->entry, entry_path);
    return move->device == device || (catalogued && !strcmp(path, catalogued));
}

/* Parses "START-END rwxp OFFSET MAJOR:MINOR INODE PATH". Returns a range if it is one to move. */
static Range *begin_range(const char *line, Move *moves, int count) {
    Range range = {.start = take_number(&line, 16)};
    range.end = take_number(&line, 16);
    range.protection = (line[0] == 'r') * PROT_READ | (line[1] == 'w') * PROT_WRITE | (line[2] == 'x') * PROT_EXEC;
    range.flags = line[3] == 's' ? MAP_SHARED : MAP_PRIVATE;
    line += 5;
    range.offset = take_number(&line, 16);
    uint64_t major = take_number(&line, 16), minor = take_number(&line, 16), ino = take_number(&line, 10);
    uint64_t device = (minor & 0xff) | major << 8 | (minor & ~0xffu) << 12;
    for (Move *move = moves; ino && move < moves + count; move++) {
        if (!is_file_of(move, device, ino, line + strspn(line, " "))) continue;
        move->is_left |= range_count == MOST_RANGES || range.protection & PROT_WRITE;
        range.move = move;
        return range_count == MOST_RANGES ? NULL : memcpy(&ranges[range_count++], &range, sizeof range);
    }
    return NULL;
}

static const char *field(const char *line, const char *name) {
    return strncmp(line, name, strlen(name)) ? NULL : line + strlen(name) + strspn(line + strlen(name), " ");
}

/* Takes in one of a range's lines. A private page that has been written is anonymous, in memory or in swap. */
static void describe_range(Range *range, const char *line) {
    const char *value;
    if ((value = field(line, "Anonymous:"))) range->is_unwritten = *value == '0';
    if (range->flags & MAP_PRIVATE && (value = field(line, "Swap:"))) range->move->is_left |= *value != '0';
    if ((value = field(line, "ProtectionKey:"))) range->move->is_left |= *value != '0';
    if (!field(line, "VmFlags:")) return;
    range->has_flags = true;
    if (strstr(line, " nr")) range->flags |= MAP_NORESERVE;
    for (int i = 0; i < ADVICES; i++) range->advised |= !!strstr(line, advices[i].name) << i;
    for (size_t i = 0; i < sizeof immovable / sizeof *immovable; i++)
        range->move->is_left |= !!strstr(line, immovable[i]);
}

/* Reads the ranges from the kernel. Returns false unless all of the list was read. */
static bool find_ranges(Move *moves, int count) {
    int fd = raw_open("/proc/self/smaps", O_RDONLY | O_CLOEXEC);
    if (fd < 0) return false;
    Range *range = NULL;
    long got = -1, kept = range_count = 0;
    while (kept < (long)sizeof text - 1 && (got = syscall(SYS_read, fd, text + kept, sizeof text - 1 - kept)) > 0) {
        text[kept + got] = '\0';
        char *line = text;
        for (char *end; (end = strchr(line, '\n')); line = end + 1) {
            *end = '\0';
            if (*line < 'A' || *line > 'Z')
                range = begin_range(line, moves, count);
            else if (range)
                describe_range(range, line);
        }
        memmove(text, line, kept = strlen(line));
    }
    raw_close(fd);
    return !kept && !got;
}

/* ---- The move ---- */

/* Replaces a range by one that is made elsewhere first: a mapping over the old one could fail, and leave a hole. */
static bool replace(const Range *range, int fd) {
    uint64_t size = range->end - range->start;
    long ready = syscall(SYS_mmap, NULL, size, range->protection, range->flags, fd, range->offset);
    if (ready == -1) return false;
    for (int i = 0; i < ADVICES; i++)
        if (range->advised >> i & 1) syscall(SYS_madvise, ready, size, advices[i].advice);
    if (syscall(SYS_mremap, ready, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, range->start) != -1) return true;
    syscall(SYS_munmap, ready, size);
    return false;
}

void move_mappings(Move *moves, int count) {
    bool is_known = find_ranges(moves, count);
    for (Range *range = ranges; is_known && range < ranges + range_count; range++)
        range->move->is_left |= !range->is_unwritten || !range->has_flags;
    for (Move *move = moves; move < moves + count; move++) {
        move->is_left |= !is_known;
        for (Range *range = ranges; !move->is_left && range < ranges + range_count; range++)
            if (range->move == move) move->is_left = !replace(range, move->fd);
    }
}
