"""Weights and other huge files that programs map: one copy on a node, and one read of the source."""

import os
import random
import time
import zlib

import pytest
from testbed import (
    MIB,
    close_all,
    copies_in,
    disk_use,
    finish_all,
    patching_the_agent,
    python,
    wait_until,
)

SIZE = 22 * MIB + 5
SMALL_IS_HUGE = "from milkweed.catalog import units; units.HUGE_FILE = 8 << 20\n"
# Only so many chunks leave the source, until the gate is there.
GATED = """
import itertools
from milkweed.reading.source_reader import SourceReader
def gated(*arguments, read=SourceReader.read_file, count=itertools.count()):
    is_free = next(count) < {chunks}
    while not is_free and not os.path.exists("{gate}"):
        time.sleep(0.01)
    return read(*arguments)
SourceReader.read_file = gated
"""
SLOW_TO_VERIFY = """
from milkweed.reading import plan
from milkweed.store.whole_drafts import WholeDrafts
plan.QUICKLY_VERIFIED, WholeDrafts.verify_whole = 0, lambda *_: time.sleep(10)
"""
LIBC = "import ctypes; libc = ctypes.CDLL(None); Pointer = type('Pointer', (ctypes.c_void_p,), {})"
MAP = "m = mmap.mmap((f := open(f'{{D}}/{}', 'rb')).fileno(), 0, prot=mmap.PROT_READ); f.close()"
IS_MOVED = "os.close(os.open('/dev/null', 0)); D not in Path('/proc/self/maps').read_text()"
LOAD = """
    import mmap, sys, zlib
    with open(sys.argv[1], "rb") as file:
        weights = mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE)
    print(zlib.crc32(weights), sys.argv[2] in open("/proc/self/maps").read())
"""


