/* Calls each traced symbol on DIR/file, and prints what a trace must hold for it:
 * symbol, call, offset, result; and errno, which the tracer must leave as libc does. */
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#ifdef __x86_64__
#define OLDEST "GLIBC_2.2.5"
#define STAT_VERSION 1
#else
#define OLDEST "GLIBC_2.17"
#define STAT_VERSION 0
#endif
#define UNTOUCHED 1234

typedef long (*function)(long, long, long, long, long, long);

/* By name, so that no header can turn one symbol into another. */
static function find(const char *name) {
    if (strstr(name, "map")) return dlvsym(RTLD_DEFAULT, name, OLDEST); /* dlsym passes over these hooks */
    return dlsym(RTLD_DEFAULT, name) ?: dlvsym(RTLD_DEFAULT, name, OLDEST)
           ?: dlvsym(RTLD_DEFAULT, name, "GLIBC_2.4");
}

#define SIX(a, b, c, d, e, f, ...) (long)(a), (long)(b), (long)(c), (long)(d), (long)(e), (long)(f)
#define TRY(name, kind, offset, recorded, ...)                                                     \
    ({                                                                                             \
        function found = find(name);                                                               \
        long at = offset;                                                                          \
        errno = UNTOUCHED;                                                                         \
        long result = found(SIX(__VA_ARGS__, 0, 0, 0, 0, 0));                                      \
        int error = errno;                                                                         \
        long shown = recorded;                                                                     \
        printf("%s %s %ld %ld %d\n", name, kind, at, shown < 0 ? -error : shown, error);           \
        result;                                                                                    \
    })
#define EACH(...)                                                                                  \
    for (const char **name = (const char *[]){__VA_ARGS__, NULL}; *name; name++)
#define INT ((int)result)
#define CLOSE(file) TRY("close", "close", -1, INT, file)

