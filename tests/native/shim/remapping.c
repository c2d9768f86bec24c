/* Changes its mappings from several threads while the shim moves them, and checks them against a model.
 *
 * usage: remapping SEED MOVES FILE FILE FILE FILE
 *
 * Word W of file F holds F << 40 | W. A mapping moves only once, so the first process maps the files and then makes
 * no call at which the shim would move them. Each round is a child, which inherits them unmoved. Rounds go on until
 * every file has been seen to move MOVES times. The seed fixes each thread's choices, but not their interleaving. */
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#define FILES 4 /* the last is only read, and the one before it is MAP_SHARED */
#define READERS 2
#define STEPS 60
#define MOST_PARTS 32
#define HANG_SECONDS 60

#define CHECK(condition) ((condition) ? (void)0 : fail(__LINE__, #condition))

/* Pages that are alike, and so lie within one of the kernel's ranges, as mremap requires. */
typedef struct {
    char *start;
    long pages, first_page;
    enum { INHERITED, MAPPED_AGAIN, ANONYMOUS } kind;
    int protection;
    uint64_t stamp; /* if not 0, it has been written over each page's first word */
} Part;

typedef struct {
    uint64_t number;
    const char *path;
    int fd, sharing, part_count;
    long pages;
    Part parts[MOST_PARTS];
    pthread_mutex_t lock;
} File;

static File files[FILES];
static long page_size, round_number;
static unsigned seed;
static __thread unsigned random_state;
static int quiet_steps; /* the steps of a round before any call at which the shim may move */
static bool writes_early;
static atomic_int steps_taken, threads_at_work;

static void fail(int line, const char *condition) {
    fprintf(stderr, "seed %u, round %ld, line %d: not %s (errno %d)\n", seed, round_number, line, condition, errno);
    _exit(1);
}

static long below(long limit) { return rand_r(&random_state) % limit; }
static void seed_thread(int thread) { random_state = (seed * 100003 + round_number) * 2654435761u + thread * 40503; }
static size_t size_of(const Part *part) { return part->pages * page_size; }
static bool is_quiet(void) { return steps_taken < quiet_steps; }

/* At waitpid, the shim would move what is due. */
static void await_success(pid_t child) {
    int status;
    CHECK(child > 0 && syscall(SYS_wait4, child, &status, 0, NULL) == child);
    if (WIFSIGNALED(status)) fprintf(stderr, "a child got: %s\n", strsignal(WTERMSIG(status)));
    CHECK(status == 0);
}

/* ---- Checks ---- */

static uint64_t word_of(const File *file, long page, long word) {
    return file->number << 40 | (page * page_size / 8 + word);
}

static void check_page(const File *file, const Part *part, long page) {
    if (part->protection == PROT_NONE) return;
    const volatile uint64_t *words = (uint64_t *)(part->start + page * page_size);
    long word = 1 + below(page_size / 8 - 1), in_file = part->first_page + page;
    bool is_zero = part->kind == ANONYMOUS;
    CHECK(words[0] == (part->stamp ? part->stamp : is_zero ? 0 : word_of(file, in_file, 0)));
    CHECK(words[word] == (is_zero ? 0 : word_of(file, in_file, word)));
}

static void check_some_pages(const File *file) {
    for (const Part *part = file->parts; part < file->parts + file->part_count; part++)
        check_page(file, part, below(part->pages));
}

static void check_all_pages(const File *file) {
    for (const Part *part = file->parts; part < file->parts + file->part_count; part++)
        for (long page = 0; page < part->pages; page++) check_page(file, part, page);
}

