/* A read-only FUSE mirror with the habits of real clients.
 *
 * usage: quirks BACKING MOUNTPOINT QUIRK
 *   old-pages   keeps a file's pages whatever happens to it, as GlusterFS may
 *   old-times   believes attributes for an hour, as NFS does for a minute
 *   renumbering gives every inode a new number once BACKING/../renumbered exists, as gcsfuse and rclone do in time
 *   released    stands in for Lustre's HSM: a file has one block, and a read waits while BACKING/../tape exists
 */
#define FUSE_USE_VERSION 31
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fuse.h>
#include <string.h>
#include <unistd.h>

static int backing;
static const char *quirk;

static int has(const char *name) { return !strcmp(quirk, name); }
static const char *below(const char *path) { return path[1] ? path + 1 : "."; }

static void *start(struct fuse_conn_info *connection, struct fuse_config *config) {
    connection->want &= ~(FUSE_CAP_AUTO_INVAL_DATA | FUSE_CAP_READDIRPLUS | FUSE_CAP_READDIRPLUS_AUTO);
    config->use_ino = 1;
    config->kernel_cache = has("old-pages");
    config->attr_timeout = config->entry_timeout = has("old-times") ? 3600 : 0;
    return NULL;
}

static int describe(const char *path, struct stat *status, struct fuse_file_info *file) {
    if (fstatat(backing, below(path), status, AT_SYMLINK_NOFOLLOW) < 0) return -errno;
    if (has("released") && S_ISREG(status->st_mode)) status->st_blocks = 1;
    if (has("renumbering") && faccessat(backing, "../renumbered", F_OK, 0) == 0 && path[1]) status->st_ino += 1ul << 40;
    return 0;
}

static int list(const char *path, void *names, fuse_fill_dir_t add, off_t at, struct fuse_file_info *file,
                enum fuse_readdir_flags flags) {
    DIR *directory = fdopendir(openat(backing, below(path), O_DIRECTORY));
    for (struct dirent *entry; (entry = readdir(directory));)
        add(names, entry->d_name, &(struct stat){.st_ino = entry->d_ino, .st_mode = DTTOIF(entry->d_type)}, 0, 0);
    return closedir(directory);
}

static int read_range(const char *path, char *out, size_t size, off_t at, struct fuse_file_info *file) {
    while (has("released") && faccessat(backing, "../tape", F_OK, 0) == 0) usleep(20000);
    int fd = openat(backing, below(path), O_RDONLY), got = pread(fd, out, size, at);
    return close(fd), got < 0 ? -EIO : got;
}

int main(int count, char **words) {
    backing = open(words[1], O_DIRECTORY), quirk = words[3];
    struct fuse_operations operations = {.init = start, .getattr = describe, .readdir = list, .read = read_range};
    return fuse_main(3, ((char *[]){words[0], "-f", words[2], NULL}), &operations, NULL);
}
