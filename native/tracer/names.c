/* Makes a path absolute, and decides whether it is traced. Links are not followed: that would
 * send the file system calls that the job never made. */
#include <dirent.h>

#include "tracer.h"

static const char *datasets(void) { return (const char *)(header + 1); }

static const char *tiers(void) {
    const char *root = datasets();
    while (*root) root += strlen(root) + 1;
    return root + 1;
}

static bool is_under(const char *path, const char *root) {
    for (size_t length; (length = strlen(root)); root += length + 1)
        if (strncmp(path, root, length) == 0 && (length == 1 || path[length] == '/' || !path[length])) return true;
    return false;
}

static uint32_t name_if_traced(const char *path, size_t length) {
    return header->everywhere || is_under(path, datasets()) ? buffer_add_name(path, length) : 0;
}

/* The next three write an absolute path with no NUL, and return its length, or 0 on failure. */

static size_t path_in_proc(int descriptor, char *into) {
    char link[32] = "/proc/self/fd/";
    char *last = link + strlen(link);
    for (int rest = descriptor; rest >= 10; rest /= 10) last++;
    do *last-- = '0' + descriptor % 10;
    while (descriptor /= 10);
    long length = syscall(SYS_readlinkat, AT_FDCWD, link, into, (size_t)NAME_BYTES - 1);
    return length > 0 && *into == '/' ? length : 0;
}

static size_t path_of_directory(int directory, char *into) {
    if (directory == AT_FDCWD) {
        long length = syscall(SYS_getcwd, into, (size_t)NAME_BYTES);
        return length > 0 && *into == '/' ? length - 1 : 0;
    }
    uint32_t name = file_of(directory).name;
    if (name && name != LOST_NAME) return buffer_copy_name(name, into);
    return directory < 0 ? 0 : path_in_proc(directory, into);
}

static size_t append_steps(char *whole, size_t length, const char *path) {
    if (length == 1) length = 0;
    for (size_t step; *path; path += step + (path[step] == '/')) {
        step = strchrnul(path, '/') - path;
        if (step == 2 && path[0] == '.' && path[1] == '.') {
            while (length && whole[--length] != '/') {}
        } else if (step > 1 || (step == 1 && *path != '.')) {
            if (length + 1 + step >= NAME_BYTES) return 0;
            whole[length++] = '/';
            memcpy(whole + length, path, step);
            length += step;
        }
    }
    *whole = '/';
    return length ?: 1;
}

/* This is not inlined, so that the common case doesn't pay for so much stack. */
__attribute__((noinline)) static uint32_t name_after_tidying(int directory, const char *path) {
    char whole[NAME_BYTES];
    size_t length = 0;
    if (*path != '/' && !(length = path_of_directory(directory, whole))) return 0;
    if (!(length = append_steps(whole, length, path))) return 0;
    whole[length] = '\0';
    return name_if_traced(whole, length);
}

uint32_t name_at(int directory, const char *path) {
    size_t length = strnlen(path, NAME_BYTES);
    if (length == 0 || length == NAME_BYTES) return 0;
    if (*path != '/' || path[length - 1] == '/' || strstr(path, "/.") || strstr(path, "//"))
        return name_after_tidying(directory, path);
    return name_if_traced(path, length);
}

static void name_inherited(int descriptor) {
    char path[NAME_BYTES];
    size_t length = path_in_proc(descriptor, path);
    path[length] = '\0';
    if (!length) return;
    /* Of a cached file, only the copy's name outlives exec. */
    if (is_under(path, tiers()) && !is_under(path, datasets()) &&
        (syscall(SYS_fcntl, descriptor, F_GETFL) & O_ACCMODE) == O_RDONLY)
        set_file(descriptor, (struct file){buffer_add_name(path, length), ORIGIN_LOCAL});
    else
        set_file(descriptor, (struct file){name_if_traced(path, length), ORIGIN_DIRECT});
}

/* Names the files that were open at the start, as in `cat < file`, where the shell does the open. */
void name_inherited_descriptors(void) {
    long listing = syscall(SYS_openat, AT_FDCWD, "/proc/self/fd", O_RDONLY | O_CLOEXEC);
    if (listing < 0) return;
    char entries[1024] __attribute__((aligned(8)));
    for (long filled; (filled = syscall(SYS_getdents64, listing, entries, sizeof entries)) > 0;) {
        for (long at = 0; at < filled;) {
            const struct dirent64 *entry = (const struct dirent64 *)(entries + at);
            at += entry->d_reclen;
            int descriptor = 0;
            for (const char *digit = entry->d_name; *digit >= '0'; digit++)
                descriptor = 10 * descriptor + (*digit - '0');
            if (*entry->d_name != '.' && descriptor != listing) name_inherited(descriptor);
        }
    }
    syscall(SYS_close, listing);
}
