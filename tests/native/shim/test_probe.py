"""Each interposed function gives the same result and errno with the shim as without it."""

import ctypes.util
import os
import re
import subprocess
import sys

import pytest
from probing import HERE, build_probe, compare, plant

from milkweed.abi.libraries import library

SANITIZE = "-fsanitize=address,undefined -fno-sanitize-recover=all -fno-sanitize=nonnull-attribute"


@pytest.fixture(scope="module")
def probe(tmp_path_factory):
    return build_probe(tmp_path_factory.mktemp("probe"), ["cc"])


@pytest.mark.parametrize("is_bulk", [False, True], ids=["checked", "bulk"])
@pytest.mark.parametrize("mode", ["main", "constructor", "handler", "interrupted"])
def test_same_as_without(cluster, probe, mode, is_bulk):
    compare(cluster, probe, mode, is_bulk=is_bulk)


def test_every_exported_function_is_probed(cluster, probe):
    symbols = subprocess.check_output(["nm", "-D", "--defined-only", library("shim")], text=True)
    env = {"PROBE_ROOT": str(plant(cluster.folder / "tree")), "PROBE_MODE": "main"}
    probed = set(re.findall(r"^(\w+): errno", cluster.start([probe], env).finish(), re.MULTILINE))
    exported = set(re.findall(r" T (?!milkweed_)(\w+)", symbols))
    assert exported - {"_init", "_fini", "__asan_default_options"} == probed


@pytest.mark.parametrize("order", ["{} $LD_PRELOAD", "$LD_PRELOAD {}"])
@pytest.mark.parametrize("mode", ["main", "constructor"])
def test_beside_jemalloc(cluster, probe, mode, order):
    if not (jemalloc := ctypes.util.find_library("jemalloc")):
        pytest.skip("jemalloc is not installed")
    compare(cluster, probe, mode, order.format(jemalloc), jemalloc)


def test_clean_under_the_sanitizers(cluster, probe):
    runtime = subprocess.check_output(["cc", "-print-file-name=libasan.so"], text=True).strip()
    if not os.path.isabs(runtime):
        pytest.skip("AddressSanitizer is not installed")
    shim = cluster.folder / "libmilkweed-shim.so"
    variables = [f"LIB={cluster.folder}", f"CFLAGS=-O1 -g {SANITIZE}", f"PYTHON={sys.executable}"]
    subprocess.run(["make", "-s", shim, *variables], cwd=HERE.parents[2], check=True)
    compare(cluster, probe, "main", f"{runtime} {shim}", runtime)
