"""Fuzz our parsers with atheris: python fuzz/run.py SECONDS [TARGET...]

Needs clang and `pip install atheris`. The pump is rebuilt with coverage and AddressSanitizer.
A finding is saved in tests/faults/findings, where the tests replay it.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import atheris

ROOT = Path(__file__).resolve().parent.parent
NAMES = ["sizes", "catalog", "records", "message", "frames", "image", "tar", "zip"]


def fuzz(name: str, seconds: str, build: Path) -> None:
    from milkweed.abi import libraries

    libraries.library = lambda part: build / f"libmilkweed-{part}.so"
    with atheris.instrument_imports(include=["milkweed"]):
        import targets

    (corpus := build / name).mkdir()
    for index, seed in enumerate(targets.seeds(name)):
        (corpus / str(index)).write_bytes(seed)
    findings = ROOT / "tests/faults/findings"
    options = [f"-max_total_time={seconds}", f"-artifact_prefix={findings}/{name}-", "-timeout=20"]
    atheris.Setup(
        [sys.argv[0], str(corpus), f"-max_len={4096 if name in targets.PACK else 512}", *options],
        targets.TARGETS[name],
    )
    atheris.Fuzz()


def main(seconds: str = "180", *names: str) -> int:
    if build := os.environ.get("FUZZ_BUILD"):
        fuzz(names[0], seconds, Path(build))
    with tempfile.TemporaryDirectory() as build:
        flags = "CFLAGS=-O1 -g -fsanitize=address,fuzzer-no-link"
        make = ["make", "-s", f"{build}/libmilkweed-pump.so", f"LIB={build}", "CC=clang", flags]
        subprocess.run(make, cwd=ROOT, check=True)
        runtime = {
            "LD_PRELOAD": f"{atheris.path()}/asan_with_fuzzer.so",
            "ASAN_OPTIONS": "detect_leaks=0",
        }
        environment = {**os.environ, **runtime, "FUZZ_BUILD": build}
        runs = [
            subprocess.run([sys.executable, __file__, seconds, name], env=environment)
            for name in names or NAMES
        ]
    return any(run.returncode for run in runs)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
