/* Calls every function that the shim interposes, and prints what came of it. The test compares the
 * output with and without the shim. PROBE_MODE says from where the calls are made.
 *
 * Built as a library, so that its constructor runs before the shim's; probe_main.c is the program. */
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/uio.h>
#include <sys/vfs.h>
#include <sys/wait.h>
#include <unistd.h>

#ifdef __x86_64__
#define OLD_GLIBC "GLIBC_2.2.5"
#define STAT_VERSION 1
#else
#define OLD_GLIBC "GLIBC_2.17"
#define STAT_VERSION 0
#endif
#define UNTOUCHED 1234
#define EACH(name, ...) for (const char **each_##name = (const char *[]){__VA_ARGS__, NULL}, *name; (name = *each_##name); each_##name++)

typedef long Function(long, long, long, long, long, long);

static long call(const char *name, const long *words) {
    /* Only a lookup by version finds the hooks of the mmap family. */
    Function *function = strstr(" mmap mmap64 munmap mremap mprotect ", name) && *name == 'm' ? dlvsym(RTLD_DEFAULT, name, OLD_GLIBC) : NULL;
    if (!function) function = dlsym(RTLD_DEFAULT, name) ?: dlvsym(RTLD_DEFAULT, name, OLD_GLIBC) ?: dlvsym(RTLD_DEFAULT, name, "GLIBC_2.4");
    errno = UNTOUCHED;
    long result = function(words[0], words[1], words[2], words[3], words[4], words[5]);
    printf("\n%s: errno %d", name, errno);
    return result;
}

#define SIX_WORDS(a, b, c, d, e, f, ...) (long[]){(long)(a), (long)(b), (long)(c), (long)(d), (long)(e), (long)(f)}
#define POINTER(name, ...) ((void *)call(name, SIX_WORDS(__VA_ARGS__, 0, 0, 0, 0, 0, 0)))
#define CALL(name, ...) shown((long)POINTER(name, __VA_ARGS__))

static int shown(int result) {
    printf(" -> %d", result);
    return result;
}

static void show_bytes(const char *bytes, long size) {
    unsigned sum = 0;
    for (long i = 0; i < size; i++) sum = sum * 31 + bytes[i];
    printf(" [%ld bytes, %x]", size, sum);
}

/* Inodes and times differ between two trees, so they are compared with the kernel's own answer. */
static void show_status(const struct stat *status, const char *path, int flags) {
    struct stat real;
    syscall(SYS_newfstatat, AT_FDCWD, path, &real, flags);
    real.st_atim = status->st_atim;
    printf(" mode %o size %ld %s", status->st_mode, status->st_size, memcmp(&real, status, sizeof real) ? "DIFFERS" : "same");
}

static void show_descriptor(int fd, const char *path) {
    char bytes[100];
    struct stat status;
    if (fd < 0) return;
    printf(" flags %x %x", fcntl(fd, F_GETFD), fcntl(fd, F_GETFL) & (O_ACCMODE | O_NONBLOCK));
    if (fstat(fd, &status) == 0) show_status(&status, path, 0);
    show_bytes(bytes, read(fd, bytes, sizeof bytes));
    close(fd);
}

static void show_stream(FILE *stream, const char *path) {
    if (stream) show_descriptor(dup(fileno(stream)), path), fclose(stream);
}

