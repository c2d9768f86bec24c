/* Runs the programs and the scripts of virtual datasets, and the scripts whose interpreters lie there.
 *
 * A successful exec after vfork would never give a BUFFER back, so the paths here are on the stack. */
#include <elf.h>

#include "../copies.h"
#include "../lookup.h"
#include "../programs.h"
#include "../session.h"
#include "virtual.h"

#define SCRIPT_HEAD 256 /* the kernel's limits */
#define MOST_INTERPRETERS 4
#define BLANKS " \t"

const char *value_in(Words environment, const char *prefix) {
    size_t length = strlen(prefix);
    for (; environment && *environment; environment++)
        if (!strncmp(*environment, prefix, length)) return *environment + length;
    return "";
}

/* Writes a name's path in the next directory of a list such as PATH, and moves on. Returns false at the end. */
static bool next_in_list(const char **list, const char *name, char *path) {
    while (*list) {
        const char *start = *list, *end = strchrnul(start, ':');
        *list = *end ? end + 1 : NULL;
        if (end - start + strlen(name) + 2 > PATH_SIZE) continue;
        strcpy(stpcpy(mempcpy(path, start, end - start), end == start ? "" : "/"), name);
        return true;
    }
    return false;
}

static bool is_a_real_program(int directory, const char *path) {
    struct stat status;
    return raw_stat(directory, path, &status, 0) == 0 && S_ISREG(status.st_mode) &&
           syscall(SYS_faccessat, directory, path, X_OK) == 0;
}

/* Returns whether the path may be run. Without a listing, any name in a virtual dataset may. */
static bool may_be_a_program(int directory, const char *path) {
    BUFFER(real_path);
    if (all_have_fallbacks() || !real_path) return is_a_real_program(directory, path);
    await_directories(directory, path);
    uint32_t id = find_virtual_file(directory, path, real_path);
    if (id != NO_ENTRY) return shared.entries[id].mode & S_IXUSR;
    return root_of(real_path) == ROOT_VIRTUAL ? !has_virtual_listing() : is_a_real_program(directory, path);
}

const char *search_for(Program program, char *buffer) {
    const char *list = *value_in(environ, "PATH=") ? value_in(environ, "PATH=") : "/bin:/usr/bin";
    while (buffer && next_in_list(&list, program.path, buffer))
        if (may_be_a_program(program.at, buffer)) return buffer;
    return NULL;
}

/* Starts a program that fails, since a shell would take an error for a reason to run another of that name. */
static int refuse(Starter starter, const char *path, const char *reason) {
    const char *words[] = {"sh", "-c",   "printf 'milkweed: cannot run %s: %s\\n' \"$0\" \"$1\" >&2; exit 126",
                           path, reason, NULL};
    return starter.start(starter.context, "/bin/sh", (Words)words);
}

static int start_file(Program program, Words words, Starter starter, int depth, bool is_ours);

static int start_script(Program interpreter, const char *option, const char *script, Words words, Starter starter,
                        int depth, bool is_ours) {
    size_t total = 0, at = 0;
    while (words && words[total]) total++;
    const char *longer[total + 4];
    longer[at++] = interpreter.path;
    if (*option) longer[at++] = option;
    longer[at++] = script;
    for (size_t i = 1; i < total; i++) longer[at++] = words[i];
    longer[at] = NULL;
    return depth > MOST_INTERPRETERS ? ELOOP : start_file(interpreter, (Words)longer, starter, depth + 1, is_ours);
}

/* Cuts a first line into the interpreter, which it returns, and its one option. */
static char *split_first_line(char *head, char **option) {
    if (strncmp(head, "#!", 2)) return NULL;
    char *end = strchrnul(head, '\n'), *interpreter = head + 2 + strspn(head + 2, BLANKS);
    while (end > interpreter && strchr(BLANKS, end[-1])) end--;
    *end = '\0';
    char *gap = interpreter + strcspn(interpreter, BLANKS);
    *option = gap + strspn(gap, BLANKS);
    *gap = '\0';
    return *interpreter ? interpreter : NULL;
}

/* Writes a virtual file under this very name. Returns false if it is virtual, and that fails. */
static bool make_real_as(const char *name) {
    BUFFER(path);
    uint32_t id = path ? find_virtual_file(AT_FDCWD, name, path) : NO_ENTRY;
    return id == NO_ENTRY || (strlen(name) < PATH_SIZE / 2 && make_real(id, strcpy(path, name)) && !strcmp(path, name));
}

/* The kernel opens a program's loader by itself, and a packed environment may bring its own. */
static bool make_loader_real(int program) {
    Elf64_Ehdr file;
    Elf64_Phdr part;
    char loader[PATH_SIZE] = "";
    if (syscall(SYS_pread64, program, &file, sizeof file, 0) != sizeof file || memcmp(file.e_ident, ELFMAG, SELFMAG))
        return true;
    for (int i = 0; i < file.e_phnum && !*loader; i++) {
        if (syscall(SYS_pread64, program, &part, sizeof part, file.e_phoff + i * sizeof part) != sizeof part) break;
        if (part.p_type == PT_INTERP && part.p_filesz < sizeof loader)
            syscall(SYS_pread64, program, loader, part.p_filesz, part.p_offset);
    }
    if (*loader) await_directories(AT_FDCWD, loader);
    return !*loader || make_real_as(loader);
}

