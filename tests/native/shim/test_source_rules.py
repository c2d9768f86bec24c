"""What a file system allows or refuses is the source's to say, whatever kind the tier is on."""

import json
import os
import subprocess

import pytest
from testbed import HERE, KIB, python

SIZE = 256 * KIB
# Each file is tried as it comes from the agent, and then as a hit.
TRIES = """
    import errno, fcntl, json, mmap, os, sys, zlib
    def outcome(function, *arguments):
        try: return function(*arguments)
        except OSError as error: return errno.errorcode[error.errno]
    def trial(path): {}
    print(json.dumps([outcome(trial, sys.argv[1] + "/0") for _ in range(2)]))
"""
COPYING = """
        found = []
        for place in sys.argv[2:]:
            for flags in (os.O_TRUNC, os.O_APPEND):
                fd, out = os.open(path, 0), os.open(place + "/out", os.O_RDWR | os.O_CREAT | flags)
                found += [outcome(os.copy_file_range, fd, out, *x) for x in ([0], [9], [9, 3, 20])]
                found += [os.lseek(each, 0, os.SEEK_CUR) for each in (fd, out)]
                found += [os.pread(out, 99, 0).hex(), outcome(fcntl.ioctl, out, 0x40049409, fd)]
        return found + [outcome(os.copy_file_range, fd, os.pipe()[1], 9)]
"""
DIRECT = """
        def is_direct(fd): return bool(fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_DIRECT)
        def reads(fd):
            buffer = mmap.mmap(-1, 8192)
            read = lambda at, size: zlib.crc32(buffer[:os.preadv(fd, [memoryview(buffer)[:size]], at)])
            sizes = [(4096, 4096), (512, 512), (3, 5)][:int(sys.argv[2])]
            return [is_direct(os.dup(fd)), *(outcome(read, *each) for each in sizes)]
        found = [outcome(lambda: reads(os.open(path, os.O_DIRECT)))]
        fd = os.open(path, 0)
        for flags in (os.O_DIRECT, os.O_DIRECT | os.O_NONBLOCK, 0):
            found += [outcome(fcntl.fcntl, fd, fcntl.F_SETFL, flags), os.get_blocking(fd), reads(fd)]
        return found
"""


@pytest.fixture
def mounted(cluster, unshared):
    """Gives the words that put the source and the tier on those kinds of file system."""
    (seed := cluster.folder / "seed").mkdir()
    for number in range(64):
        (seed / str(number)).write_bytes(os.urandom(SIZE))

    def words(source, tier):
        steps = [f"cd {cluster.folder}", "mkdir -p data cache-0 third", "mount -t tmpfs none third"]
        for kind, place in ((source, "data"), (tier, "cache-0")):
            steps += [f"mount -t {kind} none {place}"] * (kind != "disk")
        script = " && ".join([*steps, "cp seed/* data", "sleep 0.03", 'exec "$@"'])
        return [*unshared, "sh", "-c", script, "-"]

    return words


def compare(cluster, before, trial, *arguments):
    command = python(TRIES.format(trial), data := cluster.folder / "data", *arguments)
    plain = json.loads(cluster.start([*before, *command]).finish())
    assert json.loads(cluster.node(data, command, size="32M", before=before).finish()) == plain
    assert cluster.stats()["reads_from_node"] and not cluster.stats()["bytes_bypassed"]
    return plain[0]


@pytest.mark.parametrize(("source", "tier"), [("tmpfs", "disk"), ("disk", "tmpfs")])
def test_copying_and_cloning_reach_what_the_source_would(cluster, mounted, source, tier):
    places = [cluster.folder / name for name in ("data", "cache-0", "third", ".")]
    found = compare(cluster, mounted(source, tier), COPYING, *places)
    assert 9 in found and "EXDEV" in found


@pytest.mark.parametrize("source", ["tmpfs", "disk"])
def test_parallel_cats_into_one_file_lose_nothing(cluster, mounted, source):
    script = "cat data/* > /dev/null; ls data/* | xargs -P8 -n2 cat > all; wc -c < all"
    node = cluster.node("data", ["sh", "-c", script], before=mounted(source, "disk"))
    assert node.finish() == str(64 * SIZE)


@pytest.mark.parametrize(
    ("source", "tier", "alignments"),
    [
        ("tmpfs", "disk", 3),
        ("ramfs", "disk", 3),
        ("disk", "disk", 3),
        ("disk", "ramfs", 1),  # which cannot refuse the reads that the source would
    ],
)
def test_o_direct_follows_the_source_s_rules(cluster, mounted, source, tier, alignments):
    compare(cluster, mounted(source, tier), DIRECT, alignments)


@pytest.mark.parametrize(("tier", "from_the_source"), [("disk", 0), ("tmpfs", 4)])
def test_gpudirect_storage_accepts_the_descriptor(cluster, mounted, tier, from_the_source):
    program, code = cluster.folder / "gpudirect", HERE / "native/programs/gpudirect.c"
    subprocess.run(["cc", "-Wall", "-Werror", "-D_GNU_SOURCE", "-o", program, code], check=True)
    data = cluster.folder / "data"
    if not os.major(cluster.folder.stat().st_dev):  # as in a container: no copy will do there
        from_the_source = 4
    devices = "mkdir third/shm; touch third/nvidia-fs0; mount --bind /dev/shm third/shm"
    script = f'set -e; {devices}; mount --rbind third /dev; exec "$@"'
    command = ["unshare", "--mount", "sh", "-c", script, "-", program, data / "0"]
    node = cluster.node(data, command, size="32M", before=mounted("disk", tier))
    assert node.finish() == "ok ok ok ok"
    assert cluster.stats()["bypassed_not_by_read"] == from_the_source
    assert cluster.stats()["reads_from_node"] >= 3