static void probe_reading(const char *path) {
    int here = open(".", O_RDONLY);
    printf("\n==== %s", path);
    for (int *flags = (int[]){O_RDONLY, O_CLOEXEC | O_NONBLOCK, O_NOFOLLOW, O_DIRECTORY, O_PATH, -1}; *flags >= 0; flags++) {
        EACH(name, "open", "open64", "__open", "__open64", "__open_2", "__open64_2") show_descriptor(CALL(name, path, *flags), path);
        EACH(name, "openat", "openat64", "__openat_2", "__openat64_2") show_descriptor(CALL(name, here, path, *flags), path);
    }
    EACH(name, "fopen", "fopen64") EACH(mode, "r", "rbe", "q") show_stream(POINTER(name, path, mode), path);
    EACH(name, "freopen", "freopen64") {
        FILE *stream = fopen("/dev/null", "r");
        if (POINTER(name, path, "r", stream)) show_descriptor(dup(fileno(stream)), path);
        CALL("fclose", stream);
    }

    struct stat status;
    EACH(name, "stat", "stat64") if (!CALL(name, path, &status)) show_status(&status, path, 0);
    EACH(name, "__xstat", "__xstat64") if (!CALL(name, STAT_VERSION, path, &status)) show_status(&status, path, 0);
    EACH(name, "lstat", "lstat64") if (!CALL(name, path, &status)) show_status(&status, path, AT_SYMLINK_NOFOLLOW);
    EACH(name, "__lxstat", "__lxstat64") if (!CALL(name, STAT_VERSION, path, &status)) show_status(&status, path, AT_SYMLINK_NOFOLLOW);
    for (int flags = 0; flags <= AT_SYMLINK_NOFOLLOW; flags += AT_SYMLINK_NOFOLLOW) {
        struct statx wide;
        EACH(name, "fstatat", "fstatat64") if (!CALL(name, here, path, &status, flags)) show_status(&status, path, flags);
        EACH(name, "__fxstatat", "__fxstatat64") if (!CALL(name, STAT_VERSION, here, path, &status, flags)) show_status(&status, path, flags);
        if (!CALL("statx", here, path, flags, STATX_BASIC_STATS, &wide))
            printf(" %o %llu %d %d", wide.stx_mode, wide.stx_size, wide.stx_ino == status.st_ino, wide.stx_mtime.tv_nsec == status.st_mtim.tv_nsec);
    }
    for (int mode = 0; mode < 8; mode++) {
        EACH(name, "access", "eaccess", "euidaccess") CALL(name, path, mode);
        CALL("faccessat", here, path, mode, AT_EACCESS);
    }
    char target[6];
    show_bytes(target, CALL("readlink", path, target, sizeof target));
    show_bytes(target, CALL("readlinkat", here, path, target, sizeof target));
    close(here);
}

static void probe_descriptor(const char *path) {
    static char bytes[9000], link[4096], name_of_fd[32];
    struct iovec parts[] = {{bytes, 10}, {bytes + 10, 5000}};
    struct stat status;
    struct statx wide;
    union { struct statfs linux_way; struct statvfs posix_way; } disk;
    const long edge = (4 << 20) - 7; /* of a chunk */
    int fd = open(path, O_RDONLY), sink = open("../sink", O_RDWR | O_CREAT | O_TRUNC, 0600);
    printf("\n==== %s", path);
    EACH(name, "fstat", "fstat64") if (!CALL(name, fd, &status)) show_status(&status, path, 0);
    EACH(name, "__fxstat", "__fxstat64") if (!CALL(name, STAT_VERSION, fd, &status)) show_status(&status, path, 0);
    if (!CALL("fstatat", fd, "", &status, AT_EMPTY_PATH)) show_status(&status, path, 0);
    if (!CALL("statx", fd, "", AT_EMPTY_PATH, STATX_SIZE | STATX_MODE, &wide)) printf(" %o %llu", wide.stx_mode, wide.stx_size);
    sprintf(name_of_fd, "/proc/self/fd/%d", fd);
    if (!CALL("stat", name_of_fd, &status)) show_status(&status, path, 0);
    show_bytes(link, CALL("readlink", name_of_fd, link, sizeof link));
    EACH(name, "fstatfs", "fstatfs64") if (!CALL(name, fd, &disk)) printf(" %lx", disk.linux_way.f_type);
    EACH(name, "fstatvfs", "fstatvfs64") if (!CALL(name, fd, &disk)) printf(" %lu", disk.posix_way.f_blocks);
    show_bytes(bytes, CALL("fgetxattr", fd, "user.label", bytes, sizeof bytes));
    show_bytes(bytes, CALL("flistxattr", fd, bytes, sizeof bytes));

    for (long *at = (long[]){0, edge, status.st_size - 3, status.st_size + 1, -2, -9}; *at != -9; at++) {
        EACH(name, "pread", "pread64", "__pread_chk", "__pread64_chk") show_bytes(bytes, CALL(name, fd, bytes, 5000, *at, sizeof bytes));
        EACH(name, "preadv", "preadv64", "preadv2", "preadv64v2") show_bytes(bytes, CALL(name, fd, parts, 2, *at));
        lseek(fd, *at, SEEK_SET);
        EACH(name, "read", "__read_chk") show_bytes(bytes, CALL(name, fd, bytes, 2000, sizeof bytes));
        show_bytes(bytes, CALL("readv", fd, parts, 2));
        show_bytes(bytes, CALL("preadv2", fd, parts, 2, -1));
        printf(" at %ld", lseek(fd, 0, SEEK_CUR));
    }
    EACH(name, "lseek", "lseek64") CALL(name, fd, 2, SEEK_DATA), CALL(name, fd, 2, SEEK_HOLE);
    lseek(fd, 1, SEEK_SET);
    show_descriptor(CALL("dup", fd), path);
    show_descriptor(CALL("dup2", fd, 50), path);
    show_descriptor(CALL("dup3", fd, 50, O_CLOEXEC), path);
    EACH(name, "fcntl", "fcntl64") show_descriptor(CALL(name, fd, F_DUPFD_CLOEXEC, 60), path);
    show_stream(POINTER("fdopen", dup(fd), "r"), path);
    EACH(name, "mmap", "mmap64") show_bytes(POINTER(name, 0, 100, PROT_READ, MAP_SHARED, fd, 0), 5);
    char *mapped = mmap(NULL, 100, PROT_READ, MAP_PRIVATE, fd, 0);
    if (mapped != MAP_FAILED) {
        EACH(name, "mprotect", "pkey_mprotect") CALL(name, mapped, 100, PROT_READ, -1), CALL(name, mapped + 1, 1, 0, -1);
        show_bytes(mapped = POINTER("mremap", mapped, 100, 9000, MREMAP_MAYMOVE), 5);
        CALL("munmap", mapped + 1, 1), CALL("munmap", mapped, 9000);
    }
    int ends[2];
    if (pipe(ends)) abort();
    if (CALL("splice", fd, &(off_t){2}, ends[1], NULL, 5) > 0) show_bytes(bytes, read(ends[0], bytes, 5));
    close(ends[0]), close(ends[1]);
    EACH(name, "sendfile", "sendfile64") CALL(name, sink, fd, &(off_t){0}, 5);
    CALL("copy_file_range", sink, &(off_t){0}, sink, &(off_t){20}, 5);
    /* The number of a closed descriptor comes back as another file. */
    syscall(SYS_dup3, sink, fd, 0);
    show_bytes(bytes, CALL("pread", fd, bytes, 100, 0));
    close(fd), close(sink);
}

