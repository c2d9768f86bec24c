"""Programs that work without the shim work with it, and those that go round it are named."""

import errno
import os
import shutil
import subprocess

import pytest
from testbed import MIB, PuppetError, in_bulk, pad_tree, python, wait_until

CAT = """
#include <stdio.h>
int main(int count, char **words) {
    FILE *file = fopen(words[1], count > 2 ? "w" : "r");
    count > 2 ? fputs(words[2], file) : putchar(getc(file));
    return fclose(file);
}
"""


@pytest.fixture
def data(cluster):
    (data := cluster.folder / "data").mkdir()
    (data / "a").write_text("alpha")
    return pad_tree(data)


def build(path, code, *options):
    subprocess.run(["cc", "-xc", "-o", path, "-", *options], input=code, text=True, check=True)
    return path


@pytest.mark.parametrize("program", ["fd", "f'/proc/self/fd/{fd}'"])
@pytest.mark.parametrize("is_a_script", [False, True])
def test_a_program_is_run_by_its_descriptor(cluster, data, program, is_a_script):
    shutil.copy(shutil.which("echo"), data / "echo")
    if is_a_script:
        (data / "echo").write_text('#!/bin/sh\necho "$1"')
    code = f"""
        import os, sys
        os.set_inheritable(fd := os.open(sys.argv[1], os.O_RDONLY), {is_a_script})
        os.execve({program}, ["echo", "ran"], os.environ)
    """
    assert cluster.node(data, python(code, data / "echo")).finish() == "ran"
    assert cluster.stats()["reads_from_source"] == 1


def test_a_tier_of_another_kind_refuses_nothing(cluster, data, unshared):
    (data / "long").write_bytes(content := os.urandom(MIB + 9))
    cluster.cache().mkdir()
    mount = f'mount -t tmpfs -o noexec tier {cluster.cache()} && exec "$@"'
    [puppet] = cluster.puppets(data, 1, "10M", before=[*unshared, "sh", "-c", mount, "-"])
    puppet("fd = os.open(D + '/long', 0); out = os.open(D + '.out', os.O_WRONLY | os.O_CREAT)")
    assert puppet("os.copy_file_range(fd, out, 4), os.copy_file_range(fd, out, 1 << 30)") == [
        4,
        MIB + 5,
    ]
    assert puppet("os.copy_file_range(fd, out, 9), os.copy_file_range(fd, out, 2, 7, 0)") == [0, 2]
    assert data.with_suffix(".out").read_bytes() == content[7:9] + content[2:]
    assert puppet("mmap.mmap(fd, 0, prot=mmap.PROT_READ | mmap.PROT_EXEC)[0]") == content[0]
    try:
        puppet("import fcntl; fcntl.ioctl(out, 0x40049409, fd)")
    except PuppetError as error:  # Few file systems can clone a file.
        assert error.number == errno.EOPNOTSUPP


@pytest.mark.parametrize("who_sets_options", ["the script", "the program"])
def test_a_program_built_with_address_sanitizer(cluster, data, who_sets_options):
    own = 'const char *__asan_default_options(void) { return "detect_leaks=0"; }'
    in_script = who_sets_options == "the script"
    program = build(cluster.folder / "cat", CAT + own * (not in_script), "-fsanitize=address")
    command = [*["env", "ASAN_OPTIONS=detect_leaks=0"] * in_script, program, data / "a"]
    assert cluster.node(data, command).finish() == "a"
    assert cluster.stats()["reads_from_source"] == 1


def test_node_sees_the_sources_attributes(cluster, data):
    if not shutil.which("node"):
        pytest.skip("node is not installed")
    code = """
        const status = fs.fstatSync(fs.openSync(process.argv[1]));
        console.log(status.mode, status.ino, status.mtimeMs)
    """
    command = ["node", "-e", code, data / "a"]
    assert cluster.node(data, command).finish() == cluster.start(command).finish()
    assert cluster.stats()["reads_from_source"] == 1


def test_dlopen_still_searches_its_callers_runpath(cluster, data):
    build(cluster.folder / "libplugin.so", "int plugin;", "-shared")
    code = '#include <dlfcn.h>\nint main(void) { return !dlopen("libplugin.so", RTLD_NOW); }'
    options = "-ldl", "-Wl,--enable-new-dtags,-rpath,$ORIGIN"
    assert cluster.node(data, [build(cluster.folder / "host", code, *options)]).popen.wait(60) == 0


@pytest.mark.parametrize(
    ("script", "cure"),
    [
        ("LD_PRELOAD=libm.so.6 ./cat data/a new", "LD_PRELOAD=yours.so:$LD_PRELOAD"),
        ("env -i ./cat data/a new", "'./cat' ran uncached: keep"),
        ("./static data/a new", "'./static' is a static program"),
        ("PATH=/missing::$PATH env static data/a new", "'static' is a static program"),
        ("env -i /bin/sh -c 'echo new > data/a'", ""),
    ],
)
def test_a_writer_that_goes_round_the_shim_is_named_and_its_write_is_seen(
    cluster, data, script, cure
):
    build(cluster.folder / "cat", CAT), build(cluster.folder / "static", CAT, "-static")
    command = in_bulk(data, ["sh", "-c", f"cat data/a; {script}; cat data/a"])
    node = cluster.node(data, command, cwd=cluster.folder)
    assert node.finish() == "alphanew" and cure in node.stderr
    assert cluster.stats()["opens_from_catalog"] == 1


