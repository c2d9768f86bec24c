"""Runs native/shim/probe.c, which calls each interposed function, with the shim and without it."""

import os
import random
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

from testbed import MIB, in_bulk, pad_tree

HERE = Path(__file__).parent / "native/shim"
NATIVELY = 'LD_PRELOAD="{}" exec "$0"'
CHANGES = """
    creat creat64 truncate truncate64 chmod lchmod fchmod fchmodat chown lchown fchown fchownat utime
    utimes lutimes futimes futimens futimesat utimensat setxattr lsetxattr fsetxattr removexattr
    lremovexattr fremovexattr unlink remove rmdir unlinkat rename renameat renameat2 link symlink
    linkat symlinkat mkdir mkfifo mknod mkdirat mkfifoat mknodat __xmknod __xmknodat mkdtemp mkstemp
    mkstemp64 mkostemp mkostemp64 mkstemps mkstemps64 mkostemps mkostemps64 fopen fopen64 freopen
    freopen64 open openat posix_spawn_file_actions_addopen
    SYS_futimens SYS_truncate SYS_fchmod SYS_fchmodat SYS_fchown SYS_fchownat SYS_utimensat
    SYS_setxattr SYS_lsetxattr SYS_fsetxattr SYS_removexattr SYS_lremovexattr SYS_fremovexattr
    SYS_unlinkat SYS_renameat SYS_renameat2 SYS_linkat SYS_symlinkat SYS_mkdirat SYS_mknodat
    SYS_chmod SYS_chown SYS_lchown SYS_utime SYS_utimes SYS_futimesat SYS_unlink SYS_rmdir
    SYS_rename SYS_link SYS_symlink SYS_mkdir SYS_mknod
"""


def build_probe(folder, compiler):
    cc = [*compiler, "-Wall", "-Wextra", "-Werror", "-Wno-unused-value", "-D_GNU_SOURCE"]
    library, program = folder / "probe.so", folder / "probe"
    subprocess.run([*cc, "-shared", "-fPIC", "-o", library, HERE / "probe.c", "-ldl"], check=True)
    subprocess.run([*cc, "-o", program, HERE / "probe_main.c", library], check=True)
    return program


def plant(folder):
    shutil.rmtree(folder, ignore_errors=True)
    root = folder / "data"
    files = {"sub/file": b"alpha", "sub/second": b"bravo", "../outside": b"elsewhere"}
    files["huge"] = random.Random(0).randbytes(9 * MIB + 5)
    for name in CHANGES.split():
        (root / "changes" / name / "empty").mkdir(parents=True)
        files |= {f"changes/{name}/file": b"before", f"changes/{name}/other": b"another"}
    (root / "sub").mkdir()
    for name, content in files.items():
        (root / name).write_bytes(content)
        with suppress(OSError):
            os.setxattr(root / name, "user.label", b"cat")
    links = {"link": "sub/file", "dangling": "nowhere", "loop": "loop", "../way-in": "data/sub"}
    for name, target in links.items():
        (root / name).symlink_to(target)
    os.link(root / "sub/second", root / "hard")
    return pad_tree(root)


def compare(
    cluster,
    probe,
    mode,
    preload="$LD_PRELOAD",
    plain_preload="",
    start=NATIVELY,
    but=(),
    is_bulk=True,
):
    def run(launch, preload):
        root = plant(cluster.folder / "tree")
        command = ["sh", "-c", start.format(preload), probe]
        variables = {"PROBE_ROOT": str(root), "PROBE_MODE": mode, "ASAN_OPTIONS": "detect_leaks=0"}
        lines = launch(root, command, variables).finish().splitlines()
        return [line for line in lines if not line.startswith(but)]

    def wrap(root, command, env):
        """Too small a tier for the huge file, which is therefore read in chunks."""
        return cluster.node(
            root, in_bulk(root, command) if is_bulk else command, size="9M", env=env
        )

    plain = run(lambda _, command, env: cluster.start(command, env), plain_preload)
    wrapped = run(wrap, preload)
    assert wrapped == plain
    assert plain[-1] == "done" and not any(
        "DIFFERS" in line or "NO PROBE" in line for line in wrapped
    )
    assert cluster.stats()["reads_from_node"] > 100
    assert cluster.stats()["stats_from_catalog"] > 400 or not is_bulk
    return plain
