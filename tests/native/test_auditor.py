"""Shared libraries come from the cache, and behave as if they did not."""

import json
import os
import shutil
import subprocess
import time
from pathlib import Path

import pytest
from testbed import MIB, python, reads_in

# It finds its data beside itself, and counts how often it has been loaded.
INNER = r"""
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
static Dl_info self;
const char padding[PADDING] = {1};
__attribute__((constructor)) static void start(void) {
    dladdr(&self, &self);
    if (PADDING == 1) fputs("loaded ", stdout);
}
const char *inner(void) { fflush(stdout); return self.dli_fname; }
"""
OUTER = "const char *inner(void); const char *outer(void) { return inner(); }"
MAIN = "#include <stdio.h>\nconst char *outer(void); int main(void) { return puts(outer()) < 0; }"
LOOK = """
    import ctypes, json, os, sys
    os.chdir(sys.argv[1])
    outer = ctypes.CDLL(sys.argv[2])
    outer.outer.restype, origin = ctypes.c_char_p, ctypes.create_string_buffer(4096)
    ctypes.CDLL(None).dlinfo(ctypes.c_void_p(outer._handle), 6, origin)
    for again in ("./deep/libinner.so", "lib/../deep/alias.so", "deep/hard.so"):
        ctypes.CDLL(again)
    maps = {line.split()[-1] for line in open("/proc/self/maps") if "libinner" in line}
    print(json.dumps([outer.outer().decode(), origin.value.decode(), sorted(maps)]))
"""


def build(path, code, *options):
    path.parent.mkdir(parents=True, exist_ok=True)
    subprocess.run(["cc", "-xc", "-", "-o", path, *options], input=code, text=True, check=True)


def make(root, padding=1):
    build(root / "deep/libinner.so", INNER, "-shared", "-fPIC", f"-DPADDING={padding}")
    (root / "deep/alias.so").symlink_to("libinner.so")
    (root / "deep/hard.so").hardlink_to(root / "deep/libinner.so")
    needs = f"-L{root}/deep", "-linner", "-Wl,-rpath,$ORIGIN/absent:$ORIGIN/../deep"
    build(root / "lib/libouter.so", OUTER, "-shared", "-fPIC", *needs)
    time.sleep(0.03)
    return root


@pytest.fixture
def data(cluster):
    return make(cluster.folder / "data")


def sources_mapped(puppet):
    """As the kernel has it."""
    with open(f"/proc/{puppet('os.getpid()')}/maps") as maps:
        return {os.path.basename(line.split()[-1]) for line in maps if puppet("D") in line}


@pytest.mark.parametrize("options", [[], ["--immutable"]])
@pytest.mark.parametrize("name", ["{}/lib/libouter.so", "./lib/libouter.so"])
def test_names_origins_and_identities_are_the_source_s(cluster, data, name, options):
    command = python(LOOK, data, name.format(data))
    plain = cluster.start(command).finish()
    assert plain.count("loaded") == 1 and json.loads(plain.split(" ", 1)[1])[2]
    node = cluster.node(data, command, options=options, env={"HOME": str(cluster.folder)})
    assert node.finish() == plain.replace("/./", "/")
    assert cluster.stats()["reads_from_source"] == 2 and not cluster.stats()["bypassed_library"]


def test_a_program_s_own_libraries_come_from_the_cache(cluster, data):
    build(
        main := cluster.folder / "main", MAIN, f"-L{data}/lib", "-louter", f"-Wl,-rpath,{data}/lib"
    )
    assert cluster.node(data, [main]).finish() == (plain := cluster.start([main]).finish())
    with reads_in(data) as reads:  # the loader reads the header of whatever it maps
        assert cluster.node(data, [main]).finish() == plain
    assert not reads and cluster.stats()["reads_from_node"] == 2


def test_one_that_came_from_the_source_is_not_loaded_again_from_a_copy(cluster, data):
    code = "import ctypes, sys; [ctypes.CDLL(name) for name in sys.argv[1:]]"
    # The loader expands this name only after it has asked.
    from_source = f"$ORIGIN/{'../' * 20}{data}/deep/libinner.so"
    assert (
        cluster.node(data, python(code, from_source, data / "deep/alias.so")).finish() == "loaded"
    )


def test_a_huge_library_leaves_the_source_once_for_two_nodes(cluster):
    data = make(cluster.folder / "data", padding=300 * MIB)
    puppets = cluster.puppets(data, 2)
    for puppet in puppets:
        puppet("import ctypes; ctypes.CDLL(D + '/lib/libouter.so') and None")
        assert not sources_mapped(puppet)
    assert sum(puppet("counters()['bytes_from_source']") for puppet in puppets) < 301 * MIB


def test_a_search_asks_the_source_nothing_of_absent_directories(cluster, data):
    words = ["strace", "-o", calls := cluster.folder / "calls", "-e", "trace=%file"]
    command = [*words, *python(LOOK, data, f"{data}/lib/libouter.so")]
    cluster.node(data, command, options=["--immutable"], env={"HOME": str(data.parent)}).finish()
    failures = [line for line in calls.read_text().splitlines() if "ENOENT" in line]
    assert failures and not [line for line in failures if str(data) in line]


