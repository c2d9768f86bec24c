/* Starting programs and loading libraries: making that work, and noticing those that will run without us. */
#include <dlfcn.h>
#include <elf.h>
#include <stdarg.h>

#include "copies.h"
#include "lookup.h"
#include "programs.h"
#include "session.h"
#include "virtual/virtual.h"

#define MOST_WORDS 64

/* AddressSanitizer refuses to start behind a preloaded library, in case that hides its malloc. We do not. */
EXPORT __attribute__((no_sanitize_address)) const char *__asan_default_options(void) {
    return "verify_asan_link_order=0";
}

static bool names_a_dataset(int directory, Words words) {
    for (int i = 1; words && words[0] && i < MOST_WORDS && words[i]; i++) {
        const char *option_value = strchr(words[i], '=');
        if (is_literally_in_a_dataset(directory, option_value ? option_value + 1 : words[i])) return true;
    }
    return false;
}

static int open_program(Program program) {
    BUFFER(buffer);
    char link[FD_PATH_SIZE];
    const char *path = program.path;
    if (!*path) path = format_descriptor_path(link, program.at);
    if (program.is_searched && !strchr(path, '/')) path = search_for(program, buffer);
    return path ? syscall(SYS_openat, program.at, path, O_RDONLY | O_NONBLOCK | O_CLOEXEC) : -1;
}

/* Returns whether the program will run without LD_PRELOAD, which the loader ignores for a setuid one. */
static bool is_static_or_setuid(Program program) {
    Elf64_Ehdr header;
    Elf64_Phdr segment;
    int fd = open_program(program);
    struct stat status;
    if (fd < 0) return false;
    if (raw_fstat(fd, &status) == 0 && status.st_mode & S_ISUID && status.st_uid != syscall(SYS_getuid))
        return raw_close(fd), true;
    bool may_be = syscall(SYS_pread64, fd, &header, sizeof header, 0) == sizeof header &&
                  !memcmp(header.e_ident, ELFMAG, SELFMAG) && header.e_ident[EI_CLASS] == ELFCLASS64;
    for (int i = 0; may_be && i < header.e_phnum; i++)
        may_be =
            syscall(SYS_pread64, fd, &segment, sizeof segment, header.e_phoff + i * sizeof segment) == sizeof segment &&
            segment.p_type != PT_INTERP;
    raw_close(fd);
    return may_be;
}

/* Reports a program that will run without us. Many jobs run a helper such as ldconfig, which is static and gets no
 * environment, so those two kinds are reported only if a dataset is among the arguments. */
static void notice_if_unseen(Program program, int working_directory, Words words, Words environment, Doubts *doubts) {
    KEEP_ERRNO;
    doubts->count = 0;
    if (!program.path || !has_session() || LOAD(shared.session->status.phase) == PHASE_OVER) return;
    const char *name = words && words[0] ? words[0] : program.path;
    if (strcmp(value_in(environment, "MILKWEED_SESSION="), session_directory())) {
        if (names_a_dataset(working_directory, words)) notice_unseen(UNSEEN_SCRUBBED_ENVIRONMENT, name);
    } else if (!strstr(value_in(environment, "LD_PRELOAD="), "libmilkweed-shim")) {
        notice_unseen(UNSEEN_OWN_PRELOAD, name);
    } else if (!is_static_or_setuid(program)) {
        return;
    } else if (names_a_dataset(working_directory, words)) {
        notice_unseen(UNSEEN_STATIC_PROGRAM, name);
    }
    make_shadowing_programs_real(environment);
    find_what_it_names(doubts, working_directory, words);
}

/* Swaps a copy, which cannot be run, for its source, under the number by which an interpreter will open it. */
static void make_runnable(int fd) {
    KEEP_ERRNO;
    int source = open_source_of(fd);
    if (source < 0) return;
    syscall(SYS_lseek, source, syscall(SYS_lseek, fd, 0, SEEK_CUR), SEEK_SET);
    put_in_place_of(fd, source);
}

