"""Programs find an archive as they would a read-only mount, or else they get an error."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from sources.archive.packing import link_to, pack, tar_of
from testbed import python, unshare

# Root could read any directory.
AS_A_USER = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"] if os.geteuid() == 0 else []
LIBRARY = "int answer(void) { static int calls; return 41 + ++calls; }"
TOOL = r"""
    #include <dlfcn.h>
    #include <stdio.h>
    int answer(void);
    int main(int count, char **words) {
        printf("packed %d", answer());
        for (int i = 1; i < count; i++) {
            void *library = dlopen(words[i], RTLD_NOW);
            printf(" %d", library ? ((int (*)(void))dlsym(library, "answer"))() : 0);
        }
        return puts("") < 0;
    }"""
BUILD = """
    mkdir -p tree/bin tree/lib system; cd tree
    echo "$1" | cc -xc - -shared -fPIC -Wl,-soname,libanswer.so.1 -o lib/libanswer.so.1
    ln -s libanswer.so.1 lib/libanswer.so; cp lib/libanswer.so.1 lib/plugin.so
    printf %s "$2" >../tool.c
    cc ../tool.c -Llib -lanswer -ldl -Wl,-rpath,'$ORIGIN/../lib' -o bin/tool-1; ln -s tool-1 bin/tool
    cc ../tool.c -Llib -lanswer -ldl -o bin/bare
    cp /bin/dash bin/shell-1 2>/dev/null || cp /bin/sh bin/shell-1; ln -s shell-1 bin/shell
    printf '#!/usr/bin/env shell\\necho script "$0" "$@"' >bin/script
    echo 'echo no first line' >bin/plain; echo data >bin/data
    printf '#!/bin/sh\\necho system' | tee ../system/tool ../system/shell-1 >../system/data
    chmod +x bin/script bin/plain ../system/*
    tar -cf ../set.tar .
"""


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("built")
    subprocess.run(["sh", "-ec", BUILD, "-", LIBRARY, TOOL], cwd=folder, check=True)
    return folder


def path_with(*folders):
    return {"PATH": os.pathsep.join([*map(str, folders), os.environ["PATH"]])}


def test_programs_run_and_libraries_load(cluster, shown, built):
    (outside := cluster.folder / "outside").write_text(
        f"#!{shown.path}/bin/shell -e\necho outside $-"
    )
    outside.chmod(0o755)
    spawning = """
import os, subprocess, sys
os.waitpid(os.posix_spawnp("tool", ["tool"], os.environ), 0)
subprocess.run(["script", "from", "python"], check=True)
os.execve(os.open(sys.argv[1], os.O_RDONLY), ["tool"], os.environ)"""
    script = f"""
        tool; cd "$1"; ./bin/tool-1; bash -c tool; env plain; plain; {outside}; data
        tool "$1/lib/libanswer.so" '$ORIGIN/../lib/plugin.so' lib/plugin.so
        LD_LIBRARY_PATH=lib bare; LD_PRELOAD="$1/lib/libanswer.so:$LD_PRELOAD" bare
        shell -c 'readlink /proc/$$/exe; :'
        bin/data 2>/dev/null || echo $?; [ -x bin/tool ] && [ ! -x bin/data ] && ls -A bin | wc -l
        {sys.executable} -c '{spawning}' bin/tool"""
    env = path_with(shown.path / "bin", built / "system")
    assert shown.output(built / "set.tar", script, env=env, before=AS_A_USER).splitlines() == [
        *["packed 42"] * 3,
        *["no first line"] * 2,
        *("outside e", "system", "packed 42 43 42 43", "packed 42", "packed 42"),
        *(f"{shown.path}/bin/shell-1", "126", "8", "packed 42"),
        *(f"script {shown.path}/bin/script from python", "packed 42"),
    ]
    assert not shown.path.exists()


def test_the_command_itself_may_lie_in_it(cluster, shown, built):
    env = path_with(shown.path / "bin", built / "system")
    assert cluster.node(f"{shown.path}={built}/set.tar", ["tool"], env=env).finish() == "packed 42"


def test_a_program_without_the_shim_gets_errors_and_no_other_program(shown, built):
    script = """
        env -u LD_PRELOAD sh -c 'shell-1 -c "echo packed"'
        for each in "$1" "$1/lib"; do env -i /bin/ls "$each" 2>&1 || true; done"""
    env = path_with(shown.path / "bin", built / "system")
    first, *errors = shown.output(built / "set.tar", script, env=env, before=AS_A_USER).splitlines()
    assert (
        first == "packed" and [each.split(": ")[-1] for each in errors] == ["Permission denied"] * 2
    )


@pytest.mark.parametrize("noexec", ["cache-0", "shown"])
def test_on_a_file_system_that_is_mounted_noexec(cluster, shown, built, noexec):
    (folder := cluster.folder / noexec).mkdir()
    mount = ["sh", "-ec", 'mount -t tmpfs -o noexec none "$0"; exec "$@"', folder]
    env = path_with(shown.path / "bin", built / "system")
    node = shown.start(
        built / "set.tar", "tool || echo $?", env=env, before=[*unshare("--mount"), *mount]
    )
    assert node.finish() == {"cache-0": "packed 42", "shown": "126"}[noexec]
    assert ("is mounted noexec" in node.stderr) == (noexec == "shown")


def test_jobs_that_share_the_directory_each_run_their_own_version(cluster, shown):
    nodes = []
    for number, program in enumerate(["/bin/true", "/bin/false"]):
        (tree := cluster.folder / f"tree-{number}").mkdir()
        subprocess.run(["cp", program, tree / "program"], check=True)
        script = f"""
            "$1/program" || true; cd {cluster.folder}; touch ran-{number}
            until [ -e ran-{1 - number} ]; do sleep 0.1; done
            "$1/program" && echo true || echo false"""
        nodes.append(shown.start(pack("gnu", tree, tree.with_suffix(".tar")), script, number))
    assert [node.finish() for node in nodes] == ["true", "false"] and not shown.path.exists()


def test_libc_s_walks_find_what_they_do_in_the_unpacked_tree(cluster, shown):
    plant = """
        mkdir -p real/shown; cd real/shown; mkdir -p a/b skipped empty; echo 1 >a/1; echo 22 >a/b/2
        touch skipped/3; ln -s a/1 link; ln -s nowhere dead; ln -s .. a/up"""
    subprocess.run(["sh", "-ec", plant], cwd=cluster.folder, check=True)
    walker = cluster.folder / "walker"
    subprocess.run(["cc", Path(__file__).with_name("walker.c"), "-o", walker], check=True)
    script = (
        f"cd $1/..; {walker} shown >walked; {walker} shown/a/b/ shown/link >>walked; sort walked"
    )
    expected = subprocess.check_output(
        ["sh", "-ec", script, "-", cluster.folder / "real/shown"], text=True
    )
    archive = pack("image", cluster.folder / "real/shown", cluster.folder / "image")
    assert "shown/a/b/2" in expected
    assert shown.output(archive, script, before=AS_A_USER).splitlines() == expected.splitlines()


def test_directories_are_as_documented_and_read_only(cluster, shown):
    archive = tar_of(
        cluster.folder / "set.tar", ("d/old", {"mtime": 1000}), ("new", {"mtime": 2000})
    )
    code = """
        import errno, os, sys, tempfile
        def error_of(call, *arguments, **more):
            try: call(*arguments, **more)
            except OSError as error: return errno.errorcode[error.errno]
        for path in (sys.argv[1], sys.argv[1] + "/d"):
            fd = os.open(path, os.O_RDONLY)
            assert os.stat(path) == os.fstat(fd) and os.access(path, os.R_OK | os.X_OK)
            assert os.listdir(fd) == os.listdir(fd) == os.listdir(path) != []
            print(oct(os.stat(path).st_mode), os.stat(path).st_mtime, error_of(os.read, fd, 1),
                  error_of(tempfile.TemporaryFile, dir=path))
        sys.stdout.flush()
        os.system(f"stat -c '%a %Y' {path}")
        os.system(f"cp -a {sys.argv[1]} copy && tar -cf copy.tar -C {path} .")"""
    node = cluster.node(
        f"{shown.path}={archive}", python(code, shown.path), before=AS_A_USER, cwd=cluster.folder
    )
    assert node.finish().splitlines() == [*["0o40755 2000.0 EISDIR EROFS"] * 2, "755 2000"]
    assert (
        (cluster.folder / "copy/d/old").exists()
        and "tar:" not in node.stderr
        and "cp:" not in node.stderr
    )


def test_a_very_deep_tree(cluster, shown):
    deep = "d/" * 1500
    archive = tar_of(
        cluster.folder / "set.tar", (f"{deep}a", b"alpha"), (f"{deep}up", link_to(".."))
    )
    assert shown.output(archive, f'cat "$1/{deep}up/d/a"', before=AS_A_USER) == "alpha"
    assert not shown.path.exists()


def test_a_program_runs_with_a_loader_that_is_packed_or_named(cluster, shown):
    build = """
        mkdir -p tree/bin tree/lib; cd tree
        echo 'int puts(const char *); int main(void) { return puts("packed") < 0; }' >../main.c
        cc ../main.c -o bin/plain; loader=$(ldd bin/plain | grep -o '/[^ ]*/ld-[^ ]*' | tail -n 1)
        cp "$loader" lib/ld-1.so; ln -s ld-1.so lib/ld.so
        cc ../main.c -Wl,--dynamic-linker="$1/lib/ld.so" -o bin/id
        cc ../main.c -Wl,--dynamic-linker="$1/lib/none" -o bin/uname
        tar -cf ../set.tar .; printf %s "$loader"
    """
    loader = subprocess.check_output(
        ["sh", "-ec", build, "-", shown.path], cwd=cluster.folder, text=True
    )
    script = f'PATH="$1/bin:$PATH"; id; {loader} "$1/bin/plain"; uname 2>/dev/null || echo $?'
    assert shown.output(cluster.folder / "set.tar", script).split() == ["packed", "packed", "126"]
    assert not shown.path.exists()
