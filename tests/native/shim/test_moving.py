"""A huge file that stays mapped moves to its copy, and the program cannot tell."""

import subprocess
from array import array
from pathlib import Path

import pytest
from testbed import MIB, close_all, patching_the_agent, python, wait_until

SIZE = 6 * MIB
MOVES = 40
SMALL_FILES_ARE_HUGE = "import milkweed.catalog.units as units; units.HUGE_FILE = 4 << 20"
# Holds a command back until the shim serves, since what is mapped before then is not followed.
WHEN_LIVE = "import os, sys, puppet; puppet.await_cache(); os.execv(sys.argv[1], sys.argv[1:])"
CALLS = f"""
    import ctypes
    from linked import linked
    from mmap import MAP_ANONYMOUS, MAP_PRIVATE, MAP_SHARED, PROT_READ, PROT_WRITE
    MIB, SIZE, MAP_FIXED, MREMAP_MAYMOVE = {MIB}, {SIZE}, 0x10, 1

    def call(name, *arguments):
        return linked(name)(*arguments)

    def map_file(number, flags=MAP_PRIVATE, protection=PROT_READ, size=SIZE):
        with open(f"{{D}}/{{number}}.tokens") as file:
            return call("mmap", 0, size, protection, flags, file.fileno(), 0)

    def is_right(address, start=0, end=SIZE):
        with open(f"{{D}}/../0.expected", "rb") as file:
            return ctypes.string_at(address + start, end - start) == file.read()[start:end]

    def describe(address):
        for line in Path("/proc/self/maps").read_text().splitlines():
            span, mode, _, _, _, *path = line.split(maxsplit=5)
            start, end = (int(number, 16) for number in span.split("-"))
            if start <= address < end:
                kind = "source" if path and path[0].startswith(D) else "copy" if path else "zeros"
                return f"{{mode}} {{kind}}"
        return "hole"

    def layout(address):
        return [describe(address + offset) for offset in range(0, SIZE, MIB)]

    def has_a_copy(number):
        address = map_file(number)
        found = describe(address)
        call("munmap", address, SIZE)
        return found.endswith("copy")

    await_cache()
"""


@pytest.fixture
def data(cluster):
    """Four files, as remapping.c wants them."""
    (folder := cluster.folder / "data").mkdir()
    for number in range(4):
        words = array("Q", range(number << 40, (number << 40) + SIZE // 8))
        (folder / f"{number}.tokens").write_bytes(words)
    (cluster.folder / "0.expected").write_bytes((folder / "0.tokens").read_bytes())
    return folder


@pytest.fixture
def node(cluster, data):
    node = cluster.puppet(data, env=patching_the_agent(cluster, SMALL_FILES_ARE_HUGE))
    node(CALLS)
    yield node
    close_all([node])


def let_it_move(node):
    """Returns once the shim has had its chance with file 0: a later mapping of another has moved."""
    wait_until(lambda: node("has_a_copy(0)"), "a whole copy")
    assert node("witness = map_file(1); describe(witness)") == "r--p source"
    wait_until(lambda: node("describe(witness)") == "r--p copy", "a move")


@pytest.mark.parametrize("seed", [1, 2])
def test_threads_that_change_their_mappings_see_no_wrong_byte(cluster, data, seed):
    program, code = cluster.folder / "remapping", Path(__file__).with_name("remapping.c")
    strict = ["-O1", "-Wall", "-Wextra", "-Werror", "-D_GNU_SOURCE"]
    subprocess.run(["cc", *strict, "-o", program, code, "-pthread"], check=True)
    command = python(WHEN_LIVE, program, seed, MOVES, *sorted(data.iterdir()))
    env = patching_the_agent(cluster, SMALL_FILES_ARE_HUGE)
    output = cluster.node(data, command, env=env, cwd=code.parents[2]).finish()
    _rounds, *moves = map(int, output.split())
    assert min(moves) >= MOVES


@pytest.mark.parametrize("afterwards", ["PROT_READ", "PROT_READ | PROT_WRITE"])
def test_a_private_mapping_keeps_its_writes(node, afterwards):
    assert node("m = map_file(0); describe(m)") == "r--p source"
    node("call('mprotect', m + MIB, MIB, PROT_READ | PROT_WRITE)")
    node(f"ctypes.memmove(m + MIB, b'mine', 4); call('mprotect', m + MIB, MIB, {afterwards})")
    let_it_move(node)
    assert node("ctypes.string_at(m + MIB, 4).decode()") == "mine"
    assert node("is_right(m, 0, MIB) and is_right(m, MIB + 4)") is True


def test_a_write_after_the_move_stays_private(node):
    assert node("m = map_file(0); describe(m)") == "r--p source"
    let_it_move(node)
    node("call('mprotect', m, SIZE, PROT_READ | PROT_WRITE); ctypes.memmove(m, b'mine', 4)")
    assert node("describe(m), ctypes.string_at(m, 4).decode()") == ["rw-p copy", "mine"]
    assert node("is_right(map_file(0))") is True


def test_a_hole_stays_a_hole_and_what_covers_a_part_stays_there(node):
    # The hole is too small for the mappings that come later.
    node("m = map_file(0); call('munmap', m + MIB, MIB)")
    node("flags = MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS")
    node("call('mmap', m + 3 * MIB, MIB, PROT_READ, flags, -1, 0)")
    let_it_move(node)
    copy = "r--p copy"
    assert node("layout(m)") == [copy, "hole", copy, "r--p zeros", copy, copy]
    assert node("is_right(m, 0, MIB), is_right(m, 2 * MIB, 3 * MIB)") == [True, True]
    assert node("is_right(m, 4 * MIB), any(ctypes.string_at(m + 3 * MIB, MIB))") == [True, False]


def test_protections_are_kept(node):
    node("m = map_file(0, MAP_SHARED); call('mprotect', m + MIB, MIB, 0)")
    let_it_move(node)
    assert node("layout(m)") == ["r--s copy", "---s copy", *4 * ["r--s copy"]]
    assert node.errno("call('mprotect', m, MIB, PROT_READ | PROT_WRITE)") == "EACCES"
    assert node("call('mprotect', m, SIZE, PROT_READ); is_right(m)") is True


def test_ranges_that_moved_apart_can_grow_as_one(node):
    node("m = map_file(0, size=3 * MIB); call('mprotect', m + MIB, MIB, 0)")
    let_it_move(node)
    node("call('mprotect', m, 3 * MIB, PROT_READ)")
    grow = "m = call('mremap', m, 3 * MIB, SIZE, MREMAP_MAYMOVE); is_right(m), layout(m)"
    assert node(grow) == [True, 6 * ["r--p copy"]]


def test_a_child_moves_the_mapping_that_its_parent_has_let_go(node):
    node("""
        m = map_file(0)
        assert describe(m) == "r--p source"
        if not (child := os.fork()):
            deadline = time.monotonic() + 60
            while is_right(m) and describe(m) == "r--p source" and time.monotonic() < deadline:
                time.sleep(0.01)
            os._exit(not (is_right(m) and describe(m) == "r--p copy"))
        call("munmap", m, SIZE)
    """)
    assert node("os.waitpid(child, 0)[1]") == 0
