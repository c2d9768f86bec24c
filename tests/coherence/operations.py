"""What the model test does to a tree. Each returns a value that JSON keeps, or an errno's name."""

import errno
import json
import os
import stat
import zlib


def attempt(root, operation, spelling, *paths):
    """`spelling` says how the paths are given: absolute, or relative to one of two things."""
    directory = os.open(root, os.O_RDONLY)
    try:
        if spelling == "cwd":
            os.chdir(root)
        paths = [f"{root}/{path}" if spelling == "absolute" else path for path in paths]
        at = directory if spelling == "descriptor" else None
        return json.loads(json.dumps(globals()[operation](at, *paths)))
    except OSError as error:
        return errno.errorcode[error.errno]
    finally:
        os.close(directory)
        os.chdir("/")


def in_a_fork(*arguments):
    reader, writer = os.pipe()
    if not (child := os.fork()):
        os.write(writer, json.dumps(attempt(*arguments)).encode())
        os._exit(0)
    os.close(writer)
    os.waitpid(child, 0)
    with open(reader) as pipe:
        return json.load(pipe)


def _attributes(status):
    fields = "mode ino dev nlink uid gid size blksize mtime_ns ctime_ns"
    return [getattr(status, f"st_{field}") for field in fields.split()]


def read(at, path, flags=0):
    descriptor = os.open(path, os.O_RDONLY | flags, dir_fd=at)
    try:
        return [zlib.crc32(os.read(descriptor, 1 << 20)), _attributes(os.fstat(descriptor))]
    finally:
        os.close(descriptor)


def read_no_link(at, path):
    return read(at, path, os.O_NOFOLLOW)


def status(at, path):
    return _attributes(os.stat(path, dir_fd=at))


def link_status(at, path):
    return _attributes(os.lstat(path, dir_fd=at))


def target(at, path):
    return os.readlink(path, dir_fd=at)


def access(at, path):
    return [os.access(path, mode, dir_fd=at) for mode in (os.F_OK, os.R_OK, os.X_OK)]


def listing(at, path):
    if at is None:
        return [(entry.name, entry.is_symlink(), entry.inode()) for entry in os.scandir(path)]
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY, dir_fd=at)
    try:
        return os.listdir(descriptor)
    finally:
        os.close(descriptor)


def _write(at, path, flags):
    with open(os.open(path, flags, 0o644, dir_fd=at), "wb") as file:
        file.write(os.path.basename(path).encode() + b" written")


def overwrite(at, path):
    _write(at, path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)


def append(at, path):
    _write(at, path, os.O_WRONLY | os.O_APPEND)


def create(at, path):
    _write(at, path, os.O_RDWR | os.O_CREAT | os.O_EXCL)


def chmod(at, path):
    os.chmod(path, stat.S_IMODE(os.stat(path, dir_fd=at).st_mode) ^ 0o011, dir_fd=at)


def chmod_by_descriptor(at, path):
    descriptor = os.open(path, os.O_RDONLY, dir_fd=at)
    os.fchmod(descriptor, 0o750)
    os.close(descriptor)


def touch(at, path):
    os.utime(path, (7, 7), dir_fd=at)


def unlink(at, path):
    os.unlink(path, dir_fd=at)


def mkdir(at, path):
    os.mkdir(path, dir_fd=at)


def rmdir(at, path):
    os.rmdir(path, dir_fd=at)


def rename(at, path, other):
    os.rename(path, other, src_dir_fd=at, dst_dir_fd=at)


def link(at, path, other):
    os.link(path, other, src_dir_fd=at, dst_dir_fd=at, follow_symlinks=False)


def symlink(at, path, other):
    os.symlink(os.path.basename(path) or ".", other, dir_fd=at)