/* A loader that is started by its name opens the program among its words before any of our code runs. */
static bool make_loaded_program_real(const char *path, Words words) {
    if (strncmp(last_name(path), "ld-", 3) && strcmp(last_name(path), "ld.so")) return true;
    for (size_t i = 1; words && words[0] && words[i]; i++) {
        await_directories(AT_FDCWD, words[i]);
        if (may_be_a_program(AT_FDCWD, words[i])) return make_real_as(words[i]);
    }
    return true;
}

/* Starts a file. `is_ours` says that the kernel could not have come this far by itself. */
static int start_file(Program program, Words words, Starter starter, int depth, bool is_ours) {
    char real_path[PATH_SIZE], head[SCRIPT_HEAD] = "", *option;
    await_directories(program.at, program.path);
    uint32_t id = find_virtual_file(program.at, program.path, real_path);
    bool is_virtual = id != NO_ENTRY;
    if (is_virtual && !(shared.entries[id].mode & S_IXUSR)) return EACCES;
    if (!is_virtual && root_of(real_path) == ROOT_VIRTUAL && !has_virtual_listing())
        return refuse(starter, program.path, "its dataset has no listing");
    int fd = is_virtual                                    ? open_virtual_file(id)
             : is_a_real_program(program.at, program.path) ? raw_open(real_path, O_RDONLY | O_CLOEXEC)
                                                           : -1;
    if (fd < 0 && is_virtual) return refuse(starter, program.path, "it cannot be read");
    bool is_loadable = (fd < 0 || make_loader_real(fd)) && make_loaded_program_real(program.path, words);
    if (fd >= 0) syscall(SYS_pread64, fd, head, sizeof head - 1, 0), raw_close(fd);
    if (!is_loadable) return refuse(starter, program.path, "a file that its loader needs cannot be written");
    const char *script = program.at == AT_FDCWD ? program.path : real_path,
               *interpreter = split_first_line(head, &option);
    if (interpreter)
        return start_script((Program){program.at, interpreter, false}, option, script, words, starter, depth,
                            is_ours || is_virtual);
    if (!is_virtual) return is_ours ? starter.start(starter.context, program.path, words) : NOT_VIRTUAL;
    if (!make_real(id, real_path)) return refuse(starter, program.path, "no copy can be written into its directory");
    if (!is_a_real_program(AT_FDCWD, real_path))
        return refuse(starter, program.path, "its directory is on a file system that is mounted noexec");
    int error = starter.start(starter.context, real_path, words);
    if (error == ENOENT) return refuse(starter, program.path, "its loader is missing");
    if (error != ENOEXEC || !program.is_searched) return error;
    return start_script((Program){AT_FDCWD, "/bin/sh", false}, "", script, words, starter, depth, true);
}

__attribute__((noinline)) static int find_and_start(Program program, Words words, Words environment, Starter starter) {
    char buffer[PATH_SIZE];
    /* The loader remembers for good which of these directories were missing when it started. */
    for (const char *list = value_in(environment, "LD_LIBRARY_PATH="); next_in_list(&list, "", buffer);)
        await_directories(program.at, buffer);
    if (!*program.path)
        program.path = source_of_descriptor(program.at, buffer);
    else if (program.is_searched && !strchr(program.path, '/'))
        program.path = search_for(program, buffer);
    else if (names_a_descriptor(program.path))
        program.path = source_behind(program.at, program.path, buffer);
    return program.path ? start_file(program, words, starter, 0, false) : NOT_VIRTUAL;
}

int start_if_virtual(Program program, Words words, Words environment, Starter starter) {
    KEEP_ERRNO;
    if (!program.path || !has_session() || all_have_fallbacks()) return NOT_VIRTUAL;
    return find_and_start(program, words, environment, starter);
}

static bool is_in_any(const char *list, const char *name) {
    BUFFER(path);
    while (path && next_in_list(&list, name, path))
        if (is_a_real_program(AT_FDCWD, path)) return true;
    return false;
}

void make_shadowing_programs_real(Words environment) {
    BUFFER(directory);
    BUFFER(path);
    BUFFER(target);
    const char *list = value_in(environment, "PATH=");
    while (!all_have_fallbacks() && directory && path && target && next_in_list(&list, ".", directory)) {
        if (!is_a_virtual_directory(AT_FDCWD, directory, FOLLOW)) continue;
        uint32_t parent = look_up(AT_FDCWD, directory, FOLLOW).entry;
        uint64_t members = LOAD(directory_of(&shared, parent)->members);
        for (uint32_t at = members >> 32, end = at + (uint32_t)members; at < end; at++) {
            const Entry *entry = &shared.entries[shared.members[at]];
            const char *name = shared.names + entry->name_at, *here = directory;
            if (!(entry->mode & S_IXUSR) || !is_in_any(list, name) || !next_in_list(&here, name, path)) continue;
            uint32_t id = find_virtual_file(AT_FDCWD, path, target);
            if (id != NO_ENTRY && shared.entries[id].mode & S_IXUSR) make_real(id, path);
        }
    }
}
