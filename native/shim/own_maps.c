/* Programs look in /proc/self/maps for where a library lies. It must name the source, and not the copy. */
#include <link.h>
#include <sys/resource.h>

#include "copies.h"
#include "lookup.h"
#include "session.h"

typedef struct {
    uint64_t address;
    const char *library;
} Search;

static int find_library(struct dl_phdr_info *library, size_t size, void *argument) {
    (void)size;
    Search *search = argument;
    uint64_t end = 0;
    for (const ElfW(Phdr) *part = library->dlpi_phdr; part < library->dlpi_phdr + library->dlpi_phnum; part++)
        if (part->p_type == PT_LOAD) end = part->p_vaddr + part->p_memsz;
    if (!*library->dlpi_name || search->address - library->dlpi_addr >= end) return 0;
    search->library = library->dlpi_name;
    return 1;
}

static uint64_t leading_hex(const char *text) {
    uint64_t number = 0;
    for (; *text != '-' && *text; text++) number = 16 * number + (*text >= 'a' ? *text - 'a' + 10 : *text - '0');
    return number;
}

/* Writes the source's path into a line of the maps, which has room for it. Returns the new length. */
static size_t name_the_source(char *line, size_t length) {
    char *path = memchr(line, '/', length);
    Search search = {leading_hex(line), NULL};
    Resolved found;
    BUFFER(real);
    if (!path || !real || !dl_iterate_phdr(find_library, &search) ||
        !resolve(AT_FDCWD, search.library, FOLLOW, real, &found) || !root_of(real) ||
        path - line + strlen(real) + 2 > PATH_SIZE)
        return length;
    if (*search.library != '/' && found.entry == NO_ENTRY) return length; /* the working directory has changed */
    return stpcpy(stpcpy(path, real), "\n") - line;
}

static bool names_own_maps(const char *path) {
    if (strncmp(path, "/proc/", 6)) return false;
    const char *rest = strchrnul(path + 6, '/');
    return !strcmp(rest, "/maps") &&
           (!strncmp(path + 6, "self/", 5) || leading_number(path + 6) == syscall(SYS_getpid));
}

int open_own_maps(const char *path, int flags) {
    if (!path || !LOAD(shared.session) || !LOAD(shared.session->findings.has_loaded_copies) || !names_own_maps(path))
        return -1;
    BUFFER(text);
    BUFFER(line);
    int out = text && line ? syscall(SYS_memfd_create, "maps", !!(flags & O_CLOEXEC)) : -1;
    int maps = out < 0 ? -1 : raw_open(path, O_RDONLY | O_CLOEXEC);
    struct rlimit limit; /* to write beyond it raises SIGXFSZ */
    bool is_whole = maps >= 0 && syscall(SYS_prlimit64, 0, RLIMIT_FSIZE, NULL, &limit) == 0;
    size_t length = 0, written = 0;
    for (long size; is_whole && (size = syscall(SYS_read, maps, text, PATH_SIZE));) {
        is_whole = size > 0;
        for (long i = 0; is_whole && i < size; i++) {
            if ((line[length++] = text[i]) != '\n' && length < PATH_SIZE - 1) continue;
            if (text[i] == '\n') length = name_the_source(line, length);
            is_whole =
                written + length <= limit.rlim_cur && syscall(SYS_pwrite64, out, line, length, written) == (long)length;
            written += length, length = 0;
        }
    }
    if (maps >= 0) raw_close(maps);
    if (out >= 0 && !is_whole) raw_close(out);
    return is_whole ? out : -1;
}
