/* A tmpfs that is mounted nowhere, and so lives exactly as long as a descriptor of it does. Mounting takes a
 * user namespace, which a process with threads cannot enter; a brief child does, and shares our descriptors. */
#include <sched.h>
#include <stdio.h>
#include <sys/mount.h>
#include <sys/wait.h>

#include "pump.h"

#define CHILD_STACK (64 << 10)
#define POINT "/dev" /* any directory that every system has */

typedef struct {
    char users[32], groups[32], options[80];
    int root, error;
} Order;

static bool write_setting(const char *path, const char *text) {
    int fd = open(path, O_WRONLY | O_CLOEXEC);
    if (fd < 0) return false;
    bool is_written = write(fd, text, strlen(text)) > 0;
    close(fd);
    return is_written;
}

/* Mounts with huge pages, which are several times cheaper to fill, read and free, if the kernel has them. */
static bool mount_tmpfs(const char *options) {
    const char *but_the_first = strchr(options, ',') + 1;
    return mount("milkweed", POINT, "tmpfs", MS_NOSUID | MS_NODEV, options) == 0 ||
           mount("milkweed", POINT, "tmpfs", MS_NOSUID | MS_NODEV, but_the_first) == 0;
}

/* Runs in the child. The mount reaches no other process: a new user namespace can only receive mounts. */
static int mount_in_child(void *argument) {
    Order *order = argument;
    write_setting("/proc/self/setgroups", "deny"); /* Old kernels lack this file. */
    if (write_setting("/proc/self/uid_map", order->users) && write_setting("/proc/self/gid_map", order->groups) &&
        mount_tmpfs(order->options))
        order->root = open(POINT, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    order->error = errno;
    return 0;
}

/* Returns a descriptor of the root, or -1. */
BLOCKING int open_private_tmpfs(uint64_t size) {
    Order order = {.root = -1, .error = EPERM};
    snprintf(order.users, sizeof order.users, "%u %u 1", geteuid(), geteuid());
    snprintf(order.groups, sizeof order.groups, "%u %u 1", getegid(), getegid());
    snprintf(order.options, sizeof order.options, "huge=within_size,mode=700,size=%llu", (unsigned long long)size);
    /* As with vfork, the child borrows our memory while this thread waits. */
    char stack[CHILD_STACK] __attribute__((aligned(16)));
    int flags = CLONE_NEWUSER | CLONE_NEWNS | CLONE_FILES | CLONE_VM | CLONE_VFORK;
    pid_t child = clone(mount_in_child, stack + sizeof stack, flags, &order);
    if (child < 0) return -1;
    while (waitpid(child, NULL, __WALL) < 0 && errno == EINTR) {}
    errno = order.error;
    return order.root;
}