/* Whether another process is refused each kind of lock. */
static void show_if_locked(const char *path) {
    fflush(stdout);
    if (!fork()) {
        int fd = open(path, O_RDWR);
        struct flock whole = {.l_type = F_WRLCK};
        printf(" [%d %d]", flock(fd, LOCK_EX | LOCK_NB), fcntl(fd, F_SETLK, &whole));
        fflush(stdout), _exit(0);
    }
    wait(NULL);
}

static void probe_locking(const char *path) {
    printf("\n==== %s", path);
    FILE *stream = fopen(path, "r");
    EACH(name, "clearerr", "rewind") POINTER(name, stream), printf(" %d", getc(stream));
    EACH(name, "fseek", "fseeko", "fseeko64") CALL(name, stream, 1, SEEK_SET), printf(" %d", getc(stream));
    int fd = open(path, O_RDONLY);
    CALL("flock", fd, LOCK_SH), show_if_locked(path), CALL("flock", fd, LOCK_UN), CALL("flock", -1, LOCK_SH);
    EACH(name, "lockf", "lockf64") CALL(name, fd, F_TEST, 0), CALL(name, fd, F_TLOCK, 0), CALL(name, fd, F_ULOCK, 0);
    CALL("fcntl", fd, F_SETLK, &(struct flock){.l_type = F_RDLCK}), show_if_locked(path);
    show_descriptor(fd, path);
    fclose(stream);
}

static void probe_listing(const char *path) {
    printf("\n==== %s", path);
    int here = open(".", O_RDONLY);
    CALL("chdir", path);
    if (fchdir(here) || close(here)) abort();
    EACH(name, "readdir", "readdir64", "readdir_r", "readdir64_r") {
        DIR *stream = strstr(name, "64") ? POINTER("opendir", path) : POINTER("fdopendir", open(path, O_RDONLY));
        if (!stream) continue;
        long second = 0;
        struct dirent space, *entry;
        for (int seen = 0;; seen++) {
            if (seen == 1) second = (long)POINTER("telldir", stream);
            if (strstr(name, "_r")) CALL(name, stream, &space, &entry);
            else entry = POINTER(name, stream);
            if (!entry) break;
            printf(" %s %d %d", entry->d_name, entry->d_type, entry->d_reclen);
        }
        POINTER("seekdir", stream, second);
        printf(" %s", readdir(stream)->d_name);
        POINTER("rewinddir", stream);
        printf(" %s", readdir(stream)->d_name);
        CALL("closedir", stream);
    }
}

