"""Objects in chunks. Their descriptor is a stand-in, which to the kernel is one long hole."""

import hashlib
import random
import sqlite3
import subprocess
import zlib
from contextlib import closing

import pytest
from testbed import MIB, close_all, python

SIZE = 21 * MIB + 5
SMALL_CACHE = "10M"
ABOVE_ANY_WHOLE_FILE = 257 * MIB + 5
STDIO = """
    import ctypes, errno
    libc = ctypes.CDLL(None, use_errno=True)
    libc.fopen.restype = libc.freopen.restype = ctypes.c_void_p

    def reopen(path):
        stream = ctypes.c_void_p(libc.fopen(os.devnull.encode(), b"r"))
        if not libc.freopen(path.encode(), b"r", stream):
            raise OSError(ctypes.get_errno(), "freopen")
        return stream

    def checksum_of(stream):
        block, checksum = ctypes.create_string_buffer(1 << 20), 0
        while count := libc.fread(block, 1, len(block), stream):
            checksum = zlib.crc32(block[:count], checksum)
        return checksum
"""


def noise(size):
    """Its period divides no chunk's size, so a misplaced chunk shows."""
    period = random.Random(0).randbytes(MIB + 1)
    return (period * (size // MIB + 1))[:size]


@pytest.fixture
def huge(bucket):
    return bucket.put({"a/huge": noise(SIZE)})["a/huge"]


def test_it_is_data_from_end_to_end(huge, reader):
    puppet = reader(size=SMALL_CACHE)
    puppet("file = os.open(D + '/a/huge', os.O_RDONLY)")
    for offset in (0, 4 * MIB - 3, SIZE - 1):
        assert puppet(f"os.lseek(file, {offset}, os.SEEK_HOLE)") == SIZE
        assert puppet("os.read(file, 8).hex()") == ""
        assert puppet(f"os.lseek(file, {offset}, os.SEEK_DATA)") == offset
        assert puppet("os.read(file, 8).hex()") == huge[offset : offset + 8].hex()
    close_all([puppet])


@pytest.mark.parametrize("whence", ["os.SEEK_DATA", "os.SEEK_HOLE"])
def test_a_search_outside_it_fails_and_leaves_the_offset(huge, reader, whence):
    puppet = reader(size=SMALL_CACHE)
    puppet("file = os.open(D + '/a/huge', os.O_RDONLY); os.lseek(file, 7, os.SEEK_SET)")
    errors = [
        puppet.errno(f"os.lseek(file, {offset}, {whence})") for offset in (SIZE, SIZE + MIB, -1)
    ]
    assert errors == ["ENXIO"] * 3
    assert puppet("os.lseek(file, 0, os.SEEK_CUR)") == 7
    close_all([puppet])


def test_a_descriptor_that_came_through_exec_has_no_hole_either(huge, bucket, cluster):
    code = "import os; print(os.lseek(3, 0, os.SEEK_HOLE), os.lseek(3, 5, os.SEEK_DATA))"
    command = ["sh", "-c", 'exec "$@" 3< "$0"', bucket.path / "a/huge", *python(code)]
    assert cluster.node(bucket.word, command, size=SMALL_CACHE).finish() == f"{SIZE} 5"


def test_freopen_gets_a_whole_copy_where_there_is_room(bucket, reader):
    content = bucket.put({"huge": noise(ABOVE_ANY_WHOLE_FILE)})["huge"]
    puppet = reader()
    puppet(STDIO)
    assert puppet("checksum_of(reopen(D + '/huge'))") == zlib.crc32(content)
    close_all([puppet])


def test_with_no_room_on_a_tier_it_gets_a_nameless_one(huge, reader, cluster):
    puppet = reader(size=SMALL_CACHE)
    puppet(STDIO)
    assert puppet("checksum_of(reopen(D + '/a/huge'))") == zlib.crc32(huge)
    puppet("fd = os.open(D + '/a/huge', os.O_RDONLY)")
    assert puppet("zlib.crc32(mmap.mmap(fd, 0, prot=mmap.PROT_READ))") == zlib.crc32(huge)
    close_all([puppet])


@pytest.mark.parametrize("option", ["--sparse=auto", "--sparse=always", "--reflink=never", "-a"])
def test_cp_copies_every_byte(huge, bucket, cluster, option):
    copy = cluster.folder / "copy"
    command = ["cp", option, bucket.path / "a/huge", copy]
    cluster.node(bucket.word, command, size=SMALL_CACHE).finish()
    assert zlib.crc32(copy.read_bytes()) == zlib.crc32(huge)


@pytest.mark.parametrize(
    ("target", "rest"),
    [("{dataset}/a/huge", ""), ("mount/data/a/huge", ""), ("{dataset}/a", "/huge")],
    ids=["absolute", "relative", "to-its-directory"],
)
def test_a_link_from_outside_leads_to_it(huge, bucket, cluster, reader, target, rest):
    (link := cluster.folder / "link").symlink_to(target.format(dataset=bucket.path))
    puppet = reader(size=SMALL_CACHE)
    puppet(f"path = Path({f'{link}{rest}'!r})")
    assert puppet("path.stat().st_size") == SIZE
    assert puppet("zlib.crc32(path.read_bytes())") == zlib.crc32(huge)
    assert puppet("os.path.realpath(path, strict=True)") == str(bucket.path / "a/huge")
    assert puppet.errno("path.open('w')") == "EROFS"
    close_all([puppet])


def test_cp_follows_a_link_from_outside(huge, bucket, cluster):
    link, copy = cluster.folder / "link", cluster.folder / "copy"
    link.symlink_to(bucket.path / "a/huge")
    cluster.node(bucket.word, ["cp", link, copy], size=SMALL_CACHE).finish()
    assert zlib.crc32(copy.read_bytes()) == zlib.crc32(huge)


def test_commands_in_a_row_share_it_as_standard_input(bucket, cluster):
    content = bucket.put({"huge": noise(ABOVE_ANY_WHOLE_FILE)})["huge"]
    command = ["sh", "-c", '{ head -c 5 > /dev/null; md5sum; wc -c; } < "$0"', bucket.path / "huge"]
    digest, _, left = cluster.node(bucket.word, command).finish().split()
    assert (digest, left) == (hashlib.md5(content[5:]).hexdigest(), "0")


def test_a_duplicate_never_reads_from_a_stale_offset(bucket, reader):
    content = bucket.put({"huge": noise(ABOVE_ANY_WHOLE_FILE)})["huge"]
    puppet = reader()
    puppet(STDIO)
    puppet("fd = os.open(D + '/huge', os.O_RDONLY); twin = os.dup(fd)")
    assert puppet("len(mmap.mmap(fd, 0, prot=mmap.PROT_READ))") == len(content)
    assert puppet("(os.read(fd, 4) + os.read(twin, 4)).hex()") == content[:8].hex()
    assert puppet("libc.fdopen(twin, b'r') and os.read(twin, 4).hex()") == content[8:12].hex()
    assert puppet.errno("os.read(fd, 4)") == "EIO"
    assert puppet("os.lseek(fd, 3, os.SEEK_SET) and os.read(fd, 4).hex()") == content[3:7].hex()
    puppet("import numpy; file = open(D + '/huge', 'rb'); file.read(3)")
    assert (
        puppet("(numpy.fromfile(file, 'u1', 4).tobytes() + file.read(4)).hex()")
        == content[3:11].hex()
    )
    close_all([puppet])


def test_of_two_duplicates_handed_to_stdio_at_once_one_gets_the_offset(bucket, reader):
    content = bucket.put({"huge": noise(ABOVE_ANY_WHOLE_FILE)})["huge"]
    puppet = reader()
    puppet(STDIO)
    outcomes = puppet("""
        from concurrent.futures import ThreadPoolExecutor
        def read_through_stdio(twin):
            if libc.fdopen(twin, b"r"):
                return os.read(twin, 4).hex()
            return errno.errorcode[ctypes.get_errno()]
        os.lseek(fd := os.open(D + "/huge", os.O_RDONLY), 1000, os.SEEK_SET)
        list(ThreadPoolExecutor(2).map(read_through_stdio, [os.dup(fd), os.dup(fd)]))
    """)
    assert set(outcomes) == {content[1000:1004].hex(), "EIO"}
    close_all([puppet])


def test_a_parent_can_still_use_what_it_gave_a_child_as_standard_input(bucket, reader):
    content = bucket.put({"huge": noise(ABOVE_ANY_WHOLE_FILE)})["huge"]
    puppet = reader()
    puppet("import subprocess; fd = os.open(D + '/huge', os.O_RDONLY)")
    assert puppet("subprocess.check_output(['head', '-c4'], stdin=fd).hex()") == content[:4].hex()
    assert puppet("mmap.mmap(fd, 0, prot=mmap.PROT_READ)[-4:].hex()") == content[-4:].hex()
    assert puppet("os.sendfile(os.memfd_create('out'), fd, 0, 10)") == 10
    assert puppet("os.lseek(fd, 3, os.SEEK_SET) and os.read(fd, 4).hex()") == content[3:7].hex()
    close_all([puppet])


ONE_INODE_NUMBER = """
#include <dlfcn.h>
#include <sys/stat.h>
#include <sys/syscall.h>
long syscall(long number, long a, long b, long c, long d, long e, long f) {
    long result = ((long (*)(long, ...))dlsym(RTLD_NEXT, "syscall"))(number, a, b, c, d, e, f);
    if (number == SYS_fstat && result == 0) ((struct stat *)b)->st_ino = 1;
    return result;
}
"""


def test_a_copy_with_a_closed_stand_in_s_numbers_is_not_taken_for_it(huge, bucket, cluster):
    """Inode numbers in memory and on disk meet only by chance, so here all are made the same."""
    bucket.put({"small": b"small"})
    library = cluster.folder / "one-inode.so"
    cc = ["cc", "-D_GNU_SOURCE", "-shared", "-fPIC", "-xc", "-", "-o", library, "-ldl"]
    subprocess.run(cc, input=ONE_INODE_NUMBER, text=True, check=True)
    code = "import sys; print([open(path, 'rb').read(5) for path in sys.argv[1:]][1])"
    command = python(code, bucket.path / "a/huge", bucket.path / "small")
    node = cluster.node(bucket.word, command, size=SMALL_CACHE, env={"LD_PRELOAD": str(library)})
    assert node.finish() == "b'small'"


def test_no_path_to_its_descriptor_reads_as_zeros(cluster, huge, reader):
    puppet = reader(size=SMALL_CACHE)
    puppet(f"file = os.open(D + '/a/huge', os.O_RDONLY); link = '{cluster.folder}/link'")
    puppet("os.symlink(f'/dev/fd/{file}', link); os.chdir('/dev/fd')")
    for path in ("link", "str(file)", "f'//dev/./fd/{file}'", "f'/proc/thread-self/fd/{file}'"):
        assert puppet(f"open({path}, 'rb').read(8).hex()") == huge[:8].hex()


def test_a_database_larger_than_the_tier_is_queried(cluster, bucket, reader):
    with closing(sqlite3.connect(path := cluster.folder / "db")) as database:
        database.execute("CREATE TABLE t AS SELECT zeroblob(12000000) AS x")
    bucket.put({"db": path.read_bytes()})
    puppet = reader(size=SMALL_CACHE)
    puppet("import sqlite3; database = sqlite3.connect(f'file:{D}/db?mode=ro', uri=True)")
    assert puppet("len(database.execute('SELECT x FROM t').fetchone()[0])") == 12_000_000


def test_it_is_on_the_file_system_of_its_directory(huge, reader):
    puppet = reader(size=SMALL_CACHE)
    assert puppet("os.statvfs(D + '/a/huge').f_fsid") == puppet("os.statvfs(D).f_fsid")
    assert puppet.errno("os.statvfs(D + '/a/missing')") == "ENOENT"


def test_one_that_a_filter_leaves_out_can_be_mapped(bucket, reader):
    content = bucket.put({"huge": noise(ABOVE_ANY_WHOLE_FILE)})["huge"]
    puppet = reader(options=["--exclude", "huge"])
    mapping = "mmap.mmap(os.open(D + '/huge', os.O_RDONLY), 0, prot=mmap.PROT_READ)"
    assert puppet(f"zlib.crc32({mapping})") == zlib.crc32(content)
