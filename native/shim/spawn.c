/* posix_spawn's file actions, which libc carries out in the child, out of our sight.
 *
 * They are read from libc's own list, which has only ever gained tags. To keep a list of our own we would have to
 * export addchdir_np, and where libc lacks it, programs that look for it would find ours and fail. */
#include <spawn.h>

#include "changes.h"
#include "lookup.h"
#include "programs.h"
#include "virtual/virtual.h"

/* glibc's struct __spawn_action. */
typedef struct {
    enum { CLOSE, DUP2, OPEN, CHDIR, FCHDIR } tag;
    union {
        struct {
            int from, to;
        } dup2;
        struct {
            int fd;
            const char *path;
            int flags;
            mode_t mode;
        } open;
        const char *chdir;
        int fchdir;
    };
} Action;

typedef posix_spawn_file_actions_t Actions;

/* As the *at calls take it. An empty path means the descriptor itself. */
typedef struct {
    int at;
    char *path;
} Place;

/* Takes a "/proc/self/fd/N" off the front, since the child's N may not be ours. */
static void split_off_descriptor(Place *place) {
    static const char prefixes[][24] = {"/dev/stdin", "/dev/stdout",    "/dev/stderr",
                                        "/dev/fd/",   "/proc/self/fd/", "/proc/thread-self/fd/"};
    for (int i = 0; i < (int)(sizeof prefixes / sizeof *prefixes); i++) {
        if (strncmp(place->path, prefixes[i], strlen(prefixes[i]))) continue;
        char *rest = place->path + strlen(prefixes[i]);
        unsigned fd = i;
        if (i > STDERR_FILENO) {
            if (!*rest || *rest == '/') return;
            for (fd = 0; *rest >= '0' && *rest <= '9'; rest++) fd = 10 * fd + (*rest - '0');
        }
        if (!*rest || *rest == '/') *place = (Place){fd, rest + strspn(rest, "/")};
        return;
    }
}

/* Puts a path from the working directory in place of the descriptor. The place's path ends `buffer`. */
static bool step_back(Place *place, const char *path, const char *buffer) {
    size_t length = strlen(path);
    if ((size_t)(place->path - buffer) <= length) return false;
    if (*place->path) *--place->path = '/';
    *place = (Place){AT_FDCWD, memcpy(place->path - length, path, length)};
    split_off_descriptor(place);
    return true;
}

/* Finds how we would name what the child means by `path` after `done` actions. Fails if that is too long. */
static bool locate(const Actions *actions, int done, const char *path, char *buffer, Place *place) {
    if (!buffer) return false;
    *place = (Place){AT_FDCWD, strcpy(buffer + PATH_SIZE - 1, "")};
    if (!step_back(place, path, buffer)) return false;
    while (done-- && *place->path != '/') {
        const Action *action = (const Action *)actions->__actions + done;
        const char *earlier = action->tag == CHDIR && place->at == AT_FDCWD         ? action->chdir
                              : action->tag == OPEN && place->at == action->open.fd ? action->open.path
                                                                                    : NULL;
        if (earlier && !step_back(place, earlier, buffer)) return false;
        if (action->tag == FCHDIR && place->at == AT_FDCWD) place->at = action->fchdir;
        if (action->tag == DUP2 && place->at == action->dup2.to) place->at = action->dup2.from;
    }
    return true;
}

typedef struct {
    int (*next)(int *, const char *, const Actions *, const void *, Words, Words);
    bool searches, gives_a_pid;
    int *child;
    const char *path;
    const void *attributes;
    Words words, environment;
    const Actions *actions;
    int directory; /* in which the child will be */
} Spawn;

static int spawn_real(const void *context, const char *path, Words words) {
    const Spawn *spawn = context;
    Doubts doubts = {0};
    if (path) {
        KEEP_ERRNO;
        BUFFER(buffer);
        Place place;
        char link[FD_PATH_SIZE];
        int done = spawn->actions ? spawn->actions->__used : 0;
        bool by_descriptor = locate(spawn->actions, done, path, buffer, &place) && !*place.path && place.at >= 0;
        Program program = {spawn->directory, by_descriptor ? format_descriptor_path(link, place.at) : path,
                           spawn->searches};
        before_running(program, spawn->directory, words, spawn->environment, &doubts);
    }
    begin_unseen_run(&doubts, 0);
    int unwanted, *child = spawn->child ?: &unwanted;
    int error = spawn->next(child, path, spawn->actions, spawn->attributes, words, spawn->environment);
    if (!error && spawn->gives_a_pid) begin_unseen_run(&doubts, *child);
    return error;
}

/* Returns AT_FDCWD, or a descriptor of the directory that the actions change to. */
static int open_childs_directory(const Actions *actions) {
    KEEP_ERRNO;
    BUFFER(buffer);
    Place place;
    bool moves = locate(actions, actions ? actions->__used : 0, ".", buffer, &place) &&
                 (place.at != AT_FDCWD || strcmp(place.path, "."));
    return moves ? syscall(SYS_openat, place.at, place.path, O_PATH | O_CLOEXEC) : AT_FDCWD;
}

static int spawn_any(Spawn spawn, const Actions *actions) {
    spawn.actions = actions, spawn.directory = open_childs_directory(actions);
    Program program = {spawn.directory, spawn.path && *spawn.path ? spawn.path : NULL, spawn.searches};
    int error = start_if_virtual(program, spawn.words, spawn.environment, (Starter){spawn_real, &spawn});
    if (error == NOT_VIRTUAL) error = spawn_real(&spawn, spawn.path, spawn.words);
    if (spawn.directory >= 0) raw_close(spawn.directory);
    return error;
}

/* Announces the writes of the actions from `first` on, and then spawns. Returns an error number. */
static int announce_and_spawn(const Spawn *spawn, const Actions *actions, int first) {
    for (int i = first; actions && i < actions->__used; i++) {
        const Action *list = (const Action *)actions->__actions;
        if (list[i].tag != OPEN || !opens_to_write(list[i].open.flags)) continue;
        BUFFER(located);
        BUFFER(buffer);
        Place place;
        if (!locate(actions, i, list[i].open.path, located, &place)) return ENAMETOOLONG;
        char link[FD_PATH_SIZE];
        const char *meant = *place.path || place.at < 0 ? place.path : format_descriptor_path(link, place.at),
                   *path = meant;
        if (!before_open_to_write(place.at, &path, list[i].open.flags, buffer)) return errno;
        if (path == meant) continue;
        /* It leads to a copy. The list is the program's, so another is pointed at the source. */
        Action other_list[actions->__used];
        Actions other = *actions;
        other.__actions = memcpy(other_list, list, sizeof other_list);
        other_list[i].open.path = path;
        return announce_and_spawn(spawn, &other, i + 1);
    }
    return spawn_any(*spawn, actions);
}

#define SPAWNS(name, version, searches)                                                                              \
    HOOK_OF_VERSION(int, name, version,                                                                              \
                    (int *child, const char *path, const Actions *actions, const void *attributes, Words words,      \
                     Words environment)) {                                                                           \
        if (!HAS_NEXT(name)) return ENOSYS;                                                                          \
        Spawn spawn = {NEXT(name), searches, version != NULL, child, path, attributes, words, environment, NULL, 0}; \
        return announce_and_spawn(&spawn, actions, 0);                                                               \
    }

/* The older version hands what it cannot run to the shell. */
SPAWNS(posix_spawn, "GLIBC_2.15", false)
SPAWNS(posix_spawnp, "GLIBC_2.15", true)
SPAWNS(pidfd_spawn, NULL, false)
SPAWNS(pidfd_spawnp, NULL, true)