/* Returns a bit for each file that has moved. stdio reads without passing through the shim. */
static int check_maps(FILE *maps) {
    int moved = 0, left = 0;
    for (char line[4200]; fgets(line, sizeof line, maps);) {
        char *start, *end, mode[5], path[4096] = "";
        long offset, covered = 0;
        CHECK(sscanf(line, "%p-%p %4s %lx %*s %*s %4095[^\n]", &start, &end, mode, &offset, path) >= 4);
        bool is_of_the_data = strstr(path, "/milkweed-") && strstr(path, "/store");
        for (File *file = files; file < files + FILES; file++) {
            bool is_source = !strcmp(path, file->path);
            is_of_the_data |= is_source;
            for (Part *part = file->parts; part < file->parts + file->part_count; part++) {
                char *part_end = part->start + size_of(part);
                if (part_end <= start || end <= part->start) continue;
                CHECK(start <= part->start && part_end <= end);
                covered += size_of(part);
                CHECK(part->protection == ((mode[0] == 'r') * PROT_READ | (mode[1] == 'w') * PROT_WRITE));
                CHECK((part->kind == ANONYMOUS) == !*path);
                if (part->kind == ANONYMOUS) continue;
                CHECK(file->sharing == (mode[3] == 's' ? MAP_SHARED : MAP_PRIVATE));
                CHECK(offset + (part->start - start) == part->first_page * page_size);
                if (part->kind == INHERITED) *(is_source ? &left : &moved) |= 1 << file->number;
            }
        }
        if (is_of_the_data && mode[0] == 'r') CHECK(covered == end - start); /* or a hole has been filled */
    }
    return moved & ~left;
}

/* ---- Changes ---- */

static Part *split(File *file, Part *part, long pages) {
    if (pages == 0) return part;
    Part *rest = &file->parts[file->part_count++];
    *rest = *part;
    rest->start += pages * page_size, rest->first_page += pages, rest->pages -= pages;
    part->pages = pages;
    return rest;
}

/* Some pages of some part, as a part of their own. */
static Part *choose_part(File *file) {
    Part *part = &file->parts[below(file->part_count)];
    if (file->part_count + 2 > MOST_PARTS || below(4) == 0) return part;
    part = split(file, part, below(part->pages));
    split(file, part, below(part->pages));
    return part;
}

static void protect(Part *part, int protection) {
    CHECK(mprotect(part->start, size_of(part), protection) == 0);
    part->protection = protection;
}

static void write_to(File *file, Part *part) {
    if (file->sharing == MAP_SHARED && part->kind != ANONYMOUS) {
        CHECK(mprotect(part->start, size_of(part), PROT_READ | PROT_WRITE) == -1 && errno == EACCES);
        return;
    }
    if (part->pages > 8) return;
    protect(part, PROT_READ | PROT_WRITE);
    part->stamp = ~(uint64_t)below(RAND_MAX);
    for (long page = 0; page < part->pages; page++) *(uint64_t *)(part->start + page * page_size) = part->stamp;
    if (below(4)) protect(part, PROT_READ);
}

static void resize(File *file, Part *part) {
    long pages = 1 + below(part->stamp ? part->pages : file->pages - part->first_page);
    part->start = mremap(part->start, size_of(part), pages * page_size, MREMAP_MAYMOVE);
    part->pages = pages;
    CHECK(part->start != MAP_FAILED);
}