static void show_path(const char *path) {
    struct stat status;
    int result = lstat(path, &status);
    printf(" {%s: %d", path, result);
    if (!result) show_status(&status, path, AT_SYMLINK_NOFOLLOW);
    if (!result && S_ISREG(status.st_mode)) show_descriptor(open(path, O_RDONLY), path);
    printf("}");
}

static void probe_raw_change(const char *name, int here, int fd, const void *times) {
#define RAW(which, ...) if (!strcmp(name, #which)) CALL("syscall", SYS_##which, __VA_ARGS__)
    if (!strcmp(name, "futimens")) CALL("syscall", SYS_utimensat, fd, NULL, times, 0);
    RAW(truncate, "file", 2);
    RAW(fchmod, fd, 0700);
    RAW(fchmodat, here, "file", 0700);
    RAW(fchown, fd, getuid(), getgid());
    RAW(fchownat, fd, "", getuid(), getgid(), AT_EMPTY_PATH);
    RAW(utimensat, here, "file", times, 0);
    RAW(setxattr, "file", "user.new", "v", 1, 0);
    RAW(lsetxattr, "file", "user.new", "v", 1, 0);
    RAW(fsetxattr, fd, "user.new", "v", 1, 0);
    RAW(removexattr, "file", "user.label");
    RAW(lremovexattr, "file", "user.label");
    RAW(fremovexattr, fd, "user.label");
    RAW(unlinkat, here, "empty", AT_REMOVEDIR);
    RAW(renameat, here, "other", here, "file");
    RAW(renameat2, here, "other", here, "file", RENAME_EXCHANGE);
    RAW(linkat, here, "file", here, "new", 0);
    RAW(symlinkat, "file", here, "new");
    RAW(mkdirat, here, "new", 0700);
    RAW(mknodat, here, "new", 0700);
#ifdef __x86_64__
    RAW(chmod, "file", 0700);
    RAW(chown, "file", getuid(), getgid());
    RAW(lchown, "file", getuid(), getgid());
    RAW(utime, "file", times);
    RAW(utimes, "file", times);
    RAW(futimesat, here, "file", times);
    RAW(unlink, "file");
    RAW(rmdir, "empty");
    RAW(rename, "other", "file");
    RAW(link, "file", "new");
    RAW(symlink, "file", "new");
    RAW(mkdir, "new", 0700);
    RAW(mknod, "new", 0700);
#endif
}