def write(path, head=b"", size=SIZE):
    """Returns the checksum."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content := head + random.Random(path.name).randbytes(size - len(head)))
    time.sleep(0.03)  # or the file would be too fresh for a later job to trust its copy
    return zlib.crc32(content)


@pytest.fixture
def data(tmp_path):
    return tmp_path / "data"


@pytest.fixture
def env(cluster):
    return patching_the_agent(cluster, SMALL_IS_HUGE)


def gated(cluster, chunks):
    gate = GATED.format(chunks=chunks, gate=cluster.folder / "gate")
    return patching_the_agent(cluster, SMALL_IS_HUGE + gate)


def from_source(cluster, nodes=1):
    return sum(cluster.stats(node)["bytes_from_source"] for node in range(nodes))


def load(cluster, data, name, env, nodes=1, size="1G"):
    command = python(LOAD, data / name, data)
    job = [cluster.node(data, command, node, nodes, size, env=env) for node in range(nodes)]
    return finish_all(job), "".join(process.stderr for process in job)


def is_kept_once(cluster, node=0, size=SIZE):
    return [path.stat().st_size for path in copies_in(cluster.cache(node))] == [size]


def test_nodes_share_the_reading_of_weights_and_each_keeps_them_once(cluster, data, env):
    expected = [f"{write(data / 'model.safetensors')} False"] * 3
    assert load(cluster, data, "model.safetensors", env, 3)[0] == expected
    assert from_source(cluster, 3) == SIZE
    assert all(is_kept_once(cluster, node) for node in range(3))

    assert load(cluster, data, "model.safetensors", env, 4)[0] == [*expected, expected[0]]
    assert from_source(cluster, 4) == 0
    assert [cluster.stats(node)["bytes_from_peers"] for node in range(4)] == [0, 0, 0, SIZE]


def test_the_ranks_of_a_node_share_one_copy(cluster, data, env):
    expected = f"{write(data / 'model.gguf')} False"
    ranks = ["sh", "-c", 'for _ in 1 2 3 4; do "$@" & done; wait', "-"]
    command = [*ranks, *python(LOAD, data / "model.gguf", data)]
    assert cluster.node(data, command, env=env).finish().splitlines() == [expected] * 4
    assert from_source(cluster) == SIZE and is_kept_once(cluster)


def test_a_nameless_blob_is_known_by_its_first_bytes(cluster, data, env):
    checksum = write(data / "sha256-0123", b"GGUF")
    assert load(cluster, data, "sha256-0123", env, 2)[0] == [f"{checksum} False"] * 2
    assert from_source(cluster, 2) == SIZE


@pytest.mark.parametrize("size", [SIZE, 2 * MIB])
def test_the_other_shards_are_read_ahead_through_a_hubs_links(cluster, data, env, size):
    (snapshot := data / "snapshots/main").mkdir(parents=True)
    for number in range(1, 4):
        write(data / f"blobs/{number}", size=size)
        name = f"model-0000{number}-of-00003.safetensors"
        (snapshot / name).symlink_to(f"../../blobs/{number}")
    write(snapshot / "train-00001-of-00003.safetensors", size=size)
    puppets = cluster.puppets(data, 2, env=env)
    for puppet in puppets:
        puppet("open(f'{D}/snapshots/main/model-00002-of-00003.safetensors').close()")
    for node in range(2):
        wait_until(lambda n=node: finished_sizes(cluster, n) == [size] * 3, "the other shards")
    close_all(puppets)
    assert from_source(cluster, 2) == 3 * size


def finished_sizes(cluster, node=0):
    return [path.stat().st_size for path in copies_in(cluster.cache(node)) if not path.suffix]


def test_a_node_without_room_maps_the_source_and_says_so(cluster, data, env):
    checksum = write(data / "model.safetensors")
    outputs, said = load(cluster, data, "model.safetensors", env, 2, size="16M")
    assert outputs == [f"{checksum} True"] * 2
    assert "2 nodes had no room for a whole copy of 22 MiB" in said


def test_a_datasets_many_shards_in_a_format_of_weights_stay_spread(cluster, data, env):
    for number in range(4):
        write(data / f"{number}.pt", size=12 * MIB)
    puppets = cluster.puppets(data, 2, "32M", env=env)
    for puppet in puppets * 2:
        puppet("[len(path.read_bytes()) for path in Path(D).iterdir()]")
    close_all(puppets)
    assert from_source(cluster, 2) == 48 * MIB


def test_a_mapping_that_lives_on_moves_to_the_copy(cluster, data, env):
    checksum, puppets = write(data / "tokens.bin"), cluster.puppets(data, 2, env=env)
    for puppet in puppets:
        puppet(MAP.format("tokens.bin"))
    for puppet in puppets:
        wait_until(lambda p=puppet: p(IS_MOVED), "the move")
        assert puppet("zlib.crc32(m)") == checksum
    close_all(puppets)
    assert from_source(cluster, 2) == SIZE


def test_a_loader_that_maps_afresh_for_each_batch_gets_a_copy(cluster, data, env):
    write(data / "tokens.bin")
    puppet = cluster.puppet(data, env=env)
    batch = f"{MAP.format('tokens.bin')}; moved = {IS_MOVED.split('; ')[1]}; m.close(); moved"
    wait_until(lambda: puppet(batch), "a copy")


def test_a_mapping_that_is_unmapped_in_parts_is_let_go(cluster, data, env):
    write(data / "tokens.bin")
    puppet = cluster.puppet(data, env=env)
    puppet(f"""
        import numpy
        from linked import linked
        {MAP.format("tokens.bin")}
        at = numpy.frombuffer(m, "uint8").ctypes.data
        for start, size in [(4096, 4096), (0, 4096), (8192, len(m) - 8192)]:
            linked("munmap")(at + start, size)
        time.sleep(1.2)
    """)
    assert puppet("counters()['bytes_from_source']") == 4 * MIB


def test_a_glance_pulls_only_the_first_chunk(cluster, data, env):
    write(data / "tokens.bin")
    puppet = cluster.puppet(data, env=env)
    puppet(f"{MAP.format('tokens.bin')}; m[7]; m.close(); time.sleep(1.2)")
    close_all([puppet])
    assert from_source(cluster) == 4 * MIB


def test_stdio_gets_a_copy_for_later_unless_it_only_glances(cluster, data, env):
    for name in ["glanced", "read", "open"]:
        write(data / f"{name}.tar")
    puppet = cluster.puppet(data, env=env)
    puppet(f"""
        {LIBC}
        libc.fopen.restype, out = Pointer, ctypes.create_string_buffer({SIZE})
        for name, size in [("glanced", 4096), ("read", {SIZE}), ("open", 4096)]:
            libc.fread(out, 1, size, file := libc.fopen(f"{{D}}/{{name}}.tar".encode(), b"r"))
            name == "open" or libc.fclose(file)
    """)
    wait_until(lambda: len(finished_sizes(cluster)) >= 2, "the copies")
    close_all([puppet])
    assert from_source(cluster) == 2 * SIZE


def test_memory_that_is_moved_over_a_token_is_not_unmapped_with_it(cluster, data):
    write(data / "data.tar")
    code = f"""
        {LIBC}
        {MAP.format("data.tar")}
        [token] = [line for line in open("/proc/self/maps") if "---s" in line]
        from linked import linked
        token = int(token.split("-")[0], 16)
        page = linked("mmap")(0, 1, mmap.PROT_READ, mmap.MAP_PRIVATE | mmap.MAP_ANON, -1, 0)
        linked("mremap")(page, 1, 1, 3, token)  # MAYMOVE and FIXED
        m.close()
        libc.msync(Pointer(token), 1, 0)
    """
    assert cluster.puppet(data, env=gated(cluster, 0))(code) == 0


def test_the_copying_stops_when_the_program_lets_go(cluster, data):
    write(data / "tokens.bin", size=64 * MIB)
    puppet = cluster.puppet(data, env=gated(cluster, 3))
    puppet(MAP.format("tokens.bin"))
    wait_until(lambda: puppet("counters()['bytes_from_source']") == 12 * MIB, "a start")
    puppet("m.close(); time.sleep(1)")
    (cluster.folder / "gate").touch()
    time.sleep(0.5)
    close_all([puppet])
    assert from_source(cluster) <= (3 + 4) * 4 * MIB  # with those that were under way


def test_a_copy_is_begun_again_if_its_draft_is_deleted(cluster, data):
    checksum = write(data / "data.tar", size=64 * MIB)
    puppet = cluster.puppet(data, env=gated(cluster, 2))
    puppet(MAP.format("data.tar"))
    wait_until(lambda: puppet("counters()['bytes_from_source']") == 8 * MIB, "a start")
    copies_in(cluster.cache())[0].unlink()
    (cluster.folder / "gate").touch()
    wait_until(lambda: puppet(IS_MOVED), "the move", 20)
    assert puppet("zlib.crc32(m)") == checksum


def leave_a_draft(cluster, data):
    """Of three chunks."""
    puppet = cluster.puppet(data, env=gated(cluster, 3))
    puppet.send(MAP.format("model.safetensors"))
    ledgers = lambda: list(cluster.cache().glob("*/*/ledger"))  # noqa: E731
    wait_until(lambda: [path.stat().st_size for path in ledgers()] == [3 * 32], "three chunks")
    [draft] = copies_in(cluster.cache())
    return puppet, draft


def spoil(path):
    with open(path, "r+b") as file:
        file.seek(file.seek(0, os.SEEK_DATA) + 100)
        file.write(b"spoilt")


@pytest.mark.parametrize(("harm", "kept"), [(None, 3), (spoil, 2), (os.unlink, 0)])
def test_an_unfinished_copy_is_resumed_in_the_next_job(cluster, data, harm, kept):
    checksum = write(data / "model.safetensors", size=24 * MIB)
    puppet, draft = leave_a_draft(cluster, data)
    puppet.process.signal_all()
    if harm:
        harm(draft)
    env = patching_the_agent(cluster, SMALL_IS_HUGE)
    assert load(cluster, data, "model.safetensors", env)[0] == [f"{checksum} False"]
    assert from_source(cluster) == (6 - kept) * 4 * MIB
    assert is_kept_once(cluster, size=24 * MIB)


def test_a_draft_that_is_spoilt_while_it_lies_idle_is_not_published(cluster, data):
    checksum = write(data / "tokens.bin", size=64 * MIB)
    puppet = cluster.puppet(data, env=gated(cluster, 2))
    puppet(MAP.format("tokens.bin"))
    wait_until(lambda: puppet("counters()['bytes_from_source']") == 8 * MIB, "a start")
    puppet("m.close(); time.sleep(1)")
    (cluster.folder / "gate").touch()
    time.sleep(0.5)
    [draft] = copies_in(cluster.cache())
    spoil(draft)
    puppet(MAP.format("tokens.bin"))
    wait_until(lambda: puppet(IS_MOVED), "the move")
    assert puppet("zlib.crc32(m)") == checksum


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_whole_copy_that_was_damaged_between_jobs_is_made_again(cluster, data, env, nodes):
    checksum = write(data / "model.safetensors")
    load(cluster, data, "model.safetensors", env)
    [copy] = copies_in(cluster.cache())
    before = copy.stat()
    copy.chmod(0o600)
    spoil(copy)
    copy.chmod(before.st_mode)
    os.utime(copy, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert load(cluster, data, "model.safetensors", env, nodes)[0] == [f"{checksum} False"] * nodes


def test_chunks_move_inside_the_whole_copy_even_if_there_is_no_room_for_both(cluster, data, env):
    checksum, puppet = write(data / "tokens.bin"), cluster.puppet(data, size="23M", env=env)
    assert puppet("zlib.crc32(Path(D, 'tokens.bin').read_bytes())") == checksum
    puppet(MAP.format("tokens.bin"))
    wait_until(lambda: puppet(IS_MOVED), "the move")
    assert puppet("zlib.crc32(m)") == checksum
    close_all([puppet])
    assert from_source(cluster) == SIZE and is_kept_once(cluster)


def test_a_whole_copy_gives_way_to_a_smaller_limit(cluster, data, env):
    checksum = write(data / "model.safetensors")
    load(cluster, data, "model.safetensors", env)
    command = python(LOAD, data / "model.safetensors", data)
    smaller = cluster.node(data, command, size="12M", options=["--strict"], env=env)
    assert smaller.finish() == f"{checksum} True"
    assert disk_use(cluster.cache()) <= 12 * MIB


def test_a_job_on_other_datasets_takes_over_the_whole_copy(cluster, data, env):
    expected = [f"{write(data / 'model.safetensors')} False"]
    load(cluster, data, "model.safetensors", env)
    command = python(LOAD, data / "model.safetensors", data)
    assert [cluster.node(data / "model.safetensors", command, env=env).finish()] == expected
    assert from_source(cluster) == 0 and disk_use(cluster.cache()) < 1.1 * SIZE


def test_a_glance_does_not_wait_for_a_copy_that_was_taken_over_to_be_verified(cluster, data, env):
    write(data / "tokens.bin")
    cluster.milkweed("stage", *cluster.options(), data / "tokens.bin", env=env).finish()
    puppet = cluster.puppet(data, env=patching_the_agent(cluster, SMALL_IS_HUGE + SLOW_TO_VERIFY))
    started = time.monotonic()
    puppet(f"{MAP.format('tokens.bin')}; os.read(os.open(f'{{D}}/tokens.bin', 0), 9)")
    assert time.monotonic() - started < 10


def test_an_earlier_jobs_model_gives_way_to_this_ones(cluster, data, env):
    checksums = {name: write(data / name) for name in ["a.gguf", "b.gguf", "c.gguf"]}
    write(data / "too-large.gguf", size=3 * SIZE)
    for name in ["a.gguf", "b.gguf"]:
        load(cluster, data, name, env, size="50M")
    puppet = cluster.puppet(data, size="50M", env=env)
    puppet(f"{MAP.format('too-large.gguf')}; m.close()")
    for name in ["b.gguf", "c.gguf", "b.gguf"]:
        assert puppet(f"{MAP.format(name)}; zlib.crc32(m)") == checksums[name]
        assert puppet(IS_MOVED)
    close_all([puppet])
    assert from_source(cluster) == SIZE


def test_a_file_that_is_mapped_by_another_of_its_names_moves_too(cluster, data, env):
    write(data / "a.bin")
    os.link(data / "a.bin", data / "b.bin")
    puppet = cluster.puppet(data, env=env)
    puppet(f"{MAP.format('a.bin')}; other = m; {MAP.format('b.bin')}")
    wait_until(lambda: puppet(IS_MOVED), "the move")


@pytest.mark.parametrize("size", ["1G", "40M"])
def test_stage_leaves_a_file_ready_to_map_on_every_node(cluster, data, env, size):
    checksum = write(data / "tokens.bin")
    write(data / "videos.tar")
    if size == "40M":
        os.truncate(data / "videos.tar", 19 * MIB)
        time.sleep(0.03)
    stages = [["stage", *cluster.options(node, 3, size), data] for node in range(3)]
    finish_all([cluster.milkweed(*words, env=env) for words in stages])
    assert sum(disk_use(cluster.cache(node)) for node in range(3)) < 4.1 * SIZE
    assert load(cluster, data, "tokens.bin", env, 3, size)[0] == [f"{checksum} False"] * 3
    assert from_source(cluster, 3) == 0


@pytest.mark.parametrize(
    "copy",
    [
        "os.sendfile(out, fd, None, 1 << 20)",
        "os.copy_file_range(fd, out, 1 << 20)",
        "os.splice(r, out, os.splice(fd, w, 1 << 16))",
    ],
)
def test_ways_round_read_are_served_from_chunks(cluster, data, env, copy):
    checksum, puppets = write(data / "data.tar"), cluster.puppets(data, 2, "16M", env=env)
    code = f"""
        fd, (r, w) = os.open(f"{{D}}/data.tar", os.O_RDONLY), os.pipe()
        out = os.open(f"{{D}}/..", os.O_RDWR | os.O_TMPFILE)
        while os.lseek(fd, 0, os.SEEK_CUR) < {SIZE}:
            {copy}
        zlib.crc32(os.pread(out, {2 * SIZE}, 0))
    """
    assert [puppet(code) for puppet in puppets] == [checksum] * 2
    close_all(puppets)
    assert from_source(cluster, 2) == SIZE
    assert [cluster.stats(node)["bytes_read"] for node in range(2)] == [SIZE] * 2


@pytest.mark.parametrize(
    "copy", ["os.sendfile(out, fd, None, 1 << 30)", "os.copy_file_range(fd, out, 1 << 30, 0)"]
)
def test_one_call_copies_all_the_chunks(cluster, data, env, copy):
    checksum, puppet = write(data / "data.tar"), cluster.puppet(data, env=env)
    code = f"""
        fd, out = os.open(f"{{D}}/data.tar", 0), os.open(f"{{D}}/../out", os.O_RDWR | os.O_CREAT)
        {copy}, zlib.crc32(os.pread(out, 1 << 25, 0)), counters()["bytes_read"]
    """
    assert puppet(code) == [SIZE, checksum, SIZE]


def test_sendfile_does_not_wait_for_a_pipe_that_it_has_filled(cluster, data, env):
    write(data / "data.tar")
    code = f"""
        import fcntl
        size = fcntl.fcntl(w := os.pipe()[1], fcntl.F_GETPIPE_SZ)
        os.sendfile(w, os.open(f"{{D}}/data.tar", 0), {4 * MIB} - size, 1 << 30) == size
    """
    assert cluster.puppet(data, env=env)(code) is True


@pytest.mark.parametrize("name", ["model.safetensors", "data.tar"])
def test_o_direct_is_served(cluster, data, env, name):
    checksum, puppet = write(data / name, size=24 * MIB), cluster.puppet(data, env=env)
    code = f"""
        fd, aligned = os.open(f"{{D}}/{name}", os.O_RDONLY | os.O_DIRECT), mmap.mmap(-1, 24 << 20)
        os.preadv(fd, [aligned], 0)
        zlib.crc32(aligned), counters()["bytes_read"], counters()["bytes_bypassed"]
    """
    assert puppet(code) == [checksum, 24 * MIB, 0]


@pytest.mark.parametrize(("name", "is_named"), [("model.safetensors", False), ("data.tar", True)])
def test_kernel_aio_is_served_from_a_whole_copy_or_else_named(cluster, data, env, name, is_named):
    write(data / name)
    code = """
        import ctypes, os, sys
        os.read(os.open(sys.argv[1], os.O_RDONLY), 1)
        io_setup = {"x86_64": 206, "aarch64": 0}[os.uname().machine]
        assert ctypes.CDLL(None).syscall(io_setup, 1, ctypes.byref(ctypes.c_long())) == 0
    """
    (node := cluster.node(data, python(code, data / name), env=env)).finish()
    assert (f"{name}' may have been read by kernel aio or io_uring" in node.stderr) == is_named


def test_a_file_that_is_opened_for_writing_gets_the_cure(cluster, data, env):
    write(data / "tokens.bin")
    command = python("import numpy, sys; numpy.memmap(sys.argv[1])[7]", data / "tokens.bin")
    (node := cluster.node(data, command, env=env)).finish()
    assert "np.memmap: mode='r'" in node.stderr and "tensordict" in node.stderr