def test_complaints_name_the_source(cluster, data):
    (data / "lib/libbad.so").write_text("not a library, " * 10)
    whole = (data / "deep/libinner.so").read_bytes()
    (data / "lib/libcut.so").write_bytes(whole[:100])
    (data / "lib/libforeign.so").write_bytes(whole[:18] + b"\x15" + whole[19:])  # for POWER
    build(data / "lib/libprogram.so", "int main(void) {}", "-pie", "-fPIE")
    time.sleep(0.03)
    code = """
        import ctypes, sys
        for name in ("libbad.so", "libabsent.so", "libcut.so", "libforeign.so", "libprogram.so"):
            try: ctypes.CDLL(f"{sys.argv[1]}/lib/{name}")
            except OSError as error: print(error)
    """
    node = cluster.node(
        data, python(code, data), options=["--immutable"], env={"HOME": str(data.parent)}
    )
    assert node.finish() == cluster.start(python(code, data)).finish()


def test_a_noexec_tier_is_named(cluster, data, unshared):
    cluster.cache().mkdir()
    script = f'mount -t tmpfs -o noexec none {cluster.cache()} && exec "$@"'
    command = python(LOOK, data, "./lib/libouter.so")
    node = cluster.node(data, command, size="8M", before=[*unshared, "sh", "-c", script, "-"])
    assert node.finish() == cluster.start(command).finish()
    assert "since the cache is mounted noexec" in node.stderr


def test_jemalloc_still_starts(cluster, data):
    show = ["sh", "-c", 'echo "$LD_AUDIT"']
    assert "auditor" in cluster.node(data, show, env={"LD_PRELOAD": "libjemalloc.so.2"}).finish()


@pytest.mark.parametrize("size", [100, 3000, 4000, 100_000])
def test_a_program_starts_however_much_static_storage_its_library_needs(cluster, data, size):
    code = f'__thread char name[{size}] = "here"; const char *outer(void) {{ return name; }}'
    build(data / "lib/libtls.so", code, "-shared", "-fPIC", "-ftls-model=initial-exec")
    build(main := cluster.folder / "main", MAIN, f"-L{data}/lib", "-ltls", f"-Wl,-rpath,{data}/lib")
    assert cluster.node(data, [main]).finish() == "here"


def test_a_program_under_leak_sanitizer_starts(cluster, data):
    build(main := cluster.folder / "main", "int main(int n) { return n != 3; }", "-fsanitize=leak")
    assert cluster.node(data, [main, "a", "b"]).finish() == ""


def test_it_exports_no_callback_that_would_slow_calls():
    from milkweed.abi.libraries import library

    symbols = subprocess.check_output(["nm", "-D", "--defined-only", library("auditor")], text=True)
    assert symbols.split()[2::3] == [
        "la_activity",
        "la_objclose",
        "la_objopen",
        "la_objsearch",
        "la_version",
    ]


def test_a_library_of_an_archive_can_be_loaded(cluster, data):
    archive, at = shutil.make_archive(cluster.folder / "set", "tar", data), cluster.folder / "at"
    code = "import ctypes, sys; ctypes.CDLL('libouter.so')"
    env = {"LD_LIBRARY_PATH": f"{at}/lib", "HOME": str(cluster.folder)}
    assert cluster.node(f"{at}={archive}", python(code), env=env).finish() == "loaded"


def test_a_new_library_is_not_taken_for_a_deleted_one_whose_inode_it_has(cluster, data):
    """Only a mapping of the source itself would keep its inode's number from being used again."""
    for name, number in (("old", 1), ("new", 2)):
        build(data / f"lib/{name}.so", f"int number(void) {{ return {number}; }}", "-shared")
    time.sleep(0.03)
    code = """
        import ctypes, os, sys
        os.chdir(sys.argv[1])
        old, content = ctypes.CDLL("./old.so"), open("new.so", "rb").read()
        os.rename("old.so", "moved.so")
        assert ctypes.CDLL("./moved.so")._handle == old._handle
        with open("moved.so", "wb") as file: file.write(content)  # to be sure of the same number
        os.rename("moved.so", "later.so")
        print(old.number(), ctypes.CDLL("./later.so").number())
    """
    assert cluster.node(data, python(code, data / "lib")).finish() == "1 2"


def test_one_free_descriptor_is_enough(cluster, data):
    code = """
        import ctypes, os, resource, sys
        open(sys.argv[1], "rb").read()
        os.close(free := os.dup(0))
        resource.setrlimit(resource.RLIMIT_NOFILE, (free + 1, free + 1))
        ctypes.CDLL(sys.argv[1])
    """
    assert cluster.node(data, python(code, data / "deep/libinner.so")).finish() == "loaded"


