"""Libraries that overwrite libc's munmap, to keep their RDMA registrations true, miss no call."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from testbed import HERE, MILKWEED, reads_in
from traced_jobs import calls_in, on_loopback

PROGRAMS = HERE / "native/programs"
CC = ["cc", "-Wall", "-Wextra", "-Werror", "-D_GNU_SOURCE"]
PATCHED = "free 1 alpha munmap 2"


@pytest.fixture
def data(cluster):
    (folder := cluster.folder / "data").mkdir()
    (folder / "a").write_text("alpha")
    return folder


@pytest.fixture(scope="module")
def patcher(tmp_path_factory):
    program = tmp_path_factory.mktemp("patcher") / "patcher"
    subprocess.run([*CC, "-o", program, PROGRAMS / "patcher.c", "-ldl"], check=True)
    return program


@pytest.fixture(scope="module")
def open_mpi():
    if not os.environ.get("OPEN_MPI"):
        pytest.skip("Open MPI 5 is not installed: export OPEN_MPI=$(scripts/install-open-mpi)")
    return Path(os.environ["OPEN_MPI"])


def test_both_the_shim_and_the_tracer_leave_libc_to_a_patcher_and_still_see_the_calls(
    cluster, data, patcher
):
    (data / "huge").write_bytes(b"alpha" + bytes(9 << 20))  # too large for the tier
    assert cluster.start([patcher, data / "a"]).finish() == PATCHED
    options = ["--trace", trace := cluster.folder / "trace"]
    node = cluster.node(data, [patcher, data / "huge"], size="8M", options=options)
    assert node.finish() == PATCHED
    assert {"mmap", "munmap"} <= set(calls_in(trace)["call"])
    assert cluster.stats()["bypassed_not_by_read"] == 1  # which the shim's mmap counts


def test_so_do_the_libraries_of_a_wheel(cluster, data, patcher):
    pytest.importorskip("ziglang")
    built = [cluster.folder / f"libmilkweed-{name}.so" for name in ("tracer", "virtual", "shim")]
    zig = f"{sys.executable} -m ziglang cc -target {os.uname().machine}-linux-gnu.2.17"
    variables = [f"LIB={cluster.folder}", f"CC={zig}", "CFLAGS=-O2 -s", f"PYTHON={sys.executable}"]
    subprocess.run(["make", "-s", *built, *variables], cwd=HERE.parent, check=True)
    (data / "huge").write_bytes(b"alpha" + bytes(9 << 20))
    command = ["env", f"LD_PRELOAD={':'.join(map(str, built))}", patcher, data / "huge"]
    assert cluster.node(data, command, size="8M").finish() == PATCHED
    assert cluster.stats()["bypassed_not_by_read"] == 1


@pytest.mark.parametrize("way", ["run", "trace"])
def test_a_job_under_open_mpi_5_hears_of_free(cluster, data, open_mpi, way):
    program, libraries = cluster.folder / "job", open_mpi / "lib"
    paths = [f"-I{open_mpi}/include", f"-L{libraries}", f"-Wl,-rpath,{libraries}"]
    # With libc ahead of Open MPI's library, as in Python, its dlsym(RTLD_NEXT) finds nothing.
    linked = ["-Wl,--no-as-needed", "-lmpi", "-lc", "-lopen-pal"]
    subprocess.run([*CC, "-o", program, PROGRAMS / "mpi_release.c", *paths, *linked], check=True)
    mpirun = [open_mpi / "bin/mpirun", "--allow-run-as-root", "--oversubscribe", "-np", 2]
    mpirun += ["--mca", "pml", "ob1", "--mca", "btl", "self,sm", "--mca", "coll", "^ucc,hcoll"]
    options = {
        "run": ["--cache", f"{cluster.cache()}:1G", "--pool", cluster.folder / "pool"],
        "trace": ["--output", cluster.folder / "trace"],
    }
    words = [*mpirun, *MILKWEED, way, *options[way], data, "--", program, data / "a"]
    with reads_in(data) as reads:
        assert cluster.start([*on_loopback(), *words]).finish() == "free 2 text 2 munmap 2"
    if way == "run":
        assert reads.total() == 1
    else:
        assert list(calls_in(cluster.folder / "trace")["call"]).count("munmap") == 2
