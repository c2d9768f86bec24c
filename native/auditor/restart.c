/* Runs the program afresh, as the kernel was asked to, but with the present environment. */
#include <stdlib.h>
#include <sys/auxv.h>

#include "auditor.h"

static char **arguments;

__attribute__((constructor)) static void keep_arguments(int count, char **words) { (void)count, arguments = words; }

/* Returns the kernel's command line, since a loader that is run as a command takes its own words out of ours. */
static char **words_as_given(void) {
    int fd = raw_open("/proc/self/cmdline", O_RDONLY | O_CLOEXEC);
    if (fd < 0) return NULL;
    char *text = NULL;
    size_t size = 0;
    for (long got = 1; got > 0; size += got > 0 ? got : 0) {
        if (!(text = realloc(text, size + PATH_SIZE))) return raw_close(fd), NULL;
        got = syscall(SYS_read, fd, text + size, PATH_SIZE);
    }
    raw_close(fd);
    char **words = calloc(size + 1, sizeof *words), **word = words;
    for (size_t at = 0; words && at < size; at += strlen(text + at) + 1) *word++ = text + at;
    return words;
}

static bool is_a_script(const char *path) {
    char start[2] = "";
    int fd = raw_open(path, O_RDONLY | O_CLOEXEC);
    if (fd >= 0) syscall(SYS_read, fd, start, sizeof start), raw_close(fd);
    return !memcmp(start, "#!", sizeof start);
}

/* Tries the path that the program was started by first, since a process takes its name from that. */
void start_again(void) {
    const char *given = (const char *)getauxval(AT_EXECFN);
    bool by_the_loader = !getauxval(AT_BASE);
    char **words = by_the_loader ? words_as_given() : arguments, program[PATH_SIZE] = "";
    if (!words) return;
    struct stat named, running;
    bool has_proc = raw_stat(AT_FDCWD, "/proc/self/exe", &running, 0) == 0;
    if (!has_proc) execv(is_a_script(given) ? words[0] : given, words);
    if (has_proc && raw_stat(AT_FDCWD, given, &named, 0) == 0 && named.st_dev == running.st_dev &&
        named.st_ino == running.st_ino)
        execv(given, words);
    if (readlink("/proc/self/exe", program, sizeof program - 1) > 0) execv(program, words);
    execv("/proc/self/exe", words); /* It has no name, or has lost it. */
}