void before_running(Program program, int working_directory, Words words, Words environment, Doubts *doubts) {
    const char *path = program.path;
    if (path && !*path) make_runnable(program.at);
    if (names_a_descriptor(path) && strstr(path, "/fd/")) {
        unsigned fd = 0;
        for (const char *digit = strrchr(path, '/') + 1; *digit; digit++) fd = 10 * fd + (*digit - '0');
        make_runnable(fd);
    }
    notice_if_unseen(program, working_directory, words, environment, doubts);
}

static void announce_exec(Program program, Words words, Words environment) {
    Doubts doubts;
    before_running(program, AT_FDCWD, words, environment, &doubts);
    begin_unseen_run(&doubts, syscall(SYS_getpid));
}

static int exec_instead(const void *environment, const char *path, Words words) {
    announce_exec((Program){AT_FDCWD, path, false}, words, environment);
    syscall(SYS_execve, path, words, environment);
    return errno;
}

bool before_exec(Program program, Words words, Words environment) {
    int error = start_if_virtual(program, words, environment, (Starter){exec_instead, environment});
    if (error != NOT_VIRTUAL) return errno = error, false;
    return announce_exec(program, words, environment), true;
}

#define RUNS(name, parameters, arguments, environment, ...)                                         \
    HOOK(int, name, parameters) {                                                                   \
        return before_exec((Program){__VA_ARGS__}, words, environment) ? NEXT(name) arguments : -1; \
    }

RUNS(execv, (const char *path, Words words), (path, words), environ, AT_FDCWD, path, false)
RUNS(execvp, (const char *path, Words words), (path, words), environ, AT_FDCWD, path, true)
RUNS(execve, (const char *path, Words words, Words given), (path, words, given), given, AT_FDCWD, path, false)
RUNS(execvpe, (const char *path, Words words, Words given), (path, words, given), given, AT_FDCWD, path, true)
RUNS(fexecve, (int fd, Words words, Words given), (fd, words, given), given, fd, "", false)
RUNS(execveat, (int at, const char *path, Words words, Words given, int flags), (at, path, words, given, flags), given,
     at, path, false)

/* Defines execl and its kin, since libc's pass by the hooks above. The words are on the stack, for vfork's sake. */
#define RUNS_A_LIST(name, call)                                              \
    HOOK(int, name, (const char *path, char *first, ...)) {                  \
        va_list rest;                                                        \
        size_t total = 1;                                                    \
        va_start(rest, first);                                               \
        while (va_arg(rest, char *)) total++;                                \
        va_end(rest);                                                        \
        char *words[total + 1];                                              \
        words[0] = first;                                                    \
        va_start(rest, first);                                               \
        for (size_t i = 1; i <= total; i++) words[i] = va_arg(rest, char *); \
        int result = call;                                                   \
        va_end(rest);                                                        \
        return result;                                                       \
    }

RUNS_A_LIST(execl, hook_execv(path, words))
RUNS_A_LIST(execlp, hook_execvp(path, words))
RUNS_A_LIST(execle, hook_execve(path, words, va_arg(rest, Words)))

HOOK(int, system, (const char *script)) {
    Doubts doubts;
    char *const words[] = {"sh", (char *)script, NULL};
    notice_if_unseen((Program){AT_FDCWD, script ? "/bin/sh" : NULL, false}, AT_FDCWD, words, environ, &doubts);
    begin_unseen_run(&doubts, 0);
    int result = NEXT(system)(script);
    begin_unseen_run(&doubts, 0);
    after_a_child_has_ended();
    return result;
}

/* Reports a library that finds libc's functions before ours. */
__attribute__((noinline)) static void notice_deep_binding(const char *path) {
    KEEP_ERRNO;
    if (has_session()) notice_unseen(UNSEEN_DEEP_BINDING, path);
}

/* This leaves no frame, since dlopen searches the RUNPATH of whoever it is to return to. */
EXPORT FRAMELESS void *hook_dlopen(const char *path, int flags) __asm__("dlopen");

HOOK(void *, dlopen, (const char *path, int flags)) {
    count_libraries();
    if (flags & RTLD_DEEPBIND) notice_deep_binding(path);
    JUMP_TO NEXT(dlopen)(path, flags);
}
