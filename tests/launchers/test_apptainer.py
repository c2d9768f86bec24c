"""Apptainer under Slurm, as a user runs it: in a user namespace, from a read-only image."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from launchers.simulated import READER, digests, from_conda
from testbed import reads_in

PACKAGES = ("milkweed", "click", "msgspec", "numpy", "psutil", "yaml")
PROGRAMS = ("sh", "cat", "cut", "sha256sum", "touch")


def make_root(root):
    """This machine's Python, milkweed and a few programs, so that no registry is needed."""

    def copy(source, target=None):
        target = root / str(target or source).lstrip("/")
        target.parent.mkdir(parents=True, exist_ok=True)
        if Path(source).is_dir():
            unused = shutil.ignore_patterns("site-packages", "test", "tests", "config-*", "*.opt-*")
            shutil.copytree(source, target, ignore=unused)
        else:
            shutil.copy(source, target)

    python, stdlib = Path(sys.executable).resolve(), Path(sysconfig.get_path("stdlib"))
    copy(python, "usr/bin/python")
    copy(stdlib, f"usr/{sys.platlibdir}/{stdlib.name}")
    for name in PACKAGES:
        origin = Path(importlib.util.find_spec(name).origin)
        source = origin.parent if origin.stem == "__init__" else origin
        for path in (source, *source.parent.glob(f"{name}.libs")):
            copy(path, f"opt/packages/{path.name}")
    for name in PROGRAMS:
        copy(shutil.which(name), f"bin/{name}")
    copy(READER, "bin/read-twice")
    binaries = [python, *root.glob("bin/*"), *root.rglob("*.so")]
    needs = subprocess.run(["ldd", *binaries], capture_output=True, text=True).stdout
    for library in set(re.findall(r"(/\S+) \(0x", needs)):
        if not library.startswith(str(root)):
            # Python's own may be in a home, which the container replaces.
            copy(library, f"usr/lib/{Path(library).name}" if "libpython" in library else None)
    (root / "bin/milkweed").write_text(
        '#!/bin/sh\nPYTHONPATH=/opt/packages exec /usr/bin/python -m milkweed "$@"\n'
    )
    (root / "bin/milkweed").chmod(0o755)
    for name in ("etc", "tmp", "var/tmp", "proc", "sys", "dev"):
        (root / name).mkdir(parents=True, exist_ok=True)
    for name in ("passwd", "group"):
        (root / "etc" / name).touch()


@pytest.fixture(scope="module")
def contained(slurm, tmp_path_factory):
    """Gives the words that start a step of three nodes in the image."""
    programs, folder = from_conda("apptainer", "apptainer").parent, tmp_path_factory.mktemp("image")
    apptainer = ["env", f"PATH={os.environ['PATH']}:{programs}", "apptainer"]
    make_root(folder / "root")
    slurm.run(
        *apptainer, "build", "--mksquashfs-args=-noD -noF", folder / "image.sif", folder / "root"
    )
    shutil.rmtree(folder / "root")

    home = slurm.run("printenv", "HOME").stdout.strip()

    def contained(*options, tasks=1):
        # Or it would bind this machine's home, and cache in a /tmp that the nodes share.
        options += (
            "--env=TMPDIR=/var/tmp",
            *([] if "--contain" in options else [f"--home={home}"]),
        )
        step = ["srun", "-N3", f"--ntasks-per-node={tasks}"]
        return [*step, *apptainer, "exec", "--userns", *options, folder / "image.sif"]

    return contained


def reader(files, *options):
    return ["milkweed", "run", *options, files, "--", "read-twice", files]


def test_the_image_is_read_only(slurm, contained):
    assert "Read-only" in slurm.start(*contained(), "touch", "/bin/new").finish(1).stderr


def test_the_bare_command_reads_each_file_once(slurm, contained, files, read_once):
    expected = digests(files, 6)
    with read_once(files):
        job = slurm.run(*contained(tasks=2), *reader(files))
    assert job.stdout.split() == expected


def test_cleanenv_leaves_each_node_alone_and_says_so(slurm, contained, files):
    expected = digests(files, 3)
    with reads_in(files) as opens:
        job = slurm.run(*contained("--cleanenv"), *reader(files))
    assert job.stdout.split() == expected
    assert set(opens.values()) == {3}
    assert "leave out --cleanenv, or give --nodes" in job.stderr


def test_cleanenv_pools_with_a_number_of_nodes(slurm, contained, files, read_once):
    expected = digests(files, 3)
    with read_once(files):
        job = slurm.run(*contained("--cleanenv"), *reader(files, "--nodes=3"))
    assert job.stdout.split() == expected


def test_contain_pools_once_the_disk_and_a_directory_are_bound(
    slurm, contained, files, tmp_path, read_once
):
    expected, binds = digests(files, 6), f"--bind={tmp_path},/var/tmp,/dev/shm"
    with read_once(files):
        job = slurm.run(
            *contained("--contain", binds, tasks=2), *reader(files, f"--pool={tmp_path}/p")
        )
    assert job.stdout.split() == expected
