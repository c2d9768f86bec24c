/* Calls that change what a path leads to, or what the process may do there. */
#include <stdio.h>
#include <sys/types.h>

#include "lookup.h"
#include "programs.h"

#define THEN(type, name, parameters, arguments, afterwards) \
    HOOK(type, name, parameters) {                          \
        type result = NEXT(name) arguments;                 \
        afterwards;                                         \
        return result;                                      \
    }

#define MOUNTS(name, parameters, arguments) THEN(int, name, parameters, arguments, after_mounting())

MOUNTS(mount, (const char *source, const char *path, const char *type, unsigned long flags, const void *options),
       (source, path, type, flags, options))
MOUNTS(move_mount, (int from_at, const char *from, int to_at, const char *to, unsigned flags),
       (from_at, from, to_at, to, flags))
MOUNTS(umount, (const char *path), (path))
MOUNTS(umount2, (const char *path, int flags), (path, flags))
MOUNTS(pivot_root, (const char *root, const char *old), (root, old))
MOUNTS(chroot, (const char *root), (root))

#define SETS_RIGHTS(name, parameters, arguments) THEN(int, name, parameters, arguments, after_rights_changed(false))

#define ID_FAMILY(kind)                                                                          \
    SETS_RIGHTS(set##kind, (id_t id), (id))                                                      \
    SETS_RIGHTS(sete##kind, (id_t id), (id))                                                     \
    SETS_RIGHTS(setre##kind, (id_t real, id_t effective), (real, effective))                     \
    SETS_RIGHTS(setres##kind, (id_t real, id_t effective, id_t saved), (real, effective, saved)) \
    THEN(int, setfs##kind, (id_t id), (id), after_rights_changed(true))

ID_FAMILY(uid)
ID_FAMILY(gid)
SETS_RIGHTS(setgroups, (size_t size, const gid_t *groups), (size, groups))
SETS_RIGHTS(initgroups, (const char *user, gid_t group), (user, group))
SETS_RIGHTS(capset, (void *header, const void *capabilities), (header, capabilities))
SETS_RIGHTS(unshare, (int flags), (flags))
THEN(int, setns, (int fd, int kind), (fd, kind), (after_rights_changed(false), after_mounting()))

#define WAITS(name, parameters, arguments, ended) \
    THEN(int, name, parameters, arguments, if (ended) after_a_child_has_ended())

WAITS(wait, (int *status), (status), result > 0)
WAITS(waitpid, (pid_t child, int *status, int flags), (child, status, flags), result > 0)
WAITS(wait3, (int *status, int flags, void *usage), (status, flags, usage), result > 0)
WAITS(wait4, (pid_t child, int *status, int flags, void *usage), (child, status, flags, usage), result > 0)
WAITS(waitid, (int kind, id_t child, void *details, int flags), (kind, child, details, flags), result == 0)
WAITS(pclose, (FILE * stream), (stream), true)