static void relocate(Part *part) {
    char *room = mmap(NULL, size_of(part), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(mremap(part->start, size_of(part), size_of(part), MREMAP_MAYMOVE | MREMAP_FIXED, room) == room);
    part->start = room;
}

static void cover_with_zeros(Part *part) {
    int flags = MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS;
    *part = (Part){part->start, part->pages, 0, ANONYMOUS, PROT_READ, 0};
    CHECK(mmap(part->start, size_of(part), PROT_READ, flags, -1, 0) == part->start);
}

static void cover_with_the_file(File *file, Part *part) {
    *part = (Part){part->start, part->pages, below(file->pages - part->pages + 1), MAPPED_AGAIN, PROT_READ, 0};
    off_t offset = part->first_page * page_size;
    CHECK(mmap(part->start, size_of(part), PROT_READ, MAP_FIXED | file->sharing, file->fd, offset) == part->start);
}

static void unmap(File *file, Part *part) {
    if (file->part_count == 1) return;
    CHECK(munmap(part->start, size_of(part)) == 0);
    *part = file->parts[--file->part_count];
}

static void make_file_calls(void) {
    char byte;
    int fd = open("/dev/zero", O_RDONLY);
    CHECK(read(fd, &byte, 1) == 1 && close(fd) == 0);
}

/* The other threads, the mover among them, are wherever they happen to be. */
static void fork_and_check(File *file) {
    pid_t child = fork();
    if (child) return await_success(child);
    alarm(HANG_SECONDS);
    check_some_pages(file);
    make_file_calls();
    protect(choose_part(file), PROT_READ);
    unmap(file, choose_part(file));
    check_some_pages(file);
    check_some_pages(&files[FILES - 1]);
    _exit(0);
}

static void take_a_step(File *file) {
    Part *part = choose_part(file);
    long choice = below(is_quiet() ? 30 : 40);
    if (choice < 10)
        protect(part, below(2) ? PROT_READ : PROT_NONE);
    else if (choice < 15)
        resize(file, part);
    else if (choice < 19)
        relocate(part);
    else if (choice < 21)
        cover_with_zeros(part);
    else if (choice < 22)
        fork_and_check(file);
    else if (choice < 30 && (writes_early || !is_quiet()))
        write_to(file, part);
    else if (choice >= 38)
        cover_with_the_file(file, part);
    else if (choice >= 30)
        unmap(file, part);
}

/* ---- Rounds ---- */

static void *keep_changing(void *argument) {
    File *file = argument;
    seed_thread(file->number);
    for (int step = 0; step < STEPS; step++, steps_taken++) {
        pthread_mutex_lock(&file->lock);
        take_a_step(file);
        check_some_pages(file);
        pthread_mutex_unlock(&file->lock);
        sched_yield();
    }
    threads_at_work--;
    return NULL;
}

static void *keep_reading(void *number) {
    seed_thread(FILES + (intptr_t)number);
    for (; threads_at_work; sched_yield()) {
        check_some_pages(&files[FILES - 1]);
        File *file = &files[below(FILES - 1)];
        if (pthread_mutex_trylock(&file->lock)) continue;
        check_some_pages(file);
        pthread_mutex_unlock(&file->lock);
    }
    return NULL;
}

static int play_a_round(void) {
    alarm(HANG_SECONDS);
    seed_thread(-1);
    quiet_steps = below(STEPS), writes_early = below(4) == 0, threads_at_work = FILES - 1;
    pthread_t threads[FILES - 1 + READERS];
    for (int i = 0; i < FILES - 1; i++) CHECK(!pthread_create(&threads[i], NULL, keep_changing, &files[i]));
    for (intptr_t i = 0; i < READERS; i++)
        CHECK(!pthread_create(&threads[FILES - 1 + i], NULL, keep_reading, (void *)i));
    while (is_quiet()) sched_yield();
    FILE *maps = fopen("/proc/self/maps", "r");
    for (; threads_at_work; sched_yield()) make_file_calls();
    for (int i = 0; i < FILES - 1 + READERS; i++) pthread_join(threads[i], NULL);
    for (int i = 0; i < FILES; i++) check_all_pages(&files[i]);
    return check_maps(maps);
}

static void map_files(char **paths) {
    for (int i = 0; i < FILES; i++) {
        files[i] = (File){i,
                          paths[i],
                          open(paths[i], O_RDONLY),
                          i == FILES - 2 ? MAP_SHARED : MAP_PRIVATE,
                          .part_count = 1,
                          .lock = PTHREAD_MUTEX_INITIALIZER};
        files[i].pages = lseek(files[i].fd, 0, SEEK_END) / page_size;
    }
    for (File *file = files; file < files + FILES; file++) {
        char *start = mmap(NULL, file->pages * page_size, PROT_READ, file->sharing, file->fd, 0);
        CHECK(start != MAP_FAILED);
        file->parts[0] = (Part){start, file->pages, 0, INHERITED, PROT_READ, 0};
    }
}

int main(int argc, char **argv) {
    CHECK(argc == 3 + FILES);
    seed = atoi(argv[1]), page_size = getpagesize();
    FILE *maps = fopen("/proc/self/maps", "r");
    int *moves = mmap(NULL, FILES * sizeof *moves, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    map_files(argv + 3);
    for (int file = 0; file < FILES; file++)
        for (; moves[file] < atoi(argv[2]); round_number++) {
            pid_t child = fork();
            if (child == 0) {
                int moved = play_a_round();
                for (int i = 0; i < FILES; i++) moves[i] += moved >> i & 1;
                _exit(0);
            }
            await_success(child);
        }
    CHECK(check_maps(maps) == 0); /* so every round began on the source */
    printf("%ld", round_number);
    for (int i = 0; i < FILES; i++) printf(" %d", moves[i]);
    return 0;
}
