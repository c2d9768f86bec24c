"""The aarch64 libraries, built as for the wheel and run under QEMU, beside a native agent."""

import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from probing import HERE, build_probe, compare

from milkweed.abi import pump

SYSROOT = Path("/usr/aarch64-linux-gnu")
CC = [sys.executable, "-m", "ziglang", "cc", "-target", "aarch64-linux-gnu.2.17"]
QEMU = ["qemu-aarch64", "-L", str(SYSROOT)]
CHECKSUM = """
#include <stdio.h>
unsigned long checksum_of(const void *, size_t);
int main(void) {
    static char content[1 << 20];
    printf("%lu", checksum_of(content, fread(content, 1, sizeof content, stdin)));
}
"""


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    pytest.importorskip("ziglang")
    if not (shutil.which(QEMU[0]) and SYSROOT.exists()):
        pytest.skip("qemu-user and libc6-arm64-cross are not installed")
    folder = tmp_path_factory.mktemp("aarch64")
    libraries = [folder / f"libmilkweed-{name}.so" for name in ("shim", "pump")]
    variables = [f"LIB={folder}", f"CC={' '.join(CC)}", "CFLAGS=-O2", f"PYTHON={sys.executable}"]
    subprocess.run(["make", "-s", *libraries, *variables], cwd=HERE.parents[2], check=True)
    return folder


def test_the_shim_gives_the_same_results_as_none(cluster, build):
    probe = build_probe(build, [*CC, "-O1"])
    start = f'LD_PRELOAD= exec {" ".join(QEMU)} -E LD_PRELOAD="{{}}" "$0"'
    unknown_to_qemu = ("preadv2:", "preadv64v2:")  # glibc falls back, and leaves ENOSYS in errno
    compare(cluster, probe, "main", build / "libmilkweed-shim.so", start=start, but=unknown_to_qemu)


def test_checksums_are_those_of_this_machine(build):
    (source := build / "sum.c").write_text(CHECKSUM)
    subprocess.run([*CC, "-o", build / "sum", source, build / "libmilkweed-pump.so"], check=True)
    for size in (0, 31, 32, 100_003):
        content = random.Random(size).randbytes(size)
        printed = subprocess.check_output([*QEMU, build / "sum"], input=content)
        assert int(printed) == pump.checksum_of(content, size)
