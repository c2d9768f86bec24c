/* Starting programs and loading libraries: making that work, and noticing those that will run without us. */
#include <dlfcn.h>
#include <elf.h>

#include "shim.h"

#define MOST_WORDS 64

/* AddressSanitizer refuses to start behind a preloaded library, in case that hides its malloc. We do not. */
EXPORT __attribute__((no_sanitize_address)) const char *__asan_default_options(void) {
    return "verify_asan_link_order=0";
}

typedef char *const *Words;

static const char *value_in(Words environment, const char *prefix) {
    size_t length = strlen(prefix);
    for (; environment && *environment; environment++)
        if (!strncmp(*environment, prefix, length)) return *environment + length;
    return "";
}

static bool names_a_dataset(Words words) {
    for (int i = 1; words && words[0] && i < MOST_WORDS && words[i]; i++) {
        const char *option_value = strchr(words[i], '=');
        if (is_spelled_in_a_dataset(AT_FDCWD, option_value ? option_value + 1 : words[i])) return true;
    }
    return false;
}

static bool is_static(const char *path) {
    Elf64_Ehdr header;
    Elf64_Phdr segment;
    int fd = raw_open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    if (fd < 0) return false;
    bool may_be = syscall(SYS_pread64, fd, &header, sizeof header, 0) == sizeof header &&
                  !memcmp(header.e_ident, ELFMAG, SELFMAG) && header.e_ident[EI_CLASS] == ELFCLASS64;
    for (int i = 0; may_be && i < header.e_phnum; i++)
        may_be =
            syscall(SYS_pread64, fd, &segment, sizeof segment, header.e_phoff + i * sizeof segment) == sizeof segment &&
            segment.p_type != PT_INTERP;
    raw_close(fd);
    return may_be;
}

/* Many jobs run a helper such as ldconfig, which is static and gets no environment. So those two kinds are
 * reported only if a dataset is among the arguments. */
static void notice_if_unseen(const char *program, Words words, Words environment) {
    KEEP_ERRNO;
    if (!program || !has_session()) return;
    const char *name = words && words[0] ? words[0] : program;
    if (!*value_in(environment, "MILKWEED_SESSION=")) {
        if (names_a_dataset(words)) notice_unseen(UNSEEN_SCRUBBED_ENVIRONMENT, name);
    } else if (!strstr(value_in(environment, "LD_PRELOAD="), "libmilkweed-shim")) {
        notice_unseen(UNSEEN_OWN_PRELOAD, name);
    } else if (strchr(program, '/') && names_a_dataset(words) && is_static(program)) {
        notice_unseen(UNSEEN_STATIC_PROGRAM, name);
    }
}

/* A copy may not be run. The source takes over its number, by which a script's interpreter will open it. */
static void make_runnable(int fd) {
    KEEP_ERRNO;
    int source = open_source_of(fd);
    if (source < 0) return;
    syscall(SYS_lseek, source, syscall(SYS_lseek, fd, 0, SEEK_CUR), SEEK_SET);
    put_in_place_of(fd, source);
}

static void before_running(const char *path, Words words, Words environment) {
    if (names_a_descriptor(path) && strstr(path, "/fd/")) {
        unsigned fd = 0;
        for (const char *digit = strrchr(path, '/') + 1; *digit; digit++) fd = 10 * fd + (*digit - '0');
        make_runnable(fd);
    }
    notice_if_unseen(path, words, environment);
}

#define RUNS(name, version, parameters, arguments, environment) \
    HOOK_OF_VERSION(int, name, version, parameters) {           \
        before_running(path, words, environment);               \
        return NEXT(name) arguments;                            \
    }

RUNS(execv, NULL, (const char *path, Words words), (path, words), environ)
RUNS(execvp, NULL, (const char *path, Words words), (path, words), environ)
RUNS(execve, NULL, (const char *path, Words words, Words environment), (path, words, environment), environment)
RUNS(execvpe, NULL, (const char *path, Words words, Words environment), (path, words, environment), environment)

/* The older version hands what it cannot run to the shell. */
#define SPAWNS(name)                                                                                 \
    RUNS(name, "GLIBC_2.15",                                                                         \
         (pid_t * child, const char *path, const void *actions, const void *attributes, Words words, \
          Words environment),                                                                        \
         (child, path, actions, attributes, words, environment), environment)

SPAWNS(posix_spawn)
SPAWNS(posix_spawnp)

HOOK(int, fexecve, (int fd, Words words, Words environment)) {
    make_runnable(fd);
    notice_if_unseen("", words, environment);
    return NEXT(fexecve)(fd, words, environment);
}

void before_execveat(int directory, const char *path, Words words, Words environment) {
    if (path && !*path) make_runnable(directory);
    before_running(path, words, environment);
}

HOOK(int, execveat, (int directory, const char *path, Words words, Words environment, int flags)) {
    before_execveat(directory, path, words, environment);
    return NEXT(execveat)(directory, path, words, environment, flags);
}

HOOK(int, system, (const char *script)) {
    notice_if_unseen(script ? "sh" : NULL, NULL, environ);
    int result = NEXT(system)(script);
    after_own_mounts_may_have_changed(); /* as after `wait` */
    return result;
}

/* Such a library finds libc's functions before ours. */
__attribute__((noinline)) static void notice_deep_binding(const char *path) {
    KEEP_ERRNO;
    if (has_session()) notice_unseen(UNSEEN_DEEP_BINDING, path);
}

/* dlopen searches the RUNPATH of whoever it is to return to. */
EXPORT FRAMELESS void *hook_dlopen(const char *path, int flags) __asm__("dlopen");

HOOK(void *, dlopen, (const char *path, int flags)) {
    if (flags & RTLD_DEEPBIND) notice_deep_binding(path);
    JUMP_TO NEXT(dlopen)(path, flags);
}
