/* A library that reads a file in its constructor, which runs before the tracer's. */
#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

__attribute__((constructor)) static void read_early(void) {
    char data[4];
    int file = open(getenv("EARLY_FILE"), O_RDONLY);
    if (read(file, data, sizeof data) != sizeof data || close(file))
        abort();
}