int main(int count, char **words) {
    if (count != 2 || chdir(words[1]))
        return 2;
    char data[4096], *line = NULL;
    size_t room = 0;
    struct iovec parts[] = {{data, 3}, {data, 4}};
    int here = AT_FDCWD, sink = open("../sink", O_WRONLY | O_CREAT, 0600);

    EACH("open", "open64", "__open_2", "__open64_2") {
        int file = TRY(*name, "open", -1, INT, "file", O_RDONLY);
        CLOSE(file);
        TRY(*name, "open", -1, INT, "absent", O_RDONLY);
    }
    EACH("openat", "openat64", "__openat_2", "__openat64_2") {
        int file = TRY(*name, "open", -1, INT, here, "file", O_RDONLY);
        CLOSE(file);
    }
    EACH("creat", "creat64") {
        int file = TRY(*name, "open", -1, INT, "made", 0600);
        CLOSE(file);
    }
    long listing = TRY("opendir", "opendir", -1, dirfd((DIR *)result), ".");
    TRY("closedir", "close", -1, INT, listing);

    int file = TRY("open", "open", -1, INT, "file", O_RDWR);
#define POSITION lseek(file, 0, SEEK_CUR)
    EACH("read", "__read_chk") TRY(*name, "read", POSITION, result, file, data, 5, sizeof data);
    TRY("read", "read", POSITION, result, file, NULL, 5);
    TRY("readv", "read", POSITION, result, file, parts, 2);
    EACH("pread", "pread64", "__pread_chk", "__pread64_chk")
    TRY(*name, "pread", 40, result, file, data, 7, 40, sizeof data);
    EACH("preadv", "preadv64", "preadv2", "preadv64v2")
    TRY(*name, "pread", 0, result, file, parts, 2, 0, 0);
    off_t from = 8;
    EACH("sendfile", "sendfile64") TRY(*name, "sendfile", from, result, sink, file, &from, 9);
    TRY("copy_file_range", "sendfile", POSITION, result, file, NULL, sink, NULL, 9, 0);
    lseek(file, 0, SEEK_END);
    TRY("write", "write", POSITION, result, file, data, 5);
    TRY("writev", "write", POSITION, result, file, parts, 2);
    EACH("pwrite", "pwrite64") TRY(*name, "pwrite", 5000, result, file, data, 7, 5000);
    EACH("pwritev", "pwritev64", "pwritev2", "pwritev64v2")
    TRY(*name, "pwrite", 6000, result, file, parts, 2, 6000, 0);
    EACH("mmap", "mmap64") {
        long address = TRY(*name, "mmap", 0, result, NULL, 100, PROT_READ, MAP_SHARED, file, 0);
        TRY("munmap", "munmap", address, INT, address, 100);
    }

    EACH("stat", "stat64", "lstat", "lstat64") TRY(*name, "stat", -1, INT, "file", data);
    EACH("__xstat", "__xstat64", "__lxstat", "__lxstat64")
    TRY(*name, "stat", -1, INT, STAT_VERSION, "file", data);
    EACH("fstatat", "fstatat64") TRY(*name, "stat", -1, INT, here, "absent", data, 0);
    EACH("__fxstatat", "__fxstatat64")
    TRY(*name, "stat", -1, INT, STAT_VERSION, here, "file", data, 0);
    TRY("statx", "stat", -1, INT, here, "file", 0, STATX_SIZE, data);
    TRY("statx", "fstat", -1, INT, file, "", AT_EMPTY_PATH, STATX_SIZE, data);
    EACH("fstat", "fstat64") TRY(*name, "fstat", -1, INT, file, data);
    EACH("__fxstat", "__fxstat64") TRY(*name, "fstat", -1, INT, STAT_VERSION, file, data);
    TRY("access", "access", -1, INT, "file", R_OK);
    TRY("faccessat", "access", -1, INT, here, "file", R_OK, 0);
#define TARGET (**name == 'f' ? (long)file : (long)"file")
    EACH("setxattr", "lsetxattr", "fsetxattr")
    TRY(*name, "setxattr", -1, INT, TARGET, "user.a", "bc", 2, 0);
    EACH("getxattr", "lgetxattr", "fgetxattr")
    TRY(*name, "getxattr", -1, result, TARGET, "user.a", data, 9);
    EACH("listxattr", "llistxattr", "flistxattr")
    TRY(*name, "listxattr", -1, result, TARGET, data, 99);
    EACH("removexattr", "lremovexattr", "fremovexattr")
    TRY(*name, "removexattr", -1, INT, TARGET, "user.a");
    CLOSE(file);

    FILE *stream = NULL;
    EACH("fopen", "fopen64") {
        if (stream)
            TRY("fclose", "fclose", -1, INT, stream);
        stream = (FILE *)TRY(*name, "fopen", -1, fileno((FILE *)result), "file", "r");
    }
    EACH("freopen", "freopen64") TRY(*name, "fopen", -1, fileno(stream), "file", "r+", stream);
    /* The file's lines have ten bytes. */
    EACH("fread", "fread_unlocked")
    TRY(*name, "fread", ftell(stream), 2 * result, data, 2, 5, stream);
    EACH("__fread_chk", "__fread_unlocked_chk")
    TRY(*name, "fread", ftell(stream), 2 * result, data, sizeof data, 2, 5, stream);
    EACH("fgets", "fgets_unlocked") TRY(*name, "fread", ftell(stream), 10, data, 99, stream);
    EACH("__fgets_chk", "__fgets_unlocked_chk")
    TRY(*name, "fread", ftell(stream), 10, data, sizeof data, 99, stream);
    EACH("getdelim", "__getdelim")
    TRY(*name, "fread", ftell(stream), result, &line, &room, '\n', stream);
    TRY("getline", "fread", ftell(stream), result, &line, &room, stream);
    EACH("fgetc", "fgetc_unlocked", "getc", "getc_unlocked", "_IO_getc")
    TRY(*name, "fread", ftell(stream), 1, stream);
    EACH("fscanf", "__isoc99_fscanf") TRY(*name, "fread", ftell(stream), 2, stream, "%2c", data);
    fseek(stream, 0, SEEK_END);
    EACH("fwrite", "fwrite_unlocked")
    TRY(*name, "fwrite", ftell(stream), 2 * result, data, 2, 5, stream);
    TRY("fclose", "fclose", -1, INT, stream);
    return 0;
}