/* Each call has a directory of its own, with `file`, `other` and `empty`, read just before. */
static void probe_change(const char *name, int fd) {
    static const struct timespec times[2] = {{5, 0}, {6, 0}};
    dev_t none = 0;
    int here = open(".", O_RDONLY), made = -1;
    char temporary[] = "tmpXXXXXX";
#define IS(...) ({ int found = 0; EACH(one, __VA_ARGS__) found |= !strcmp(one, name); found; })
    if (IS("creat", "creat64")) made = CALL(name, "file", 0600);
    else if (IS("truncate", "truncate64")) CALL(name, "file", 2);
    else if (IS("chmod", "lchmod")) CALL(name, "file", 0700);
    else if (IS("fchmod")) CALL(name, fd, 0700);
    else if (IS("fchmodat")) CALL(name, here, "file", 0700, 0);
    else if (IS("chown", "lchown")) CALL(name, "file", getuid(), getgid());
    else if (IS("fchown")) CALL(name, fd, getuid(), getgid());
    else if (IS("fchownat")) CALL(name, fd, "", getuid(), getgid(), AT_EMPTY_PATH);
    else if (IS("utime", "utimes", "lutimes")) CALL(name, "file", times);
    else if (IS("futimes", "futimens")) CALL(name, fd, times);
    else if (IS("futimesat", "utimensat")) CALL(name, here, "file", times, 0);
    else if (IS("setxattr", "lsetxattr")) CALL(name, "file", "user.new", "v", 1, 0);
    else if (IS("fsetxattr")) CALL(name, fd, "user.new", "v", 1, 0);
    else if (IS("removexattr", "lremovexattr")) CALL(name, "file", "user.label");
    else if (IS("fremovexattr")) CALL(name, fd, "user.label");
    else if (IS("unlink", "remove")) CALL(name, "file");
    else if (IS("rmdir")) CALL(name, "empty");
    else if (IS("unlinkat")) CALL(name, here, "empty", AT_REMOVEDIR);
    else if (IS("rename")) CALL(name, "other", "file");
    else if (IS("renameat", "renameat2")) CALL(name, here, "other", here, "file", name[8] ? RENAME_EXCHANGE : 0);
    else if (IS("link", "symlink")) CALL(name, "file", "new");
    else if (IS("linkat")) CALL(name, here, "file", here, "new", 0);
    else if (IS("symlinkat")) CALL(name, "file", here, "new");
    else if (IS("mkdir", "mkfifo", "mknod")) CALL(name, "new", 0700);
    else if (IS("mkdirat", "mkfifoat", "mknodat")) CALL(name, here, "new", 0700);
    else if (IS("__xmknod")) CALL(name, 0, "new", 0700, &none);
    else if (IS("__xmknodat")) CALL(name, 0, here, "new", 0700, &none);
    else if (IS("mkdtemp")) printf(" %d", !POINTER(name, temporary));
    else if (!strncmp(name, "mk", 2)) made = CALL(name, temporary, 0, 0);
    else if (IS("fopen", "fopen64")) fclose(POINTER(name, "file", "w"));
    else if (IS("freopen", "freopen64")) fclose(POINTER(name, NULL, "w", fopen("file", "r")));
    else if (IS("open")) made = CALL(name, "file", O_WRONLY | O_APPEND);
    else if (IS("openat")) made = CALL(name, here, "new", O_WRONLY | O_CREAT | O_EXCL, 0640);
    else if (!strncmp(name, "SYS_", 4)) probe_raw_change(name + 4, here, fd, times);
    else if (IS("posix_spawn_file_actions_addopen")) {
        posix_spawn_file_actions_t actions;
        pid_t child;
        posix_spawn_file_actions_init(&actions);
        posix_spawn_file_actions_addopen(&actions, 1, "file", O_WRONLY | O_TRUNC, 0);
        if (!posix_spawnp(&child, "true", &actions, NULL, (char *[]){"true", NULL}, (char *[]){NULL})) waitpid(child, NULL, 0);
        posix_spawn_file_actions_destroy(&actions);
    } else printf("\nNO PROBE for %s", name);
    if (made >= 0) shown(write(made, "more", 4)), close(made);
    close(here);
}

static void probe_changes(void) {
    struct dirent **names;
    int count = scandir("changes", &names, NULL, alphasort), home = open(".", O_RDONLY);
    for (int i = 0; i < count; free(names[i++])) {
        if (*names[i]->d_name == '.' || chdir("changes") || chdir(names[i]->d_name)) continue;
        show_path("file");
        int fd = open("file", O_RDONLY);
        probe_change(names[i]->d_name, fd);
        close(fd);
        EACH(path, "file", "other", "empty", "new", ".") show_path(path);
        if (fchdir(home)) abort();
    }
    free(names);
    close(home);
}

static pid_t ended_child(void) {
    pid_t child = fork();
    if (!child) _exit(0);
    return child;
}