RAW_OPEN = """
    import ctypes
    number = {"x86_64": 257, "aarch64": 56}[os.uname().machine]
    def openat(flags): return ctypes.CDLL(None).syscall(number, -100, D.encode() + b"/a", flags)
"""


def test_deep_binding_and_raw_calls_are_named(cluster, data):
    [puppet] = cluster.puppets(data, 1)
    puppet(RAW_OPEN), puppet("ctypes.CDLL('libm.so.6', os.RTLD_DEEPBIND)")
    assert puppet("read('a'), os.read(openat(os.O_RDONLY), 1).decode()") == ["alpha", "a"]
    node = puppet.close()
    node.finish()
    assert "RTLD_DEEPBIND" in node.stderr and "raw system call" in node.stderr


def test_a_write_by_a_raw_call_is_seen(cluster, data):
    puppet = cluster.puppet(data)
    puppet(RAW_OPEN)
    assert puppet("use_padding(); read('a')") == "alpha"
    wait_until(lambda: puppet("use_padding(); is_believed('a')"), "the listing")
    assert puppet("os.write(openat(os.O_WRONLY), b'A'), read('a')") == [1, "Alpha"]


@pytest.mark.parametrize("name", ["file", "folder"])
def test_an_unseen_removal_shows_in_a_directory_that_a_link_leads_to(cluster, data, name):
    ((outside := cluster.folder / "outside") / "folder").mkdir(parents=True)
    for each in ["file", *range(40)]:
        (outside / str(each)).touch()
    (data / "link").symlink_to(outside)
    puppet = cluster.puppet(data)
    using = "use_padding(); [read(f'link/{n}') for n in range(40)]; is_believed('link')"
    wait_until(lambda: puppet(using), "the listing")
    puppet(f"os.system('env -i /bin/rm -r {outside / name}')")
    assert puppet("os.stat(D + '/link').st_mtime_ns") == outside.stat().st_mtime_ns


def test_a_helper_that_is_given_no_dataset_is_not_named(cluster, data):
    node = cluster.node(data, ["sh", "-c", f"cat {data}/a; env -i /bin/true"])
    assert node.finish() == "alpha" and len(node.stderr.splitlines()) == 2


MAIN = """
#define _GNU_SOURCE
#include <fcntl.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>
#define ADD(what, ...) posix_spawn_file_actions_add##what(&actions, __VA_ARGS__)
#define WRITE(path) ADD(open, 1, path, O_WRONLY | O_TRUNC, 0)
#define SPAWN(path, ...) \\
    (posix_spawnp(NULL, path, &actions, NULL, (char *[]){__VA_ARGS__, NULL}, environ), wait(NULL))
int main(void) {
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    %s;
    return 0;
}
"""
COPY_AS_9 = 'dup2(open("data/echo", O_RDONLY), 9); '


def run_main(cluster, data, code, script):
    build(cluster.folder / "main", MAIN % code)
    return cluster.node(data, in_bulk(data, ["sh", "-c", script]), cwd=cluster.folder)


@pytest.mark.parametrize(
    "actions",
    [
        'ADD(chdir_np, "data"); WRITE("a")',
        'ADD(chdir_np, "data"); ADD(chdir_np, ".."); WRITE("data/a"); ADD(chdir_np, "/")',
        'ADD(fchdir_np, open("data", O_RDONLY)); WRITE("a")',
        'ADD(open, 8, "data", O_RDONLY, 0); ADD(dup2, 8, 9); ADD(fchdir_np, 9); WRITE("a")',
        'WRITE("a"); chdir("data")',
        'ADD(open, 9, "data/a", O_RDONLY, 0); WRITE("/dev/fd/9")',
        'ADD(dup2, open("data/a", O_RDONLY), 9); WRITE("/proc/self/fd/9")',
    ],
)
def test_a_write_by_a_spawns_actions_is_seen(cluster, data, actions):
    code = f'{actions}; SPAWN("echo", "echo", "new")'
    node = run_main(cluster, data, code, "cat data/a; ./main; cat data/a")
    assert node.finish() == "alphanew" and (data / "a").read_text() == "new\n"


@pytest.mark.parametrize(
    "call",
    [
        'execl("/proc/self/fd/9", "echo", "ran", NULL)',
        'execlp("/proc/self/fd/9", "echo", "ran", NULL)',
        'execle("/proc/self/fd/9", "echo", "ran", NULL, environ)',
        'syscall(SYS_execve, "/proc/self/fd/9", (char *[]){"echo", "ran", NULL}, environ)',
        'ADD(dup2, 9, 8); SPAWN("/proc/self/fd/8", "echo", "ran")',
    ],
)
def test_a_copy_is_run_by_any_call(cluster, data, call):
    shutil.copy(shutil.which("echo"), data / "echo")
    assert run_main(cluster, data, COPY_AS_9 + call, "./main").finish() == "ran"


@pytest.mark.parametrize(
    ("call", "cure"),
    [
        ('execlp("static", "static", "data/a", NULL)', "is a static program"),
        ('ADD(chdir_np, "data"); SPAWN("static", "static", "a")', "is a static program"),
        ('ADD(chdir_np, "data"); SPAWN("../static", "static", "a")', "is a static program"),
        ('execle("/bin/cat", "cat", "data/a", NULL, (char *[]){NULL})', "'cat' ran uncached"),
    ],
)
def test_a_program_is_named_however_it_is_started(cluster, data, call, cure):
    build(cluster.folder / "static", CAT, "-static")
    node = run_main(cluster, data, call, "cat data/a; PATH=$PATH:$PWD ./main")
    assert node.finish().startswith("alphaa") and cure in node.stderr