def test_reading_its_maps_does_not_kill_a_process_that_may_write_no_file(cluster, data):
    code = """
        import ctypes, resource, signal, sys
        ctypes.CDLL(sys.argv[1])
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))
        maps = open("/proc/self/maps").read()
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        assert "[stack]" in maps
    """
    assert cluster.node(data, python(code, data / "deep/libinner.so")).finish() == "loaded"


def test_maps_name_no_file_that_is_not_there_after_a_change_of_directory(cluster, data):
    code = """
        import ctypes, os, sys
        os.chdir(sys.argv[1] + "/deep"); ctypes.CDLL("./libinner.so"); os.chdir("../lib")
        assert "/lib/libinner.so" not in open("/proc/self/maps").read()
    """
    assert cluster.node(data, python(code, data)).finish() == "loaded"


def with_storage(path, size, model="initial-exec", alignment=1):
    code = f"""
        __thread char room[{size}] __attribute__((aligned({alignment}))) = "here";
        const char *outer(void) {{ return room; }}
    """
    build(path, code.replace("room", path.stem), "-shared", "-fPIC", f"-ftls-model={model}")
    return path


@pytest.mark.parametrize(
    "tunables", ["glibc.malloc.arena_max=2", "glibc.rtld.optional_static_tls=600"]
)
def test_a_script_s_own_tunables_cost_neither_jemalloc_nor_the_cache(cluster, data, tunables):
    script = f'export GLIBC_TUNABLES={tunables} LD_PRELOAD="$LD_PRELOAD libjemalloc.so.2"; "$@"'
    code = "import ctypes, os, sys; ctypes.CDLL(sys.argv[1]); print(os.environ['GLIBC_TUNABLES'])"
    command = ["sh", "-c", script, "-", *python(code, data / "deep/libinner.so")]
    assert tunables in cluster.node(data, command).finish()
    assert cluster.stats()["reads_from_source"] == 1 and not cluster.stats()["bypassed_library"]


@pytest.mark.parametrize(
    ("size", "tunables"),
    [(2500, None), (3000, None), (1000, ""), (1000, "glibc.rtld.nns=4"), (8, "glibc.rtld.nns=4")],
)
def test_a_later_library_has_all_the_static_storage_that_it_would_have(
    cluster, data, size, tunables
):
    first, later = (with_storage(data / f"lib/lib{n}.so", n) for n in (size, 1600))
    code = "#include <dlfcn.h>\nint main(int count, char **words) { return !dlopen(words[1], 2); }"
    build(main := cluster.folder / "main", code, "-xnone", "-Wl,--no-as-needed", first, "-ldl")
    command = ["env", *[f"GLIBC_TUNABLES={tunables}"] * (tunables is not None), main, later]
    assert cluster.start(command).finish() == cluster.node(data, command).finish() == ""


def test_a_library_whose_static_storage_is_aligned_to_a_page(cluster, data):
    library = with_storage(data / "lib/libaligned.so", 8, alignment=4096)
    build(main := cluster.folder / "main", MAIN, "-xnone", library)
    assert cluster.node(data, [main]).finish() == "here"


@pytest.mark.parametrize("way", ["the loader", "a link", "a script", "no /proc"])
def test_a_program_that_starts_again_keeps_its_words_and_its_name(cluster, data, unshared, way):
    code = """
        #include <stdio.h>
        #include <sys/prctl.h>
        int main(int count, char **words) {
            char name[16];
            prctl(PR_GET_NAME, name);
            while (count--) printf("[%s]", *words++);
            puts(name);
        }
    """
    with_storage(data / "lib/libroom.so", 8000)
    found = [f"-Wl,-rpath,{data}/lib"] * (way != "the loader")
    main, other = cluster.folder / "main", cluster.folder / "other"
    build(main, code, f"-L{data}/lib", "-Wl,--no-as-needed", "-lroom", *found)
    if way == "a script":  # which is then named as its interpreter is
        (other := data / "main").write_text(f"#!{main} option\n")
        other.chmod(0o755)
    else:
        other.symlink_to(main)
    loader = next(Path("/").glob("lib*/ld-linux-*.so.?"))
    start = {
        "the loader": [loader, "--library-path", data / "lib", "--argv0", "zero", main],
        "no /proc": [*unshared, "sh", "-c", 'mount -t tmpfs none /proc; exec "$@"', "-", main],
    }
    command = [*start.get(way, [other]), "one", "", "x" * 5000]
    assert cluster.node(data, command).finish() == cluster.start(command).finish()


def test_the_job_s_own_auditor_stays_when_ours_leaves(cluster, data):
    code = "unsigned la_version(unsigned version) { return version; }"
    build(theirs := cluster.folder / "theirs.so", code, "-shared", "-fPIC", "-nostdlib")
    code = '#include <stdio.h>\n#include <stdlib.h>\nint main(void) { puts(getenv("LD_AUDIT")); }'
    library = with_storage(data / "lib/libroom.so", 8000, "global-dynamic")
    build(main := cluster.folder / "main", code, "-xnone", "-Wl,--no-as-needed", library)
    assert cluster.node(data, [main], env={"LD_AUDIT": str(theirs)}).finish() == str(theirs)
