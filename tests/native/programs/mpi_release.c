/* A job under Open MPI. Each rank maps the file that it is given, and rank 0 prints how many ranks found its text, and
 * how many heard of `free` and of `munmap` by the callback on which the registration cache depends. */
#include <fcntl.h>
#include <mpi.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define LARGE (64 << 20) /* malloc maps so large a block by itself */

/* Open MPI does not install the headers that declare these. */
int opal_mem_hooks_register_release(void (*callback)(void *, size_t, void *, bool), void *context);
int mca_base_framework_open(void *framework, int flags);
extern char opal_memory_base_framework[];

static char *volatile watched;
static volatile int heard;

static void on_release(void *start, size_t size, void *context, bool from_allocator) {
    (void)context, (void)from_allocator;
    heard |= watched >= (char *)start && watched < (char *)start + size;
}

int main(int count, char **words) {
    int rank, results[3], totals[3];
    MPI_Init(&count, &words);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    /* An RDMA transport opens this framework, which patches libc. Shared memory alone would not. */
    if (mca_base_framework_open(opal_memory_base_framework, 0) || opal_mem_hooks_register_release(on_release, NULL)) abort();
    watched = malloc(LARGE);
    free(watched);
    results[0] = heard, heard = 0;
    watched = mmap(NULL, 5, PROT_READ, MAP_PRIVATE, open(words[1], O_RDONLY), 0);
    results[1] = !memcmp(watched, "alpha", 5);
    munmap(watched, 5);
    results[2] = heard;
    MPI_Reduce(results, totals, 3, MPI_INT, MPI_SUM, 0, MPI_COMM_WORLD);
    if (!rank) printf("free %d text %d munmap %d\n", totals[0], totals[1], totals[2]);
    return MPI_Finalize();
}