/* Each of these fails, or changes nothing. */
static void probe_the_process(void) {
    char *words[] = {"missing", "sub/file", NULL}, *nothing[] = {NULL};
    struct statx wide;
    siginfo_t details;
    pid_t child;
    int fd = open("sub/file", O_RDONLY), sink = open("../sink", O_WRONLY);
    EACH(name, "mount", "umount", "umount2", "pivot_root", "chroot") CALL(name, "missing", name[0] == 'u' ? NULL : "missing");
    CALL("move_mount", -1, "missing", -1, "missing", 0), CALL("setns", -1, 0), CALL("unshare", 0), CALL("capset", NULL, NULL);
    EACH(name, "setuid", "seteuid", "setreuid", "setresuid", "setfsuid") CALL(name, getuid(), getuid(), getuid());
    EACH(name, "setgid", "setegid", "setregid", "setresgid", "setfsgid") CALL(name, getgid(), getgid(), getgid());
    CALL("setgroups", 1, NULL);
    fflush(stdout);
    if (!fork()) CALL("initgroups", "nobody", getgid()), fflush(stdout), _exit(0);
    POINTER("wait", NULL);
    POINTER("waitpid", ended_child(), NULL, 0), POINTER("wait4", ended_child(), NULL, 0, NULL);
    ended_child(), POINTER("wait3", NULL, 0, NULL);
    CALL("waitid", P_PID, ended_child(), &details, WEXITED);
    EACH(name, "execv", "execve", "execvp", "execvpe") CALL(name, "./missing", words, nothing);
    EACH(name, "posix_spawn", "posix_spawnp") if (!CALL(name, &child, "./missing", NULL, NULL, words, nothing)) waitpid(child, NULL, 0);
    EACH(name, "execl", "execle", "execlp") CALL(name, "./missing", "missing", "sub/file", NULL, nothing);
    EACH(name, "pidfd_spawn", "pidfd_spawnp") {
        if (dlsym(RTLD_DEFAULT, name) && dlsym(RTLD_DEFAULT, "pidfd_getpid")) CALL(name, &child, "./missing", NULL, NULL, words, nothing);
        else if (!dlsym(RTLD_DEFAULT, name) || ((Function *)dlsym(RTLD_DEFAULT, name))(0, 0, 0, 0, 0, 0) == ENOSYS) printf("\n%s: errno of a libc that lacks it", name);
    }
    CALL("ioctl", sink, 0x40049409 /* FICLONE */, -1), CALL("ioctl", fd, FIONCLEX);
    if (!CALL("syscall", SYS_statx, fd, "", AT_EMPTY_PATH, STATX_BASIC_STATS, &wide)) printf(" %o", wide.stx_mode);
    CALL("fexecve", fd, words, nothing), CALL("execveat", fd, "", words, nothing, AT_EMPTY_PATH);
    show_descriptor(fd, "sub/file");
    show_descriptor(CALL("syscall", SYS_openat, AT_FDCWD, "sub/file", O_RDONLY), "sub/file");
    printf(" %d", !POINTER("dlopen", NULL, RTLD_NOW));
    CALL("system", "exec 2>&-; exit 3");
    CALL("pclose", popen("exec 2>&-; exit 4", "r"));
    close(sink);
}

static void probe_everything(int unused) {
    (void)unused;
    if (chdir(getenv("PROBE_ROOT"))) abort();
    char absolute[4096];
    snprintf(absolute, sizeof absolute, "%s/sub/../sub/file", getenv("PROBE_ROOT"));
    EACH(path, absolute, "sub/file", "link", "hard", "huge", "sub", "sub/", "missing", "sub/file/", "sub/file/..", "dangling",
         "loop", "", "../outside", "../way-in/file") probe_reading(path);
    EACH(path, "sub/file", "huge", "../outside") probe_descriptor(path);
    EACH(path, "sub", "sub/file", "missing") probe_listing(path);
    probe_the_process();
    probe_changes();
    EACH(path, "sub/second", "huge", "../outside") probe_locking(path);
    CALL("open", NULL, O_RDONLY), CALL("stat", NULL, NULL), CALL("stat", "sub/file", NULL), CALL("unlink", NULL);
    CALL("fstat", -1, absolute), CALL("read", -1, absolute, 1), CALL("openat", 999, "file", O_RDONLY), CALL("fchmod", -1, 0);
    puts("\ndone");
}

static volatile long failures, interruptions;

static void read_a_file(int number) {
    char bytes[8];
    struct stat status;
    int before = errno, fd = open(number ? "sub/file" : "huge", O_RDONLY);
    if (fd < 0 || read(fd, bytes, 5) != 5 || fstat(fd, &status) || stat("link", &status) || status.st_size != 5) failures++;
    close(fd);
    interruptions += !!number;
    errno = before;
}

/* The handler interrupts the shim itself, on a small stack. */
static void probe_under_interruption(void) {
    static char stack[24 << 10];
    if (chdir(getenv("PROBE_ROOT"))) abort();
    sigaltstack(&(stack_t){stack, 0, sizeof stack}, NULL);
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = read_a_file, .sa_flags = SA_ONSTACK | SA_RESTART}, NULL);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 500}, {0, 500}}, NULL);
    while (interruptions < 1000) read_a_file(0);
    setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL);
    printf("%ld failures\ndone\n", failures);
}

static int in_mode(const char *mode) { return !strcmp(getenv("PROBE_MODE"), mode); }

__attribute__((constructor)) static void before_the_shim(void) {
    if (in_mode("constructor")) probe_everything(0);
}

int probe(void) {
    if (in_mode("main")) probe_everything(0);
    if (in_mode("handler")) signal(SIGUSR1, probe_everything), raise(SIGUSR1);
    if (in_mode("interrupted")) probe_under_interruption();
    return 0;
}
